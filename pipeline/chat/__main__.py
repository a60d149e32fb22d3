"""Chat in the terminal, or give one reply to a prompt."""

import logging
import sys
from contextlib import closing
from pathlib import Path

import kvcopy
from pipeline.chat.arguments import generation_options, parse_arguments
from pipeline.chat.display import Display
from pipeline.chat.session import Session
from pipeline.cli import open_pipeline, run_command
from pipeline.cli.documents import STANDARD_INPUT, as_messages, is_input_redirected, read_text


def main() -> int | None:
    args = parse_arguments()
    options = generation_options(args)
    if args.batch is not None:
        from pipeline.chat.batch import run_batch  # imported only for a batch

        return run_batch(args, options)
    documents = [text for path in args.file for text in as_messages(path)]
    question = args.prompt
    if question is None and (STANDARD_INPUT in args.file or sys.stdin is None):
        question = ""
    elif question is None and not sys.stdin.isatty():
        question = read_text(STANDARD_INPUT).removesuffix("\n")

    display = Display(args.markdown)
    for handler in logging.getLogger("pipeline").handlers:
        handler.addFilter(display.make_way)
    if args.prompt is not None and not args.file and is_input_redirected():
        display.note("With --prompt, standard input is not read. To include it, add: --file -")
    with closing(open_pipeline(args)) as llm:
        session = Session(llm, display, options, args.system)
        if kvcopy.backend() != "native":
            display.note(
                "The KV cache is copied by the slower copy_to fallback. For the C path, install "
                "again with a C compiler, and leave KVCOPY_BACKEND unset."
            )
        if args.load:
            session.load(Path(args.load))
        if question is None:
            from pipeline.chat.terminal import Terminal  # its line editor is slow to import

            if llm.suggested_draft:
                display.note(
                    f"For faster replies, start once with --draft {llm.suggested_draft}. "
                    "From then on it is used where it pays."
                )
            Terminal(session, display, args).run(documents)
        elif question.strip():
            session.ask(*documents, question)
        elif documents:
            session.ask(*documents)
        else:
            display.note("The input is empty, so there is nothing to answer.")
    return None


if __name__ == "__main__":
    run_command(main)
