"""The NPU's profile through the real plugin, which hands every part of the model to the CPU."""

import numpy as np

from pipeline import StaticLLMPipeline
from pipeline.store import Store

ON_CPU = {"NPUW_DEVICES": "CPU"}
LABEL = "CPU (through the NPU plugin)"
WINDOWS = (64, 128)
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 3}


def load(model, device="NPU", properties=None, **arguments):
    arguments = {"max_context": WINDOWS[-1], "prefill_rows": 32} | arguments
    return StaticLLMPipeline(model, device, properties=ON_CPU | (properties or {}), **arguments)


def files_of(model, profile):
    return profile.obtain(model, None, Store())


def executor_of(llm):
    return llm._driver._engine.executor


def random_ids(count):
    return np.random.default_rng(0).integers(3, 300, count).tolist()
