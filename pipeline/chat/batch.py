"""Answers a JSON Lines file of prompts, in order, and goes on where an earlier run stopped."""

import asyncio
import hashlib
import json
import logging
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from operator import eq
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock
from tqdm import tqdm

from pipeline import ContextOverflow, InvalidInput, NumericalError, StaticLLMPipeline, StorageError
from pipeline.api import AT_ONCE
from pipeline.chat.session import BASE_MODEL_REPLY
from pipeline.cli import open_pipeline
from pipeline.cli.documents import STANDARD_INPUT, read_text

log = logging.getLogger(__name__)

MAX_CHARACTERS = 500_000_000
# Results are written in order, so a finished one may wait. An interruption loses at most this many.
_MOST_UNWRITTEN = 64
_RESULT_FIELDS = {"key", "line", "text", "reasoning", "finish_reason", "passages", "error"}
_FORMS = 'a JSON string, a list of messages, or an object with "prompt" or "messages"'

Record = dict[str, Any]


@dataclass(frozen=True)
class Item:
    line: int
    prompt: Any  # a user's text, or messages
    labels: Record  # the line's other fields, which its result repeats
    key: str  # a hash of the line and the settings, so that only the same work is resumed


def run_batch(args: Namespace, options: Record) -> int:
    """Returns the exit status."""
    settings = [args.model, args.weights, args.kv, args.system, options]
    items = _read_items(args.batch, settings + ([args.retrieval] if args.retrieval else []))
    path = _output_for(args.batch, args.output)
    with _resumed(path, items) as (out, kept):
        done, errors = len(kept), sum("error" in record for record in kept)
        if done:
            log.info("%s already answers %d of the %d prompts.", path, done, len(items))
        if done < len(items):
            with open_pipeline(args) as llm:
                if not llm.has_chat_template:
                    options = {"max_new_tokens": BASE_MODEL_REPLY} | options
                # A stream checks its arguments at once, so a bad option fails here, not per line.
                llm.stream(_prompt(llm, ".", args.system), **options).close()
                errors += _answer(llm, items, done, out, args.system, options)
    if errors:
        log.warning('%d of the prompts failed. Their lines have "error" instead of "text".', errors)
    if path:
        log.info("The replies are in %s.", path)
    return bool(errors)


def _read_items(path: str, settings: object) -> list[Item]:
    """All lines are checked before the model loads."""
    items = []
    # Not splitlines, which also splits at characters that a JSON string may hold.
    for number, text in enumerate(read_text(path, MAX_CHARACTERS).split("\n"), 1):
        if not text.strip():
            continue
        try:
            given = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"Line {number} of {path} is not JSON. Give {_FORMS}.") from error
        labels = dict(given) if isinstance(given, dict) else {"prompt": given}
        prompts = [labels.pop(name) for name in ("prompt", "messages") if name in labels]
        if len(prompts) != 1 or not isinstance(prompts[0], str | list):
            raise InvalidInput(f"Line {number} of {path} must be {_FORMS}.")
        key = hashlib.sha256(json.dumps([given, settings], sort_keys=True).encode()).hexdigest()
        items.append(Item(number, prompts[0], labels, key[:16]))
    return items


def _output_for(batch: str, output: str | None) -> Path | None:
    """None for standard output."""
    if output == STANDARD_INPUT or (output is None and batch == STANDARD_INPUT):
        return None
    return Path(output) if output else Path(batch).with_suffix(".replies.jsonl")


@contextmanager
def _resumed(path: Path | None, items: list[Item]) -> Iterator[tuple[BinaryIO, list[Record]]]:
    """The file to append to, and the results that it has. A half-written last line is removed."""
    if path is None:
        yield sys.stdout.buffer, []
        return
    try:
        with FileLock(f"{path}.lock", timeout=0), path.open("a+b") as file:
            file.seek(0)
            *lines, cut_short = file.read().split(b"\n")
            # Each line must begin with its item's key, and a half-written one as far as it goes.
            # No line begins with a line break, so the last entry refuses any surplus line.
            starts = [*map(_start_of, items), b"\n"]
            if not (
                all(map(bytes.startswith, lines, starts, strict=False))
                and all(map(eq, cut_short, starts[len(lines)], strict=False))
            ):
                raise InvalidInput(
                    f"{path} holds something other than replies to these prompts with these "
                    "settings. Remove it, or choose another with --output."
                )
            try:
                kept = list(map(json.loads, lines))
            except ValueError as error:
                raise InvalidInput(f"{path} is damaged ({error}). Remove it.") from error
            file.truncate(file.tell() - len(cut_short))
            yield file, kept
    except TimeoutError:
        raise StorageError(f"Another batch is writing to {path}.") from None


def _answer(
    llm: StaticLLMPipeline,
    items: list[Item],
    done: int,
    out: BinaryIO,
    system: str | None,
    options: Record,
) -> int:
    """Returns the number of lines that got an error instead of a reply."""

    async def result_of(item: Item, running: asyncio.Semaphore) -> Record:
        try:
            async with running:
                reply = await llm.agenerate(_prompt(llm, item.prompt, system), **options)
        except (InvalidInput, ContextOverflow, NumericalError) as error:
            return {"error": str(error)}
        finally:
            bar.update()
        thought = {"reasoning": reply.reasoning} if reply.reasoning else {}
        return {"text": reply.text, **thought, "finish_reason": reply.finish_reason, **reply.cited}

    async def run() -> int:
        running, errors = asyncio.Semaphore(AT_ONCE), 0
        tasks = (asyncio.create_task(result_of(item, running)) for item in items[done:])
        unwritten = deque(islice(tasks, _MOST_UNWRITTEN))
        for item in items[done:]:
            result = await unwritten.popleft()
            unwritten += islice(tasks, 1)
            errors += "error" in result
            out.write(_line(item, result))
            out.flush()
        return errors

    with tqdm(total=len(items), initial=done, unit="reply", disable=None) as bar:
        return asyncio.run(run())


def _prompt(llm: StaticLLMPipeline, prompt: Any, system: str | None) -> Any:
    if isinstance(prompt, str):
        if not llm.has_chat_template:
            return prompt if system is None else f"{system}\n\n{prompt}"
        prompt = [{"role": "user", "content": prompt}]
    return prompt if system is None else [{"role": "system", "content": system}, *prompt]


def _start_of(item: Item) -> bytes:
    """The bytes that the item's result line begins with."""
    return json.dumps({"key": item.key}).encode()[:-1]


def _line(item: Item, result: Record) -> bytes:
    record = {"key": item.key, "line": item.line, **result}
    for given, label in item.labels.items():
        name = given
        while name in _RESULT_FIELDS or (name != given and name in item.labels):
            name = f"input_{name}"
        record[name] = label
    return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
