"""Fits a draft head to a model, which then replies faster and no differently.

The model writes the text itself. Each run improves the head that the model has, and an
interrupted one goes on when the command is given again.
"""

import argparse

from pipeline.cli import printable, run_command
from pipeline.cli.fitting import add_fitting_arguments, progress_bar
from pipeline.cli.model import add_source_arguments, source_options
from pipeline.tuning.run import TIMING, tune


def main() -> None:
    args = _parser().parse_args()
    with progress_bar(args.minutes, TIMING, "The head is stored") as show:
        tuned = tune(source_options(args), args.minutes, args.seed, show)
    trial = tuned.trial
    lines = [
        f"The head for {tuned.model} was fitted on {tuned.tokens:,} tokens: {tuned.file}",
        f"On new requests it gave {trial.tokens_per_step:.2f} tokens a step, and "
        f"{trial.speed_up:.2f} times the speed without drafts.",
        "It is used from now on. To improve it, run this command again."
        if tuned.is_new
        else "The model had that head already, and this run was no better. Try more --minutes.",
    ]
    print(printable("\n".join(lines)))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="static-llm tune", description=__doc__)
    add_fitting_arguments(parser)
    add_source_arguments(parser)
    return parser


if __name__ == "__main__":
    run_command(main)
