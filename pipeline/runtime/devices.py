"""Chooses a device, and sets a model up on it."""

import logging
from dataclasses import dataclass

import openvino as ov
import openvino.opset13 as ops

from pipeline.errors import DeviceUnavailable, InvalidInput, UnsupportedModel
from pipeline.runtime.bring_up import bring_up
from pipeline.runtime.cpu import cpu_profile
from pipeline.runtime.npu import Npu, as_text, find_npu, npu_profile, runs_on
from pipeline.runtime.profile import Profile, Properties
from pipeline.runtime.runner import Runner
from pipeline.runtime.self_check import Verdict
from pipeline.runtime.setup import Setup
from pipeline.sources import ModelFiles

log = logging.getLogger(__name__)

_NO_NPU = "No NPU was found."


@dataclass(frozen=True)
class Opened:
    files: ModelFiles
    runner: Runner
    verdict: Verdict | None = None
    reason: str | None = None  # why "auto" is on the CPU

    @property
    def npu_failed(self) -> bool:
        """Whether "auto" tried an NPU before it chose the CPU."""
        return self.reason not in (None, _NO_NPU)


def open_model(setup: Setup) -> Opened:
    if setup.device == "CPU":
        return _on_cpu(setup, setup.properties)
    profile = _npu_profile(setup)
    if profile is None:
        if setup.device == "NPU":
            raise DeviceUnavailable(f"{_NO_NPU} For the likely cause: python -m pipeline.doctor")
        return _on_cpu(setup, _without_npu(setup.properties), reason=_NO_NPU)
    files = setup.files(profile)
    try:
        return Opened(files, *bring_up(setup, files, profile))
    except (DeviceUnavailable, UnsupportedModel) as error:
        if setup.device == "NPU":
            raise
        reason = str(error)
    # Whatever was exported for the NPU runs on the CPU too.
    return _on_cpu(setup, _without_npu(setup.properties), files, reason)


def _on_cpu(
    setup: Setup, properties: Properties, files: ModelFiles | None = None, reason: str | None = None
) -> Opened:
    _check_properties("CPU", properties)
    profile = cpu_profile(properties)
    files = files or setup.files(profile)
    runner = setup.runner(files, profile)
    if reason:
        log.info("%s Using the CPU.", reason.rstrip(".") + ".")
    return Opened(files, runner, reason=reason)


def _npu_profile(setup: Setup) -> Profile | None:
    properties = setup.properties
    if "NPU" in runs_on(properties):
        if (npu := find_npu(ov.Core())) is None:
            return None
        _check_properties("NPU", properties)
    else:  # NPUW hands every part to another plugin, and NPU_* options have nothing to act on
        npu = Npu()
        _check_properties("NPU", {n: v for n, v in properties.items() if n.startswith("NPUW_")})
        _check_properties("CPU", _without_npu(properties))
    return npu_profile(npu, properties, setup.max_context)


def _without_npu(properties: Properties) -> Properties:
    return {name: value for name, value in properties.items() if not name.startswith("NPU")}


def _check_properties(device: str, properties: Properties) -> None:
    """A plugin would refuse a wrong one only when it compiles, and NPUW drops some unseen."""
    for name, value in properties.items():
        try:
            _try_property(device, name, value)
        except (RuntimeError, TypeError) as error:
            raise InvalidInput(
                f"OpenVINO's {device} plugin does not accept the property {name}={value!r}. "
                "Check its name and its value, and that it is meant for this device."
            ) from error


def _try_property(device: str, name: str, value: object) -> None:
    core = ov.Core()
    if device == "NPU" and name.startswith("NPUW_"):  # only a compile reads all of these
        given = ops.parameter([1], ov.Type.f32)
        properties = {name: as_text(value), "NPU_USE_NPUW": "YES", "NPUW_DEVICES": "CPU"}
        core.compile_model(ov.Model([ops.relu(given)], [given]), device, properties)
    else:
        core.get_versions(device)  # loads the plugin; until then, the core takes anything
        core.set_property(device, {name: value})
