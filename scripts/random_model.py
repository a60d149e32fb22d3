"""Writes a Llama checkpoint with random weights, by default as wide as an 8B model.

A few such layers show how the engines do on large matrices, on a machine too small for the whole
model. Its replies mean nothing. To time it: bench_llm.py --model FOLDER --weights int4
"""

import argparse
import json
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipeline import InvalidInput
from pipeline.cli import run_command
from pipeline.sources import files

# isort: split
from llm_bench.models import checkpoint_of

log = logging.getLogger("pipeline.bench")

TOKENIZER = "HuggingFaceTB/SmolLM2-360M-Instruct"
_SIZES = {
    "layers": 4,
    "hidden": 4096,
    "intermediate": 14336,
    "heads": 32,
    "kv-heads": 8,
    "head-size": 128,
}

Shapes = dict[str, tuple[int, ...]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="a new or empty one")
    for name, default in _SIZES.items():
        add(f"--{name}", type=int, default=default, metavar="N", help="default: %(default)s")
    add("--tokenizer", default=TOKENIZER, help="the checkpoint to copy from (default: %(default)s)")
    args = parser.parse_args()
    if min(getattr(args, name.replace("-", "_")) for name in _SIZES) < 1:
        parser.error("every size must be at least 1")
    if args.hidden % args.heads or args.heads % args.kv_heads or args.head_size % 2:
        parser.error(
            "--heads must divide --hidden, --kv-heads divide --heads, and --head-size be even"
        )
    return args


def config_of(args: argparse.Namespace, source: dict[str, Any]) -> dict[str, Any]:
    copied = ("vocab_size", "bos_token_id", "eos_token_id", "pad_token_id")
    return {key: source[key] for key in copied if key in source} | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": args.layers,
        "hidden_size": args.hidden,
        "intermediate_size": args.intermediate,
        "num_attention_heads": args.heads,
        "num_key_value_heads": args.kv_heads,
        "head_dim": args.head_size,
        "hidden_act": "silu",
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    }


def shards(args: argparse.Namespace, vocabulary: int) -> Iterator[Shapes]:
    """A file for each layer, so that memory does not grow with their number."""
    hidden, inner = args.hidden, args.intermediate
    queries, keys = args.heads * args.head_size, args.kv_heads * args.head_size
    layer: Shapes = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    yield {"model.embed_tokens.weight": (vocabulary, hidden)}
    for index in range(args.layers):
        yield {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
    yield {"model.norm.weight": (hidden,), "lm_head.weight": (vocabulary, hidden)}


def write_weights(folder: Path, all_shapes: list[Shapes]) -> None:
    import torch  # numpy has no bfloat16
    from safetensors.torch import save_file

    generator = torch.Generator().manual_seed(0)

    def initial(shape: tuple[int, ...]) -> torch.Tensor:
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        # At this scale a projection's output is as large as its input, whatever the width.
        return torch.randn(shape, generator=generator).mul_(shape[1] ** -0.5).bfloat16()

    places: dict[str, str] = {}
    size = 0
    for number, shapes in enumerate(all_shapes, 1):
        file = f"model-{number:05}-of-{len(all_shapes):05}.safetensors"
        tensors = {name: initial(shape) for name, shape in shapes.items()}
        save_file(tensors, folder / file, {"format": "pt"})
        places |= dict.fromkeys(tensors, file)
        size += sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": size}, "weight_map": places}
    _write(folder / "model.safetensors.index.json", index)
    log.info("Wrote %.2f GB of weights to %s.", size / 1e9, folder)


def _write(file: Path, settings: dict[str, Any]) -> None:
    file.write_text(json.dumps(settings, indent=1) + "\n", encoding="utf-8")


def main() -> None:
    args = parse_arguments()
    if args.folder.exists() and any(args.folder.iterdir()):
        raise InvalidInput(f"{args.folder} is not empty. Choose another folder.")
    source = checkpoint_of(args.tokenizer)
    config = config_of(args, files.read_settings(source / files.CONFIG))
    if "vocab_size" not in config:
        raise InvalidInput(f"{args.tokenizer} has no {files.CONFIG} with a vocab_size.")
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in files.names_in(source) & {*files.TOKENIZER_SOURCES, files.GENERATION_CONFIG}:
        shutil.copyfile(source / name, args.folder / name)
    _write(args.folder / files.CONFIG, config)
    write_weights(args.folder, list(shards(args, config["vocab_size"])))


if __name__ == "__main__":
    run_command(main)
