"""Run language models as fixed-shape graphs on Intel NPUs and CPUs."""

import kvcopy  # noqa: F401  (first: it imports OpenVINO with usage events off)
from pipeline.api.contents import through_int8
from pipeline.api.layout import KVLayout, LayerLayout, TensorLayout
from pipeline.api.llm import StaticLLMPipeline
from pipeline.api.saving import Restored
from pipeline.api.stream import AsyncStream, Stream
from pipeline.errors import (
    Cancelled,
    ContextOverflow,
    DeviceUnavailable,
    InvalidInput,
    MissingExtra,
    ModelUnavailable,
    NumericalError,
    PipelineBusy,
    PipelineError,
    StorageError,
    UnsupportedModel,
)
from pipeline.reply import Candidate, Passage, Piece, Reply, TokenLogprobs, ToolCall, ToolCallDelta
from pipeline.retrieval.embedder import Embedder

__all__ = [
    "AsyncStream",
    "Cancelled",
    "Candidate",
    "ContextOverflow",
    "DeviceUnavailable",
    "Embedder",
    "InvalidInput",
    "KVLayout",
    "LayerLayout",
    "MissingExtra",
    "ModelUnavailable",
    "NumericalError",
    "Passage",
    "Piece",
    "PipelineBusy",
    "PipelineError",
    "Reply",
    "Restored",
    "StaticLLMPipeline",
    "StorageError",
    "Stream",
    "TensorLayout",
    "TokenLogprobs",
    "ToolCall",
    "ToolCallDelta",
    "UnsupportedModel",
    "through_int8",
]
