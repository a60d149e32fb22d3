"""Chooses a device, and sets a model up on it."""

import logging
import traceback
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import openvino as ov
import openvino.opset13 as ops

from pipeline.config import Config, Properties
from pipeline.device.call_out import cpu_executor, retrofit_for
from pipeline.device.cpu import cpu_profile
from pipeline.device.executor import Executor
from pipeline.device.ladder import Ladder, Progress
from pipeline.device.npu import Npu, as_text, find_npu, npu_profile, runs_on
from pipeline.device.profile import Profile
from pipeline.device.routing import NpuFirst, NpuPrefill, Router
from pipeline.errors import DeviceUnavailable, InvalidInput, UnsupportedModel
from pipeline.graph.static import Graphs
from pipeline.ir.mapped import MappedFile
from pipeline.sources import ModelFiles
from pipeline.store import Store

log = logging.getLogger(__name__)

NO_NPU = "No NPU was found."


@dataclass(frozen=True)
class Opened:
    files: ModelFiles
    router: Router
    reason: str | None = None  # why "auto" is on the CPU

    @property
    def progress(self) -> Progress:
        if ladder := self.router.ladder:
            return ladder.progress
        return Progress(failure=None if self.reason == NO_NPU else self.reason)


def open_model(config: Config, store: Store) -> Opened:
    properties = config.properties or {}

    def on_cpu(reason: str | None, files: ModelFiles | None = None) -> Opened:
        own = without_npu(properties) if reason else properties
        _check_properties("CPU", own)
        profile = cpu_profile(own)
        files = files or profile.obtain(config.model, config.weights, store)
        _check_supported(files, profile, config, store)
        executor = cpu_executor(config, store, files, profile)
        if reason:
            log.info("%s Using the CPU.", reason.rstrip(".") + ".")
        return Opened(files, Router(executor), reason)

    if config.device == "CPU":
        return on_cpu(None)
    for_npu = properties
    if config.device == "NPU+CPU" and "NPU" in runs_on(properties):
        for_npu = {
            n: v
            for n, v in properties.items()
            if not _accepts("CPU", n, v) or _accepts("NPU", n, v)
        }
    if (profile := find_npu_profile(for_npu)) is None:
        if config.device != "auto":
            raise DeviceUnavailable(f"{NO_NPU} For the likely cause: static-llm doctor")
        return on_cpu(NO_NPU)
    files = profile.obtain(config.model, config.weights, store)
    try:
        return Opened(files, _with_npu(config, store, files, profile))
    except (DeviceUnavailable, UnsupportedModel) as error:
        if config.device != "auto":
            if isinstance(error, UnsupportedModel):
                _check_supported(files, cpu_profile({}), config, store)
            raise
        reason = str(error)
    return on_cpu(reason, files)  # whatever was exported for the NPU runs on the CPU too


def _with_npu(config: Config, store: Store, files: ModelFiles, npu: Profile) -> Router:
    own = {n: v for n, v in without_npu(config.properties or {}).items() if _accepts("CPU", n, v)}
    retrofit = None
    if config.retrieval is not None:
        form = cpu_profile({}, beside_npu=True).form
        graphs = Graphs.of(files, form, config.kv, store, config.extend_context)
        retrofit = retrofit_for(config, files, graphs, MappedFile(files.weights))
    ladder = Ladder(config, store, files, npu, retrofit)

    def cpu(**settings: Any) -> Executor:
        profile = cpu_profile(own, beside_npu=True)
        return cpu_executor(replace(config, prefill_rows=None, **settings), store, files, profile)

    if config.device != "NPU+CPU":
        max_context = ladder.executor.shapes.max_context
        return NpuFirst(ladder, partial(cpu, max_context=max_context, decode_rows=None))
    try:
        return NpuPrefill(ladder, cpu())
    except BaseException:
        ladder.close()
        raise


def _check_supported(files: ModelFiles, cpu: Profile, config: Config, store: Store) -> None:
    """A new export that not even the CPU can run is of no use, and is removed."""
    if files.just_exported:
        try:
            Graphs.of(files, cpu.form, config.kv, store)
        except UnsupportedModel as error:
            traceback.clear_frames(error.__traceback__)  # Windows keeps a file that is mapped
            store.remove(files.folder)
            raise


def find_npu_profile(properties: Properties) -> Profile | None:
    if "NPU" in runs_on(properties):
        if (npu := find_npu()) is None:
            return None
        _check_properties("NPU", properties)
    else:  # NPUW hands every part to another plugin, and NPU_* options have nothing to act on
        npu = Npu()
        _check_properties("NPU", {n: v for n, v in properties.items() if n.startswith("NPUW_")})
        _check_properties("CPU", without_npu(properties))
    return npu_profile(npu, properties)


def without_npu(properties: Properties) -> Properties:
    return {name: value for name, value in properties.items() if not name.startswith("NPU")}


def _check_properties(device: str, properties: Properties) -> None:
    """A plugin would refuse a wrong one only when it compiles, and NPUW ignores some."""
    for name, value in properties.items():
        if not _accepts(device, name, value):
            raise InvalidInput(
                f"OpenVINO's {device} plugin does not accept the property {name}={value!r}. "
                "Check its name and its value, and that it is meant for this device."
            )


def _accepts(device: str, name: str, value: object) -> bool:
    try:
        _try_property(device, name, value)
    except RuntimeError, TypeError:
        return False
    return True


def _try_property(device: str, name: str, value: object) -> None:
    core = ov.Core()  # a temporary one, so that the shared core's properties stay as they are
    if device == "NPU" and name.startswith("NPUW_"):  # only a compile reads all of these
        given = ops.parameter([1], ov.Type.f32)
        properties = {name: as_text(value), "NPU_USE_NPUW": "YES", "NPUW_DEVICES": "CPU"}
        core.compile_model(ov.Model([ops.relu(given)], [given]), device, properties)
    else:
        core.get_versions(device)  # loads the plugin; until then, the core takes anything
        core.set_property(device, {name: value})
