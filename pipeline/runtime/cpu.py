"""The CPU's profile."""

import platform

from pipeline.graph.spec import Geometry, GraphForm
from pipeline.runtime.profile import Profile, Properties, Rows

_INTEGER_ROWS = Rows(plain=1, decode=1, prefill=6, overhead=3.5, bulk=64, lone_decode=3)
# The floating-point kernels are efficient up to 4 rows. Above 80 they add up in another order.
_FLOAT_ROWS = Rows(plain=1, decode=1, prefill=4, overhead=1.5, bulk=64, lone_decode=3)
# With int4 weights they do so for a single row too.
_INT4_ROWS = Rows(plain=2, decode=2, prefill=4, overhead=1.5, bulk=64, lone_decode=3)


def cpu_profile(overrides: Properties) -> Profile:
    properties = {
        # bf16, the plugin's choice on some servers, would round the integer sums.
        "INFERENCE_PRECISION_HINT": "f32",
        **overrides,
    }
    in_f32 = "f32" in str(properties["INFERENCE_PRECISION_HINT"]).replace("float", "f")
    return Profile(
        device="CPU",
        label="CPU",
        form=GraphForm(
            scatter=True,
            transposed_keys=True,
            transposed_values=False,
            integer_projections=in_f32 and platform.machine().lower() in ("x86_64", "amd64"),
            half_precision=False,
            masked_score=-1e30,
        ),
        int4_groups=(128, 64, 32),
        rows=_rows,
        # Just above powers of two, whose strides would map a key to one line of the CPU's cache.
        windows=tuple(2**power + 64 for power in range(9, 16)),
        shares_weights=False,
        properties=lambda role, geometry: properties,
        blob_properties=lambda weights, batch: {
            "CACHE_MODE": "OPTIMIZE_SIZE",
            "ENABLE_WEIGHTLESS": True,
            "WEIGHTS_PATH": str(weights),
        },
    )


def _rows(geometry: Geometry) -> Rows:
    if geometry.integer_projections:
        return _INTEGER_ROWS
    return _FLOAT_ROWS if set(geometry.weight_formats) <= {"fp16", "fp32"} else _INT4_ROWS
