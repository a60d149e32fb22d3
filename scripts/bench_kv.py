"""Measures the int8 cache beside fp16, and restoring a cache beside computing it.

Every part reads the same document, which each cache type computes once, from length to length.
"""

import argparse
import bisect
import logging
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from operator import truediv
from pathlib import Path
from statistics import mean, median
from typing import Any

from llm_bench import machine
from llm_bench.engines.ours import opened
from llm_bench.results import write_json

from pipeline import StaticLLMPipeline
from pipeline.api import WEIGHT_FORMATS
from pipeline.cli import run_command

log = logging.getLogger("pipeline.bench")

Record = dict[str, Any]

PARTS = ("speed", "restore", "facts")
REPLY_TOKENS = 24
ROOM = 64  # tokens left free, so that a prompt and its reply stay within the stated length
STRETCH = 1024
PLACES = ("boat shed", "library", "bell tower", "wine cellar", "greenhouse", "archive", "stable")
FILLER = (
    ("The baker", "A teacher", "The old ferryman", "Her cousin", "The surveyor", "A young vet"),
    ("walked past", "painted", "asked about", "wrote about", "waited beside", "photographed"),
    ("the orchard", "the market", "a stone bridge", "the harbour", "the mill", "a quiet meadow"),
    ("at dawn.", "after the rain.", "in late autumn.", "before supper.", "during the fair."),
)


class Document:
    """Prose of any length, with facts buried at even depths in its first ``fact_tokens``."""

    def __init__(self, llm: StaticLLMPipeline, fact_tokens: int, facts: int, length: int) -> None:
        self._llm = llm
        rng = random.Random(0)
        count = max(length, fact_tokens) // 4  # no sentence is shorter
        filler = [" ".join(map(rng.choice, FILLER)) for _ in range(count)]
        self.facts = [
            ((index + 0.5) / facts, place, str(rng.randrange(10_000, 100_000)))
            for index, place in enumerate(PLACES[:facts])
        ]

        def with_facts(sentences: int) -> str:
            text = filler[:sentences]
            for depth, place, code in reversed(self.facts):
                text.insert(int(depth * sentences), f"The door code for the {place} is {code}.")
            return " ".join(text)

        fitting = bisect.bisect(
            range(1, count), fact_tokens, key=lambda n: len(self._encode(with_facts(n)))
        )
        self._haystack = with_facts(fitting)
        self.token_ids = self._encode(" ".join([self._haystack, *filler[fitting:]]))

    def question(self, place: str) -> list[int]:
        return self._encode(f"{self._haystack}\n\nWhat is the door code for the {place}?")

    def _encode(self, text: str) -> list[int]:
        chat = self._llm.has_chat_template
        return self._llm.encode([{"role": "user", "content": text}] if chat else text)


class Reader:
    """A pipeline on its way through the document."""

    def __init__(self, llm: StaticLLMPipeline, token_ids: list[int]) -> None:
        self.llm = llm
        self.kv = llm.kv_layout().kv
        self.prompt: list[int] = []
        self.compute_seconds = 0.0
        self._token_ids = token_ids

    def advance(self, length: int) -> None:
        """Goes in stretches, to report progress. The layers compile outside the timed calls."""
        stops = [stop for stop in range(STRETCH - ROOM, length, STRETCH) if stop > len(self.prompt)]
        for stop in [*stops, length]:
            self.prompt = self._token_ids[:stop]
            self.llm.prepare(self.prompt)
            reply = self.llm.generate(self.prompt, max_new_tokens=1, temperature=0)
            self.compute_seconds += reply.first_token_seconds
            log.info("%s: %d tokens, %.0f s", self.kv, stop, self.compute_seconds)


def measure_speed(readers: list[Reader], length: int, rounds: int) -> list[Record]:
    """The readers take turns token by token, so that a change in the machine's pace hits both."""
    options: Record = {"max_new_tokens": REPLY_TOKENS + 1, "temperature": 0, "ignore_eos": True}
    samples: dict[str, list[float]] = {reader.kv: [] for reader in readers}
    for number in range(rounds):
        order = readers[:: -1 if number % 2 else 1]
        streams = {reader.kv: reader.llm.stream(reader.prompt, **options) for reader in order}
        steps = [
            {kv: timed(partial(next, stream)) for kv, stream in streams.items()}
            for _ in range(REPLY_TOKENS + 1)
        ]
        for kv, stream in streams.items():
            stream.close()
            samples[kv].append(1000 * mean(step[kv] for step in steps[1:]))  # not the prompt's
    ratios = {
        kv: list(map(truediv, samples["fp16"], own, strict=True)) for kv, own in samples.items()
    }
    return [
        {
            "kv": reader.kv,
            "length": length,
            "window": (layout := reader.llm.kv_layout()).window,
            "cache_mb": layout.window_bytes[layout.windows.index(layout.window)] / 1e6,
            "ms_per_token": median(samples[reader.kv]),
            "speed_over_fp16": median(ratios[reader.kv]),
            "worst_round": min(ratios[reader.kv]),
            "best_round": max(ratios[reader.kv]),
        }
        for reader in readers
    ]


def measure_restore(readers: list[Reader], rounds: int) -> list[Record]:
    records = []
    for reader in readers:
        llm, restores = reader.llm, []
        expected = llm.generate(reader.prompt, max_new_tokens=8, temperature=0, ignore_eos=True)
        llm.generate(reader.prompt, max_new_tokens=1)  # drops that reply from the cache
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "document.safetensors")
            save_seconds = timed(partial(llm.save, path))
            for _ in range(rounds):
                llm.reset()
                restores.append(timed(partial(llm.restore, path)))
            size = path.stat().st_size
        reply = llm.generate(reader.prompt, max_new_tokens=8, temperature=0, ignore_eos=True)
        records.append(
            {
                "kv": reader.kv,
                "tokens": len(reader.prompt),
                "file_mb": size / 1e6,
                "compute_s": reader.compute_seconds,
                "save_s": save_seconds,
                "restore_s": median(restores),
                "times_faster": reader.compute_seconds / median(restores),
                "cached_tokens": reply.cached_tokens,
                "same_reply": reply.token_ids == expected.token_ids,
            }
        )
    return records


def find_facts(readers: list[Reader], document: Document) -> list[Record]:
    records = []
    for depth, place, code in document.facts:
        for reader in readers:
            prompt = document.question(place)
            reply = reader.llm.generate(prompt, max_new_tokens=REPLY_TOKENS, temperature=0)
            records.append(
                {
                    "kv": reader.kv,
                    "tokens": reply.prompt_tokens,
                    "depth": depth,
                    "code": code,
                    "found": code in reply.text,
                    "answer": reply.text,
                }
            )
    return records


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    add("--device", default="CPU")
    add("--weights", choices=WEIGHT_FORMATS)
    add("--decode-rows", type=int, metavar="N", help="speculation is off whatever this is")
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--lengths", nargs="+", type=int, default=[1024, 4096, 8000], metavar="N")
    add("--restore-tokens", type=int, default=2000, metavar="N")
    add("--fact-tokens", type=int, default=4000, metavar="N")
    add("--facts", type=int, default=5, choices=range(1, len(PLACES) + 1))
    add("--rounds", type=int, default=5, metavar="N")
    add("--json", type=Path, metavar="FILE", help="rewritten after each measurement")
    args = parser.parse_args()
    if min(*args.lengths, args.restore_tokens, args.fact_tokens) <= ROOM or args.rounds < 1:
        parser.error(f"lengths must be above {ROOM} tokens, and --rounds at least 1")
    return args


def main() -> None:
    args = parse_arguments()
    stops = [(length - ROOM, "speed") for length in args.lengths]
    stops += [(args.restore_tokens, "restore"), (args.fact_tokens, "facts")]
    stops = sorted(stop for stop in stops if stop[1] in args.parts)
    longest = stops[-1][0] + ROOM
    options = {name: getattr(args, name) for name in ("model", "device", "weights", "decode_rows")}
    llm = opened(**options, max_context=longest, speculate=False, kv="fp16")
    shrunk = opened(**options, max_context=longest, speculate=False, kv="int8")
    document = Document(llm, args.fact_tokens, args.facts, longest)
    readers = [Reader(each, document.token_ids) for each in (llm, shrunk)]
    results: Record = {
        "model": llm.name,
        "device": llm.device,
        "machine": machine.describe(),
        "weight_formats": llm.kv_layout().weight_formats,
        "decode_rows": llm.kv_layout().decode_rows,
        "bytes_per_token": {each.kv: each.llm.kv_layout().bytes_per_token for each in readers},
    }
    for tokens, part in stops:
        for reader in readers:
            reader.advance(tokens)
        if part == "speed":
            records = measure_speed(readers, tokens + ROOM, args.rounds)
        elif part == "restore":
            records = measure_restore(readers, args.rounds)
        else:
            records = find_facts(readers, document)
        for record in records:
            shown = (f"{k}={round(v, 3) if type(v) is float else v!a}" for k, v in record.items())
            print(part, *shown, flush=True)
        results.setdefault(part, []).extend(records)
        if args.json:
            write_json(args.json, results)


if __name__ == "__main__":
    run_command(main)
