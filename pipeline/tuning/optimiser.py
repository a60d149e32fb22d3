"""Muon for a network's matrices, Adam for the rest, and checkpoints of both."""

from collections.abc import Iterable
from pathlib import Path
from pickle import UnpicklingError

import torch
from torch import Tensor, nn

_MOMENTUM = 0.9
_WARM_UP_STEPS = 10


class Optimiser:
    def __init__(
        self,
        network: nn.Module,
        matrices: Iterable[Tensor],
        rates: tuple[float, float],
        weight_decay: float = 0,
    ) -> None:
        """``rates`` are those of the ``matrices``, and of the other parameters."""
        self._network, self._matrices = network, list(matrices)
        self._rates, self._weight_decay = rates, weight_decay
        self._velocities = [torch.zeros_like(each) for each in self._matrices]
        own = set(map(id, self._matrices))
        vectors = [each for each in network.parameters() if id(each) not in own]
        self._adam = torch.optim.Adam(vectors, betas=(0.9, 0.98))
        self.dtype = torch.bfloat16 if _has_bf16() else torch.float32  # for products
        self.steps = 0

    @torch.no_grad()
    def step(self, done: float, share: float = 1) -> None:
        """One update. The rates are scaled by ``share``, and decay as ``done`` goes from 0 to 1.

        Muon is written out because torch's always computes in bf16, which most laptops' CPUs lack.
        """
        self.steps += 1
        share *= min(self.steps / _WARM_UP_STEPS, 1) * max(1 - done, 0.01)
        rate, self._adam.param_groups[0]["lr"] = (share * each for each in self._rates)
        self._adam.step()
        for matrix, velocity in zip(self._matrices, self._velocities, strict=True):
            assert matrix.grad is not None
            velocity.lerp_(matrix.grad, 1 - _MOMENTUM)
            direction = _orthogonal(matrix.grad.lerp_(velocity, _MOMENTUM).to(self.dtype))
            matrix.mul_(1 - rate * self._weight_decay)
            matrix.sub_(direction, alpha=rate * max(1, len(matrix) / matrix.shape[1]) ** 0.5)
        self._network.zero_grad()

    def save(self, file: Path) -> None:
        state = self.steps, self._network.state_dict(), self._adam.state_dict(), self._velocities
        with file.open("wb") as stream:
            torch.save(state, stream)

    def restore(self, file: Path) -> bool:
        """Returns False if the checkpoint is missing or damaged, as after a power cut."""
        try:
            self.steps, network, adam, self._velocities = torch.load(file, weights_only=True)
        except OSError, EOFError, RuntimeError, UnpicklingError:
            return False
        self._network.load_state_dict(network)
        self._adam.load_state_dict(adam)
        return True


def _orthogonal(matrix: Tensor) -> Tensor:
    """Brings the singular values near 1, by Newton-Schulz steps with Muon's coefficients."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonal(matrix.T.contiguous()).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(
            gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445
        )
    return matrix


def _has_bf16() -> bool:
    found = torch.cpu.get_capabilities()
    return bool(found.get("avx512_bf16") or found.get("amx_bf16"))
