"""Fits RETRO's layers onto a frozen model, and scores them on documents that were held out."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.device.tables import signature_ids
from pipeline.graph.spec import RetroShape
from pipeline.retrieval.passages import PADDING, Passages
from pipeline.tuning.optimiser import Optimiser
from pipeline.tuning.retro_network import RetroNetwork
from pipeline.tuning.retro_start import start_as_copier

_WINDOW_CHUNKS = 8  # that are read together
_BATCH_WINDOWS, _SAMPLE_WINDOWS = 3, 32
_RATES = 0.006, 0.01


def load_frozen(checkpoint: Path) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint, dtype=torch.float32, local_files_only=True, trust_remote_code=False
    )
    return model.eval().requires_grad_(False)


class RetroFit:
    """A window never retrieves from its own document, nor in training from a held-out one."""

    def __init__(
        self, shape: RetroShape, model: Any, passages: Passages, held_out: set[int], seed: int
    ) -> None:
        self._model, self._passages, self._seed, self._held_out = model, passages, seed, held_out
        fitted = (n for n in range(len(passages.names)) if n not in held_out)
        self._windows = [window for document in fitted for window in self._windows_of(document)]
        torch.manual_seed(seed)
        self.network = network = RetroNetwork(shape)
        sample = [self._tokens(self._windows[n]) for n in self._order(0)[:_SAMPLE_WINDOWS]]
        start_as_copier(network, model, [each[each != PADDING] for each in sample])
        matrices = (each.weight for each in network.modules() if isinstance(each, nn.Linear))
        self.optimiser = Optimiser(network, matrices, _RATES)
        self._recent: list[float] = []

    @property
    def epochs(self) -> float:
        return self.optimiser.steps * _BATCH_WINDOWS / len(self._windows)

    @property
    def signature(self) -> np.ndarray:
        rows = self._model.get_output_embeddings().weight
        return rows[torch.from_numpy(signature_ids(len(rows)))].half().numpy()

    def step(self, done: float) -> str:
        first = self.optimiser.steps * _BATCH_WINDOWS
        for number in range(first, first + _BATCH_WINDOWS):
            epoch, place = divmod(number, len(self._windows))
            window = self._windows[self._order(epoch)[place]]
            excluded = self._held_out | {self._passages.document_of(window.start)}
            losses = self._losses(window, self._neighbours(window, excluded))
            (losses.sum() / (_WINDOW_CHUNKS * self.network.shape.chunk)).backward()
            self._recent = [*self._recent[-50:], float(losses.detach().mean())]
        self.optimiser.step(done)
        return f"loss {np.mean(self._recent):.2f}"

    @torch.no_grad()
    def trials(self) -> Iterator[list[float]]:
        """For held-out windows: the loss with their own neighbours, random ones, and none."""
        random = np.random.default_rng(self._seed)
        candidates = filter(None, map(self._windows_of, sorted(self._held_out)))
        for window in (own[random.integers(len(own))] for own in candidates):
            excluded = {self._passages.document_of(window.start)}
            others = random.integers(len(self._passages.chunks), size=len(window)).tolist()
            given = self._neighbours(window, excluded), self._neighbours(others, excluded), None
            yield [float(self._losses(window, each).mean()) for each in given]

    def _losses(self, window: range, neighbours: Tensor | None) -> Tensor:
        """The cross-entropy of each token after the window's first chunk."""
        tokens, model, chunk = self._tokens(window), self._model, self.network.shape.chunk
        with nullcontext() if neighbours is None else self.network.reading(model, neighbours):
            states = model.model(tokens.clamp(min=0)[None], use_cache=False).last_hidden_state[0]
        count = int((tokens != PADDING).sum())
        logits = model.get_output_embeddings()(states[chunk - 1 : count - 1])
        return functional.cross_entropy(logits, tokens[chunk:count], reduction="none")

    def _neighbours(self, chunks: Iterable[int], excluded: set[int]) -> Tensor:
        found = (self._passages.nearest(self._passages.vector_of(n), excluded) for n in chunks)
        return torch.from_numpy(np.stack([each.tokens for each in found])).long()[None]

    def _tokens(self, window: range) -> Tensor:
        return torch.tensor(self._passages.chunks[window.start : window.stop].ravel()).long()

    def _windows_of(self, document: int) -> list[range]:
        start, end = self._passages.starts[document : document + 2].tolist()
        return [
            range(n, min(n + _WINDOW_CHUNKS, end)) for n in range(start, end - 1, _WINDOW_CHUNKS)
        ]

    def _order(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self._seed, epoch]).permutation(len(self._windows))
