"""Saves a conversation's tokens, cache and messages, and brings them back."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.api import cache_file
from pipeline.api.identity import Identity, difference
from pipeline.device.kv_cache import LayerRows, Neighbours, RetroToken, Snapshot
from pipeline.device.recurrent_state import Checkpoint, thin_out
from pipeline.engine.loop import Engine
from pipeline.errors import InvalidInput
from pipeline.graph.spec import RetroShape
from pipeline.graph.static import Graphs
from pipeline.reply import Message

_SAVED_CHECKPOINTS = 4  # with the one at the end


@dataclass(frozen=True)
class Restored:
    """What a saved file held."""

    token_ids: list[int]  # those that had been through the model
    messages: list[Message] | None
    cache_used: bool
    reason: str | None  # why the cache was not used


def save(
    path: str | Path, messages: Sequence[Message] | None, identity: Identity, engine: Engine
) -> None:
    tensors = {} if messages is None else {"messages": _encoded(messages)}
    cache = engine.caches.latest.snapshot()
    tensors["tokens"] = np.array(cache.tokens, np.int32)
    for layer in cache.layers:
        tensors |= zip((tensor.name for tensor in layer.tensors), layer.arrays, strict=True)
    if cache.checkpoints:
        thin_out(cache.checkpoints, _SAVED_CHECKPOINTS)
        tensors["checkpoints"] = np.array(list(cache.checkpoints), np.int32)
        for length, checkpoint in cache.checkpoints.items():
            tensors |= {_state_name(length, n): state for n, state in enumerate(checkpoint)}
    if cache.retro:
        tensors["retro.states"] = np.stack([token.state for token in cache.retro])
    if found := [token.neighbours for token in cache.retro if token.neighbours]:
        tensors["retro.passages"] = np.array([each.ids for each in found], np.int64)
        tensors["retro.tokens"] = np.stack([each.tokens for each in found])
    metadata = {"identity": json.dumps(identity), "long_rope": json.dumps(cache.rope_step > 0)}
    if cache.rope_step > 1:
        metadata["rope_step"] = str(cache.rope_step)
    cache_file.write(path, metadata, tensors)


def restore(path: str | Path, identity: Identity, engine: Engine) -> Restored:
    metadata, tensors = cache_file.read(path)
    limit = engine.executor.shapes.max_context
    try:
        tokens = [int(token) for token in tensors["tokens"].tolist()]
        messages = json.loads(tensors["messages"].tobytes()) if "messages" in tensors else None
        reason = difference(json.loads(metadata["identity"]), identity)
        rope_step = int(metadata.get("rope_step", metadata["long_rope"] == "true"))
    except (KeyError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise cache_file.damaged(path) from error
    if reason is None and len(tokens) > limit:
        reason = f"it holds {len(tokens):,} tokens, and max_context is {limit:,}"
    if reason is None:
        graphs = engine.executor.graphs
        if (layers := _layers(graphs, tensors, len(tokens))) is None:
            raise cache_file.damaged(path)
        snapshot = Snapshot(layers, tokens, rope_step)
        if graphs.geometry.recurrences:
            snapshot.checkpoints = _checkpoints(graphs, tensors)
            if len(tokens) not in snapshot.checkpoints:
                raise cache_file.damaged(path)
        if (retro := engine.executor.retro) and tokens:
            try:
                snapshot.retro = _retro_tokens(retro, tensors, len(tokens))
            except (KeyError, ValueError) as error:
                raise cache_file.damaged(path) from error
        engine.adopt(snapshot)
    return Restored(tokens, messages, reason is None, reason)


def _layers(graphs: Graphs, saved: cache_file.Tensors, length: int) -> list[LayerRows] | None:
    """None if rows are missing. A layer with a sliding window may have only its last ones."""
    found = {name: (array.shape, array.dtype.name) for name, array in saved.items()}
    layers = []
    for index, layer in enumerate(graphs.geometry.layers):
        tensors = graphs.layer_tensors(index)
        key = saved.get(tensors[0].name)
        count = 0 if key is None else key.nbytes // tensors[0].bytes_per_token
        if count > length or any(found.get(t.name) != (t.shape(count), t.dtype) for t in tensors):
            return None
        arrays = [saved[tensor.name] for tensor in tensors]
        layers.append(LayerRows(tensors, layer.sliding_window, length - count, arrays))
    return layers if all(layer.resumes_at(length) for layer in layers) else None


def _checkpoints(graphs: Graphs, saved: cache_file.Tensors) -> dict[int, Checkpoint]:
    """The saved checkpoints by length, without any whose states are missing or misshapen."""
    found: dict[int, Checkpoint] = {}
    expected = [(each.state_shape, "float32") for each in graphs.geometry.recurrences]
    for length in np.ravel(saved.get("checkpoints", [])).tolist():
        names = (_state_name(length, index) for index in range(len(expected)))
        states = [saved[name] for name in names if name in saved]
        if [(state.shape, state.dtype.name) for state in states] == expected:
            found[length] = states
    return found


def _retro_tokens(shape: RetroShape, saved: cache_file.Tensors, length: int) -> list[RetroToken]:
    states = saved["retro.states"].reshape(length, shape.hidden_size)
    chunks = zip(
        shape.ends(0, length),
        saved.get("retro.passages", []),
        saved.get("retro.tokens", []),
        strict=True,
    )
    found = {end - 1: Neighbours(tuple(ids.tolist()), tokens) for end, ids, tokens in chunks}
    return [RetroToken(state, found.get(position)) for position, state in enumerate(states)]


def _state_name(length: int, recurrence: int) -> str:
    return f"state.{length}.{recurrence}"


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
