"""Shows what a model's KV cache costs and, for a text, what it holds."""

import argparse
import json
from importlib.util import find_spec
from pathlib import Path

from pipeline import InvalidInput, MissingExtra
from pipeline.cli import add_model_arguments, open_pipeline, printable, run_command
from pipeline.cli.documents import read_text
from pipeline.kvmap.dump import write_dump
from pipeline.kvmap.report import build_report
from pipeline.kvmap.run import run_text
from pipeline.kvmap.tables import as_text

_SUFFIXES = {"plot": (".png", ".svg", ".pdf"), "dump": (".safetensors",)}


def main() -> None:
    args = _parser().parse_args()
    text = args.prompt if args.file is None else read_text(args.file)
    _check(args, text)
    with open_pipeline(args) as llm:
        run = None if text is None else run_text(llm, text)
        report = build_report(llm, run)
    if run and args.dump:
        write_dump(args.dump, run, report["model"], report["kv"])
    if run and args.plot:
        from pipeline.kvmap.plot import draw

        draw(report, run).savefig(args.plot, dpi=120)
    print(json.dumps(report, indent=2) if args.json else printable(as_text(report)))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="static-llm kvmap", description=__doc__)
    text = parser.add_mutually_exclusive_group()
    text.add_argument("--prompt", metavar="TEXT", help="run this text, with no chat template")
    text.add_argument("--file", metavar="PATH", help="run a text file; - is standard input")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="draw the measurements")
    parser.add_argument(
        "--dump", type=Path, metavar="FILE.safetensors", help="write each layer's keys and values"
    )
    add_model_arguments(parser)
    return parser


def _check(args: argparse.Namespace, text: str | None) -> None:
    """Finds what would otherwise go wrong only after the text has been computed."""
    if text == "":
        raise InvalidInput("The text is empty. Give some with --prompt or --file.")
    for option, suffixes in _SUFFIXES.items():
        if (path := getattr(args, option)) is None:
            continue
        if text is None:
            raise InvalidInput(f"--{option} needs a text to run. Add --prompt or --file.")
        if path.suffix.lower() not in suffixes:
            raise InvalidInput(f"--{option} needs a name that ends in {' or '.join(suffixes)}.")
        if path.is_dir() or not path.parent.is_dir():
            raise InvalidInput(f"Cannot write {path}. Name a file in a folder that exists.")
    if args.plot and not find_spec("matplotlib"):
        raise MissingExtra("--plot", "plot")


if __name__ == "__main__":
    run_command(main)
