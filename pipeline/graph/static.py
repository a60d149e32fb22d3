"""Rewritten graphs on disk, and fixing their dimensions for one compiled model."""

import json
import logging
from dataclasses import asdict, dataclass
from pathlib import Path

import openvino as ov

from pipeline.errors import ModelUnavailable, UnsupportedModel
from pipeline.graph.rewrite import rewrite
from pipeline.graph.spec import (
    HIDDEN,
    LENGTH,
    POSITIONS,
    TOKENS,
    CacheTensor,
    CacheType,
    Geometry,
    GraphForm,
    mask_name,
)
from pipeline.sources import ModelFiles
from pipeline.store import Store, digest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Shape:
    """One compiled model: the body for a window, or the output head if there is no window."""

    rows: int
    window: int | None = None

    @property
    def part(self) -> str:
        return "head" if self.window is None else "body"

    def __str__(self) -> str:
        if self.window is None:
            return "the output head"
        return f"{self.rows}-token calls with a window of {self.window:,}"


@dataclass(frozen=True)
class Graphs:
    folder: Path
    form: GraphForm
    kv: CacheType
    geometry: Geometry

    @classmethod
    def of(cls, files: ModelFiles, form: GraphForm, kv: CacheType, store: Store) -> "Graphs":
        """Rewrites the model the first time, and reads only the geometry from then on."""

        def build(folder: Path) -> None:
            log.info("Rewriting %s for fixed shapes...", files.name)
            _write(folder, files, form, kv)

        code = [file.read_text("utf-8") for file in sorted(Path(__file__).parent.glob("*.py"))]
        key = [files.fingerprint, files.config, asdict(form), kv, ov.get_version(), digest(code)]
        folder = store.fetch("graphs", key, build, label=files.name)
        geometry = Geometry.from_json(json.loads((folder / "geometry.json").read_bytes()))
        return cls(folder, form, kv, geometry)

    @property
    def cache_tensors(self) -> list[CacheTensor]:
        return self.geometry.cache_tensors(self.form, self.kv)

    def weights(self, shape: Shape) -> Path:
        return self.folder / f"{shape.part}.bin"

    def pinned(self, core: ov.Core, shape: Shape) -> ov.Model:
        return self.pin(self.read(core, shape.part), shape)

    def read(self, core: ov.Core, part: str) -> ov.Model:
        return core.read_model(self.folder / f"{part}.xml")

    def pin(self, model: ov.Model, shape: Shape) -> ov.Model:
        rows, window = shape.rows, shape.window
        if window is None:
            model.reshape({HIDDEN: [1, rows, self.geometry.hidden_size]})
        else:
            slots = window if self.form.scatter else window + rows
            sizes = {TOKENS: [rows], POSITIONS: [rows], LENGTH: [1]}
            sizes |= {
                mask_name(size): [1, 1, rows, slots] for size in self.geometry.sliding_windows
            }
            sizes |= {
                name: list(tensor.input_shape(window))
                for tensor in self.cache_tensors
                for name in tensor.input_names
            }
            sizes |= {wave.name: [1, rows, len(wave.frequencies)] for wave in self.geometry.waves}
            model.reshape({port.any_name: sizes[port.any_name] for port in model.inputs})
        return model


def _write(folder: Path, files: ModelFiles, form: GraphForm, kv: CacheType) -> None:
    try:
        model = ov.Core().read_model(files.graph, files.weights)
    except RuntimeError as error:
        raise ModelUnavailable(
            f"{files.graph} is not a whole OpenVINO IR ({cause_of(error)}). Get the model again."
        ) from error
    try:
        rewritten = rewrite(model, files.text_config, form, kv)
        graphs = Graphs(folder, form, kv, rewritten.geometry)
        _check_fixed(graphs.pin(rewritten.body.clone(), Shape(rows=3, window=64)))
    except RuntimeError as error:
        raise UnsupportedModel(
            f"The model cannot be brought to fixed shapes: {cause_of(error)}"
        ) from error
    ov.save_model(rewritten.body, folder / "body.xml", compress_to_fp16=False)
    ov.save_model(rewritten.head, folder / "head.xml", compress_to_fp16=False)
    (folder / "geometry.json").write_text(json.dumps(asdict(rewritten.geometry)), "utf-8")


def _check_fixed(model: ov.Model) -> None:
    for node in model.get_ordered_ops():
        if any(output.get_partial_shape().is_dynamic for output in node.outputs()):
            raise UnsupportedModel(
                f"The model leaves a dimension open, at {node.get_type_name()} "
                f"'{node.get_friendly_name()}'."
            )


def cause_of(error: Exception) -> str:
    """OpenVINO's messages list source locations first, and end on the cause."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1]
