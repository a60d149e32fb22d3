"""What the figures were measured on."""

import platform
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import psutil

import kvcopy

# isort: split
import numpy as np
import openvino as ov
from numpy._core._multiarray_umath import __cpu_features__

ISAS = ("AVX2", "AVX2_VNNI")
_PACKAGES = ("openvino", "openvino-genai", "llama-cpp-python", "optimum-intel", "transformers")
_READ_BYTES = 1 << 30  # far more than any cache


def describe() -> dict[str, Any]:
    versions = {}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return {
        "cpu": ov.Core().get_property("CPU", "FULL_DEVICE_NAME").strip(),
        "system": platform.system(),
        "kvcopy": kvcopy.backend(),
        "versions": versions,
    }


def has_isa(isa: str) -> bool:
    if isa == "AVX2":
        return __cpu_features__.get("AVX2", False)
    # numpy does not report AVX-VNNI, and AVX-512's VNNI is another set.
    with suppress(OSError):
        return "avx_vnni" in Path("/proc/cpuinfo").read_text(encoding="utf-8").split()
    return False


def processors() -> list[int]:
    """Those that this process may use, or none where it cannot be held to any, as on macOS."""
    return psutil.Process().cpu_affinity() if hasattr(psutil.Process, "cpu_affinity") else []


def thread_count() -> int:
    """As many as OpenVINO takes by default, so that llama.cpp can be given the same."""
    value = ov.opset13.parameter([1], np.float32)
    compiled = ov.Core().compile_model(ov.Model(ov.opset13.relu(value), [value]), "CPU")
    threads = compiled.get_property("INFERENCE_NUM_THREADS")
    return min(threads, len(processors()) or threads)


def memory_gb_per_second(threads: int) -> float:
    """The best rate at which that many threads read memory."""
    parts = [np.ones(_READ_BYTES // threads // 4, np.int32) for _ in range(threads)]
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(7):
            began = time.perf_counter()
            list(pool.map(np.max, parts))
            seconds.append(time.perf_counter() - began)
    return _READ_BYTES / min(seconds) / 1e9
