"""The engines that take part, and the settings of each."""

import logging
import re
from argparse import Namespace
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from llm_bench import models
from llm_bench.process import Spec
from llm_bench.prompts import Prompts
from pipeline import InvalidInput, MissingExtra, PipelineError
from pipeline.sources import ModelFiles
from pipeline.store import Store

OURS, PLAIN = "ours", "ours-plain"
GENAI, STATIC, LLAMA = "genai", "genai-static", "llama.cpp"
GENAI_CACHED = "genai-cached"  # only in the start-up part
SERVER = "ours-server"  # only in the parts with batches
FLASH = "llama.cpp-flash"
# They differ from another engine only once a reply is under way.
DRAFTING = tuple(f"{name}-{way}" for way in ("lookup", "draft") for name in (GENAI, LLAMA, FLASH))
ENGINES = (OURS, PLAIN, GENAI, STATIC, LLAMA, FLASH, *DRAFTING)
LENGTHS_REPLY = 32  # tokens after each prompt of the lengths part

_BATCH_CONTEXT = 768  # for each sequence
_STATIC_PROMPT_LIMIT = 1024
_STATIC_ON_CPU = {"NPUW_DEVICES": "CPU", "NPUW_ONLINE_PIPELINE": "NONE"}
_LLAMA_BEYOND = {"AVX2": r"(AVX512|AMX|AVX_VNNI)\w* = 1", "AVX2_VNNI": r"(AVX512|AMX)\w* = 1"}


def is_ours(engine: str) -> bool:
    return not engine.startswith((GENAI, LLAMA))


def our_specs(
    args: Namespace, model: ModelFiles, draft: ModelFiles | None, cache_dir: str
) -> list[Spec]:
    options = {"model": str(model.folder), "device": args.device, "cache_dir": cache_dir}
    size = model.weights.stat().st_size
    return [
        Spec(OURS, "ours", size, options | ({"draft": str(draft.folder)} if draft else {})),
        Spec(PLAIN, "ours", size, options | {"speculate": False}),
        *(
            Spec(f"rows {n}:{m}", "ours", size, options | {"prefill_rows": n, "decode_rows": m})
            for n, m in args.sweep_rows
        ),
    ]


def genai_specs(args: Namespace, model: ModelFiles, draft: ModelFiles | None) -> list[Spec]:
    if not find_spec("openvino_genai"):
        raise MissingExtra("OpenVINO GenAI", "bench")
    options = {"model": str(model.folder), "device": "CPU"}
    static = options | {"device": "NPU"} | (_STATIC_ON_CPU if args.device == "CPU" else {})
    size = model.weights.stat().st_size
    ways = _ways(args, str(draft.folder) if draft else None)
    return [
        *(Spec(GENAI + ending, "genai", size, options | way) for ending, way in ways.items()),
        Spec(STATIC, "genai", size, static, _STATIC_PROMPT_LIMIT),
    ]


def llama_specs(
    args: Namespace, weights: str, prompts: Prompts, threads: int, store: Store
) -> list[Spec]:
    if not find_spec("llama_cpp"):
        raise MissingExtra("llama.cpp", "bench")
    import llama_cpp

    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    if args.isa:
        check_llama_build(args.isa, llama_cpp.llama_print_system_info().decode())
    try:
        file = args.gguf or models.gguf_for(args.model, weights, store)
        draft = args.draft and str(models.gguf_for(args.draft, "int8", store))
    except PipelineError as error:
        raise InvalidInput(f"No file for llama.cpp: {error}. Give one with --gguf.") from error
    longest = max(2048, *args.lengths) + max(args.reply_tokens, LENGTHS_REPLY)
    options = {
        "model": str(file),
        "threads": threads,
        "context": longest + args.turns * args.turn_tokens,
        "end_ids": sorted(prompts.tokenizer.end_ids),
    }
    # Which attention kernel is faster depends on the CPU, the model and the measure.
    kernels = {LLAMA: {"flash_attention": False}, FLASH: {"flash_attention": True}}
    return [
        Spec(name + ending, "llama", file.stat().st_size, options | attention | way)
        for name, attention in kernels.items()
        for ending, way in _ways(args, draft).items()
    ]


def _ways(args: Namespace, draft: str | None) -> dict[str, dict[str, Any]]:
    """A peer's options for each way to decode, by the ending of its name."""
    ways: dict[str, dict[str, Any]] = {"": {}, "-lookup": {"draft_tokens": args.lookup_tokens}}
    return ways | ({"-draft": {"draft_tokens": args.draft_tokens, "draft": draft}} if draft else {})


def for_batches(spec: Spec, sequences: int) -> Spec:
    if spec.module == "llama":
        return spec.with_options(sequences=sequences, context=sequences * _BATCH_CONTEXT)
    return replace(spec, module="genai_batches") if spec.module == "genai" else spec


def check_llama_build(isa: str, system_info: str) -> None:
    """llama.cpp's instructions are chosen when it is built, so no variable can hold it back."""
    if re.search(_LLAMA_BEYOND[isa], system_info):
        vnni = " -DGGML_AVX_VNNI=ON" if isa == "AVX2_VNNI" else ""
        raise InvalidInput(
            f"This llama.cpp uses more than {isa}. Build it with "
            f'CMAKE_ARGS="-DGGML_NATIVE=OFF -DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON{vnni}".'
        )
