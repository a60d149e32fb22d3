"""Child processes, for work that may abort or that should give its memory back when it ends."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# A child's entry point. It gets its argument, and the descriptor of a pipe to the parent.
ChildMain = Callable[[str, int], None]

_NICENESS = 10


@contextmanager
def child_process(
    main: ChildMain,
    argument: str,
    environment: Mapping[str, str] | None = None,
    *,
    in_background: bool = False,
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs ``main`` in a new Python, which is gone when the block ends.

    In the background it has a low priority, and the terminal's Ctrl-C does not reach it.
    """
    flags = 0
    if sys.platform == "win32" and in_background:
        flags = subprocess.BELOW_NORMAL_PRIORITY_CLASS | subprocess.CREATE_NEW_PROCESS_GROUP
    code = f"import {__name__} as c, {main.__module__} as m; c.run_as_child(m.{main.__name__})"
    # With -P and this path, the child imports this package and nothing from the current folder.
    paths = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    with subprocess.Popen(
        [sys.executable, "-P", "-c", code, str(os.getpid()), argument],
        env={**os.environ, **(environment or {}), "PYTHONPATH": os.pathsep.join(paths)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        creationflags=flags,
        process_group=0 if in_background and not flags else None,
    ) as process:
        try:
            if in_background and not flags:
                with suppress(psutil.Error):
                    psutil.Process(process.pid).nice(_NICENESS)
            yield process
        finally:  # after Ctrl-C, it must be gone before its folder is deleted
            process.kill()
            process.wait()


def run_as_child(main: ChildMain) -> None:
    parent, argument = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    threading.Thread(target=_exit_with, args=[int(parent)], daemon=True).start()
    report = os.dup(1)
    os.dup2(2, 1)  # libraries print their own messages
    main(argument, report)


def _exit_with(parent: int) -> None:
    """Ends this process when the parent dies, since a killed parent cannot end it."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)
