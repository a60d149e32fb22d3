"""OpenVINO GenAI. On the CPU it reuses any prefix that it has seen, so prompts must differ."""

from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai

from llm_bench.timing import SAMPLED, Clock, Request, Timed

_NGRAM = 3


class _Streamer(genai.StreamerBase):
    def __init__(self) -> None:
        super().__init__()
        self.clock = Clock()

    def write(self, tokens: Any) -> genai.StreamingStatus:
        self.clock.tick([tokens] if isinstance(tokens, int) else list(tokens))
        return genai.StreamingStatus.RUNNING

    def end(self) -> None:
        pass


class Engine:
    def __init__(
        self, model: str, device: str, draft_tokens: int = 0, draft: str = "", **properties: Any
    ) -> None:
        """Drafts come from the model ``draft``, or else from the prompt."""
        self._drafting = {"num_assistant_tokens": draft_tokens} if draft_tokens else {}
        if draft:
            properties["draft_model"] = genai.draft_model(draft, device)
            # Without a prefix cache, with which it fails an internal check when it samples.
            properties["scheduler_config"] = genai.SchedulerConfig()
        elif draft_tokens:
            properties["prompt_lookup"], self._drafting["max_ngram_size"] = True, _NGRAM
        self._pipeline = genai.LLMPipeline(model, device, **properties)

    def generate(self, request: Request) -> Timed:
        config = self._pipeline.get_generation_config()
        config.max_new_tokens = request.new_tokens
        config.ignore_eos = request.ignore_eos
        config.do_sample = request.seed is not None
        if request.seed is not None:
            config.update_generation_config(**SAMPLED, rng_seed=request.seed)
        for name, value in self._drafting.items():
            setattr(config, name, value)
        prompt = ov.Tensor(np.array([request.prompt], np.int64))
        streamer = _Streamer()
        self._pipeline.generate(prompt, config, streamer)
        return streamer.clock.timed()
