"""Ways in which a device may compute wrongly without an error. The CPU's form is left alone."""

import os

import numpy as np
import openvino as ov

from pipeline.runtime.stage import Stage

_RUN, _COMMIT = Stage.run, Stage.commit


def _reading(distort):
    def run(stage, cache, tokens, length):
        if stage._form.half_precision:
            stage._bind(cache)
            for tensor, array in zip(cache.tensors, cache.arrays, strict=True):
                seen = distort(tensor, array.copy(), len(cache.tokens))
                stage._call.request.set_tensor(tensor.name, ov.Tensor(seen))
        return _RUN(stage, cache, tokens, length)

    return "run", run


def _nan_in_last_slots(tensor, array, count):
    if count > 100:
        array.swapaxes(tensor.token_axis, 2)[0, 0, count - 1, 0] = np.nan
    return array


def _values_not_transposed(tensor, array, count):
    return array.swapaxes(2, 3).reshape(array.shape) if tensor.transposed else array


def _newest_rows_stale(tensor, array, count):
    array.swapaxes(tensor.token_axis, 2)[:, :, max(count - 8, 1) :] = 0
    return array


def _commit_loses_a_row(stage, tokens, *arguments):
    if stage._form.half_precision:
        stage._new_rows[1][..., len(tokens) - 1] = 0
    _COMMIT(stage, tokens, *arguments)


# Each has the method of Stage to replace, its replacement, and what the check should say.
FAULTS = {
    "NaN in the last window": (*_reading(_nan_in_last_slots), "not finite in .* of 128"),
    "wrong layout": (*_reading(_values_not_transposed), "logits differ"),
    "stale rows": (*_reading(_newest_rows_stale), "logits differ"),
    "lost row": ("commit", _commit_loses_a_row, "cached rows differ"),
}


def abort(job_file, report):
    os._exit(134)
