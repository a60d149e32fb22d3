"""Run language models as fixed-shape graphs on Intel NPUs and CPUs."""

import argparse
import sys
from importlib import import_module

from pipeline.cli import run_command

_COMMANDS = {
    "chat": "chat with a model, or get one reply",
    "serve": "serve a model through OpenAI's HTTP API",
    "tune": "fit a draft head, which makes a model's replies faster",
    "doctor": "check this machine and a model, and manage the cache",
    "kvmap": "show a model's KV cache",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="static-llm", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(sys.argv[1:2]).command
    del sys.argv[1]  # the command reads the rest
    run_command(import_module(f"pipeline.{command}.__main__").main)


if __name__ == "__main__":
    main()
