"""Documents cut into chunks, and an index that finds the nearest. See docs/retrieval.md."""

import json
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.device.kv_cache import Neighbours
from pipeline.errors import InvalidInput
from pipeline.graph.retro_file import damaged
from pipeline.graph.spec import RetroShape
from pipeline.reply import Passage
from pipeline.retrieval.embedder import Embedder, unit_length
from pipeline.text.tokenizer import Tokenizer

DESCRIPTION_FILE, CHUNKS_FILE, INDEX_FILE = "passages.json", "chunks.npy", "index.usearch"
PADDING = -1

_PROBE = "This sentence tells one embedding model from another."
_VECTORS_AT_ONCE = 1 << 16
_SAME_EMBEDDER = 0.99  # the cosine of the probe's vectors


class Passages:
    """Passage ``n`` is chunk ``n`` and its continuation. The files are mapped, not read."""

    def __init__(self, folder: Path, shape: RetroShape) -> None:
        from usearch.index import Index

        self._shape, file = shape, folder / DESCRIPTION_FILE
        try:
            description: dict[str, Any] = json.loads(file.read_bytes())
            self.names: list[str] = description["documents"]
            self.starts = np.array(description["starts"], np.int64)  # and the end of the last
            self.embedder, self.probe = str(description["embedder"]), description["probe"]
            self.chunks = np.load(file := folder / CHUNKS_FILE, mmap_mode="r")
            if self.chunks.shape != (self.starts[len(self.names)], shape.chunk):
                raise ValueError("it does not fit its description")
            # From memory: the library cannot open every path on Windows.
            self._mapped = np.memmap(file := folder / INDEX_FILE, np.uint8, "r")
            self._index = Index.restore(memoryview(self._mapped), view=True)
            if self._index is None or len(self._index) != len(self.chunks):
                raise ValueError("it does not fit its description")
        except (OSError, EOFError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise damaged(file) from error

    def document_of(self, passage: int) -> int:
        return int(np.searchsorted(self.starts, passage, side="right")) - 1

    def vector_of(self, passage: int) -> np.ndarray:
        assert self._index is not None
        return np.asarray(self._index.get(passage, "f32"))

    def nearest(self, vector: np.ndarray, excluded: Container[int] = ()) -> Neighbours:
        """The passages nearest to ``vector``, from any document but the ``excluded``."""
        assert self._index is not None
        wanted = count = self._shape.neighbours
        while True:
            keys = self._index.search(vector, count, threads=1).keys.tolist()
            ids = [key for key in keys if self.document_of(key) not in excluded][:wanted]
            if len(ids) == wanted or count >= len(self.chunks):
                break
            count *= 4
        tokens = np.full((wanted, self._shape.retrieved), PADDING, np.int32)
        for row, passage in zip(tokens, ids, strict=False):
            own = self.tokens_of(passage)
            row[: len(own)] = own
        return Neighbours(tuple(ids), tokens)

    def tokens_of(self, passage: int) -> np.ndarray:
        end = self.starts[self.document_of(passage) + 1]
        tokens = self.chunks[passage:end].reshape(-1)[: self._shape.retrieved]
        return tokens[tokens != PADDING]


class Retriever:
    """Finds a chunk's neighbours. ``tokenizer`` is the one that the passages were encoded with."""

    def __init__(self, passages: Passages, embedder: Embedder, tokenizer: Tokenizer) -> None:
        self.passages, self._embedder, self._tokenizer = passages, embedder, tokenizer
        (probe,) = unit_length(embedder.embed([_PROBE]))
        if len(probe) != len(passages.probe) or not probe @ passages.probe >= _SAME_EMBEDDER:
            raise InvalidInput(
                f"{embedder.name} is no longer the model that the documents were indexed with. "
                "Retrofit anew."
            )
        self.excluded: Container[int] = ()  # documents

    def find(self, chunk: Sequence[int]) -> Neighbours:
        """Embeds the chunk alone, so that its neighbours never depend on a batch."""
        (vector,) = self._embedder.embed([self._tokenizer.decode(chunk)], truncate=True)
        return self.passages.nearest(vector, self.excluded)

    def describe(self, passage: int) -> Passage:
        passages = self.passages
        text = self._tokenizer.decode(passages.tokens_of(passage).tolist())
        return Passage(passages.names[passages.document_of(passage)], text)


def write_passages(
    folder: Path,
    documents: dict[str, np.ndarray],
    vectors: np.ndarray,
    embedder: Embedder,
    embedder_source: str,
) -> None:
    """``documents`` are as ``chunks_of`` gives them. The description comes last."""
    from usearch.index import Index

    chunks = np.concatenate(list(documents.values()))
    np.save(folder / CHUNKS_FILE, chunks)
    index = Index(ndim=embedder.size, metric="cos", dtype="i8")
    for start in range(0, len(chunks), _VECTORS_AT_ONCE):
        part = np.asarray(vectors[start : start + _VECTORS_AT_ONCE], np.float32)
        index.add(start + np.arange(len(part)), part)
    (folder / INDEX_FILE).write_bytes(index.save() or b"")
    description = {
        "embedder": embedder_source,
        "probe": unit_length(embedder.embed([_PROBE]))[0].round(4).tolist(),
        "documents": list(documents),
        "starts": np.cumsum([0, *map(len, documents.values())]).tolist(),
    }
    (folder / DESCRIPTION_FILE).write_text(json.dumps(description), "utf-8")


def chunks_of(token_ids: Sequence[int], chunk: int) -> np.ndarray:
    padded = np.pad(
        np.array(token_ids, np.int32), (0, -len(token_ids) % chunk), constant_values=PADDING
    )
    return padded.reshape(-1, chunk)
