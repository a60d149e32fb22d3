"""Scores a retrofit on its held-out documents, beside pasting the same neighbours, and times it."""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Sequence
from unittest.mock import patch

import numpy as np

from pipeline import StaticLLMPipeline
from pipeline.cli import run_command
from pipeline.device.kv_cache import Neighbours
from pipeline.graph.retro_file import read_retrofit
from pipeline.retrieval.passages import PADDING

_CHUNKS = 8  # at most, from a random place in each document
_PROMPT_TOKENS, _REPLY_TOKENS, _ROUNDS = 64, 256, 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("retrieval", help="a folder that static-llm retrofit has written")
    parser.add_argument("--model", help="default: the one that it was fitted to")
    parser.add_argument("--documents", type=int, default=100, help="0 only times")
    args = parser.parse_args()
    retrofit = read_retrofit(args.retrieval)
    model, chunk = args.model or retrofit.made_with["model"], retrofit.shape.chunk
    base = StaticLLMPipeline(model, "CPU", speculate=False)
    retro = StaticLLMPipeline(model, "CPU", speculate=False, retrieval=args.retrieval)
    retriever = retro._retriever
    assert retriever
    passages, random = retriever.passages, np.random.default_rng(0)

    def shuffled(ids: list[int]) -> np.ndarray:
        def any_neighbours(_: Sequence[int]) -> Neighbours:
            vector = passages.vector_of(int(random.integers(len(passages.chunks))))
            return passages.nearest(vector, retriever.excluded)

        with patch.object(retriever, "find", any_neighbours):
            return losses(retro, ids, chunk)

    def pasted(ids: list[int]) -> np.ndarray:
        """Each chunk's neighbours go before the text, in place of the last chunk's."""
        found = []
        for end in range(chunk, len(ids), chunk):
            neighbours = retriever.find(ids[end - chunk : end]).tokens
            before = [t for row in neighbours for t in (*row[row != PADDING].tolist(), *gap)]
            found.append(losses(base, before + ids[: end + chunk], len(before) + end))
        return np.concatenate(found)

    gap = base.encode("\n\n")
    ways: dict[str, Callable[[list[int]], np.ndarray]] = {
        "true neighbours": lambda ids: losses(retro, ids, chunk),
        "shuffled neighbours": shuffled,
        "base model": lambda ids: losses(base, ids, chunk),
        "pasted neighbours": pasted,
    }
    base.compile_all()
    retro.compile_all()
    scores: dict[str, list[float]] = {name: [] for name in ways}
    seconds, tokens = dict.fromkeys(ways, 0.0), 0
    for document in retrofit.made_with["held_out"][: args.documents]:
        first, last = passages.starts[document : document + 2]
        start = random.integers(first, max(first, last - _CHUNKS) + 1)
        window = passages.chunks[start : min(start + _CHUNKS, last)]
        ids, retriever.excluded = window[window != PADDING].tolist(), {document}
        tokens += len(ids)
        for name, way in ways.items():
            began = time.perf_counter()
            scores[name].append(float(way(ids).mean()))
            seconds[name] += time.perf_counter() - began
    for name, own in scores.items() if tokens else ():
        gaps = np.subtract(own, scores["true neighbours"])
        figures = {"loss": np.mean(own), "above_true": gaps.mean()}
        figures |= {"standard_error": gaps.std(ddof=1) / len(gaps) ** 0.5}
        print(json.dumps({"way": name, **figures, "ms_per_token": 1e3 * seconds[name] / tokens}))

    retriever.excluded = ()
    prompt = [token for token in passages.chunks[:_CHUNKS].ravel().tolist() if token != PADDING]
    ratios = [
        reply_speed(base, prompt, seed) / reply_speed(retro, prompt, seed)
        for seed in range(_ROUNDS)
    ]
    sizes = {"documents": len(scores["base model"]), "chunks": len(passages.chunks)}
    print(json.dumps(sizes | {"decode_time_ratio": statistics.median(ratios)}))


def losses(llm: StaticLLMPipeline, ids: list[int], first: int) -> np.ndarray:
    """Of the tokens from ``first`` on."""
    logits = llm.logits(ids[:-1])[first - 1 :]
    logits -= logits.max(axis=1, keepdims=True)
    return np.log(np.exp(logits).sum(axis=1)) - logits[range(len(logits)), ids[first:]]


def reply_speed(llm: StaticLLMPipeline, prompt: list[int], seed: int) -> float:
    llm.reset()
    reply = llm.generate(
        prompt[:_PROMPT_TOKENS],
        max_new_tokens=_REPLY_TOKENS,
        ignore_eos=True,
        temperature=1,
        seed=seed,
    )
    return reply.tokens_per_second


if __name__ == "__main__":
    run_command(main)
