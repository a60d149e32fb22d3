"""Teaches a head the model's own distribution for the tokens of a corpus."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pipeline.device.tables import Tables, signature_ids
from pipeline.drafting.head import normalised
from pipeline.drafting.head_file import HeadWeights
from pipeline.graph.draft_head import HeadShape, Tensors
from pipeline.tuning.corpus import Corpus
from pipeline.tuning.network import Network
from pipeline.tuning.optimiser import Optimiser

_TOKENS = 8192  # the commonest, which are all that the head can guess
_RAREST = 1e-5  # the frequency that is assumed for each token of an earlier head's vocabulary
_SLICES, _SLICE_ROWS = 16, 192  # of a batch
_BATCH_ROWS = _SLICES * _SLICE_ROWS
_SLICES_AT_ONCE = 4
_DRAFTS = 3
_SAMPLE_ROWS = 8192  # for the features' means and spreads
_RATES, _WEIGHT_DECAY = (0.025, 0.003), 0.15
_NOISE = 0.3  # added to the features, against overfitting
_REGRESSION = 1.0  # the weight of the loss on the final state, beside the cross-entropy
_TEACHER_TEMPERATURE = 0.8
_SCORED_EVERY = 8  # the accuracy that is shown samples one row in so many
_HELD_OUT_SHARE = 1 / 16  # of the corpus, up to one batch


class Fit:
    def __init__(
        self,
        shape: HeadShape,
        corpus: Corpus,
        tables: Tables,
        seed: int,
        earlier: HeadWeights | None,
    ) -> None:
        """Continues from an ``earlier`` head, with the rates scaled by the share of new text."""
        self._shape, self._tables, self._seed = shape, tables, seed
        self._corpus, self._tokens = corpus, corpus.tokens()
        held_out = min(math.ceil(corpus.rows * _HELD_OUT_SHARE), _BATCH_ROWS)
        self._fitted_rows = max(corpus.rows - held_out, 1)
        self._held_out = np.arange(corpus.rows - held_out, corpus.rows)
        counts = np.bincount(self._tokens[:, 0], minlength=shape.vocabulary)
        self._new_share = corpus.rows / (corpus.rows + (earlier.tokens if earlier else 0))
        if earlier:
            counts[earlier.tensors["token_ids"]] += math.ceil(earlier.tokens * _RAREST)
        self._token_ids = np.sort(np.argsort(-counts, kind="stable")[:_TOKENS]).astype(np.int32)

        sample = corpus.features(np.arange(0, corpus.rows, corpus.rows // _SAMPLE_ROWS + 1))
        sample = sample.astype(np.float32)
        sample = sample[sample[:, -1].any(axis=1)]  # the rows that have a final state
        flat = normalised(sample, len(shape.taps))
        self._mean, self._scale = flat.mean(axis=0), 1 / (flat.std(axis=0) + 0.01)
        final = torch.from_numpy(sample[:, -1])
        self._final_mean, self._final_size = final.mean(0), final.std(0, correction=0) + 1e-3

        torch.manual_seed(seed)
        output = torch.from_numpy(tables.output_rows(self._token_ids))
        self._network = Network(shape, output, self._final_mean, self._final_size)
        matrices = self._network.matrices.values()
        self.optimiser = Optimiser(self._network, matrices, _RATES, _WEIGHT_DECAY)
        self._dtype = self.optimiser.dtype
        self._teacher_bias = (self._network.bias.detach() / _TEACHER_TEMPERATURE).to(self._dtype)
        if earlier:
            self._mean, self._scale = (earlier.tensors[f"feature_{n}"] for n in ("mean", "scale"))
            self._network.load(earlier.tensors, self._token_ids)
        self._network.output = self._network.output.to(self._dtype)

    @property
    def epochs(self) -> float:
        return self.optimiser.steps * _BATCH_ROWS / max(self._fitted_rows, _BATCH_ROWS)

    def step(self, done: float) -> str:
        # Small parts keep their logits in the CPU's caches, and need no fresh pages.
        parts = np.split(self._batch_rows(), _SLICES // _SLICES_AT_ONCE)
        right, guesses = np.sum([self._add_gradients(rows) for rows in parts], axis=0)
        self.optimiser.step(done, self._new_share)
        return f"{right / max(guesses, 1):.0%} right"

    @torch.no_grad()
    def score(self) -> float:
        """The model's mean probability for the first draft, on text that is never fitted."""
        slices = math.ceil(len(self._held_out) / _SLICE_ROWS)
        scores = []
        for rows in np.resize(self._held_out, (slices, 1, _SLICE_ROWS + _DRAFTS)):
            predicted, _, teacher = next(self._drafts(rows, noise=0))
            chosen = self._logits(predicted).argmax(1, keepdim=True)
            # Adding 0 * predicted carries a NaN into the score. argmax alone would hide it.
            scores.append(teacher.gather(1, chosen).float() + 0 * predicted[:, :1])
        return float(torch.cat(scores).mean())

    def head(self, made_with: dict[str, object]) -> HeadWeights:
        signature = self._tables.output_rows(signature_ids(self._shape.vocabulary))
        tensors: Tensors = {"token_ids": self._token_ids, "signature": signature.astype(np.float16)}
        tensors |= {"feature_mean": self._mean, "feature_scale": self._scale}
        return HeadWeights(self._shape, tensors | self._network.tensors(), made_with)

    def _batch_rows(self) -> np.ndarray:
        """``[slices, rows]`` of the corpus. Each epoch shuffles and shifts the slices."""
        rows = self._fitted_rows
        count = max(rows // _SLICE_ROWS, _SLICES)
        epoch, batch = divmod(self.optimiser.steps, count // _SLICES)
        random = np.random.default_rng([self._seed, epoch])
        starts = random.permutation(count) * _SLICE_ROWS + random.integers(_SLICE_ROWS)
        chosen = starts[batch * _SLICES :][:_SLICES]
        return (chosen[:, None] + np.arange(_SLICE_ROWS + _DRAFTS)) % rows

    def _drafts(self, rows: np.ndarray, noise: float) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each draft: the predicted final states, the model's, and the model's distributions.

        A slice's last rows are only targets.
        """
        network, stored = self._network, self._corpus.features(rows)
        tokens, numbers = self._tokens[rows].transpose(2, 0, 1)
        given = stored[:, :_SLICE_ROWS].reshape(len(rows) * _SLICE_ROWS, -1)
        features = torch.from_numpy((normalised(given, stored.shape[2]) - self._mean) * self._scale)
        features = features.view(len(rows), _SLICE_ROWS, -1)
        features += noise * torch.randn(features.shape[1:])
        embeddings = torch.from_numpy(self._tables.output_rows(tokens.ravel())).view(
            *rows.shape, -1
        )
        firsts = torch.from_numpy(np.arange(rows.shape[1]) - numbers)
        final = torch.from_numpy(stored[:, :, -1]).float()
        has_final, final = final.any(2), (final - self._final_mean) / self._final_size

        with torch.autocast("cpu", torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            drafts = network(features, embeddings, firsts[:, :_SLICE_ROWS], _DRAFTS)
        sharpened = (final / _TEACHER_TEMPERATURE).to(self._dtype)
        teacher = functional.linear(sharpened, network.output, self._teacher_bias).softmax(2)
        for step, predicted in enumerate(drafts):
            own = torch.arange(0, _SLICE_ROWS, 2**step)
            later = own + step + 1
            valid = has_final[:, later] & (firsts[:, later] == firsts[:, own])
            slices, columns = valid.nonzero(as_tuple=True)
            target = slices, later[columns]
            yield predicted[valid], final[target], teacher[target]

    def _logits(self, predicted: Tensor) -> Tensor:
        output, bias = self._network.output, self._network.bias
        return functional.linear(predicted.to(self._dtype), output, bias.to(self._dtype))

    def _add_gradients(self, rows: np.ndarray) -> tuple[int, int]:
        """Accumulates gradients. Of a sample of first drafts, counts the correct ones and all."""
        output, bias = self._network.output, self._network.bias
        loss, right = torch.zeros(()), (0, 0)
        for step, (predicted, final, expected) in enumerate(self._drafts(rows, _NOISE)):
            # The gradient of the cross-entropy, by hand: autograd would keep much more of it.
            with torch.no_grad():
                found = self._logits(predicted).softmax(1)
                if not step:  # on some rows, since that takes long
                    hits = found[::_SCORED_EVERY].argmax(1) == expected[::_SCORED_EVERY].argmax(1)
                    right = int(hits.sum()), len(hits)
                errors = found.sub_(expected)
            loss = loss + (predicted * (errors @ output)).sum() + bias @ errors.sum(0).float()
            distance = functional.smooth_l1_loss(predicted, final, reduction="sum")
            loss = loss + _REGRESSION * distance / final.shape[1]
        (loss / _BATCH_ROWS).backward()
        return right
