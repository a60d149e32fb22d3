"""The NPU's profile through the real plugin, which hands every part of the model to the CPU."""

from collections import namedtuple

import numpy as np

from pipeline import StaticLLMPipeline
from pipeline.device.call_out import CallOutExecutor
from pipeline.device.inline import InlineExecutor
from pipeline.device.self_check import _centred, _error
from pipeline.store import Store

ON_CPU = {"NPUW_DEVICES": "CPU"}
LABEL = "CPU (through the NPU plugin)"
WINDOWS = (64, 128)
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 3}

Recorded = namedtuple("Recorded", "device rows cached new slots")


def load(model, device="NPU", properties=None, whole=True, **arguments):
    """``whole``: waits for every window."""
    arguments = {"max_context": WINDOWS[-1], "prefill_rows": 32} | arguments
    llm = StaticLLMPipeline(model, device, properties=ON_CPU | (properties or {}), **arguments)
    if whole and llm.npu_report():
        llm.compile_all()
    return llm


def record_calls(monkeypatch):
    """Fills a list with each call's device, rows, cached and new tokens, and attended slots."""
    calls = []
    for device, kind in ("NPU", InlineExecutor), ("CPU", CallOutExecutor):

        def run(executor, call, device=device, real=kind.run):
            real(executor, call)
            cached, new = (sum(len(p.cache.tokens) for p in call.parts), call.spans[-1].stop)
            slots = executor._last.shape.slots if device == "NPU" else None
            calls.append(Recorded(device, call.rows, cached, new, slots))

        monkeypatch.setattr(kind, "run", run)
    return calls


def logit_error(found, expected):
    """As the self-check measures it."""
    return _error(_centred(found[None]), _centred(expected[None]))


def files_of(model, profile):
    return profile.obtain(model, None, Store())


def executor_of(llm):
    return llm._driver._engine.executor


def random_ids(count):
    return np.random.default_rng(0).integers(3, 300, count).tolist()
