"""Saves a conversation's tokens, cache and messages, and brings them back."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.api import cache_file
from pipeline.api.identity import difference, identity_of
from pipeline.errors import InvalidInput
from pipeline.reply import Message
from pipeline.runtime.cache import KVCache
from pipeline.runtime.runner import Runner
from pipeline.sources import ModelFiles


@dataclass(frozen=True)
class Restored:
    """What a saved file held."""

    token_ids: list[int]  # those that had been through the model
    messages: list[Message] | None
    cache_used: bool
    reason: str | None  # why the cache was not used


def save(
    path: str | Path, messages: Sequence[Message] | None, files: ModelFiles, runner: Runner
) -> None:
    tensors = {} if messages is None else {"messages": _encoded(messages)}
    cache = runner.cache.snapshot()
    tensors["tokens"] = np.array(cache.tokens, np.int32)
    tensors |= {tensor.name: rows for tensor, rows in zip(cache.tensors, cache.arrays, strict=True)}
    metadata = {
        "identity": json.dumps(identity_of(files, runner)),
        "long_rope": json.dumps(cache.long_rope),
    }
    cache_file.write(path, metadata, tensors)


def restore(path: str | Path, files: ModelFiles, runner: Runner) -> Restored:
    metadata, tensors = cache_file.read(path)
    identity, limit = identity_of(files, runner), runner.shapes.max_context
    try:
        tokens = [int(token) for token in tensors["tokens"].tolist()]
        messages = json.loads(tensors["messages"].tobytes()) if "messages" in tensors else None
        reason = difference(json.loads(metadata["identity"]), identity)
        long_rope = metadata["long_rope"] == "true"
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise cache_file.damaged(path) from error
    if reason is None and len(tokens) > limit:
        reason = f"it holds {len(tokens):,} tokens, and max_context is {limit:,}"
    if reason is None:
        layout = runner.graphs.cache_tensors
        found = {name: (array.shape, array.dtype.name) for name, array in tensors.items()}
        if any(found.get(t.name) != (t.shape(len(tokens)), t.dtype) for t in layout):
            raise cache_file.damaged(path)
        runner.adopt(KVCache(layout, [tensors[t.name] for t in layout], tokens, long_rope))
    return Restored(tokens, messages, reason is None, reason)


def _encoded(messages: Sequence[Message]) -> np.ndarray:
    """JSON bytes. Refuses messages that would not come back as they are."""
    refusal = "messages must be a list of dictionaries that hold only JSON data, with text keys."
    if not isinstance(messages, list | tuple) or not all(isinstance(m, dict) for m in messages):
        raise InvalidInput(refusal)
    try:
        text = json.dumps(messages, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(refusal) from error
    if json.loads(text) != list(messages):
        raise InvalidInput(refusal)
    return np.frombuffer(text.encode(), np.uint8)
