"""Rewritten graphs on disk, and fixing their dimensions for one compiled model."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import openvino as ov

from pipeline.config import CacheType
from pipeline.core import CORE
from pipeline.errors import ModelUnavailable, StorageError, UnsupportedModel
from pipeline.graph import retro
from pipeline.graph.multimodal import for_text
from pipeline.graph.retro_file import Retrofit
from pipeline.graph.spec import (
    HIDDEN,
    LENGTH,
    POSITIONS,
    TOKENS,
    CacheTensor,
    Geometry,
    GraphForm,
    cache_tensors,
    mask_name,
)
from pipeline.ir.mapped import MappedFile
from pipeline.ir.nodes import check_fixed
from pipeline.sources import ModelFiles
from pipeline.store import Store

log = logging.getLogger(__name__)

HEAD, BODY, TABLES = "head", "body", "tables"


@dataclass(frozen=True)
class Shape:
    """One model with inline attention: the body, or else the output head."""

    rows: int
    slots: int = 0  # that the body attends over: the cached ones, and then its own rows

    @property
    def part(self) -> str:
        return BODY if self.slots else HEAD

    @property
    def past(self) -> int:
        """The slots of the cache that it reads."""
        return self.slots - self.rows

    def __str__(self) -> str:
        if not self.slots:
            return "the output head"
        return f"{self.rows:,}-token calls over {self.slots:,} slots"


@dataclass(frozen=True)
class Graphs:
    """The head, and either a body, or its segments and tables, whose weights stay in the IR."""

    folder: Path
    form: GraphForm
    kv: CacheType
    geometry: Geometry
    segment_inputs: Sequence[Sequence[str]] = ()
    distinct_segments: Sequence[int] = ()  # the others differ from these only in their weights

    @classmethod
    def of(
        cls,
        files: ModelFiles,
        form: GraphForm,
        kv: CacheType,
        store: Store,
        extended: bool = False,
        retrofit: Retrofit | None = None,
    ) -> Graphs:
        """Rewrites the model the first time, and reads only its description from then on.

        A ``retrofit`` is for inline attention only.
        """

        def build(folder: Path) -> None:
            log.info("Preparing %s (once)...", files.name)
            _write(folder, files, form, kv, extended, retrofit)

        # Rewriting for call-outs is quicker than hashing the weights would be.
        identify = store.change_stamp if form.call_out else store.content_hash
        stamps = [
            identify(f) if f.suffix == ".bin" else store.content_hash(f) for f in files.ir_files
        ]
        ir = [*stamps, files.config]
        root = Path(__file__).parents[1]
        code = store.code_hash([*root.glob("graph/*.py"), *root.glob("ir/*.py")])
        key = [ir, asdict(form), kv, extended, ov.get_version(), code]
        key += [store.content_hash(retrofit.file)] if retrofit else []
        folder = store.fetch("graphs", key, build, label=files.name)
        geometry, *segments = json.loads((folder / "description.json").read_bytes())
        return cls(folder, form, kv, Geometry.from_json(geometry), *segments)

    def layer_tensors(self, index: int) -> list[CacheTensor]:
        return cache_tensors(index, self.geometry.layers[index], self.form, self.kv)

    @property
    def cache_tensors(self) -> list[CacheTensor]:
        layers = range(len(self.geometry.layers))
        return [tensor for index in layers for tensor in self.layer_tensors(index)]

    @cached_property
    def layer_bytes(self) -> list[int]:
        """The bytes of one token in each layer's cache."""
        layers = map(self.layer_tensors, range(len(self.geometry.layers)))
        return [sum(tensor.bytes_per_token for tensor in tensors) for tensors in layers]

    def check_present(self) -> None:
        if not self.graph(HEAD).exists():
            raise StorageError(
                f"{self.folder} has been removed from the cache while it was in use. "
                "Start again, and it will be rebuilt."
            )

    def graph(self, part: str) -> Path:
        return self.folder / f"{part}.xml"

    def weights(self, part: str) -> Path:
        return self.folder / f"{part}.bin"

    def constants(self, recurrence: int) -> list[np.ndarray]:
        with np.load(self.folder / f"{recurrence_name(recurrence)}.npz") as arrays:
            return list(arrays.values())

    def pin(self, model: ov.Model, shape: Shape) -> ov.Model:
        """Fixes every dimension of the body or the head, in place."""
        rows, geometry = shape.rows, self.geometry
        if shape.part == HEAD:
            model.reshape({HIDDEN: [1, rows, geometry.hidden_size]})
        else:
            sizes = {TOKENS: [1, rows], POSITIONS: [rows], LENGTH: [1]}
            sizes |= {mask_name(n): [1, 1, rows, shape.slots] for n in geometry.sliding_windows}
            sizes |= {tensor.name: list(tensor.shape(shape.past)) for tensor in self.cache_tensors}
            sizes |= {t.name: [1, rows, len(t.frequencies[0])] for t in geometry.rope_tables}
            if added := geometry.retro:
                slots = retro.inline_chunks(added, rows) * added.slots
                context = [1, added.heads, slots, added.head_size]
                sizes |= dict.fromkeys(retro.context_names(added), context)
                sizes |= {retro.MASK: [1, 1, rows, slots], retro.HAS_NEIGHBOURS: [1, rows, 1]}
            model.reshape({port.any_name: sizes[port.any_name] for port in model.inputs})
        return model


def segment_name(index: int) -> str:
    return f"segment-{index}"


def recurrence_name(index: int) -> str:
    return f"recurrence-{index}"


def _write(
    folder: Path,
    files: ModelFiles,
    form: GraphForm,
    kv: CacheType,
    extended: bool,
    retrofit: Retrofit | None,
) -> None:
    from pipeline.graph.rewrite import rewrite  # which a warm start need not import

    weights = MappedFile(files.weights)
    try:
        model = weights.read_model(files.graph)
        if embeddings := {name: CORE.read_model(graph) for name, graph in files.embeddings.items()}:
            model = for_text(model, embeddings)
    except RuntimeError as error:
        raise ModelUnavailable(
            f"{files.graph} is not a whole OpenVINO IR ({cause_of(error)}). Get the model again."
        ) from error
    try:
        rewritten = rewrite(model, files.text_config, form, kv, extended, retrofit)
        if not form.call_out:
            graphs = Graphs(folder, form, kv, rewritten.geometry)
            check_fixed(graphs.pin(rewritten.body[0].clone(), Shape(rows=3, slots=64)))
    except RuntimeError as error:
        raise UnsupportedModel(
            f"The model cannot be brought to fixed shapes: {cause_of(error)}"
        ) from error
    names = map(segment_name, range(len(rewritten.body))) if form.call_out else [BODY]
    distinct = {_structure(segment): index for index, segment in enumerate(rewritten.body)}
    inputs = [[node.friendly_name for node in part.get_parameters()] for part in rewritten.body]
    parts = dict(zip(names, rewritten.body, strict=True)) | {HEAD: rewritten.head}
    for name, part in (parts | ({TABLES: rewritten.tables} if rewritten.tables else {})).items():
        if form.call_out:
            weights.refer(part)
        ov.save_model(part, folder / f"{name}.xml", compress_to_fp16=False)
    for index, extracted in enumerate(rewritten.recurrences):
        np.savez(folder / f"{recurrence_name(index)}.npz", *extracted.constants)
        ov.save_model(extracted.model, folder / f"{recurrence_name(index)}.xml", False)
    description = [asdict(rewritten.geometry), inputs, list(distinct.values())]
    (folder / "description.json").write_text(json.dumps(description), "utf-8")


def _structure(model: ov.Model) -> frozenset[object]:
    """The operations of a graph, with the type and the size of each constant."""
    kinds = (
        (node.get_element_type().get_type_name(), node.get_byte_size())
        if (kind := node.get_type_name()) == "Constant"
        else kind
        for node in model.get_ops()
    )
    return frozenset(Counter(kinds).items())


def cause_of(error: Exception) -> str:
    """OpenVINO's messages list source locations first, and end on the cause."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1]
