"""Exported models for tests, kept between runs in $PIPELINE_TEST_MODELS or the user's cache."""

import gc
import os
import warnings
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import platformdirs

from pipeline.sources import conversion, hub
from pipeline.sources.files import copy_text_files
from pipeline.store import Store
from tests.support import checkpoints
from tests.support.recipes import RECIPES

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOLS = ["optimum-intel", "transformers", "torch", "nncf", "openvino", "openvino-tokenizers"]
EXPORT_MODULES = ["conversion", "lfm2", "quantisation"]
STORE = Store(
    os.environ.get("PIPELINE_TEST_MODELS")
    or platformdirs.user_cache_path("static-llm-pipeline-tests", appauthor=False)
)


@dataclass(frozen=True)
class Exported:
    """Shared by every test: copy a folder before changing it."""

    checkpoint: Path
    ir: Path


def tiny_model(family, weights=None, *, int4_group=None, **config_overrides):
    recipe = RECIPES[family]
    settings = recipe.tiny | config_overrides
    weights = weights or recipe.export["weights"]
    if weights == "int4":
        int4_group = int4_group or min(128, settings.get("hidden_size") or settings["n_embd"])

    def build(folder):
        checkpoints.save_checkpoint(
            folder / "checkpoint", recipe.model_type, settings, recipe.gains
        )
        _convert(folder / "checkpoint", folder / f"tiny-{family}", weights, int4_group)

    key = [family, recipe.model_type, settings, recipe.gains, weights, int4_group]
    key += _made_with(checkpoints)
    folder = STORE.fetch("tiny", key, build, label=f"tiny {family} {weights}")
    return Exported(folder / "checkpoint", folder / f"tiny-{family}")


def multimodal_model(family, settings):
    """A checkpoint around that family's tiny model, our export of it, and optimum-intel's."""
    text = tiny_model(family).checkpoint

    def build(folder):
        from optimum.exporters.openvino import main_export

        checkpoints.save_multimodal(folder / "checkpoint", text, settings)
        _convert(folder / "checkpoint", folder / "exported", "fp32")
        main_export(str(folder / "checkpoint"), folder / "ready", task="image-text-to-text")
        copy_text_files(folder / "checkpoint", folder / "ready")

    folder = STORE.fetch("tiny", [text.parent.name, settings], build, label=f"multimodal {family}")
    return folder / "checkpoint", folder / "exported", folder / "ready"


def tiny_encoder(model_type="bert", pooling="mean", normalised=True, **settings):
    """A folder as sentence-transformers saves it, with its IR."""

    def build(folder):
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.sentence_transformer import modules

        checkpoints.save_encoder(folder / "checkpoint", model_type, settings)
        steps = [modules.Transformer(str(folder / "checkpoint"), max_seq_length=100)]
        steps += [modules.Pooling(32, pooling), *[modules.Normalize()] * normalised]
        SentenceTransformer(modules=steps, device="cpu").save(str(folder / "tiny-encoder"))
        _import_exporter()
        with warnings.catch_warnings(action="ignore"):
            conversion.convert_encoder(folder / "tiny-encoder", folder / "tiny-encoder/openvino")

    key = [model_type, pooling, normalised, settings, _made_with(checkpoints)]
    return STORE.fetch("tiny", key, build, label=f"tiny {model_type}") / "tiny-encoder"


def real_model(hub_id, weights):
    checkpoint = hub.find_on_disk(hub_id) or hub.download(hub_id)
    name = hub_id.partition("/")[2]
    folder = STORE.fetch(
        "real",
        [hub_id, checkpoint.name, weights, _made_with()],
        lambda folder: _convert(checkpoint, folder / name, weights),
        label=f"{hub_id} {weights}",
    )
    return Exported(checkpoint, folder / name)


def _convert(*arguments):
    """int4 weights stay at their nearest values, which is quicker. test_int4.py fits them."""
    _import_exporter()
    unfitted = mock.patch("pipeline.sources.quantisation._refit")
    with warnings.catch_warnings(action="ignore"), unfitted:  # tracing warns at length
        conversion.convert_model(*arguments)


@cache
def _import_exporter():
    """It collects garbage at each step, and would go through all of these modules each time."""
    import optimum.exporters.openvino  # noqa: F401

    import pipeline.sources.quantisation  # noqa: F401

    gc.collect()
    gc.freeze()


def _made_with(*modules):
    files = [Path(conversion.__file__).with_stem(name) for name in EXPORT_MODULES]
    sources = [STORE.code_hash([*files, *(Path(module.__file__) for module in modules)])]
    return sources + [version(tool) for tool in TOOLS]
