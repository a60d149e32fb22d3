"""What the NPU's plugin has made of a model: the parts that it has handed to the CPU to compile."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from pipeline.core import CORE

_CPU_BLOB = b"RR_UPCVO"  # how it begins, after the cache's own header


@dataclass(frozen=True)
class CompiledPart:
    inputs: list[tuple[str, tuple[int, ...]]]  # each one's type and shape
    operations: list[tuple[str, tuple[int, ...]]]  # each one's kind, and its result's shape

    def shapes_of(self, kind):
        return [shape for each, shape in self.operations if each == kind]


def parts_of(compile_with):
    """``compile_with`` takes properties for the plugin."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        compile_with({"NPUW_CACHE_DIR": folder})
        blobs = [file.read_bytes() for file in Path(folder).glob("*.blob")]
    parts = []
    for blob in blobs:
        model = CORE.import_model(blob[blob.index(_CPU_BLOB) :], "CPU")
        kinds = (
            (n.rt_info["layerType"].astype(str), n)
            for n in model.get_runtime_model().get_ordered_ops()
        )
        parts.append(
            CompiledPart(
                [(port.element_type.get_type_name(), tuple(port.shape)) for port in model.inputs],
                [
                    (k, tuple(n.output(0).shape))
                    for k, n in kinds
                    if k not in ("Input", "Const", "Output")
                ],
            )
        )
    return parts
