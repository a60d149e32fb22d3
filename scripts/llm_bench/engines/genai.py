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
    def __init__(self, model: str, device: str, lookup_tokens: int = 0, **properties: Any) -> None:
        if lookup_tokens:
            properties["prompt_lookup"] = True
        self._pipeline = genai.LLMPipeline(model, device, **properties)
        self._lookup_tokens = lookup_tokens

    def generate(self, request: Request) -> Timed:
        config = self._pipeline.get_generation_config()
        config.max_new_tokens = request.new_tokens
        config.ignore_eos = request.ignore_eos
        config.do_sample = request.seed is not None
        if request.seed is not None:
            config.update_generation_config(**SAMPLED, rng_seed=request.seed)
        if self._lookup_tokens:
            config.num_assistant_tokens, config.max_ngram_size = self._lookup_tokens, _NGRAM
        prompt = ov.Tensor(np.array([request.prompt], np.int64))
        streamer = _Streamer()
        self._pipeline.generate(prompt, config, streamer)
        return streamer.clock.timed()
