"""The facts that a bug report needs, as JSON data."""

from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from random import Random
from typing import Any

import kvcopy
from pipeline import StaticLLMPipeline
from pipeline.api import LOGIT_TOLERANCE, ROW_TOLERANCE, DiskCache, describe_machine
from pipeline.doctor.diagnosis import likely_cause

Report = dict[str, Any]

_PACKAGES = ("static-llm-pipeline", "openvino-tokenizers", "numpy", "optimum-intel", "transformers")
_PROMPT_TOKENS, _REPLY_TOKENS = 128, 32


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
    tolerances = {"logit_tolerance": LOGIT_TOLERANCE, "row_tolerance": ROW_TOLERANCE}
    return {
        "name": llm.name,
        "device": llm.device,
        "device_reason": llm.device_reason,
        "npu_failed": llm.npu_failed,
        "weights": layout.weight_formats,
        "max_context": llm.max_context,
        "windows": layout.windows,
        "self_check": asdict(check) | tolerances if check else None,
    }


def timing_report(llm: StaticLLMPipeline) -> Report:
    prompt_tokens = min(_PROMPT_TOKENS, (llm.max_context + 1) // 2)
    prompt = Random(0).choices(range(llm.vocabulary_size), k=prompt_tokens)
    for _ in range(2):  # the first round loads the models
        llm.reset()
        reply = llm.generate(
            prompt, max_new_tokens=_REPLY_TOKENS, seed=0, temperature=1, ignore_eos=True
        )
    return {
        "prompt_tokens": prompt_tokens,
        "reply_tokens": len(reply.token_ids),
        "first_token_seconds": reply.first_token_seconds,
        "tokens_per_second": reply.tokens_per_second,
    }


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
