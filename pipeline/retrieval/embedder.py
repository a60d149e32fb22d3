"""``Embedder``: a vector for each text, as sentence-transformers computes it."""

import logging
import threading
from collections.abc import Callable, Iterable
from itertools import batched
from pathlib import Path
from typing import Self

import numpy as np
import openvino as ov

from pipeline.config import Config, Properties
from pipeline.device.cpu import cpu_profile
from pipeline.device.devices import NO_NPU, find_npu_profile, without_npu
from pipeline.device.encoder import Encoder, states_as_exported
from pipeline.device.profile import Profile
from pipeline.errors import (
    DeviceUnavailable,
    InvalidInput,
    ModelUnavailable,
    NumericalError,
    PipelineError,
    UnsupportedModel,
)
from pipeline.sources import hub
from pipeline.sources.encoder import obtain_encoder
from pipeline.sources.tokenizer_file import read_tokenizer
from pipeline.store import Store
from pipeline.text.literals import well_formed
from pipeline.text.tokenizer import check_length

log = logging.getLogger(__name__)

_LEAST_COSINE = 0.999
_TEXTS_AT_ONCE = 512  # the tokenizer's results take much memory
_PROBE = "The ferry left the harbour at 6:40, long before anyone had counted the crates of lemons. "
_LONGEST_PROBE = 1024  # tokens
_POOLINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.max(axis=0),
    "mean": lambda states: states.mean(axis=0),
    "mean_sqrt_len_tokens": lambda states: states.sum(axis=0) / len(states) ** 0.5,
    "weightedmean": lambda states: np.average(states, 0, 1 + np.arange(len(states))),
    "lasttoken": lambda states: states[-1],
}


class Embedder:
    """A sentence-transformers model. Any thread may use it. docs/retrieval.md describes it."""

    def __init__(
        self,
        model: str | Path,
        device: str = "auto",
        *,
        cache_dir: str | Path | None = None,
        properties: Properties | None = None,
        download: bool = True,
    ) -> None:
        config = Config(model, device, properties=properties, download=download)
        self._store, self._lock = Store(cache_dir), threading.Lock()
        with hub.downloading(download):
            self._files = files = obtain_encoder(model, self._store)
        if (tokenizer := read_tokenizer(files.folder)) is None:
            raise ModelUnavailable(
                f"{files.name} has no tokenizer.json. Put it beside its weights."
            )
        self._tokenizer = tokenizer
        self.name, self.max_tokens = files.name, files.max_tokens
        self.size = files.size
        self._encoder: Encoder | None = None
        self.device = self._open(config)

    def embed(self, texts: Iterable[str], *, truncate: bool = False) -> np.ndarray:
        """float32 ``[len(texts), size]``. ``truncate`` cuts a text off at ``max_tokens``."""
        return self.embed_ids(self.encode(texts, truncate=truncate))

    def encode(self, texts: Iterable[str], *, truncate: bool = False) -> list[list[int]]:
        """The token ids that ``embed`` would give the model."""
        if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
            raise InvalidInput("texts must be a list of strings. Put a single one in a list.")
        room = self.max_tokens - self._tokenizer.num_special_tokens_to_add(is_pair=False)
        found: list[list[int]] = []
        for batch in batched(map(self._cleaned, texts), _TEXTS_AT_ONCE, strict=False):
            for encoding in self._tokenizer.encode_batch_fast(batch, add_special_tokens=False):
                if len(encoding) > room and not truncate:
                    raise InvalidInput(
                        f"Text {len(found)} has {len(encoding):,} tokens, and {self.name} takes "
                        f"{room:,}. Split it, or ask for truncation."
                    )
                encoding.truncate(room)
                found.append(self._tokenizer.post_process(encoding).ids)
        return found

    def embed_ids(self, texts: list[list[int]]) -> np.ndarray:
        """Like ``embed``, for the token ids that ``encode`` gave."""
        if not (isinstance(texts, list) and all(map(self._is_encoded, texts))):
            raise InvalidInput(f"Each text must be a list of 1 to {self.max_tokens:,} token ids.")
        vectors = np.full((len(texts), self.size), np.nan, np.float32)

        def take(index: int, states: np.ndarray) -> None:
            vectors[index] = self._pooled(states)

        with self._lock:
            if self._encoder is None:
                raise PipelineError("This embedder has been closed.")
            self._encoder.run(texts, take)
        if not np.isfinite(vectors).all():
            raise NumericalError
        return vectors

    def close(self) -> None:
        """Frees the compiled models."""
        with self._lock:
            self._encoder = None
        self._store.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _is_encoded(self, ids: object) -> bool:
        known = range(self._files.vocabulary)
        return (
            isinstance(ids, list)
            and 0 < len(ids) <= self.max_tokens
            and all(type(id_) is int and id_ in known for id_ in ids)
        )

    def _cleaned(self, text: object) -> str:
        if not isinstance(text, str):
            raise InvalidInput(f"Each text must be a string, not a {type(text).__name__}.")
        check_length(len(text))
        text = well_formed(self._files.prompt + text)
        return text.lower() if self._files.lowers_case else text

    def _pooled(self, states: np.ndarray) -> np.ndarray:
        vector = np.concatenate([_POOLINGS[mode](states) for mode in self._files.pooling])
        return (unit_length(vector) if self._files.normalises else vector)[: self.size]

    def _open(self, config: Config) -> str:
        """Sets the encoder up on the NPU or the CPU, and returns that device's label."""
        own = config.properties or {}
        npu = None if config.device == "CPU" else find_npu_profile(own)
        if npu is None and config.device not in ("auto", "CPU"):
            raise DeviceUnavailable(NO_NPU)
        if npu:
            try:
                return self._check(npu, own, DeviceUnavailable)
            except DeviceUnavailable as error:
                if config.device != "auto":
                    raise
                log.info("%s Using the CPU.", error)
        own = own if config.device == "CPU" else without_npu(own)
        return self._check(
            cpu_profile(own), {"INFERENCE_PRECISION_HINT": "f32", **own}, UnsupportedModel
        )

    def _check(self, profile: Profile, properties: Properties, fault: type[PipelineError]) -> str:
        """Opens the encoder, and checks once that packed texts match the original graph's."""
        files, store = self._files, self._store
        self._encoder = Encoder(files, profile.device, properties)

        def cosine() -> bytes:
            long, short = self.encode([_PROBE * 60, _PROBE[:30]], truncate=True)
            texts = [long[:-1][: _LONGEST_PROBE - 1] + long[-1:], short]
            expected = np.array(list(map(self._pooled, states_as_exported(files, texts))))
            found = self.embed_ids([*texts, short[::-1], short, short])[[0, 1, 3, 4]]
            products = unit_length(found) * unit_length(expected[[0, 1, 1, 1]])
            return str(products.sum(axis=1).min()).encode()

        graph = [store.content_hash(f) for f in (files.graph, files.graph.with_suffix(".bin"))]
        root = Path(__file__).parents[1]
        code = store.code_hash([root / "graph" / "packing.py", *root.glob("ir/*.py")])
        key = [graph, code, files.pooling, files.max_tokens, ov.get_version()]
        key += [profile.label, profile.target, repr(properties)]
        label = f"{files.name}: {profile.label}, self-check"
        found = float(store.remember("verdicts", key, cosine, label=label))
        if not found >= _LEAST_COSINE:  # a NaN fails too
            raise fault(
                f"{files.name} does not run correctly at fixed shapes on the {profile.label}: its "
                f"vectors have a cosine of {found:.4f} with the original's."
            )
        return profile.label


def unit_length(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
