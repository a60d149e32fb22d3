"""The CPU's profile. It follows from what the plugin does on this CPU, not from a table."""

import hashlib
import os
import platform
from dataclasses import replace

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.config import Properties
from pipeline.core import CORE
from pipeline.device.executor import explaining
from pipeline.device.memory import mapped_zeros
from pipeline.device.profile import Profile, Rows
from pipeline.graph.integer import SYMMETRIC_INT8
from pipeline.graph.spec import Geometry, GraphForm
from pipeline.ir.nodes import floats
from pipeline.ir.weights import WeightFormat, decompressed
from pipeline.sources.gguf.names import LAYERS_PER_CHANNEL

_ACTIVATION_GROUP = "DYNAMIC_QUANTIZATION_GROUP_SIZE"
_ISA_VARIABLES = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "OV_CPU_MAX_ISA")
_TRIAL_FORMATS = [
    WeightFormat(dtype, True, symmetric)
    for dtype in ("int8", "int4")
    for symmetric in (True, False)
]
_VNNI_ROWS = Rows(
    decode=1, prefill=(32, 128), balance=9, drafting_prefill=(4, 8, 16, 128), head=(1, 4, 8)
)
# A graph of 2 rows would gain a reply 6% at most, and one of 8 a batch 13%. But each slows the
# start by a quarter and takes 60 MB.
_INT8_ROWS = Rows(decode=1, prefill=(32,), balance=3, drafting_prefill=(4, 32), head=(1, 2, 4))
# The floating-point kernel for one row adds up in its own order, so no wider head could agree.
_OTHER_ROWS = replace(_INT8_ROWS, head=(2, 4))


def cpu_profile(overrides: Properties, *, beside_npu: bool = False) -> Profile:
    """With ``beside_npu`` the cache has the NPU's tensors, and results are not batch-invariant."""
    defaults = {
        # bf16, the plugin's choice on some servers, would round the integer sums.
        "INFERENCE_PRECISION_HINT": "f32",
        # Models call each other, and each would move the threads to its own choice of cores.
        "ENABLE_CPU_PINNING": False,
        # Activations that share a scale. More are faster, but less accurate than optimum-intel.
        _ACTIVATION_GROUP: 32,
    }
    usual = {**defaults, **overrides}
    in_f32 = "f32" in str(usual["INFERENCE_PRECISION_HINT"]).replace("float", "f")
    with explaining("The CPU cannot compile with these settings"):
        trial = CORE.compile_model(_trial_model(), "CPU", usual)
    # VNNI kernels round activations to 8 bits, so 0.001 beside 1 becomes 0. In floating point, the
    # 32 small inputs sum to 0.032.
    products = trial(np.resize(np.array([1, 0.001], np.float32), (1, 64))).to_tuple()
    vnni = tuple(f for f, y in zip(_TRIAL_FORMATS, products, strict=True) if y[0, 0] < 0.016)
    on_x86 = platform.machine().lower() in ("x86_64", "amd64")
    form = GraphForm(
        call_out=True,
        transposed_values=True,
        half_precision=False,
        masked_score=-1e30,
        vnni_formats=vnni,
        integer_projections=in_f32 and on_x86,
        plain_values=beside_npu,
    )

    def rows(geometry: Geometry) -> Rows:
        formats = geometry.weight_formats
        kinds = {SYMMETRIC_INT8 if each.dtype == "int8" else each for each in formats}
        found = _INT8_ROWS if kinds == {SYMMETRIC_INT8} else _OTHER_ROWS
        return _VNNI_ROWS if all(map(form.has_vnni, kinds)) else found

    return Profile(
        device="CPU",
        label="CPU",
        form=form,
        int4_groups=(128, 64, 32),
        rows=rows,
        windows=tuple(2**power for power in range(9, 16)),
        properties=lambda role, geometry: usual,
        allocate=mapped_zeros,
        batch_invariant=not beside_npu,
        # Without VNNI, grouped weights run at half the speed, so they are requantised per channel.
        # With it, activations are rounded too, and requantising would add too much error.
        gguf_weights=None if form.has_vnni(SYMMETRIC_INT8) else LAYERS_PER_CHANNEL,
        target=(
            CORE.get_property("CPU", "FULL_DEVICE_NAME"),
            *CORE.get_property("CPU", "OPTIMIZATION_CAPABILITIES"),
            str(trial.get_property("INFERENCE_NUM_THREADS")),
            *(os.environ.get(name, "") for name in _ISA_VARIABLES),
            hashlib.sha256(np.array(products).tobytes()).hexdigest(),
        ),
    )


def _trial_model() -> ov.Model:
    """Sums every second input, with weights in each of ``_TRIAL_FORMATS``."""
    row, products = ops.parameter([1, 64], np.float32), []
    ones, channels = np.resize([0, 1], (64, 64)), np.arange(64).reshape(64, 1)
    for kind in _TRIAL_FORMATS:
        element = getattr(ov.Type, ("i" if kind.symmetric else "u") + kind.dtype[-1])
        zeros = 0 * channels if kind.symmetric else channels % 8
        stored, zero_point = (
            ov.op.Constant(element, ov.Shape(values.shape), values.ravel().tolist())
            for values in (ones + zeros, zeros)
        )
        weights = decompressed(
            stored, floats(1 + channels / 64), None if kind.symmetric else zero_point
        )
        products.append(ops.matmul(row, weights, False, True))
    return ov.Model(products, [row])
