"""Reads a GGUF model's metadata, and refuses what OpenVINO's front end would get wrong."""

import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from pipeline.errors import ModelUnavailable, UnsupportedModel
from pipeline.sources.gguf.names import check_architecture

_FLOATS = ("F32", "F16", "BF16")
_COARSE = ("Q2_K", "Q3_K", "Q4_0", "Q4_1", "Q4_K", "Q5_0")  # Q5_0 stands in for Q4_K at odd widths
_TYPES = (*_FLOATS, *_COARSE, "Q5_1", "Q5_K", "Q6_K", "Q8_0")
_SCALINGS = ("none", "linear", "yarn", "longrope")
_USUAL_YARN = {
    f"rope.scaling.yarn_{name}": value
    for name, value in {"beta_fast": 32, "beta_slow": 1, "attn_factor": 1, "ext_factor": 1}.items()
}
# The front end silently ignores any other tensor.
_KNOWN_TENSOR = re.compile(
    r"(token_embd|output|output_norm|rope_freqs|rope_factors_(long|short))\.weight"
    r"|blk\.\d+\.attn_(q|k|v|qkv|output)\.(weight|bias)"
    r"|blk\.\d+\.((attn|attn_q|attn_k|ffn|post_attention|post_ffw)_norm|ffn_(gate|up|down))\.weight"
)


class GgufModel:
    def __init__(self, name: str, files: list[Path]) -> None:
        self.name, self._files = name, files
        readers = list(map(_reader, files))
        self._fields = readers[0].fields
        self.tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
        self.architecture: str = self.get("general.architecture")
        check_architecture(name, self.architecture)
        self._check()

    def get(self, key: str, default: Any = None) -> Any:
        field = self._fields.get(key)
        return default if field is None else field.contents()

    def setting(self, key: str, default: Any = None) -> Any:
        """The value of ``<architecture>.<key>``."""
        return self.get(f"{self.architecture}.{key}", default)

    def keys(self) -> list[str]:
        return list(self._fields)

    def vector(self, name: str) -> np.ndarray:
        return np.array(self.tensors[name].data, np.float32)

    @property
    def is_quantised(self) -> bool:
        return self._share(_FLOATS) < 0.5

    @property
    def is_coarse(self) -> bool:
        """Whether most of the layers' weights have about four bits, or fewer."""
        return self._share(_COARSE) > 0.5

    def as_one_file(self, scratch: Path) -> Path:
        """The front end takes nothing but one file whose name ends in .gguf."""
        if len(self._files) == 1 and self._files[0].suffix == ".gguf":
            return self._files[0]
        writer = gguf.GGUFWriter(file := scratch / "whole.gguf", self.architecture)
        for key, field in self._fields.items():
            if key.startswith(f"{self.architecture}."):
                writer.add_key_value(key, field.contents(), *field.types[:2])
        for name, tensor in self.tensors.items():
            writer.add_tensor(name, tensor.data, raw_dtype=tensor.tensor_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return file

    def _share(self, types: tuple[str, ...]) -> float:
        layers = [tensor for name, tensor in self.tensors.items() if name.startswith("blk.")]
        sizes = [int(tensor.n_elements) for tensor in layers]
        return float(np.average([t.tensor_type.name in types for t in layers], weights=sizes))

    def _check(self) -> None:
        if self.get("split.tensors.count", 0) > len(self.tensors) or not self.tensors:
            raise ModelUnavailable(
                f"{self.name} lacks some or all of its weights. The parts of a split model must "
                "lie in one folder, under their own names."
            )
        if obstacle := self._obstacle():
            raise UnsupportedModel(
                f"{self.name} cannot run here: {obstacle}. Choose another GGUF file, the original "
                "checkpoint or an OpenVINO IR of it."
            )

    def _obstacle(self) -> str | None:
        if self.setting("expert_count"):
            return "it is a mixture of experts"
        if self.architecture == "gemma3" and not self.setting("rope.freq_base"):
            return "it is in Ollama's own form of Gemma 3, and only llama.cpp's states its RoPE"
        for name, tensor in self.tensors.items():
            if name.startswith(("v.", "mm.")):
                return "it holds a vision model too, as Ollama's own form does"
            if not _KNOWN_TENSOR.fullmatch(name):
                return f"it has a tensor of an unknown kind ({name:.80})"
            if tensor.tensor_type.name not in _TYPES:
                return f"its weights are {tensor.tensor_type.name}, not one of {', '.join(_TYPES)}"
        if self.setting("attention.causal") is False:
            return "its attention is not causal"
        scaling = self.setting("rope.scaling.type", "none")
        if scaling not in _SCALINGS or any(self.setting(k, v) != v for k, v in _USUAL_YARN.items()):
            return f"it has an unusual kind of RoPE scaling ({scaling!s:.40})"
        return None


def _reader(file: Path) -> gguf.GGUFReader:
    try:
        reader = gguf.GGUFReader(file)
    except (ValueError, IndexError, KeyError, OverflowError, RecursionError) as error:
        if "GGMLQuantizationType" in str(error):
            raise UnsupportedModel(f"{file} has weights of an unknown type ({error}).") from None
        raise ModelUnavailable(
            f"{file} is cut short, damaged or not a GGUF file. Get it again (in a clone: git lfs "
            "pull)."
        ) from None
    if reader.byte_order != "I":
        raise UnsupportedModel(f"{file} is big-endian. Choose the usual file.")
    return reader
