"""A pipeline's settings, checked before anything is downloaded or compiled."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, get_args

import kvcopy
from pipeline.errors import InvalidInput

CacheType = Literal["fp16", "int8"]
Properties = Mapping[str, Any]
SelfCheck = bool | Literal["again"]  # "again": even if an earlier result is cached
Draft = str | Path | Literal[False] | None  # False: neither a draft model nor a head

CACHE_TYPES = get_args(CacheType)

_DEVICES = ("auto", "NPU", "CPU", "NPU+CPU")
_CHOICES = {
    "device": _DEVICES,
    "kv": CACHE_TYPES,
    "speculate": (True, False),
    "extend_context": (True, False),
    "download": (True, False),
    "self_check": (True, False, "again"),
}
_RANGES = {
    "max_context": (1, 2**31),
    "prefill_rows": (1, 2048),
    "decode_rows": (1, 64),
    "spare_cache_mb": (0, 2**31),
}


@dataclass(frozen=True)
class Config:
    """The arguments of ``StaticLLMPipeline``. docs/api.md describes them."""

    model: str | Path
    device: str = "auto"
    weights: str | None = None
    max_context: int | None = None
    prefill_rows: int | None = None
    decode_rows: int | None = None
    speculate: bool = True
    kv: CacheType = "fp16"
    cache_dir: str | Path | None = None
    properties: Properties | None = None
    self_check: SelfCheck = True
    spare_cache_mb: int | None = 0
    draft: Draft = None
    extend_context: bool = False
    download: bool = True
    retrieval: str | Path | None = None

    def __post_init__(self) -> None:
        check_environment()
        spellings = {name.lower(): name for name in _DEVICES}
        object.__setattr__(self, "device", spellings.get(str(self.device).lower(), self.device))
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                listed = ", ".join(map(repr, choices))
                raise InvalidInput(f"{name} must be one of {listed}, not {value!r}.")
        for name, (low, high) in _RANGES.items():
            if (value := getattr(self, name)) is None:
                continue
            if isinstance(value, bool) or not (
                isinstance(value, Integral) and low <= int(value) <= high
            ):
                raise InvalidInput(
                    f"{name} must be a whole number from {low} to {high:,}, not {value!r}."
                )
            object.__setattr__(self, name, int(value))  # a cache key cannot hold a numpy integer
        if not (self.draft is None or self.draft is False):
            if not isinstance(self.draft, str | Path) or self.draft == "":
                raise InvalidInput(
                    f"draft must be a model, a draft head, None or False, not {self.draft!r}."
                )
            if not self.speculate:
                raise InvalidInput("A draft is of no use without speculation. Drop one of the two.")
        if not isinstance(self.retrieval, str | Path | None) or self.retrieval == "":
            raise InvalidInput(f"retrieval must be the path of a folder, not {self.retrieval!r}.")
        names = {} if self.properties is None else self.properties
        if not isinstance(names, Mapping) or not all(isinstance(name, str) for name in names):
            raise InvalidInput("properties must map OpenVINO property names to their values.")


def check_environment() -> None:
    try:
        kvcopy.backend()
    except ValueError as error:  # a mistyped KVCOPY_BACKEND
        raise InvalidInput(str(error)) from error
