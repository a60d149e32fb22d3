"""The engines that take part, and the settings of each."""

import logging
import re
from argparse import Namespace
from importlib.util import find_spec

from llm_bench import models
from llm_bench.process import Spec, Worker
from llm_bench.prompts import Prompts
from llm_bench.timing import Request
from pipeline import InvalidInput, MissingExtra, PipelineError
from pipeline.sources import ModelFiles
from pipeline.store import Store

log = logging.getLogger("pipeline.bench")

OURS, PLAIN = "ours", "ours-plain"
GENAI, STATIC, LLAMA = "genai", "genai-static", "llama.cpp"
GENAI_CACHED = "genai-cached"  # only in the start-up part
PEERS = (GENAI, "genai-lookup", STATIC, LLAMA, "llama.cpp-lookup")
ENGINES = (OURS, PLAIN, *PEERS)
# They differ from another engine only once a reply is under way.
DECODE_VARIANTS = (PLAIN, "genai-lookup", "llama.cpp-lookup")

_STATIC_PROMPT_LIMIT = 1024
_STATIC_ON_CPU = {"NPUW_DEVICES": "CPU", "NPUW_ONLINE_PIPELINE": "NONE"}
_BEYOND_AVX2 = re.compile(r"(AVX512\w*|AMX\w*) = 1")


def our_specs(args: Namespace, model: ModelFiles, cache_dir: str) -> list[Spec]:
    options = {"model": str(model.folder), "device": args.device, "cache_dir": cache_dir}
    size = model.weights.stat().st_size
    return [
        Spec(OURS, "ours", size, options),
        Spec(PLAIN, "ours", size, options | {"speculate": False}),
        *(
            Spec(f"rows {n}:{m}", "ours", size, options | {"prefill_rows": n, "decode_rows": m})
            for n, m in args.sweep_rows
        ),
    ]


def genai_specs(args: Namespace, model: ModelFiles) -> list[Spec]:
    if not find_spec("openvino_genai"):
        raise MissingExtra("OpenVINO GenAI", "bench")
    options = {"model": str(model.folder), "device": "CPU"}
    static = options | {"device": "NPU"} | (_STATIC_ON_CPU if args.device == "CPU" else {})
    size = model.weights.stat().st_size
    return [
        Spec(GENAI, "genai", size, options),
        Spec("genai-lookup", "genai", size, options | {"lookup_tokens": args.lookup_tokens}),
        Spec(STATIC, "genai", size, static, _STATIC_PROMPT_LIMIT),
    ]


def llama_specs(
    args: Namespace, weights: str, prompts: Prompts, threads: int, store: Store
) -> list[Spec]:
    if not (find_spec("llama_cpp") and find_spec("gguf")):
        raise MissingExtra("llama.cpp", "bench")
    import llama_cpp

    from llm_bench.gguf_file import gguf_of

    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    if args.avx2 and _BEYOND_AVX2.search(llama_cpp.llama_print_system_info().decode()):
        raise InvalidInput(
            "This llama.cpp uses more than AVX2. Build it with "
            'CMAKE_ARGS="-DGGML_NATIVE=OFF -DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON".'
        )
    try:
        file = args.gguf or gguf_of(models.checkpoint_of(args.model), weights, store)
    except PipelineError as error:
        raise InvalidInput(f"No file for llama.cpp: {error}. Give one with --gguf.") from error
    options = {
        "model": str(file),
        "threads": threads,
        "context": max(2048, *args.lengths) + args.reply_tokens + args.turns * args.turn_tokens,
        "end_ids": sorted(prompts.tokenizer.end_ids),
    }
    spec = Spec(LLAMA, "llama", file.stat().st_size, options)
    if args.flash_attention is None:
        args.flash_attention = _flash_attention_wins(spec, prompts)
    spec = spec.with_options(flash_attention=args.flash_attention)
    lookup = spec.options | {"lookup_tokens": args.lookup_tokens}
    return [spec, Spec("llama.cpp-lookup", "llama", spec.weight_bytes, lookup)]


def _flash_attention_wins(spec: Spec, prompts: Prompts) -> bool:
    """Which of llama.cpp's two attention kernels is faster depends on the CPU and the model."""
    log.info("Trying llama.cpp with and without flash attention...")

    def seconds(flash_attention: bool) -> float:
        with Worker(spec.with_options(flash_attention=flash_attention)) as worker:
            worker.generate(Request(prompts.of_length(8), 2, ignore_eos=True))
            steps = worker.generate(Request(prompts.of_length(256), 64, ignore_eos=True))
        return sum(step["seconds"] for step in steps)

    return seconds(True) < seconds(False)
