"""The NPU's profile. It follows what OpenVINO's own LLM pipeline asks of the plugin (NPUW)."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import openvino as ov

from pipeline.config import Properties
from pipeline.core import CORE
from pipeline.device.memory import mapped_zeros
from pipeline.device.profile import Profile, Role, Rows
from pipeline.graph.spec import Geometry, GraphForm
from pipeline.ir.weights import WeightFormat

# Decoding is bound by reading the weights, so a few more rows should cost little.
_ROWS = Rows(decode=1, prefill=(128, 1024), balance=64, drafting_decode=8)
_WINDOWS = (1024, 2048, 4096, 8192, 16384)
_WEIGHT_FORMATS = (
    WeightFormat("int4", quantised=True, group=128),
    WeightFormat("int4", quantised=True),
    WeightFormat("int8", quantised=True),
    WeightFormat("fp16"),
    WeightFormat("fp32"),
)
_NF4, _WITHOUT_NF4 = WeightFormat("nf4", quantised=True), ("3700", "3720")
_HIGHER_PRECISION = "compute-layers-with-higher-precision=Sqrt,Power,ReduceMean,Add_RMSNorm"
_PLATFORM_PARAMETERS = {
    "4000": " optimization-level=3",
    "6010": " performance-hint-override=latency",
}
_ALL_TILES = ("4000", "5010", "5020")
_COMPILER_DEQUANTISES = "NPU_COMPILER_DYNAMIC_QUANTIZATION"
_GATED_MATMUL_SINCE = 7 << 16 | 28  # compiler 7.28


@dataclass(frozen=True)
class Npu:
    """What the driver reports. The defaults stand for no device, and a current compiler."""

    name: str = ""
    platform: str = ""
    driver: str = ""
    compiler: int = 0
    tiles: int = 0
    compiler_dequantises: bool = True


def find_npu() -> Npu | None:
    """Loads only the NPU plugin: ``core.available_devices`` would start the GPU's too."""
    ask = partial(CORE.get_property, "NPU")
    try:
        if not ask("AVAILABLE_DEVICES"):
            return None
        return Npu(
            name=ask("FULL_DEVICE_NAME"),
            platform=str(ask("DEVICE_ARCHITECTURE")),
            driver=str(ask("NPU_DRIVER_VERSION")),
            compiler=int(ask("NPU_COMPILER_VERSION")),
            tiles=int(ask("NPU_MAX_TILES")),
            compiler_dequantises=_COMPILER_DEQUANTISES in ask("SUPPORTED_PROPERTIES"),
        )
    except RuntimeError:  # a build without the plugin, or a driver too old to answer
        return None


def runs_on(properties: Properties) -> list[str]:
    """The devices that NPUW may give the model's parts to."""
    return [name.strip() for name in str(properties.get("NPUW_DEVICES", "NPU")).split(",")]


def npu_profile(npu: Npu, overrides: Properties) -> Profile:
    """It holds no lambda, so that it can be sent to a child process."""
    overrides = {name: as_text(value) for name, value in overrides.items()}
    devices = runs_on(overrides)
    return Profile(
        device="NPU",
        label="NPU" if devices == ["NPU"] else f"{' or '.join(devices)} (through the NPU plugin)",
        form=GraphForm(
            call_out=False,
            transposed_values=True,
            half_precision=True,
            masked_score=-(2.0**15),  # half of fp16's range, so that adding a score stays finite
        ),
        int4_groups=(128,),
        rows=partial(_rows, npu),
        windows=_WINDOWS,
        properties=partial(_overridden, npu, overrides),
        allocate=_device_zeros if "NPU" in devices else mapped_zeros,
        weight_formats=_WEIGHT_FORMATS + (() if npu.platform in _WITHOUT_NF4 else (_NF4,)),
        gguf_weights="int8",
        target=(npu.platform, npu.driver, str(npu.compiler)),
        helpers={"CPU": {"INFERENCE_PRECISION_HINT": "f32"}} if "CPU" in devices else {},
    )


def _rows(npu: Npu, geometry: Geometry) -> Rows:
    # NPUW's own rewrite of grouped weights is made for one row, and has crashed on more.
    if _is_grouped(geometry) and not npu.compiler_dequantises:
        return replace(_ROWS, drafting_decode=None)
    return _ROWS


def _is_grouped(geometry: Geometry) -> bool:
    return any(format_.group for format_ in geometry.weight_formats)


def _overridden(npu: Npu, overrides: Properties, role: Role, geometry: Geometry) -> Properties:
    return {**_properties(npu, role, geometry), **overrides}


def _properties(npu: Npu, role: Role, geometry: Geometry) -> dict[str, str]:
    properties = {
        "NPU_USE_NPUW": "YES",
        "NPUW_DEVICES": "NPU",  # by default, whatever fails to compile silently goes to the CPU
        "NPUW_FALLBACK_EXEC": "NO",  # and so does whatever fails to run
        "NPUW_FOLD": "YES",
        "NPUW_FUNCALL_FOR_ALL": "YES",
        "NPUW_MM_GATED": as_text(npu.compiler >= _GATED_MATMUL_SINCE),
        "NPU_COMPILATION_MODE_PARAMS": _HIGHER_PRECISION
        + _PLATFORM_PARAMETERS.get(npu.platform, ""),
    }
    if npu.platform in _ALL_TILES:
        properties["NPU_TILES"] = str(npu.tiles)

    if npu.compiler_dequantises:
        properties |= {_COMPILER_DEQUANTISES: "YES", "NPUW_DQ": "YES", "NPUW_DQ_FULL": "NO"}
    else:
        properties |= {"NPUW_DCOFF_TYPE": "f16", "NPUW_DCOFF_SCALE": "YES"}
        if role == "prefill" and _is_grouped(geometry):
            properties["NPUW_PMM"] = "NO"
        elif role != "head":
            properties["NPUW_DQ"] = "YES"

    if role == "head":
        return properties | {"NPUW_ONLINE_PIPELINE": "NONE"}
    if role == "decode":
        properties["NPUW_UNFOLD_IREQS"] = "YES"
    return properties | {"NPUW_FUNCALL_ASYNC": "YES"}


def _device_zeros(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """NPUW uses an input in place only if the driver allocated it, however it is aligned."""
    context = CORE.get_default_context("NPU")
    array = context.create_host_tensor(ov.Type(np.dtype(dtype)), ov.Shape(shape)).data
    array.fill(0)
    return array


def as_text(value: Any) -> str:
    """NPUW reads its options as text, and text is what can be sent to another process."""
    if isinstance(value, bool):
        return "YES" if value else "NO"
    if isinstance(value, ov.Type):
        return value.get_type_name()
    return str(getattr(value, "name", value))  # OpenVINO's enumerations have a name
