"""Ranges, outlier channels and int8 error of one layer's keys or values."""

from typing import Any

import numpy as np

from pipeline import through_int8

OUTLIER_RATIO = 4  # a channel's RMS over that of its head's median channel


def measure(rows: np.ndarray, role: str, kv: str) -> dict[str, Any]:
    """Figures for all of ``rows``, which is ``[1, heads, tokens, size]``, and for each head."""
    rows = rows[0].astype(np.float32)
    errors = {}
    if kv != "int8":  # else the exact values are gone
        errors["int8_error"] = through_int8(rows, rotate=role == "key") - rows
        if role == "key":
            errors["int8_error_unrotated"] = through_int8(rows, rotate=False) - rows

    def figures(heads: int | slice) -> dict[str, Any]:
        part = rows[heads]
        rms = float(_rms(part))
        relative = {name: float(_rms(error[heads])) / (rms or 1) for name, error in errors.items()}
        return {"min": float(part.min()), "max": float(part.max()), "rms": rms, **relative}

    heads = [
        figures(head) | {"outlier_channels": np.flatnonzero(ratios > OUTLIER_RATIO).tolist()}
        for head, ratios in enumerate(channel_ratios(rows))
    ]
    return figures(slice(None)) | {"heads": heads}


def channel_ratios(rows: np.ndarray) -> np.ndarray:
    """Each channel's RMS over the tokens, as a multiple of the median channel's in its head."""
    channels = _rms(rows, axis=-2)
    return channels / np.maximum(np.median(channels, axis=-1, keepdims=True), 1e-12)


def _rms(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    return np.sqrt(np.square(values, dtype=np.float64).mean(axis=axis))
