"""GenAI's continuous batching, with its prefix cache on."""

import json

import numpy as np
import openvino as ov
import openvino_genai as genai

from llm_bench.timing import Batch


class Engine:
    def __init__(self, model: str, device: str) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching = True
        self._pipeline = genai.ContinuousBatchingPipeline(model, scheduler, device)

    def generate_many(self, batch: Batch) -> int:
        prompts = [ov.Tensor(np.array([prompt], np.int64)) for prompt in batch.prompts]
        configs = [self._config(batch, limit) for limit in batch.new_tokens]
        # A shared beginning is reused only once it is cached, so one request goes ahead.
        groups = [slice(1), slice(1, None)] if batch.schema else [slice(None)]
        results = (self._pipeline.generate(prompts[group], configs[group]) for group in groups)
        return sum(len(result.m_generation_ids[0]) for group in results for result in group)

    def _config(self, batch: Batch, limit: int) -> genai.GenerationConfig:
        config = self._pipeline.get_config()
        config.do_sample, config.max_new_tokens, config.ignore_eos = False, limit, not batch.schema
        if batch.schema:
            config.structured_output_config = genai.StructuredOutputConfig(
                json_schema=json.dumps(batch.schema)
            )
        return config
