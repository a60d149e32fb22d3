"""Times embeddings beside sentence-transformers and OpenVINO GenAI, on texts of mixed length."""

import argparse
import json
import math
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from pipeline import Embedder
from pipeline.cli import run_command
from pipeline.cli.documents import documents_in
from pipeline.retrieval.embedder import unit_length
from pipeline.sources.conversion import convert_tokenizer
from pipeline.sources.encoder import EncoderFiles, obtain_encoder
from pipeline.store import Store
from pipeline.tuning.retrofit import DEFAULT_EMBEDDER

Embed = Callable[[list[str]], Any]

_WORDS = 3, 160  # the least and the most in a text, spread evenly on a logarithmic scale
_BATCHES = 4, 8, 32  # each peer gets its best
_TRIAL_TEXTS = 128
OURS, REFERENCE = "ours", "sentence-transformers"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("documents", help="a folder of text, from which the texts are cut")
    add("--model", default=DEFAULT_EMBEDDER)
    add("--texts", type=int, default=2000)
    add("--rounds", type=int, default=3)
    args = parser.parse_args()
    texts, files = mixed_texts(args.documents, args.texts), obtain_encoder(args.model, Store())
    embedder = Embedder(args.model, "CPU")
    with tempfile.TemporaryDirectory() as folder:
        engines: dict[str, Embed] = {
            OURS: lambda texts: embedder.embed(texts, truncate=True),
            REFERENCE: fastest(reference(files), texts),
            "GenAI": fastest(genai(files, Path(folder)), texts),
        }
        engines[OURS](texts[:_TRIAL_TEXTS])
        seconds: dict[str, list[float]] = {name: [] for name in engines}
        vectors = {}
        for _ in range(args.rounds):
            for name, embed in engines.items():
                began = time.perf_counter()
                vectors[name] = unit_length(np.array(embed(texts)))
                seconds[name].append(time.perf_counter() - began)
    medians = {name: statistics.median(each) for name, each in seconds.items()}
    for name, median in medians.items():
        least = float((vectors[name] * vectors[REFERENCE]).sum(axis=1).min())
        figures = {"texts_per_second": len(texts) / median, "our_ratio": median / medians[OURS]}
        print(json.dumps({"engine": name, **figures, "least_cosine": least}))


def mixed_texts(folder: str, count: int) -> list[str]:
    words = [word for _, text in documents_in(folder) for word in text.split()]
    draw, texts = random.Random(0), []
    for _ in range(count):
        length = round(math.exp(draw.uniform(*map(math.log, _WORDS))))
        start = draw.randrange(max(1, len(words) - length))
        texts.append(" ".join(words[start : start + length]))
    return texts


def fastest(with_batch: Callable[[int], Embed], texts: list[str]) -> Embed:
    def seconds(embed: Embed) -> float:
        embed(texts[:8])
        began = time.perf_counter()
        embed(texts[:_TRIAL_TEXTS])
        return time.perf_counter() - began

    return min(map(with_batch, _BATCHES), key=seconds)


def reference(files: EncoderFiles) -> Callable[[int], Embed]:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(files.folder), device="cpu")
    return lambda batch: lambda texts: model.encode(texts, batch_size=batch)


def genai(files: EncoderFiles, folder: Path) -> Callable[[int], Embed]:
    """It pads a batch to its longest text, so it gets them sorted by length."""
    from openvino_genai import TextEmbeddingPipeline

    for file in [*files.folder.glob("*.json"), files.graph, files.graph.with_suffix(".bin")]:
        shutil.copyfile(file, folder / file.name)
    convert_tokenizer(folder, padding_side="right")
    pooling = getattr(TextEmbeddingPipeline.PoolingType, files.pooling[0].upper())
    model = TextEmbeddingPipeline(folder, "CPU", pooling_type=pooling, max_length=files.max_tokens)

    def embed(batch: int, texts: list[str]) -> Any:
        order = np.argsort(list(map(len, texts)))
        parts = ([texts[i] for i in order[n : n + batch]] for n in range(0, len(order), batch))
        return np.concatenate(list(map(model.embed_documents, parts)))[np.argsort(order)]

    return lambda batch: lambda texts: embed(batch, texts)


if __name__ == "__main__":
    run_command(main)
