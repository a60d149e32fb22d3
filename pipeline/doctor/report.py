"""The facts that a bug report needs, as JSON data."""

from collections import Counter
from importlib.metadata import PackageNotFoundError, version
from random import Random
from typing import Any

import kvcopy
from pipeline import StaticLLMPipeline
from pipeline.api import (
    LOGIT_TOLERANCE,
    ROW_TOLERANCE,
    DiskCache,
    describe_machine,
    recording_copies,
)
from pipeline.doctor.diagnosis import likely_cause

Report = dict[str, Any]

_PACKAGES = ("static-llm-pipeline", "openvino-tokenizers", "numpy", "optimum-intel", "transformers")
_PROMPT_TOKENS, _REPLY_TOKENS = 512, 32
USUAL_REPLY_TOKENS = 256  # of the turn that devices are compared by


def machine_report(cache: DiskCache) -> Report:
    machine, entries = describe_machine(), cache.entries()
    return machine | {
        "versions": machine["versions"] | {package: _version(package) for package in _PACKAGES},
        "no_npu_cause": None if machine["npu"] else likely_cause(),
        "copy_backend": kvcopy.backend(),
        "cache": {
            "path": str(cache.root),
            "bytes": sum(entry["bytes"] for entry in entries),
            "entries": len(entries),
        },
    }


def model_report(llm: StaticLLMPipeline) -> Report:
    layout, check = llm.kv_layout(), llm.device_check
    layers = Counter((each.heads, each.kv_heads, each.sliding_window) for each in layout.layers)
    tolerances = {"logit_tolerance": LOGIT_TOLERANCE, "row_tolerance": ROW_TOLERANCE}
    return {
        "name": llm.name,
        "device": llm.device,
        "device_reason": llm.device_reason,
        "npu_failed": llm.npu_failed,
        "weights": layout.weight_formats,
        "family": llm.family,
        "weight_bytes": llm.weight_bytes,
        "vocabulary_size": llm.vocabulary_size,
        "layers": [
            {"count": count, "heads": heads, "kv_heads": kv_heads, "sliding_window": window}
            for (heads, kv_heads, window), count in layers.items()
        ],
        "kv": layout.kv,
        "kv_bytes_per_token": layout.bytes_per_token,
        "npu": llm.npu_report(),
        "max_context": llm.max_context,
        "windows": layout.windows,
        "self_check": check
        and {"logit_error": check.logit_error, "row_error": check.row_error} | tolerances,
    }


def timing_report(llm: StaticLLMPipeline) -> Report:
    prompt_tokens = min(_PROMPT_TOKENS, (llm.max_context + 1) // 2)
    prompt = Random(0).choices(range(llm.vocabulary_size), k=prompt_tokens)
    for _ in range(2):  # the first round loads the models
        llm.reset()
        with recording_copies() as copies:
            reply = llm.generate(
                prompt, max_new_tokens=_REPLY_TOKENS, seed=0, temperature=1, ignore_eos=True
            )
    return {
        "prompt_tokens": prompt_tokens,
        "reply_tokens": len(reply.token_ids),
        "first_token_seconds": reply.first_token_seconds,
        "tokens_per_second": reply.tokens_per_second,
        "steps": reply.steps,
        "prefill_copy_seconds": sum(copy.seconds for copy in copies if copy.kind == "prefill"),
    }


def compare(timings: dict[str, Report]) -> Report:
    """Recommends the device that would finish the timed prompt and a usual reply first."""

    def seconds(timing: Report) -> float:
        rate = timing["tokens_per_second"]
        return timing["first_token_seconds"] + (USUAL_REPLY_TOKENS / rate if rate else 0)

    turns = {device: each | {"turn_seconds": seconds(each)} for device, each in timings.items()}
    return {"timings": turns, "recommended": min(turns, key=lambda d: turns[d]["turn_seconds"])}


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
