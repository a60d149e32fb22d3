"""Checks the constructor's arguments before anything is downloaded or compiled."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, get_args

import kvcopy
from pipeline.errors import InvalidInput
from pipeline.graph.spec import CacheType
from pipeline.runtime.setup import Setup

CACHE_TYPES = get_args(CacheType)

_DEVICES = ("auto", "NPU", "CPU")
_CHOICES = {
    "device": _DEVICES,
    "kv": CACHE_TYPES,
    "speculate": (True, False),
    "self_check": (True, False, "again"),
}
_RANGES = {
    "max_context": (1, 2**31),
    "prefill_rows": (1, 2048),
    "decode_rows": (1, 64),
    "spare_cache_mb": (0, 2**31),
}


def check_environment() -> None:
    try:
        kvcopy.backend()
    except ValueError as error:  # a mistyped KVCOPY_BACKEND
        raise InvalidInput(str(error)) from error


def checked(setup: Setup) -> Setup:
    check_environment()
    spellings = {name.lower(): name for name in _DEVICES}
    setup = replace(setup, device=spellings.get(str(setup.device).lower(), setup.device))
    for name, choices in _CHOICES.items():
        if (value := getattr(setup, name)) not in choices:
            listed = ", ".join(map(repr, choices))
            raise InvalidInput(f"{name} must be one of {listed}, not {value!r}.")
    for name, (low, high) in _RANGES.items():
        value = getattr(setup, name)
        whole = isinstance(value, Integral) and not isinstance(value, bool)
        if value is not None and not (whole and low <= value <= high):
            raise InvalidInput(
                f"{name} must be a whole number from {low} to {high:,}, not {value!r}."
            )
        if value is not None:  # a numpy integer cannot be part of a cache key
            plain: dict[str, Any] = {name: int(value)}
            setup = replace(setup, **plain)
    names = setup.properties
    if not isinstance(names, Mapping) or not all(isinstance(name, str) for name in names):
        raise InvalidInput("properties must map OpenVINO property names to their values.")
    return setup
