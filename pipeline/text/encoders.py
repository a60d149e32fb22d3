"""The two ways from text to ids: openvino-tokenizers' IR, and the model's own file."""

import secrets
import threading
from abc import ABC, abstractmethod
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import openvino as ov

from pipeline.sources.declarations import AddedToken
from pipeline.sources.tokenizer_file import SPACE
from pipeline.text import tokenizer_ir as ir
from pipeline.text.extension import compile_tokenizer
from pipeline.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    import tokenizers

Parts = tuple[list[str], list[AddedToken]]  # as ``Vocabulary.split`` gives them


class Encoder(ABC):
    """Adds no BOS or EOS. Any thread may use it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def encode(self, texts: list[str]) -> list[list[int]]:
        return self._encode_parts(list(map(self._vocabulary.split, texts)))

    def encode_marked(self, text: str, mark: str) -> list[int]:
        """An added token that ``mark`` breaks stays plain text."""
        return self._encode_parts([self._vocabulary.split(text, mark)])[0]

    @abstractmethod
    def _encode_plain(self, texts: list[str], opening: list[bool]) -> list[list[int]]:
        """Never an added token. ``opening`` says which of ``texts`` follow no added token."""

    def _encode_parts(self, splits: list[Parts]) -> list[list[int]]:
        texts = [text for plain, _ in splits for text in plain if text]
        opening = [not at for plain, _ in splits for at, text in enumerate(plain) if text]
        encoded = iter(self._encode_plain(texts, opening) if texts else ())
        results = []
        for plain, tokens in splits:
            ids = next(encoded) if plain[0] else []
            for token, text in zip(tokens, plain[1:], strict=True):
                ids.append(token.id)
                ids += next(encoded) if text else ()
            results.append(ids)
        return results


class IrEncoder(Encoder):
    def __init__(self, vocabulary: Vocabulary, graph: ov.Model | Path, adds_space: bool) -> None:
        """``graph`` and ``adds_space`` are from ``plain_graph``."""
        super().__init__(vocabulary)
        self._request = compile_tokenizer(graph).create_infer_request()
        self._request_lock = threading.Lock()
        self._adds_space = adds_space

    def _encode_plain(self, texts: list[str], opening: list[bool]) -> list[list[int]]:
        if self._adds_space:
            pairs = zip(texts, opening, strict=True)
            texts = [" " * (opens and text[0] not in (" ", SPACE)) + text for text, opens in pairs]
        spans = ir.pack([text.encode() for text in texts])
        with self._request_lock:
            begins, ends, ids = (array.tolist() for array in self._request.infer(spans).values())
        return [ids[begin:end] for begin, end in zip(begins, ends, strict=True)]


class FileEncoder(Encoder):
    def __init__(self, vocabulary: Vocabulary, file: tokenizers.Tokenizer) -> None:
        super().__init__(vocabulary)
        self._file = file
        unknown = getattr(file.model, "unk_token", None) or "<unk>"
        self._controls = {t.id for t in vocabulary.added if t.control and t.text != unknown}
        self._separator = secrets.token_hex()

    def encode(self, texts: list[str]) -> list[list[int]]:
        return _ids(self._file, texts)

    def encode_marked(self, text: str, mark: str) -> list[int]:
        whole, parts = text.replace(mark, ""), self._vocabulary.split(text, mark)
        if parts == self._vocabulary.split(whole):
            # The file's own search follows more rules, but may find a token in what it normalises.
            [ids] = self.encode([whole])
            found = Counter(filter(self._controls.__contains__, ids))
            if found <= Counter(token.id for token in parts[1]):
                return ids
        return self._encode_parts([parts])[0]

    def _encode_plain(self, texts: list[str], opening: list[bool]) -> list[list[int]]:
        pairs = zip(texts, opening, strict=True)
        encoded = _ids(self._plain, [self._separator * (not opens) + text for text, opens in pairs])
        return [
            [id_ for found in ids[not opens :] for id_ in self._as_text(found)]
            for ids, opens in zip(encoded, opening, strict=True)
        ]

    def _as_text(self, id_: int) -> list[int]:
        """Spells out a control token that plain text gave, as it is also a vocabulary entry."""
        if id_ not in self._controls:
            return [id_]
        letters = self._file.id_to_token(id_)
        return [token.id for letter in letters for token in self._file.model.tokenize(letter)]

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        """The file's tokenizer without its added tokens.

        Its only one is the separator, which makes a text encode as it would after an added token.
        """
        from tokenizers import AddedToken, Tokenizer

        plain = Tokenizer(self._file.model)
        plain.normalizer, plain.pre_tokenizer = self._file.normalizer, self._file.pre_tokenizer
        plain.add_tokens([AddedToken(self._separator, normalized=False)])
        return plain


def _ids(tokenizer: tokenizers.Tokenizer, texts: list[str]) -> list[list[int]]:
    return [each.ids for each in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
