"""Compiles grammars in a child process first, because llguidance has no limit that always holds.

Some small schemas take gigabytes, and some overflow its stack. This file is also the child's
program, and imports nothing of the package, which would take six times as long as the trial.
"""

import faulthandler
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import lru_cache

MAX_SECONDS = 5
MAX_BYTES = 300 << 20
TOO_COMPLEX = "it takes too much memory or time to compile"

_STACK_BYTES = 768 << 10  # a thread on Windows has 1 MB


class _Unfinished(Exception):
    """Holds the results so far. They are not remembered, as the machine may only have been busy."""


def problems_of(*grammars: str) -> list[str]:
    """llguidance's error for each grammar, or "". The list ends at one that is ``TOO_COMPLEX``.

    Raises ``OSError`` if no trial can be made.
    """
    try:
        return _tried(grammars)
    except _Unfinished as unfinished:
        return [*unfinished.args, TOO_COMPLEX]


@lru_cache(maxsize=16)
def _tried(grammars: tuple[str, ...]) -> list[str]:
    import psutil

    command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
    with (
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as child,
        ThreadPoolExecutor(1) as pool,
    ):
        talk = pool.submit(child.communicate, json.dumps(grammars).encode())
        try:
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(child.pid)
                while wait([talk], 0.01).not_done:
                    # In a virtual environment on Windows, Python is the child of a launcher.
                    family = [process, *(process.children() if sys.platform == "win32" else ())]
                    if sum(each.memory_info().rss for each in family) > MAX_BYTES:
                        break
        finally:
            child.kill()
    started, *lines = talk.result()[0].split(b"\n")
    if started.strip() != b"started":
        raise OSError(f"it ended with status {child.returncode}")
    found = list(map(json.loads, lines[:-1]))
    if len(found) < len(grammars):
        raise _Unfinished(*found)
    return found


def _report() -> None:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

    tokenizer, limits = LLTokenizer("byte"), LLParserLimits(verbose_errors=False)
    print("started", flush=True)
    for grammar in json.load(sys.stdin.buffer):
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        print(json.dumps(matcher.get_error()[:2000]), flush=True)


if __name__ == "__main__":
    faulthandler.dump_traceback_later(MAX_SECONDS, exit=True)  # even if the parent has been killed
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as worker:
        worker.submit(_report).result()
