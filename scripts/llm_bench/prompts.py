"""The prompts in data/, as token ids that every engine is given."""

import tomllib
import zlib
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from pipeline import UnsupportedModel
from pipeline.reply import Message
from pipeline.sources import ModelFiles
from pipeline.store import Store
from pipeline.text.template import ChatTemplate
from pipeline.text.tokenizer import Tokenizer

WORKLOADS = ("chat", "code", "editing", "document")


def read(name: str) -> dict[str, Any]:
    file = Path(__file__).with_name("data") / f"{name}.toml"
    return tomllib.loads(file.read_text(encoding="utf-8"))


def texts(name: str) -> list[str]:
    return [text.strip() for text in read(name)["prompts"]]


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def opening(*identity: object) -> Message:
    """A system message whose first words differ for each identity, so no cached prefix fits it."""
    number = zlib.crc32(repr(identity).encode()) % 1_000_000
    return {"role": "system", "content": f"Chat {number}. You are a helpful assistant."}


class Prompts:
    def __init__(self, model: ModelFiles, store: Store) -> None:
        self.tokenizer = Tokenizer(model, store)
        self._template = ChatTemplate(model, self.tokenizer)
        if not self._template.exists:
            raise UnsupportedModel(f"{model.name} has no chat template. Choose an instruct model.")
        corpus = "\n\n".join(text for name in ("document", "editing") for text in texts(name))
        self._corpus = self.tokenizer.encode(corpus, add_special_tokens=False)

    def encode(self, messages: list[Message]) -> list[int]:
        return self._template.encode(messages)

    def text_of(self, token_ids: list[int]) -> str:
        tokenizer = self.tokenizer
        return tokenizer.decode(
            [i for i in token_ids if i < tokenizer.size and i not in tokenizer.control_ids]
        )

    def answer(self, token_ids: list[int]) -> Message:
        return {"role": "assistant", "content": self.text_of(token_ids)}

    def of_length(self, length: int, *identity: object) -> list[int]:
        """Running text, from a place in the corpus that differs for each identity."""
        start = zlib.crc32(repr((length, identity)).encode())
        first = start % self.tokenizer.size
        start %= len(self._corpus)
        return [first, *islice(cycle(self._corpus), start, start + length - 1)]
