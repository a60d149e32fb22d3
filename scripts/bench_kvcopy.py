"""Times kvcopy against Tensor.copy_to and numpy, on the same tensors and in interleaved rounds."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import kvcopy  # before OpenVINO, so that its import sends no usage event
from pipeline.cli import run_command

# isort: split
import numpy as np
import openvino as ov

PREFILL_WINDOW, DECODE_WINDOW = 1024, 1152
SAMPLE_SECONDS = 0.02

Allocate = Callable[[list[int]], ov.Tensor | np.ndarray]


@dataclass(frozen=True)
class Geometry:
    name: str
    tensors: int
    heads: int
    size: int

    def shape(self, tokens: int, axis: int) -> list[int]:
        shape = [1, self.heads, self.size]
        shape.insert(axis, tokens)
        return shape


@dataclass(frozen=True)
class Case:
    count: int
    axis: int


GEOMETRIES = [Geometry("7B class", 64, 8, 128), Geometry("SmolLM2-360M", 64, 5, 64)]
CASES = [Case(1000, 2), Case(1000, 3), Case(1, 2), Case(1, 3)]


def as_tensor(value: ov.Tensor | np.ndarray) -> ov.Tensor:
    return value if isinstance(value, ov.Tensor) else ov.Tensor(value, shared_memory=True)


class Workload:
    """A prefill's hand-over to the decode cache, or the commit of one decoded token."""

    def __init__(self, geometry: Geometry, case: Case, allocate: Allocate) -> None:
        self.axis, self.count = case.axis, case.count
        src_tokens = PREFILL_WINDOW if case.count > 1 else 1
        self.src_start = src_tokens - case.count
        self.dst_start = 0 if case.count > 1 else 1000
        shapes = geometry.shape(src_tokens, case.axis), geometry.shape(DECODE_WINDOW, case.axis)
        pairs = [(allocate(shapes[0]), allocate(shapes[1])) for _ in range(geometry.tensors)]
        self.tensors = [(as_tensor(src), as_tensor(dst)) for src, dst in pairs]
        self.arrays = [(src.data, dst.data) for src, dst in self.tensors]
        rng = np.random.default_rng(0)
        for src, _ in self.arrays:
            src.view(np.uint16)[...] = rng.integers(1, 0x7C00, src.shape, np.uint16)
        self.plan = kvcopy.Plan(pairs, axis=case.axis)
        self.bytes = case.count * geometry.tensors * geometry.heads * geometry.size * 2
        self.methods = {"kvcopy": self.kvcopy, "copy_to": self.copy_to, "numpy": self.numpy}

    def kvcopy(self) -> None:
        self.plan.run(src_start=self.src_start, dst_start=self.dst_start, count=self.count)

    def copy_to(self) -> None:
        reads = self._corners(self.arrays[0][0], self.src_start)
        writes = self._corners(self.arrays[0][1], self.dst_start)
        for src, dst in self.tensors:
            ov.Tensor(src, *reads).copy_to(ov.Tensor(dst, *writes))

    def numpy(self) -> None:
        reads, writes = self._index(self.src_start), self._index(self.dst_start)
        for src, dst in self.arrays:
            dst[writes] = src[reads]

    def verify(self) -> None:
        reads, writes = self._index(self.src_start), self._index(self.dst_start)
        for name, method in self.methods.items():
            for _, dst in self.arrays:
                dst.view(np.uint16).fill(0)
            method()
            for src, dst in self.arrays:
                if not np.array_equal(dst.view(np.uint16)[writes], src.view(np.uint16)[reads]):
                    sys.exit(f"{name} copied the wrong bytes.")

    def _index(self, start: int) -> tuple[slice, ...]:
        return (slice(None),) * self.axis + (slice(start, start + self.count),)

    def _corners(self, array: np.ndarray, start: int) -> tuple[list[int], list[int]]:
        begin, end = [0] * array.ndim, list(array.shape)
        begin[self.axis], end[self.axis] = start, start + self.count
        return begin, end


def milliseconds_per_call(method: Callable[[], None]) -> float:
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < SAMPLE_SECONDS or not calls:
        method()
        calls += 1
    return elapsed / calls * 1000


def measure(geometry: Geometry, case: Case, allocate: Allocate, rounds: int) -> dict[str, Any]:
    workload = Workload(geometry, case, allocate)
    workload.verify()
    samples: dict[str, list[float]] = {name: [] for name in workload.methods}
    for _ in range(rounds):
        for name, method in workload.methods.items():
            samples[name].append(milliseconds_per_call(method))
    medians = {name: statistics.median(times) for name, times in samples.items()}
    return {
        "geometry": geometry.name,
        "tokens": case.count,
        "axis": case.axis,
        "path": workload.plan.path,
        "gb_per_second": workload.bytes / medians["kvcopy"] / 1e6,
        "samples_ms": samples,
        "median_ms": medians,
        "ratios": {name: medians[name] / medians["kvcopy"] for name in ("copy_to", "numpy")},
    }


def report(result: dict[str, Any]) -> None:
    where = "last" if result["axis"] == 3 else "second to last"
    print(f"  {result['tokens']:,} token(s), token axis {where}")
    for name, times in result["samples_ms"].items():
        timing = f"{result['median_ms'][name]:.4f} ms ({min(times):.4f} to {max(times):.4f})"
        if name == "kvcopy":
            note = f"{result['path']}, {result['gb_per_second']:.1f} GB/s"
        else:
            note = f"{result['ratios'][name]:.1f}x"
        print(f"    {name:8}{timing:42}{note}", flush=True)


def allocator(device: str, arrays: bool) -> Allocate:
    if arrays:
        return lambda shape: np.empty(shape, np.float16)
    if device == "CPU":
        return lambda shape: ov.Tensor(ov.Type.f16, shape)
    core = ov.Core()
    if not any(name.startswith("NPU") for name in core.available_devices):
        sys.exit("No NPU was found. To see why, run: python -m pipeline.doctor")
    context = core.get_default_context("NPU")
    return lambda shape: context.create_host_tensor(ov.Type.f16, ov.Shape(shape))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=["CPU", "NPU"], default="CPU", help="whose host memory to allocate"
    )
    parser.add_argument(
        "--arrays", action="store_true", help="use numpy's memory, which a plan need not watch"
    )
    parser.add_argument("--rounds", type=int, default=9, help="samples of each method")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.arrays and args.device != "CPU":
        parser.error("--arrays needs --device CPU")

    allocate = allocator(args.device, args.arrays)
    memory = "numpy arrays" if args.arrays else f"{args.device} tensors"
    print(f"OpenVINO {ov.__version__}, {memory}; median (least to most)")
    results = []
    for geometry in GEOMETRIES:
        print(f"{geometry.name}: {geometry.tensors} fp16 tensors, {geometry.heads}x{geometry.size}")
        for case in CASES:
            results.append(measure(geometry, case, allocate, args.rounds))
            report(results[-1])
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    run_command(main)
