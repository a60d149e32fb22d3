"""Indexes documents, and fits layers onto a model through which it reads them as it writes.

Nothing leaves this machine. An interrupted run goes on when the command is given again.
"""

import argparse

from pipeline.cli import printable, run_command
from pipeline.cli.documents import documents_in
from pipeline.cli.fitting import add_fitting_arguments, progress_bar
from pipeline.cli.model import add_source_arguments, source_options
from pipeline.tuning.retrofit import DEFAULT_EMBEDDER, SCORING, retrofit


def main() -> None:
    args = _parser().parse_intermixed_args()
    options, documents = source_options(args), documents_in(args.documents, without=args.out)
    with progress_bar(args.minutes, SCORING, f"{args.out} is finished") as show:
        done = retrofit(
            options, documents, args.out, args.embedding_model, args.minutes, args.seed, show
        )
    true, shuffled, none = done.losses.mean(axis=0)
    lines = [
        f"Indexed {done.documents:,} documents of {done.tokens:,} tokens for {done.model}.",
        f"On {len(done.losses)} held-out documents the loss is {true:.3f} with their neighbours, "
        f"{shuffled:.3f} with shuffled ones, and {none:.3f} without the new layers.",
        done.verdict,
        f"To use it, add: --retrieval {args.out}",
    ]
    print(printable("\n".join(lines)))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="static-llm retrofit", description=__doc__)
    add_source_arguments(parser)
    add = parser.add_argument
    add("out", metavar="OUT", help="a new folder, for the index and the layers")
    add(
        "--documents",
        required=True,
        metavar="FOLDER",
        help="of text, PDF and .docx files, or a pattern",
    )
    add(
        "--embedding-model",
        default=DEFAULT_EMBEDDER,
        metavar="MODEL",
        help="a sentence-transformers model, which finds the passages (default: %(default)s)",
    )
    add_fitting_arguments(parser)
    return parser


if __name__ == "__main__":
    run_command(main)
