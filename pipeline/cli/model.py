"""The pipeline's constructor as command-line arguments."""

import argparse
from collections.abc import Callable
from typing import Any

from pipeline import StaticLLMPipeline
from pipeline.api import CACHE_TYPES, WEIGHT_FORMATS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_CONSTRUCTOR_OPTIONS = (
    "device",
    "weights",
    "max_context",
    "extend_context",
    "prefill_rows",
    "decode_rows",
    "speculate",
    "draft",
    "kv",
    "cache_dir",
    "self_check",
    "retrieval",
)


def add_source_arguments(parser: argparse.ArgumentParser) -> Callable[..., object]:
    """Adds the arguments that choose a model. Returns the function that adds to their group."""
    group = parser.add_argument_group("model")
    add, add_name = group.add_argument, group.add_mutually_exclusive_group().add_argument
    add_name(
        "model",
        nargs="?",
        default=argparse.SUPPRESS,
        metavar="MODEL",
        help="a name from 'static-llm models', a Hub id or URL, a folder, a GGUF file or "
        f"owner/repo:Q4_K_M (default: {DEFAULT_MODEL})",
    )
    add_name("--model", default=DEFAULT_MODEL, help="the same")
    add("--weights", choices=WEIGHT_FORMATS, help="for a checkpoint or a GGUF file")
    add_cache_argument(add)
    return add


def source_options(args: argparse.Namespace) -> dict[str, Any]:
    """The pipeline's keywords from ``add_source_arguments``."""
    return {name: getattr(args, name) for name in ("model", "weights", "cache_dir")}


def add_cache_argument(add: Callable[..., object]) -> None:
    add(
        "--cache-dir",
        metavar="FOLDER",
        help="for exports and compiled models (default: $PIPELINE_CACHE, else the user's cache)",
    )


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = add_source_arguments(parser)
    add("--device", default="auto", help="auto, NPU, CPU or NPU+CPU (default: %(default)s)")
    add("--max-context", type=int, metavar="N", help="most tokens in a prompt and its reply")
    add("--extend-context", action="store_true", help="go beyond the model's trained length")
    add("--prefill-rows", type=int, metavar="N", help="tokens per prefill call")
    add("--decode-rows", type=int, metavar="N", help="tokens per decode call")
    add(
        "--speculate",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="check drafted tokens along with each real one (default: on)",
    )
    add(
        "--draft",
        metavar="MODEL",
        help="a smaller model with the same vocabulary, or a draft head (default: best on disk)",
    )
    add("--no-draft", dest="draft", action="store_const", const=False, help="use neither")
    add("--retrieval", metavar="FOLDER", help="read documents through what retrofit has written")
    add("--kv", choices=CACHE_TYPES, default="fp16", help="KV cache type (default: fp16)")
    add(
        "--property",
        "--properties",
        dest="properties",
        action="append",
        type=_key_and_value,
        metavar="KEY=VALUE",
        help="an OpenVINO compile property; may be repeated",
    )
    add(
        "--self-check",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="compare a model that is newly compiled for the NPU with the CPU (default: on)",
    )


def open_pipeline(args: argparse.Namespace, **extra: Any) -> StaticLLMPipeline:
    """The pipeline that ``add_model_arguments`` describes. Keywords in ``extra`` win."""
    options = {name: getattr(args, name) for name in _CONSTRUCTOR_OPTIONS}
    options["properties"] = dict(args.properties) if args.properties else None
    return StaticLLMPipeline(args.model, **options | extra)


def for_another_model(
    args: argparse.Namespace, model: str, weights: str | None = None
) -> argparse.Namespace:
    """``args`` for ``model``, without the options that apply only to the starting model."""
    own = {"model": model, "weights": weights, "max_context": None, "extend_context": False}
    draft = False if args.draft is False else None
    return argparse.Namespace(**vars(args) | own | {"draft": draft, "retrieval": None})


def _key_and_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {text!r}")
    return key, value
