"""Run language models as fixed-shape graphs on Intel NPUs and CPUs."""

import argparse
import sys
from importlib import import_module

from pipeline.cli import run_command
from pipeline.errors import DISTRIBUTION

_COMMANDS = {
    "chat": "chat with a model, or get one reply",
    "serve": "serve models through OpenAI's and Ollama's HTTP APIs",
    "models": "list the models on disk and some to begin with, or remove one",
    "tune": "fit a draft head, which makes a model's replies faster",
    "retrofit": "let a model read from a folder of documents as it writes",
    "doctor": "check this machine and a model, and manage the cache",
    "kvmap": "show a model's KV cache",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="static-llm", description=__doc__)
    parser.add_argument("--version", action="store_true", help="show the version")
    commands = parser.add_subparsers(dest="command")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    args = parser.parse_args(sys.argv[1:2])
    if args.version:
        from importlib.metadata import version  # slow to import

        print(parser.prog, version(DISTRIBUTION))
    elif args.command is None:
        parser.exit(2, parser.format_help())
    else:
        del sys.argv[1]  # the command reads the rest
        run_command(import_module(f"pipeline.{args.command}.__main__").main)


if __name__ == "__main__":
    main()
