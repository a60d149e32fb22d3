"""Readies a device that is slow to compile for and that must be checked, before the first reply."""

import json
import logging
from dataclasses import asdict, replace
from pathlib import Path

from pipeline.config import Config
from pipeline.device.call_out import cpu_executor
from pipeline.device.compiler import Compiler, DamagedBlob
from pipeline.device.cpu import cpu_profile
from pipeline.device.executor import Executor
from pipeline.device.inline import InlineExecutor
from pipeline.device.memory import Memory
from pipeline.device.profile import Profile
from pipeline.device.self_check import LOGIT_TOLERANCE, ROW_TOLERANCE, Verdict, self_check
from pipeline.device.shapes import Shapes, choose_shapes
from pipeline.errors import DeviceUnavailable
from pipeline.graph.static import Graphs, cause_of
from pipeline.sources import ModelFiles
from pipeline.sources.hub import is_hub_id
from pipeline.store import Store

log = logging.getLogger(__name__)

_TRY_AGAIN = "To try again, run static-llm doctor with the same options."
_CPU_PREFILL_ROWS = 32


def bring_up(
    config: Config, store: Store, files: ModelFiles, profile: Profile
) -> tuple[Executor, Verdict | None]:
    """Returns an executor with every shape in memory, or raises ``DeviceUnavailable``."""
    graphs = Graphs.of(files, profile.form, config.kv, store, config.extend_context)
    _check_weights(files, graphs, profile)
    # What is free now changes from run to run, and other shapes would mean another compile.
    total = Memory.now().total
    shapes = choose_shapes(graphs, profile, config, Memory(total, available=total // 2))
    try:
        return _Attempt(config, store, files, graphs, profile, shapes).run()
    except DamagedBlob as error:
        log.info("%s", error)
        return _Attempt(config, store, files, graphs, profile, shapes).run()


def _check_weights(files: ModelFiles, graphs: Graphs, profile: Profile) -> None:
    found, allowed = graphs.geometry.weight_formats, profile.weight_formats
    if allowed is None or (len(found) == 1 and found[0] in allowed):
        return
    origin = str(files.config.get("_name_or_path"))
    formats = " mixed with ".join(map(str, found))
    weights = "int4" if found[0].dtype == "int4" else "int8"
    raise DeviceUnavailable(
        f"The weights of {files.name} are {formats}, and the {profile.device} "
        "needs one symmetric format: int4 in groups of 128, or int4 or int8 per channel. Export "
        "the original checkpoint, and use it as the model from then on: static-llm doctor "
        f"--compile --device {profile.device} --weights {weights} "
        f"--model {origin if '/' in origin and is_hub_id(origin) else 'CHECKPOINT'}"
    )


class _Attempt:
    def __init__(
        self,
        config: Config,
        store: Store,
        files: ModelFiles,
        graphs: Graphs,
        profile: Profile,
        shapes: Shapes,
    ) -> None:
        self._config, self._files, self._store = config, files, store
        self._graphs, self._profile, self._shapes = graphs, profile, shapes
        self._compiler = Compiler(files.name, graphs, profile, store, shapes)

    def run(self) -> tuple[Executor, Verdict | None]:
        blobs = self._compile()
        try:
            verdict = self._verdict(blobs) if self._config.self_check else None
            executor = self._executor()
            executor.load()
        except RuntimeError as error:
            raise DeviceUnavailable(
                f"The {self._profile.label} cannot run {self._files.name}: {cause_of(error)}"
            ) from error
        return executor, verdict

    def _executor(self) -> Executor:
        return InlineExecutor(self._graphs, self._profile, self._shapes, self._compiler.load)

    def _compile(self) -> list[Path]:
        """A failure is kept, or "auto" would spend minutes on it at every start."""
        key, config = ["compile", self._compiler.key], self._config
        if failure := self._store.recall("verdicts", key):
            if config.device == "auto" and config.self_check != "again":
                raise DeviceUnavailable(f"{failure.decode().rstrip('.')}. {_TRY_AGAIN}")
            self._store.forget("verdicts", key)
        try:
            return self._compiler.compile()
        except DeviceUnavailable as error:
            label = f"{self._compiler.label}: failed to compile"
            self._store.remember("verdicts", key, str(error).encode, label=label)
            raise

    def _verdict(self, blobs: list[Path]) -> Verdict:
        def check() -> bytes:
            log.info("Checking the %s against the CPU (once)...", self._profile.label)
            vocabulary = self._files.text_config["vocab_size"]
            verdict = self_check(self._shapes, vocabulary, self._reference, self._executor)
            return json.dumps(asdict(verdict)).encode()

        hashes = [self._store.content_hash(blob) for blob in blobs]
        key = [self._compiler.key, hashes, self._shapes.max_context, LOGIT_TOLERANCE, ROW_TOLERANCE]
        if self._config.self_check == "again":
            self._store.forget("verdicts", key)
        label = f"{self._compiler.label}: self-check"
        verdict = Verdict(**json.loads(self._store.remember("verdicts", key, check, label=label)))
        if verdict.failure:
            raise DeviceUnavailable(
                f"The {self._profile.label} failed its self-check with {self._files.name}: "
                f"{verdict.failure}. Update the driver, or lower max_context. {_TRY_AGAIN}"
            )
        return verdict

    def _reference(self) -> Executor:
        config = replace(
            self._config,
            max_context=self._shapes.max_context,
            prefill_rows=_CPU_PREFILL_ROWS,
            decode_rows=None,
        )
        profile = cpu_profile({"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0})
        return cpu_executor(config, self._store, self._files, profile)
