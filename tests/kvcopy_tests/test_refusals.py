"""A copy that cannot be right is refused before a byte is written."""

import copy

import numpy as np
import openvino as ov
import pytest
from numpy.lib.stride_tricks import as_strided

import kvcopy


def rows(*shape, dtype="f2"):
    return np.ones(shape, dtype)


def read_only(array):
    array.flags.writeable = False
    return array


BAD_PAIRS = {
    "heads": (rows(2, 4, 3), rows(3, 4, 3), "only on the token axis"),
    "same size": (ov.Tensor(rows(2, 4, 3)), ov.Tensor(rows(3, 4, 2)), "only on the token axis"),
    "rank": (rows(2, 4), rows(2, 4, 1), "only on the token axis"),
    "type": (rows(2, 4), rows(2, 4, dtype="i2"), "does not convert"),
    "byte order": (rows(2, 4, dtype="<f2"), rows(2, 4, dtype=">f2"), "does not convert"),
    "bf16": (ov.Tensor(ov.Type.bf16, [2, 4]), rows(2, 4), "does not convert"),
    "read-only": (rows(2, 4), read_only(rows(2, 4)), "read-only"),
    "no such axis": (rows(4), rows(4), "no axis 1"),
    "objects": (rows(2, 4, dtype=object), rows(2, 4, dtype=object), "as bytes"),
    "strings": (ov.Tensor(ov.Type.string, [2, 4]),) * 2 + ("as bytes",),
    "half bytes": (ov.Tensor(ov.Type.u4, [2, 4]), ov.Tensor(ov.Type.u4, [2, 4]), "whole bytes"),
    "list": ([[1.0]], rows(1, 1), "not list"),
    "folded onto itself": (rows(2, 4), as_strided(rows(5), (2, 4), (2, 2)), "may overlap"),
    "short source": (rows(2, 1), rows(2, 4), "outside the source"),
    "short destination": (rows(2, 4), rows(2, 1), "outside the destination"),
}


@pytest.mark.parametrize("name", BAD_PAIRS)
def test_one_bad_pair_stops_the_whole_plan(path, name):
    src, dst, message = BAD_PAIRS[name]
    untouched = np.zeros((2, 4), "f2")
    with pytest.raises(ValueError, match=message):
        kvcopy.Plan([(rows(2, 4), untouched), (src, dst)], axis=1).run(0, 0, 2)
    assert not untouched.any()


@pytest.mark.parametrize(
    "tokens",
    [
        (-1, 0, 1),
        (0, -1, 1),
        (0, 0, -1),
        (4, 0, 1),
        (0, 6, 1),
        (5, 0, 0),
        (0, 0, 5),
        (0, 0, 1.0),
        (2**64, 0, 1),
        (np.int64(2**63 - 1), 0, np.int64(2)),
        (5, 0, None),
    ],
)
def test_a_bad_range(path, tokens):
    dst = np.zeros((2, 6), "f2")
    with pytest.raises(kvcopy.CopyRefused):
        kvcopy.copy_tokens(rows(2, 4), dst, 1, *tokens)
    assert not dst.any()


def test_destinations_that_share_memory(path):
    dst = np.zeros((3, 4), "f2")
    with pytest.raises(kvcopy.CopyRefused, match="share memory"):
        kvcopy.Plan([(rows(2, 4), dst[:2]), (rows(2, 4), dst[1:])], axis=1)


def test_a_wrong_number_of_axes():
    with pytest.raises(kvcopy.CopyRefused, match="1 pairs but 2 axes"):
        kvcopy.Plan([(rows(2, 4), rows(2, 4))], axis=[1, 1])


def test_an_unknown_backend(monkeypatch):
    monkeypatch.setenv("KVCOPY_BACKEND", "numpy")
    with pytest.raises(ValueError, match="KVCOPY_BACKEND"):
        kvcopy.backend()
    dst = np.zeros((2, 4), "f2")
    with pytest.raises(ValueError, match="KVCOPY_BACKEND"):
        kvcopy.copy_tokens(rows(2, 4), dst, axis=1)
    assert not dst.any()


def test_a_plan_cannot_be_duplicated_away_from_its_memory(path):
    with pytest.raises(TypeError, match="addresses"):
        copy.deepcopy(kvcopy.Plan([(rows(2, 4), rows(2, 4))], axis=1))
