"""OpenAI's and Ollama's requests for embeddings."""

import base64
import time
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import ConfigDict, Field

from pipeline import Embedder
from pipeline.api import unit_length
from pipeline.serve.protocols.bodies import Body, Object, Strings, expecting
from pipeline.serve.protocols.common import invalid

MAX_TEXTS = 2048  # as at OpenAI

Texts = Annotated[
    str | Annotated[Strings, Field(max_length=MAX_TEXTS)],
    expecting(f"a string, or a list of up to {MAX_TEXTS:,} strings; token ids are not taken"),
]


class _Request(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "Hello"}]})

    model: str | None = None  # not used: the server has one embedding model
    dimensions: int | None = None

    def _embedded(
        self, embedder: Embedder, texts: str | list[str], truncate: bool
    ) -> tuple[np.ndarray, int]:
        """The vectors, and the number of tokens in the texts."""
        if self.dimensions not in (None, embedder.size):
            raise invalid("dimensions", f"must be {embedder.size}, or be left out")
        ids = embedder.encode([texts] if isinstance(texts, str) else texts, truncate=truncate)
        return embedder.embed_ids(ids), sum(map(len, ids))


class EmbeddingsRequest(_Request):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    user: Any = None

    def answer(self, embedder: Embedder) -> Object:
        if not self.input:
            raise invalid("input", "is empty")
        vectors, tokens = self._embedded(embedder, self.input, truncate=False)
        found = vectors.tolist()
        if self.encoding_format == "base64":
            found = [
                base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors
            ]
        return {
            "object": "list",
            "model": embedder.name,
            "data": [
                {"object": "embedding", "index": n, "embedding": v} for n, v in enumerate(found)
            ],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }


class OllamaEmbedRequest(_Request):
    input: Texts = []
    truncate: bool = False  # Ollama's default, true, drops text silently
    options: Any = None
    keep_alive: Any = None

    def answer(self, embedder: Embedder) -> Object:
        began = time.perf_counter_ns()
        vectors, tokens = self._embedded(embedder, self.input or [], self.truncate)
        return {
            "model": embedder.name,
            "embeddings": unit_length(vectors).tolist(),  # as its clients expect
            "total_duration": time.perf_counter_ns() - began,
            "load_duration": 0,
            "prompt_eval_count": tokens,
        }
