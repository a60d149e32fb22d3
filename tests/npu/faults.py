"""Ways in which a device may compute wrongly without an error. The CPU's executor is left alone."""

import os
import pickle
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import openvino as ov

from pipeline.device import bring_up
from pipeline.device.inline import Body, InlineExecutor

_RUN, _COMMIT = Body.run, InlineExecutor.commit
_MAIN = bring_up.main


def _reading(distort):
    def run(body, cache, call, slots):
        body._bind(cache)
        for layer in cache.layers:
            for tensor, array in zip(layer.tensors, layer.arrays, strict=True):
                seen = distort(tensor, array.copy(), len(cache.tokens))
                body.request.set_tensor(tensor.name, ov.Tensor(seen))
        _RUN(body, cache, call, slots)

    return "pipeline.device.inline.Body.run", run


def _nan_in_last_slots(tensor, array, count):
    if count > 100:
        array.swapaxes(tensor.token_axis, 2)[0, 0, count - 1, 0] = np.nan
    return array


def _values_not_transposed(tensor, array, count):
    return array.swapaxes(2, 3).reshape(array.shape) if tensor.transposed else array


def _newest_rows_stale(tensor, array, count):
    array.swapaxes(tensor.token_axis, 2)[:, :, max(count - 8, 1) :] = 0
    return array


def _commit_loses_a_row(executor, cache, row, token_ids):
    executor._last.new_rows[0][1][:, :, len(token_ids) - 1] = 0
    _COMMIT(executor, cache, row, token_ids)


# Each has the method to replace, its replacement, and what the check should say.
FAULTS = {
    "NaN in the last window": (*_reading(_nan_in_last_slots), "not finite in .* of 128"),
    "wrong layout": (*_reading(_values_not_transposed), "logits differ"),
    "stale rows": (*_reading(_newest_rows_stale), "logits differ"),
    "lost row": (
        "pipeline.device.inline.InlineExecutor.commit",
        _commit_loses_a_row,
        "cached rows differ",
    ),
}


def inject(monkeypatch, fault, from_window=0):
    """Into the child processes: one of ``FAULTS``, or "abort", or "hang"."""
    monkeypatch.setenv("NPU_FAULT", f"{from_window}:{fault}")
    monkeypatch.setattr(bring_up, "main", faulty_main)


def faulty_main(job_file, report):
    from_window, fault = os.environ["NPU_FAULT"].split(":")
    if pickle.loads(Path(job_file).read_bytes())[1] >= int(from_window):
        if fault == "abort":
            os._exit(134)
        if fault == "hang":
            time.sleep(600)
        patch(*FAULTS[fault][:2]).start()
    _MAIN(job_file, report)
