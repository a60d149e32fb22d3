"""A plan never goes through a stale pointer."""

import gc
import mmap
import weakref

import numpy as np
import openvino as ov
import pytest
from openvino import opset13 as ops

import kvcopy
from kvcopy import lifetime

SHAPE = [2, 4, 8]


def tensor():
    return ov.Tensor(np.zeros(SHAPE, "f4"))


VIEWS = {
    "tensor": lambda whole: whole,
    "region": lambda whole: ov.Tensor(whole, [1, 0, 0], [2, 4, 8]),
    "array": lambda whole: whole.data,
    "view of array": lambda whole: whole.data[::-1].transpose(2, 1, 0),
}


def grow_and_shrink_back(whole):
    whole.set_shape([2, 4 << 20, 8])  # so large that it cannot land at the old address
    whole.set_shape(SHAPE)


CHANGES = {
    "set_shape": lambda whole: whole.set_shape([2, 4096, 8]),
    "shape": lambda whole: setattr(whole, "shape", [2, 4096, 8]),
    "same bytes": lambda whole: whole.set_shape([2, 8, 4]),
    "rank": lambda whole: whole.set_shape([64]),
    "same shape": grow_and_shrink_back,
}


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("view", VIEWS)
def test_a_changed_tensor_is_detected(path, view, change, side):
    whole = tensor()
    pair = [np.ones(tuple(VIEWS[view](whole).shape), "f4")] * 2
    pair[side] = VIEWS[view](whole)
    other = np.zeros(SHAPE, "f4")
    plan = kvcopy.Plan([(np.ones(SHAPE, "f4"), other), tuple(pair)], axis=1)
    plan.run(0, 0, 1)
    CHANGES[change](whole)
    with pytest.raises(kvcopy.StalePlan):
        plan.run(0, 1, 1)
    assert not other[:, 1].any()


def test_a_reshaped_packed_tensor_is_detected(path):
    src, dst = ov.Tensor(ov.Type.u4, SHAPE), ov.Tensor(ov.Type.u4, SHAPE)
    src.data[:], dst.data[:] = 1, 0
    plan = kvcopy.Plan([(src, dst)], axis=1)
    dst.set_shape([2, 8, 4])
    with pytest.raises(kvcopy.StalePlan):
        plan.run()
    assert not dst.data.any()


def test_an_output_reallocated_by_inference_is_detected(path):
    given = ops.parameter([2, -1, 8], np.float32)
    request = ov.compile_model(ov.Model([ops.relu(given)], [given]), "CPU").create_infer_request()
    request.infer([np.ones(SHAPE, "f4")])
    dst = np.zeros(SHAPE, "f4")
    plan = kvcopy.Plan([(request.get_output_tensor(), dst)], axis=1)
    plan.run()
    assert dst.all()
    request.infer([np.ones((2, 4096, 8), "f4")])
    with pytest.raises(kvcopy.StalePlan):
        plan.run()


def test_an_array_that_already_dangles_is_refused(path):
    whole = tensor()
    array = whole.data
    grow_and_shrink_back(whole)
    with pytest.raises(kvcopy.StalePlan):
        kvcopy.Plan([(np.ones(SHAPE, "f4"), array)], axis=1)


@pytest.mark.parametrize("refcheck", [True, False])
def test_an_array_cannot_be_resized_under_a_plan(path, refcheck):
    dst = np.zeros(8)
    plan = kvcopy.Plan([(np.ones(4), dst[::2])], axis=0)
    with pytest.raises(ValueError, match="resize"):
        dst.resize(1 << 20, refcheck=refcheck)
    del plan
    dst.resize(1 << 20, refcheck=False)


def test_a_buffer_cannot_be_freed_under_a_plan(path):
    growable, mapped = bytearray(b"1234"), mmap.mmap(-1, 4)
    plan = kvcopy.Plan([(np.ndarray(4, "u1", growable), np.ndarray(4, "u1", mapped))], axis=0)
    with pytest.raises(BufferError):
        growable.extend(bytes(1 << 20))
    with pytest.raises(BufferError):
        mapped.close()
    plan.run()
    assert mapped[:] == b"1234"


def test_a_plan_keeps_its_tensors_alive(path):
    src, dst = ov.Tensor(np.ones(SHAPE, "f4")), np.zeros((1, 4, 8), "f4")
    plan = kvcopy.Plan([(VIEWS["region"](src), ov.Tensor(dst, shared_memory=True))], axis=1)
    alive = weakref.ref(dst)
    del src, dst
    gc.collect()
    plan.run()
    assert np.array_equal(alive(), np.ones((1, 4, 8)))
    del plan
    assert alive() is None


def test_a_run_asks_each_tensor_once_and_no_array(path, monkeypatch):
    whole, asked, state = tensor(), [], lifetime._state
    pairs = [(view, np.zeros(SHAPE, "f4")) for view in (whole, whole.data, np.ones(SHAPE, "f4"))]
    plan = kvcopy.Plan(pairs, axis=1)
    monkeypatch.setattr(lifetime, "_state", lambda owner: asked.append(owner) or state(owner))
    plan.run()
    assert asked == [whole]
