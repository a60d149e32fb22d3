"""Times this project beside OpenVINO GenAI and llama.cpp, on the same weights and token ids.

Each engine has its own process, and the engines take every prompt in turn. Whatever an engine loads
or compiles after its first token counts in the figures. GB/s counts the weights file once for each
model call. A run is added to those that the JSON file already holds.

parts:
  workloads    open chat, writing code, editing text, questions about a document
  unguessable  ours beside ours-plain, on text that is sampled at a very high temperature
  lengths      first token and time per token for prompts of --lengths tokens
  follow-up    first token of a short turn after 900 tokens
  turns        a chat of --turns turns
  batches      time per token written with --batch-sizes requests at once, also through the server
  classify     --classifications short requests with one long system prompt and a schema
  short-beside-long
               first token of a short request while three long replies run, over that alone
  startup      process start to first token, in a first run and in later runs
  memory       peak memory of a fresh process in a chat of --memory-tokens tokens
  gap          the longest gap between two tokens over the median, with an empty disk cache
  server       time per token through the server, over the API alone
  busy-thread  time per token beside a Python thread that never rests, over the API alone
  long-chat    memory over --long-turns turns (not run by default)

gap, server and busy-thread always run ours-plain, which is ours with speculate=False.
"""

import argparse
import logging
import tempfile
import time
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

from pipeline.cli import DEFAULT_MODEL, run_command
from pipeline.sources import WEIGHT_FORMATS

# isort: split
from llm_bench import batches, footprint, machine, overhead, results, speed, tables
from llm_bench.bench import Bench
from llm_bench.lineup import ENGINES, OURS
from llm_bench.models import GGUF_TYPES
from llm_bench.prompts import WORKLOADS, texts

log = logging.getLogger("pipeline.bench")

SHARING_PROCESSES = {
    "workloads": speed.workloads,
    "unguessable": speed.unguessable,
    "lengths": speed.lengths,
    "follow-up": speed.follow_up,
    "turns": speed.turns,
}
PARTS = SHARING_PROCESSES | {
    "batches": batches.batches,
    "classify": batches.classify,
    "short-beside-long": batches.short_beside_long,
    "startup": footprint.startup,
    "memory": footprint.memory,
    "gap": footprint.gap,
    "server": overhead.server,
    "busy-thread": overhead.busy_thread,
    "long-chat": footprint.long_chat,
}
SWEEP = [(32, 1), (64, 2), (128, 4), (256, 8)]


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def rows(text: str) -> tuple[int, int]:
    prefill, decode = text.split(":")
    return count(prefill), count(decode)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument_group("what to run").add_argument
    add("--model", default=DEFAULT_MODEL, help="a Hub id or a folder (default: %(default)s)")
    add(
        "--weights",
        choices=WEIGHT_FORMATS + GGUF_TYPES,
        help="format to export a checkpoint to, or the type of one GGUF file for us and llama.cpp",
    )
    add("--draft", metavar="MODEL", help="a smaller checkpoint, for ours and the -draft engines")
    add("--device", choices=("CPU", "NPU"), default="CPU", help="for ours and genai-static")
    add("--parts", nargs="+", choices=[*PARTS, "all"], metavar="PART", help="listed above, or all")
    add("--engines", nargs="+", choices=ENGINES, metavar="NAME", help=", ".join(ENGINES))
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    add("--sampling", nargs="+", choices=("greedy", "sampled"), default=["greedy"])
    add("--isa", choices=machine.ISAS, help="hold every engine to this instruction set")
    add(
        "--cpus",
        nargs="+",
        type=int,
        choices=machine.processors(),
        metavar="ID",
        help="hold every engine to these processors",
    )
    add("--sweep-rows", nargs="*", type=rows, metavar="PREFILL:DECODE", help="compare row counts")

    add = parser.add_argument_group("how much").add_argument
    add(
        "--lengths",
        nargs="+",
        type=count,
        default=[32, 100, 1024, 4096],
        metavar="N",
        help="of prompts (default: 32 100 1024 4096)",
    )
    add(
        "--batch-sizes",
        nargs="+",
        type=count,
        default=[4, 8, 16],
        metavar="N",
        help="default: 4 8 16",
    )
    for flag, default, meaning in (
        ("--rounds", 3, "samples of each case"),
        (
            "--long-rounds",
            1,
            f"samples of a prompt of over {speed.LONG_PROMPT} tokens, and of classify",
        ),
        ("--prompts", 1, "prompts of each workload in a round; each round takes the next ones"),
        ("--static-prompts", 1, "most samples of a case for genai-static, which pads every prompt"),
        ("--reply-tokens", 96, "longest reply in a workload"),
        ("--batch-tokens", 256, "longest reply in a batch"),
        ("--classifications", 200, "requests in the classify part"),
        ("--turns", 10, "turns of the chat"),
        ("--turn-tokens", 40, "longest reply in a chat"),
        ("--memory-tokens", 2000, "length of the chat in the memory part"),
        ("--gap-tokens", 2000, "length of the reply in the gap part"),
        ("--long-turns", 500, "turns of the long chat"),
        ("--long-context", 512, "max_context in the long chat"),
        ("--lookup-tokens", 3, "length of a draft in the peers' prompt lookup"),
        ("--draft-tokens", 3, "length of a draft from the peers' draft model"),
    ):
        add(flag, type=count, default=default, metavar="N", help=f"{meaning} (default: {default})")

    add = parser.add_argument_group("llama.cpp").add_argument
    add("--gguf", type=Path, metavar="FILE", help="default: made from the checkpoint")

    add = parser.add_argument_group("files").add_argument
    add(
        "--json",
        type=Path,
        default=Path("bench_llm.json"),
        metavar="FILE",
        help="default: %(default)s",
    )
    add("--chart", type=Path, metavar="FILE", help="default: a .png beside the JSON file")
    add("--report", action="store_true", help="run nothing; report every run in the JSON file")
    add("--cache-dir", metavar="FOLDER", help="for exports and compiled models")

    args = parser.parse_args()
    if args.turns > len(texts("turns")):
        parser.error(f"--turns can be at most {len(texts('turns'))}")
    if min(args.memory_tokens, args.gap_tokens) < 2:
        parser.error("--memory-tokens and --gap-tokens must be at least 2")
    if args.isa and not machine.has_isa(args.isa):
        parser.error(f"--isa: {args.isa} was not found on this CPU")
    sweeping = args.sweep_rows is not None
    args.sweep_rows = (args.sweep_rows or SWEEP) if sweeping else []
    args.engines = args.engines or ([OURS] if sweeping else ENGINES)
    usual = ["workloads", "lengths"] if sweeping else [*PARTS][:-1]
    args.parts = [part for part in PARTS if {part, "all"} & set(args.parts or usual)]
    return args


def measure(args: argparse.Namespace, runs: list[results.Run]) -> bool:
    """Adds a run to ``runs`` and to the file, and returns whether every engine worked."""
    with (
        tempfile.TemporaryDirectory(prefix="bench-llm-") as scratch,
        closing(Bench(args, Path(scratch))) as bench,
    ):
        runs.append(bench.run)
        for part in args.parts:
            began = time.monotonic()
            if part not in SHARING_PROCESSES:
                bench.close()
            try:
                PARTS[part](bench)
            finally:
                results.save(args.json, runs)
            log.info("The %s part took %.0f s.", part, time.monotonic() - began)
    return not bench.failed


def main() -> int:
    args = parse_arguments()
    runs = results.load(args.json) if args.report or args.json.exists() else []
    worked = args.report or measure(args, runs)
    print(tables.report(runs if args.report else runs[-1:]))
    if find_spec("matplotlib"):
        from llm_bench.chart import draw

        draw(runs, args.chart or args.json.with_suffix(".png"))
    else:
        log.warning("No chart was drawn: that needs the 'plot' extra.")
    return 0 if worked else 1


if __name__ == "__main__":
    run_command(main)
