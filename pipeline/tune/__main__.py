"""Fits a draft head to a model, which then replies faster and no differently.

The model writes the text itself. Each run improves the head that the model has, and an
interrupted one goes on when the command is given again.
"""

import argparse
import math
import sys

from tqdm import tqdm

from pipeline.cli import printable, run_command
from pipeline.cli.model import add_source_arguments
from pipeline.tuning.run import TIMING, tune

_MOST_MINUTES = 7 * 24 * 60
_BAR = "{desc} {percentage:3.0f}% |{bar}| {n:.0f} of {total:g} minutes"
_LOG_SECONDS = 60  # between two states of the bar, where nobody is watching


def main() -> None:
    args = _parser().parse_args()
    options = {name: getattr(args, name) for name in ("model", "weights", "cache_dir")}
    interval = 0.5 if sys.stderr.isatty() else _LOG_SECONDS
    with tqdm(
        total=args.minutes, bar_format=_BAR, mininterval=interval, miniters=0, delay=1
    ) as bar:

        def show(doing: str, seconds: float) -> None:
            bar.set_description_str(doing, refresh=False)
            bar.update(min(seconds / 60, args.minutes) - bar.n)

        try:
            tuned = tune(options, args.minutes, args.seed, show)
        except KeyboardInterrupt:
            rest = (
                "The head is stored" if bar.desc == TIMING else "The same command goes on from here"
            )
            bar.write(f"Stopped. {rest}.", sys.stderr)
            raise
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
    parser.add_argument(
        "--minutes", type=_minutes, default=60, metavar="N", help="time to spend (default: 60)"
    )
    parser.add_argument(
        "--seed", type=_seed, default=0, help="of the text and the fit (default: 0)"
    )
    add_source_arguments(parser)
    return parser


def _minutes(text: str) -> float:
    try:
        minutes = float(text)
    except ValueError:
        minutes = math.nan
    if not 0 < minutes <= _MOST_MINUTES:
        raise argparse.ArgumentTypeError(f"expected a number above 0, up to {_MOST_MINUTES:,}")
    return minutes


def _seed(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**63):
        raise argparse.ArgumentTypeError("expected a whole number from 0")
    return int(text)


if __name__ == "__main__":
    run_command(main)
