"""Writes a checkpoint with a byte-level tokenizer as a GGUF file, in llama.cpp's conventions."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from pipeline import UnsupportedModel
from pipeline.sources import files
from pipeline.sources.declarations import named_tokens, tokenizer_settings

# From a matrix's name and values to what is stored, and its type if that is not numpy's.
Encode = Callable[[str, np.ndarray], tuple[np.ndarray, gguf.GGMLQuantizationType | None]]

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "phi3": gguf.MODEL_ARCH.PHI3,
}


def as_fp16(name: str, matrix: np.ndarray) -> tuple[np.ndarray, None]:
    return matrix.astype(np.float16), None


def writer_for(
    checkpoint: Path, target: Path, encode: Encode = as_fp16, tensors_per_file: int = 0
) -> gguf.GGUFWriter:
    """With all that ``write`` is to write."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(checkpoint)
    if (architecture := _ARCHITECTURES.get(config.model_type)) is None:
        raise UnsupportedModel(f"only {', '.join(_ARCHITECTURES)} checkpoints are converted")
    name = gguf.MODEL_ARCH_NAMES[architecture]
    writer = gguf.GGUFWriter(target, name, split_max_tensors=tensors_per_file)
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if window := getattr(config, "sliding_window", None):
        writer.add_sliding_window(window)
    _add_rope(writer, config, size)
    _add_vocabulary(writer, checkpoint, config.vocab_size)

    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for old_name, values in _tensors(checkpoint):
        if name == "llama" and (".q_proj." in old_name or ".k_proj." in old_name):
            # llama.cpp rotates neighbouring channels; transformers, the halves of a head.
            halves = values.reshape(-1, 2, size // 2, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if name == "gemma3" and old_name.endswith("norm.weight"):
            values = values + 1
        if new_name := names.get_name(old_name, try_suffixes=(".weight", ".bias")):
            stored, kind = encode(new_name, values) if values.ndim > 1 else (values, None)
            writer.add_tensor(new_name, stored, raw_dtype=kind)
    return writer


def write(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(checkpoint: Path) -> Iterator[tuple[str, np.ndarray]]:
    from safetensors.torch import load_file  # numpy has no bfloat16

    for shard in files.weight_files(checkpoint, files.names_in(checkpoint)):
        for name, tensor in load_file(checkpoint / shard).items():
            yield name, tensor.float().numpy()


def _add_rope(writer: gguf.GGUFWriter, config: Any, head_size: int) -> None:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    channels = int(head_size * rope.get("partial_rotary_factor", 1))
    writer.add_rope_dimension_count(channels)
    writer.add_rope_freq_base(rope["rope_theta"])
    match kind := rope["rope_type"]:
        case "linear" | "yarn":
            writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
            writer.add_rope_scaling_factor(rope["factor"])
        case "llama3":
            plain = rope["rope_theta"] ** -np.linspace(0, 1, channels // 2, endpoint=False)
            factors = plain / ROPE_INIT_FUNCTIONS[kind](config)[0].numpy()
            writer.add_tensor("rope_freqs.weight", factors.astype(np.float32))
        case "longrope":
            writer.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS[kind](config)[1])
            for name in ("long", "short"):
                factors = np.array(rope[f"{name}_factor"], np.float32)
                writer.add_tensor(f"rope_factors_{name}.weight", factors)
        case _ if kind != "default":
            raise UnsupportedModel(f"{kind} RoPE is not converted")
    if original := rope.get("original_max_position_embeddings"):
        writer.add_rope_scaling_orig_ctx_len(original)


def _add_vocabulary(writer: gguf.GGUFWriter, checkpoint: Path, size: int) -> None:
    tokenizer = json.loads((checkpoint / files.TOKENIZER_FILE).read_bytes())
    kind = gguf.TokenType
    entries = {id_: (text, kind.NORMAL) for text, id_ in tokenizer["model"]["vocab"].items()}
    for token in tokenizer["added_tokens"]:
        entries[token["id"]] = (
            token["content"],
            kind.CONTROL if token["special"] else kind.USER_DEFINED,
        )
    listed = (entries.get(id_, (f"[PAD{id_}]", kind.UNUSED)) for id_ in range(size))
    texts, kinds = zip(*listed, strict=True)
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm" if "Digits" in str(tokenizer["pre_tokenizer"]) else "gpt-2")
    writer.add_token_list(texts)
    writer.add_token_types(kinds)
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    settings = tokenizer_settings(checkpoint)
    writer.add_eos_token_id(texts.index(named_tokens(settings)["eos_token"]))
    file = checkpoint / files.TEMPLATES[0]
    if template := file.read_text("utf-8") if file.exists() else settings.get("chat_template"):
        writer.add_chat_template(template)
