"""The cffi description of the extension. setup.py runs it from the project's root."""

import sys
from pathlib import Path

from cffi import FFI

_WINDOWS = sys.platform == "win32"

builder = FFI()
builder.cdef(Path("kvcopy/kernel.h").read_text(encoding="utf-8"))
builder.set_source(
    "kvcopy._kernel",
    '#include "kernel.h"',
    sources=["kvcopy/kernel.c"],
    depends=["kvcopy/kernel.h", "kvcopy/planes.h"],
    include_dirs=["kvcopy"],
    extra_compile_args=[] if _WINDOWS else ["-O3", "-pthread"],
    extra_link_args=[] if _WINDOWS else ["-pthread"],
    optional=True,  # without a compiler, the package installs and uses Tensor.copy_to
)
