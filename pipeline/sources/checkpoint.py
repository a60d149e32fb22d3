"""What a transformers checkpoint is, and the format in which to export it."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.sources import files
from pipeline.store import Store, digest

log = logging.getLogger(__name__)

INT4_FROM_PARAMETERS = 3_000_000_000  # smaller models default to int8

# The keys of config.json that give a projection's input width, in the various families.
_WIDTH_KEYS = (
    "hidden_size",
    "n_embd",
    "d_model",
    "word_embed_proj_dim",
    "intermediate_size",
    "moe_intermediate_size",
    "shared_intermediate_size",
    "hidden_size_per_layer_input",
    "n_inner",
    "ffn_dim",
)


ExportFormat = tuple[str, int | None]  # the type and, for int4, the size of a group


@dataclass(frozen=True)
class Checkpoint:
    origin: str  # a Hub id or a folder
    content_hash: str  # of the files that the IR is made from
    parameters: int  # estimated from the size of the files
    widths: list[int]

    @classmethod
    def read(cls, origin: str, folder: Path, store: Store) -> Checkpoint:
        names = files.names_in(folder)
        weights = files.weight_files(folder, names)
        ignored = set(files.text_files(names))
        if names.isdisjoint([files.TOKENIZER_FILE, files.SENTENCEPIECE_FILE]):
            ignored -= set(files.BPE_FILES)
        config = files.read_settings(folder / files.CONFIG)
        config = config | (config.get("text_config") or {})
        is_half = (config.get("dtype") or config.get("torch_dtype")) in ("float16", "bfloat16")
        size = sum((folder / name).stat().st_size for name in weights)
        return cls(
            origin, hash_of(folder, store, ignored), size // (2 if is_half else 4), _widths(config)
        )

    def choose_format(self, weights: str | None, int4_groups: tuple[int, ...]) -> ExportFormat:
        weights = weights or ("int4" if self.parameters >= INT4_FROM_PARAMETERS else "int8")
        if weights != "int4":
            return weights, None
        group, objection = choose_int4_group(self.widths, int4_groups)
        if group is None:
            log.info("Using int8 weights: %s", objection)
        return "int4" if group else "int8", group


def choose_int4_group(widths: Collection[int], groups: Sequence[int]) -> tuple[int | None, str]:
    """The first group size that divides every width, and the message to show if none does."""
    fitting = (group for group in groups if all(width % group == 0 for width in widths))
    return next(fitting, None), (
        f"int4 needs groups of {' or '.join(map(str, groups))}, and the model's widths are "
        f"{', '.join(map(str, sorted(widths)))}."
    )


def hash_of(folder: Path, store: Store, ignored: Collection[str] = ()) -> str:
    names = files.names_in(folder)
    needed = files.description_files(names) + files.weight_files(folder, names)
    return digest({n: store.content_hash(folder / n) for n in needed if n not in ignored})


def _widths(config: dict[str, Any]) -> list[int]:
    widths = [config.get(key) for key in _WIDTH_KEYS]
    heads, head_size = config.get("num_attention_heads"), config.get("head_dim")
    if isinstance(heads, int) and isinstance(head_size, int):
        widths.append(heads * head_size)
    return sorted({width for width in widths if isinstance(width, int)})
