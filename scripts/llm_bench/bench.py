"""One run in progress: its engines, its prompts and the samples so far."""

import logging
import os
from argparse import Namespace
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil

from llm_bench import lineup, machine, models
from llm_bench.process import EngineFailed, Spec, Worker
from llm_bench.prompts import Prompts
from llm_bench.results import Run
from llm_bench.timing import Request
from pipeline import PipelineError
from pipeline.store import Store

log = logging.getLogger("pipeline.bench")

_PATHS = ("model", "draft", "json", "chart", "gguf", "cache_dir")


class Bench:
    def __init__(self, args: Namespace, scratch: Path) -> None:
        self.args = args
        self.scratch = scratch
        if args.cpus:
            psutil.Process().cpu_affinity(args.cpus)  # every engine inherits it
        if args.isa:
            os.environ.update(ONEDNN_MAX_CPU_ISA=args.isa, OV_CPU_MAX_ISA=args.isa)
        store = Store(args.cache_dir)
        model = models.exported(args.model, args.weights, args.device, store)
        draft = models.exported(args.draft, "int8", "CPU", store) if args.draft else None
        weights, threads = models.format_of(model, args.weights), machine.thread_count()
        self.prompts = Prompts(model, store)
        self.run = Run(
            model=model.name,
            weights=weights,
            device=args.device,
            isa=args.isa,
            date=datetime.now(UTC).isoformat(timespec="seconds"),
            machine=machine.describe()
            | {"threads": threads, "gb_per_second": machine.memory_gb_per_second(threads)},
        )
        # A new process has no cache to clear, so none is cleared while its start is timed.
        prompt = self.prompts.of_length(32, "start-up")
        self.first_request = Request(prompt, 1, ignore_eos=True, continues=True)
        self.failed = False
        self._workers: dict[str, Worker] = {}
        self._turn = 0

        # Models that were compiled for other instructions must not be loaded.
        specs = lineup.our_specs(
            args, model, draft, str(scratch / args.isa if args.isa else store.root)
        )
        self.ours, self.plain = specs[:2]
        peers: dict[str, Callable[[], list[Spec]]] = {
            lineup.GENAI: lambda: lineup.genai_specs(args, model, draft),
            lineup.LLAMA: lambda: lineup.llama_specs(args, weights, self.prompts, threads, store),
        }
        for family, find in peers.items():
            if any(name.startswith(family) for name in args.engines):
                try:
                    specs += find()
                except PipelineError as error:
                    log.warning("Leaving out %s. %s", family, error)
                    self.run.notes.append(f"{family} could not be set up, and was left out.")
        unwanted = set(lineup.ENGINES) - set(args.engines)
        self.specs = {spec.name: spec for spec in specs if spec.name not in unwanted}
        if draft:
            self.run.notes.append(f"Ours and the -draft engines had the draft model {draft.name}.")
        if (lineup.LLAMA in self.specs) != (lineup.FLASH in self.specs):
            self.run.notes.append("llama.cpp ran with only one of its two attention kernels.")
        self.run.settings = {key: value for key, value in vars(args).items() if key not in _PATHS}

    def interleaved(self, without: Collection[str] = ()) -> list[Spec]:
        """The engines for one prompt. Each call starts with another, so none is always first."""
        specs = [spec for name, spec in self.specs.items() if name not in without]
        self._turn += 1
        first = self._turn % max(len(specs), 1)
        return specs[first:] + specs[:first]

    def worker(self, spec: Spec) -> Worker:
        """The engine's lasting process, taken as far as the startup part goes, and no further."""
        if spec.name not in self._workers:
            worker = self._workers[spec.name] = Worker(spec)
            worker.generate(self.first_request)
            log.info("%s is ready.", spec.name)
        return self._workers[spec.name]

    @contextmanager
    def attempt(self, name: str, case: str) -> Iterator[None]:
        """One engine's failure does not cost the others their run."""
        try:
            yield
        except EngineFailed as error:
            log.error("%s", error)
            self.failed = True
            self.run.notes.append(f"{name} failed in: {case}.")
            if worker := self._workers.pop(name, None):
                worker.close()

    def record(self, part: str, case: str, engine: str, figures: dict[str, Any]) -> None:
        figures = {name: round(value, 4) for name, value in figures.items()}
        self.run.samples.append({"part": part, "case": case, "engine": engine, **figures})
        log.info("%s, %s, %s: %s", part, case, engine, figures)

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].close()
