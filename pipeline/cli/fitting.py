"""The options and the progress bar of the commands that fit something."""

import argparse
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

_MOST_MINUTES = 7 * 24 * 60
_BAR = "{desc} {percentage:3.0f}% |{bar}| {n:.0f} of {total:g} minutes"
_LOG_SECONDS = 60  # between updates of the bar, when standard error is not a terminal


def add_fitting_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--minutes", type=_minutes, default=60, metavar="N", help="time to spend (default: 60)"
    )
    parser.add_argument(
        "--seed", type=_seed, default=0, help="of the data and the fit (default: 0)"
    )


@contextmanager
def progress_bar(
    minutes: float, last_step: str, stored: str
) -> Iterator[Callable[[str, float], None]]:
    """Yields a callback for the current step's name and the seconds spent.

    Ctrl-C prints how to resume, or ``stored`` during ``last_step``, when the result is on disk.
    """
    interval = 0.5 if sys.stderr.isatty() else _LOG_SECONDS
    with tqdm(total=minutes, bar_format=_BAR, mininterval=interval, miniters=0, delay=1) as bar:

        def show(doing: str, seconds: float) -> None:
            bar.set_description_str(doing, refresh=False)
            bar.update(min(seconds / 60, minutes) - bar.n)

        try:
            yield show
        except KeyboardInterrupt:
            rest = stored if bar.desc == last_step else "The same command goes on from here"
            bar.write(f"Stopped. {rest}.", sys.stderr)
            raise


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
