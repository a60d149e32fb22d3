"""Measures a model beyond its trained length: unscaled, with each part of the scaling, and both.

The text is Python's language reference, with door codes buried in it. Perplexity is that of the
last tokens before each length. "cut" reads only as much of the end as the model was trained for.
"""

import argparse
import logging
import math
import random
import tempfile
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import numpy as np
from bench_kv import PLACES
from llm_bench import machine, models
from llm_bench.markdown import table
from llm_bench.results import write_json

from pipeline import InvalidInput, StaticLLMPipeline
from pipeline.cli import DEFAULT_MODEL, run_command
from pipeline.graph.extension import Extension
from pipeline.store import Store

log = logging.getLogger("pipeline.bench")

LEFT_OUT = {
    "unscaled": ["scale_base", "scale_queries"],
    "base": ["scale_queries"],
    "queries": ["scale_base"],
    "both": [],
    "cut": [],
}
FACTORS = (2, 1.5)  # of the trained length. The longest comes first, so that the others reuse it.
ROOM = 32  # tokens, for a question and its answer
ANSWER_TOKENS = 7

Fact = tuple[int, str, str]  # its position, a place and its code


def document(llm: StaticLLMPipeline, length: int) -> tuple[list[int], list[Fact]]:
    paragraphs = dict.fromkeys(each for text in topics.values() for each in text.split("\n\n"))
    ids, facts, codes = llm.encode("\n\n".join(paragraphs)), [], random.Random(0)
    if len(ids) < length:
        raise InvalidInput(f"The text has {len(ids):,} tokens, and this model needs {length:,}.")
    for index, place in enumerate(PLACES):
        facts.append(
            (
                length * (2 * index + 1) // (2 * len(PLACES)),
                place,
                str(codes.randrange(10**4, 10**5)),
            )
        )
        at, _, code = facts[-1]
        ids[at:at] = llm.encode(f"\n\nRemember this: the door code for the {place} is {code}.\n\n")
    return ids[:length], facts


def perplexity(logits: np.ndarray, ids: list[int]) -> float:
    """Of ``ids``, each of which follows a row of ``logits``."""
    shifted = logits - logits.max(axis=1, keepdims=True)
    chosen = shifted[np.arange(len(ids)), ids] - np.log(np.exp(shifted).sum(axis=1))
    return math.exp(-chosen.mean())


def finds(llm: StaticLLMPipeline, ids: list[int], place: str, code: str) -> bool:
    question = llm.encode(f"\n\nAs stated above, the door code for the {place} is")
    return code in llm.generate(ids + question, max_new_tokens=ANSWER_TOKENS, temperature=0).text


def measure(llm: StaticLLMPipeline, trained: int, cut: bool) -> list[dict[str, Any]]:
    (whole, facts), scored = document(llm, int(FACTORS[0] * trained)), trained // 4
    records, logits = [], None
    for factor in FACTORS:
        end = int(factor * trained) - ROOM
        ids = whole[end + ROOM - trained if cut else 0 : end]
        logits = llm.logits(ids) if cut or logits is None else logits
        asked = [(place, code) for at, place, code in facts if at < end - ROOM]
        records.append(
            {
                "factor": factor,
                "perplexity": perplexity(
                    logits[len(ids) - scored - 1 : len(ids) - 1], ids[-scored:]
                ),
                "found": [finds(llm, ids, *fact) for fact in asked],
            }
        )
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hub id or a folder")
    parser.add_argument("--ways", nargs="+", choices=LEFT_OUT, default=list(LEFT_OUT))
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    args = parser.parse_args()
    model = models.exported(args.model, None, "CPU", Store())
    trained, results = model.text_config["max_position_embeddings"], {}
    for way in args.ways:
        with ExitStack() as stack:
            for part in LEFT_OUT[way]:
                stack.enter_context(mock.patch.object(Extension, part))
            llm = StaticLLMPipeline(
                model.folder,
                "CPU",
                max_context=int(FACTORS[0] * trained),
                speculate=False,
                extend_context=True,
                cache_dir=stack.enter_context(tempfile.TemporaryDirectory()),  # graphs of its own
            )
            results[way] = measure(stack.enter_context(llm), trained, cut=way == "cut")
        log.info("%s: %s", way, results[way])
        if args.json:
            report = {"model": model.name, "trained": trained, "machine": machine.describe()}
            write_json(args.json, report | {"results": results})
    rows = [
        [way, *(f"{r['perplexity']:.1f}, {sum(r['found'])} of {len(r['found'])}" for r in records)]
        for way, records in results.items()
    ]
    print(table(["", *(f"{factor}x: perplexity, facts found" for factor in FACTORS)], rows))


if __name__ == "__main__":
    run_command(main)
