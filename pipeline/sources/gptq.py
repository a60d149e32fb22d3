"""Rounds a matrix to int4 so that its products with real inputs change least.

This is GPTQ (Frantar et al., 2022), in the form that needs no inverse (LDLQ; Chee et al., 2023).
The inputs are rounded from the largest to the smallest, and each takes on the errors of those
before it, as far as it is correlated with them.
"""

import numpy as np
import torch

_LEAST, _MOST = -8, 7
# Added to the Hessian's diagonal, as a share of its median. GPTQ takes the mean, but a few outlier
# channels dominate that.
_DAMPING = 0.8
_OWN_DAMPING = 1e-4  # of each diagonal element, so that Cholesky in f32 survives the outliers
_SHRINKAGES = (1.05, 1, 0.95, 0.9, 0.85, 0.8, 0.75)  # candidate factors on a group's scale
_BLOCK = 128
_CHUNK = 1 << 18  # weights that fit a core's cache


def round_to_int4(
    weights: np.ndarray, inputs: np.ndarray, emphasis: np.ndarray, group: int
) -> tuple[np.ndarray, np.ndarray]:
    """From ``[outputs, width]`` and ``[tokens, width]`` to values, and a scale for each group.

    Each token's error is multiplied by its ``emphasis``.
    """
    order, factor = _factorised(torch.tensor(inputs, dtype=torch.float32), torch.tensor(emphasis))
    matrix, importance = torch.from_numpy(weights), torch.empty(len(order))
    importance[order] = factor.diagonal() ** 2  # of an error that no other input makes up for
    factor /= factor.diagonal().clone()
    chunks = matrix.split(max(1, _CHUNK // len(order)))
    scales = torch.cat([_best_scales(chunk, importance, group) for chunk in chunks])

    by_group, groups = scales.T.contiguous(), (order // group).tolist()
    errors = matrix.T[order].contiguous()  # a row holds the weights until it has been rounded
    values = torch.empty(errors.shape, dtype=torch.int8)
    for stop in range(len(order), 0, -_BLOCK):
        start = max(stop - _BLOCK, 0)
        wanted = torch.addmm(errors[start:stop], factor[stop:, start:stop].T, errors[stop:])
        within = factor[start:stop, start:stop].T.contiguous()
        for row in reversed(range(start, stop)):
            local, scale = row - start, by_group[groups[row]]
            target = wanted[local].addmv_(errors[row + 1 : stop].T, within[local, local + 1 :])
            values[row] = whole = target.div_(scale).round_().clamp_(_LEAST, _MOST)
            errors[row].addcmul_(whole, scale, value=-1)
    return values[order.argsort()].T.contiguous().numpy(), scales.numpy()


def _factorised(inputs: torch.Tensor, emphasis: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The inputs by ascending energy, and the Cholesky factor of their products in that order."""
    damping = _DAMPING * inputs.square().sum(0).median() + 1e-12
    energy, order = inputs.mul_(emphasis[:, None]).square().sum(0).sort()
    inputs = inputs[:, order]
    products = torch.zeros(len(order), len(order))
    for start in range(0, len(order), step := 8 * _BLOCK):  # only the lower half is read
        rows = slice(start, start + step)
        products[rows, : start + step] = inputs[:, rows].T @ inputs[:, : start + step]
    products.diagonal().add_(damping + _OWN_DAMPING * energy)
    return order, torch.linalg.cholesky(products)


def _best_scales(matrix: torch.Tensor, importance: torch.Tensor, group: int) -> torch.Tensor:
    """The scales ``[outputs, groups]`` with the least weighted rounding error.

    A scale may be negative, so that a group's largest weight maps to -8 whatever its sign.
    """
    groups, importance = matrix.reshape(len(matrix), -1, group), importance.reshape(-1, group)
    full = groups.gather(2, groups.abs().argmax(2, keepdim=True)) / _LEAST
    tried = torch.stack([(full * shrinkage).half().float() for shrinkage in _SHRINKAGES])
    tried[tried == 0] = torch.finfo(torch.float16).tiny
    losses = []
    for scales in tried:
        exact = groups / scales
        error = exact.round().clamp_(_LEAST, _MOST).sub_(exact).square_()
        losses.append(error.mul_(importance).sum(2, keepdim=True) * scales**2)
    return tried.gather(0, torch.stack(losses).argmin(0, keepdim=True))[0, :, :, 0]
