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
from llm_bench.prompts import Prompts, opening, user
from llm_bench.results import Run
from llm_bench.timing import Request, tokens_of
from pipeline import PipelineError
from pipeline.sources.ir import weight_format
from pipeline.store import Store

log = logging.getLogger("pipeline.bench")

_PATHS = ("model", "json", "chart", "gguf", "cache_dir")


class Bench:
    def __init__(self, args: Namespace, scratch: Path) -> None:
        self.args = args
        self.scratch = scratch
        if args.cpus:
            psutil.Process().cpu_affinity(args.cpus)  # every engine inherits it
        if args.avx2:
            os.environ.update(ONEDNN_MAX_CPU_ISA="AVX2", OV_CPU_MAX_ISA="AVX2")
        store = Store(args.cache_dir)
        model = models.exported(args.model, args.weights, args.device, store)
        weights, threads = weight_format(model.graph), machine.thread_count()
        self.prompts = Prompts(model, store)
        self.run = Run(
            model=model.name,
            weights=weights,
            device=args.device,
            avx2=args.avx2,
            date=datetime.now(UTC).isoformat(timespec="seconds"),
            machine=machine.describe()
            | {"threads": threads, "gb_per_second": machine.memory_gb_per_second(threads)},
        )
        self.failed = False
        self._workers: dict[str, Worker] = {}
        self._turn = 0

        # Models that were compiled for other instructions must not be loaded.
        specs = lineup.our_specs(args, model, str(scratch / "avx2" if args.avx2 else store.root))
        self.ours, self.plain = specs[:2]
        peers: dict[str, Callable[[], list[Spec]]] = {
            lineup.GENAI: lambda: lineup.genai_specs(args, model),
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
        self.run.settings = {key: value for key, value in vars(args).items() if key not in _PATHS}

    def interleaved(self, without: Collection[str] = ()) -> list[Spec]:
        """The engines for one prompt. Each call starts with another, so none is always first."""
        specs = [spec for name, spec in self.specs.items() if name not in without]
        self._turn += 1
        first = self._turn % max(len(specs), 1)
        return specs[first:] + specs[:first]

    def worker(self, spec: Spec) -> Worker:
        """The engine's lasting process, started and warmed up when it is first needed."""
        if spec.name not in self._workers:
            worker = self._workers[spec.name] = Worker(spec)
            question = "Repeat this twice: the capital of France is Paris."
            prompt = self.prompts.encode([opening("warm-up"), user(question)])
            text = self.prompts.text_of(tokens_of(worker.generate(Request(prompt, 12))))
            self.run.warm_up_replies[spec.name] = text
            log.info("%s is ready, and says %r", spec.name, text)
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
