"""Copy a range of tokens between KV-cache tensors, whatever their layout."""

from kvcopy import _openvino  # noqa: F401  (first: it imports OpenVINO with usage events off)
from kvcopy.errors import CopyRefused, StalePlan
from kvcopy.native import backend
from kvcopy.plan import Plan, copy_tokens

__all__ = ["CopyRefused", "Plan", "StalePlan", "backend", "copy_tokens"]
