"""The KV cache's values, in the form that transformers uses whatever the device or cache type."""

import numpy as np

from pipeline.device.kv_cache import Snapshot
from pipeline.graph.spec import INT8_LARGEST, INT8_LEAST_SCALE, key_rotation

KeyAndValue = tuple[np.ndarray, np.ndarray]


def contents_of(snapshot: Snapshot) -> list[KeyAndValue]:
    layers = []
    for layer in snapshot.layers:
        rows = layer.by_role(len(snapshot.tokens))
        key, value = rows["key"], rows["value"]
        if "key_scale" in rows:
            key = (key * rows["key_scale"]) @ key_rotation(key.shape[-1]).T
        if "value_scale" in rows:
            largest = np.finfo(key.dtype).max
            value = (value * rows["value_scale"]).clip(-largest, largest).astype(key.dtype)
        layers.append((_frozen_copy(key), _frozen_copy(value)))
    return layers


def through_int8(rows: np.ndarray, *, rotate: bool) -> np.ndarray:
    """float32 ``rows`` as an int8 cache would give them back. It rotates keys, and not values."""
    rows = rows.astype(np.float32)
    if rotate:
        rotation = key_rotation(rows.shape[-1])
        return through_int8(rows @ rotation, rotate=False) @ rotation.T
    scale = np.maximum(np.abs(rows).max(axis=-1, keepdims=True) / INT8_LARGEST, INT8_LEAST_SCALE)
    return np.round(rows / scale) * scale


def _frozen_copy(rows: np.ndarray) -> np.ndarray:
    copy = rows.copy(order="C")
    copy.flags.writeable = False
    return copy
