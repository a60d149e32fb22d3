"""Models that no recipe describes: other families, other compression, and edited IRs."""

import shutil
from unittest import mock

import openvino as ov

from pipeline.core import CORE
from pipeline.ir.nodes import of_type
from tests.support.models import tiny_model
from tests.support.recipes import RECIPES, Recipe


def unlisted(model_type, weights="fp32", **settings):
    recipe = Recipe(model_type, model_type, [], [], [], {"weights": weights}, settings)
    with mock.patch.dict(RECIPES, {model_type: recipe}):
        return tiny_model(model_type)


def edited(ir, folder, edit):
    """A copy of an IR, whose graph ``edit`` changes in place or replaces."""
    shutil.copytree(ir, folder, dirs_exist_ok=True)
    model = CORE.read_model(ir / "openvino_model.xml")
    ov.save_model(edit(model) or model, folder / "openvino_model.xml", compress_to_fp16=False)
    return folder


def asymmetric(ir, folder, bits):
    """Compressed as optimum-intel does by default, and so as most IRs on the Hub are."""
    import nncf

    options = {"mode": nncf.CompressWeightsMode[f"INT{bits}_ASYM"]}
    options |= {"group_size": 32, "ratio": 1.0} if bits == 4 else {}
    return edited(ir, folder, lambda model: nncf.compress_weights(model, **options))


def nodes(model, type_name):
    return of_type(model.get_ordered_ops(), type_name)


def rewire(output, change):
    """Makes the readers of ``output`` read ``change(output)``."""
    readers = output.get_target_inputs()
    replacement = change(output).output(0)
    for reader in readers:
        reader.replace_source_output(replacement)
