"""Runs an engine in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import psutil

import pipeline
from llm_bench.timing import Batch, Request, Timed

_QUIET_SECONDS = 0.05
_PATIENCE_SECONDS = 600


class EngineFailed(pipeline.PipelineError):
    """An engine's process has ended, or does not behave."""


@dataclass(frozen=True)
class Spec:
    name: str
    module: str  # in llm_bench.engines
    weight_bytes: int
    options: dict[str, Any] = field(default_factory=dict)
    longest_prompt: int = sys.maxsize

    def with_options(self, **options: Any) -> Spec:
        return replace(self, options=self.options | options)


class Child:
    """A Python module that runs until this is closed."""

    def __init__(self, name: str, *command: str) -> None:
        self.name = name
        self._log = tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace")  # noqa: SIM115
        roots = [Path(__file__).parents[1], Path(pipeline.__file__).parents[1]]
        self.started = time.perf_counter()
        self.process = subprocess.Popen(
            [sys.executable, "-m", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            encoding="utf-8",
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, roots))},
        )

    def failure(self) -> EngineFailed:
        status = self.process.wait()
        self._log.seek(0)
        return EngineFailed(f"{self.name} ended with status {status}:\n{self._log.read()[-1500:]}")

    def settle(self) -> None:
        """Waits for spinning threads and background work, which would slow the next engine."""
        root = psutil.Process(self.process.pid)

        def used() -> float:
            total = 0.0
            for process in (root, *root.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    total += sum(process.cpu_times()[:2])
            return total

        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            before = used()
            time.sleep(_QUIET_SECONDS)
            if used() == before:
                return
        raise EngineFailed(f"{self.name} keeps using the CPU while it is idle.")

    def close(self) -> None:
        with suppress(psutil.NoSuchProcess):  # in a venv on Windows, the interpreter is a child
            for child in psutil.Process(self.process.pid).children(recursive=True):
                child.kill()
        self.process.kill()
        self.process.communicate()
        self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Worker(Child):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec.name, "llm_bench.worker", spec.module, json.dumps(spec.options))
        self.spec = spec

    def generate(self, request: Request) -> Timed:
        reply = self.call("generate", request)
        self.settle()
        return reply

    def generate_many(self, batch: Batch) -> tuple[float, int]:
        """The seconds that it took, and the tokens that were written."""
        seconds, tokens = self.call("generate_many", batch)
        self.settle()
        return seconds, tokens

    def call(self, method: str, request: Request | Batch | None = None) -> Any:
        assert self.process.stdin and self.process.stdout
        with suppress(OSError):  # it has ended, and its log says why
            print(json.dumps([method, request and asdict(request)]), file=self.process.stdin)
            self.process.stdin.flush()
        if not (line := self.process.stdout.readline()):
            raise self.failure()
        return json.loads(line)
