"""The text that a model has written, with its hidden states, in files that only grow."""

import os
from collections import deque
from collections.abc import Generator
from pathlib import Path

import numpy as np

from pipeline.api.llm import StaticLLMPipeline
from pipeline.drafting.head import normalised
from pipeline.engine.sequence import Sequence
from pipeline.tuning.conversations import Conversation, Conversations, Job

_AT_ONCE = 48
_PROMPT_ROWS = 32  # only the end of a prompt is kept: the rest is not worth its training time
_TAPS = 3


class Corpus:
    """A row for each token that went through the model. Those of one reply follow each other."""

    def __init__(self, folder: Path, hidden_size: int, rows: int) -> None:
        """Truncates the files to ``rows``. Any later rows are from an interrupted write."""
        self.rows = rows
        self._dtypes = {
            folder / "features.bin": np.dtype((np.float16, (_TAPS, hidden_size))),
            # The token that follows, and the row's number within its reply.
            folder / "tokens.bin": np.dtype((np.int32, 2)),
        }
        self.row_bytes = sum(dtype.itemsize for dtype in self._dtypes.values())
        for file, dtype in self._dtypes.items():
            file.touch()
            self.rows = min(self.rows, file.stat().st_size // dtype.itemsize)
        for file, dtype in self._dtypes.items():
            os.truncate(file, self.rows * dtype.itemsize)

    def features(self, rows: np.ndarray) -> np.ndarray:
        """``[*rows.shape, taps, hidden_size]``. The file is unmapped again, to free its pages."""
        (file, dtype), _ = self._dtypes.items()
        return np.memmap(file, dtype, "r", shape=self.rows)[rows]

    def tokens(self) -> np.ndarray:
        """``[rows, 2]``: each row's next token, and its index within its reply."""
        _, (file, dtype) = self._dtypes.items()
        return np.fromfile(file, dtype, self.rows)

    def append(self, features: np.ndarray, following: list[int]) -> None:
        # A layer's input can be too large for fp16, and a head normalises it anyway.
        inputs = features[:, : features.shape[1] // _TAPS * (_TAPS - 1)]
        inputs[:] = normalised(inputs, _TAPS - 1)
        arrays = features, np.column_stack([following, range(len(following))])
        for (file, dtype), array in zip(self._dtypes.items(), arrays, strict=True):
            with file.open("ab") as stream:
                stream.write(array.astype(dtype.base).tobytes())
        self.rows += len(following)


def write(llm: StaticLLMPipeline, corpus: Corpus, seed: str) -> Generator[None]:
    """Adds replies to ``corpus`` while it is iterated. ``llm`` must have its layers tapped."""
    conversations = Conversations(llm, seed)
    running: dict[Sequence, Conversation] = {}

    def start(conversation: Conversation, job: Job) -> None:
        sequence = llm._sequence(job.prompt, job.options, None, None)
        sequence.features = deque()  # without a limit
        running[sequence] = conversation
        llm._driver.start(sequence)

    try:
        while True:
            # A few more for each that has ended, so that even a short run finishes some.
            for _ in range(min(_AT_ONCE - len(running), 4)):
                start(conversation := conversations.new(), next(conversation))
            llm._driver.step_until(lambda: any(each.is_finished for each in running))
            for sequence in [each for each in running if each.is_finished]:
                conversation = running.pop(sequence)
                if sequence.reply is None:
                    raise sequence.error or AssertionError
                rows = list(sequence.features)[-len(sequence.reply.token_ids) - _PROMPT_ROWS :]
                corpus.append(np.stack(rows), sequence.token_ids[-len(rows) :])
                try:
                    start(conversation, conversation.send(sequence.reply))
                except StopIteration:
                    continue
            yield
    finally:
        for sequence in running:
            sequence.close()
