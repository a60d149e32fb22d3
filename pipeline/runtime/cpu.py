"""The CPU's profile."""

import platform

from pipeline.graph.spec import Geometry, GraphForm
from pipeline.runtime.profile import Profile, Properties, Rows

_INTEGER_ROWS = Rows(plain=1, decode=2, draft=8, prefill=32, overhead=2.5)
# The floating-point kernels are efficient up to 4 rows, and again from about 128.
_FLOAT_ROWS = Rows(plain=1, decode=1, draft=4, prefill=128, overhead=1.5)


def cpu_profile(overrides: Properties) -> Profile:
    # bf16, the plugin's choice on some servers, would round the integer sums.
    properties = {"INFERENCE_PRECISION_HINT": "f32", **overrides}
    in_f32 = "f32" in str(properties["INFERENCE_PRECISION_HINT"]).replace("float", "f")
    return Profile(
        device="CPU",
        label="CPU",
        form=GraphForm(
            scatter=True,
            transposed_values=False,
            integer_projections=in_f32 and platform.machine().lower() in ("x86_64", "amd64"),
            half_precision=False,
            masked_score=-1e30,
        ),
        int4_groups=(128, 64, 32),
        rows=_rows,
        windows=(256, 512, 1024, 2048, 4096, 8192, 16384, 32768),
        shares_weights=False,
        properties=lambda role, geometry: properties,
    )


def _rows(geometry: Geometry) -> Rows:
    return _INTEGER_ROWS if geometry.integer_projections else _FLOAT_ROWS
