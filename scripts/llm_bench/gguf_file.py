"""Makes llama.cpp's model file from a Llama checkpoint, with llama.cpp's own quantiser."""

import ctypes
import json
import logging
import os
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np

from pipeline import StorageError, UnsupportedModel
from pipeline.sources import files
from pipeline.store import Store

log = logging.getLogger("pipeline.bench")

FILE_TYPES = {"int4": "Q4_0", "int8": "Q8_0", "fp16": "F16", "fp32": "F16"}
_NAME = "model.gguf"


def gguf_of(checkpoint: Path, weights: str, store: Store) -> Path:
    file_type = FILE_TYPES[weights]
    shards = [checkpoint / n for n in files.weight_files(checkpoint, files.names_in(checkpoint))]

    def build(folder: Path) -> None:
        log.info("Writing a %s file for llama.cpp (once)...", file_type)
        whole = folder / "unquantised.gguf"
        _write(checkpoint, shards, whole)
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{file_type}")
        paths = os.fsencode(whole), os.fsencode(folder / _NAME)
        if llama_cpp.llama_model_quantize(*paths, ctypes.byref(settings)):
            raise StorageError("llama.cpp could not quantise the model")
        whole.unlink()

    sources = [store.content_hash(file) for file in (checkpoint / files.CONFIG, *shards)]
    key = [sources, file_type, version("llama-cpp-python")]
    return store.fetch("gguf", key, build, label=f"{file_type} for llama.cpp") / _NAME


def _write(checkpoint: Path, shards: list[Path], target: Path) -> None:
    from safetensors.torch import load_file  # numpy has no bfloat16

    config = files.read_settings(checkpoint / files.CONFIG)
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    scaling = rope.get("rope_type", rope.get("type", "default"))
    if config["model_type"] != "llama" or scaling != "default":
        raise UnsupportedModel("only a Llama checkpoint without RoPE scaling is converted")
    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads", heads)
    head_size = config.get("head_dim") or config["hidden_size"] // heads

    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(float(rope.get("rope_theta") or config.get("rope_theta", 10000)))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_vocabulary(writer, checkpoint, config)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for shard in shards:
        for name, tensor in load_file(shard).items():
            values = tensor.float().numpy()
            if ".q_proj." in name or ".k_proj." in name:
                # llama.cpp rotates neighbouring channels; transformers, the halves of a head.
                halves = values.reshape(-1, 2, head_size // 2, *values.shape[1:])
                values = halves.swapaxes(1, 2).reshape(values.shape)
            if new_name := names.get_name(name, try_suffixes=(".weight", ".bias")):
                writer.add_tensor(
                    new_name, values.astype(np.float16) if values.ndim > 1 else values
                )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_vocabulary(writer: gguf.GGUFWriter, checkpoint: Path, config: dict[str, Any]) -> None:
    """Prompts arrive as ids. The vocabulary is there so that loading costs what it usually does."""
    tokenizer = json.loads((checkpoint / "tokenizer.json").read_bytes())
    spellings = {index: text for text, index in tokenizer["model"]["vocab"].items()}
    spellings |= {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([spellings.get(i, f"[PAD{i}]") for i in range(config["vocab_size"])])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
