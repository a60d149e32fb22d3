"""Text to token ids and back."""

import json
import re
import threading
from collections.abc import Iterable
from dataclasses import astuple
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import openvino as ov

from pipeline.errors import InvalidInput
from pipeline.sources import ModelFiles
from pipeline.store import Store
from pipeline.text import tokenizer_ir as ir
from pipeline.text.declarations import (
    DECLARING_FILES,
    AddedToken,
    added_tokens,
    end_ids,
    spaces_first_text_only,
)
from pipeline.text.extension import compile_tokenizer, load_extension
from pipeline.text.literals import longest_of, well_formed
from pipeline.text.spellings import read_spellings
from pipeline.text.tokenizer_graph import plain_graph, surrounding_ids

MAX_CHARACTERS = 4_000_000  # about a million tokens

_FORMAT = 3  # raise it when anything that _derive writes changes
_GRAPH, _SPELLINGS, _OFFSETS, _FACTS = "plain.xml", "spellings.bin", "offsets.npy", "facts.json"

# Unicode's White_Space. Python's own list has four more, which tokenizers do not strip.
_WHITE_SPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)


def check_length(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise InvalidInput(
            f"The prompt has more than {MAX_CHARACTERS:,} characters, which is far beyond any "
            "context. Shorten it."
        )


class Tokenizer:
    """A model's tokenizer. Any thread may use it."""

    def __init__(self, files: ModelFiles, store: Store) -> None:
        load_extension()
        folder = store.fetch(
            "tokenizers",
            _key(files, store),
            lambda empty: _derive(files, empty),
            label=f"the tokenizer of {files.name}",
        )
        self._request = compile_tokenizer(folder / _GRAPH).create_infer_request()
        self._request_lock = threading.Lock()
        self._spellings = (folder / _SPELLINGS).read_bytes()
        self._offsets: np.ndarray = np.load(folder / _OFFSETS)

        facts = json.loads((folder / _FACTS).read_bytes())
        added = [AddedToken(*fields) for fields in facts["added"]]
        self._added = {token.text: token for token in added}
        self._added_pattern = re.compile(f"({longest_of(self._added)})")
        self._before: list[int] = facts["before"]
        self._after: list[int] = facts["after"]
        self._adds_first_space: bool = facts["adds_first_space"]

        self.size = len(self._offsets) - 1
        self.drops_first_space: bool = facts["drops_first_space"]
        self.added_tokens = {token.text: token.id for token in added}
        self.control_ids = frozenset(token.id for token in added if token.control)
        self.end_ids = frozenset(i for i in end_ids(files, self.added_tokens) if i < self.size)

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """What each id spells in the middle of a text."""
        return [self._spellings[start:end] for start, end in pairwise(self._offsets.tolist())]

    def spell(self, token_id: int) -> bytes:
        """One entry of ``token_bytes``. An id that only pads the output layer spells nothing."""
        if not 0 <= token_id < self.size:
            return b""
        return self._spellings[self._offsets[token_id] : self._offsets[token_id + 1]]

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of ``text``, in which a control token's spelling is that token."""
        check_length(len(text))
        ids = self.encode_marked(well_formed(text))
        if not add_special_tokens:
            return ids
        has_start = ids[: len(self._before)] == self._before
        return ([] if has_start else self._before) + ids + self._after

    def encode_marked(self, text: str, marks: Iterable[str] = ()) -> list[int]:
        """Look for added tokens first and remove ``marks`` second, so that a mark breaks one."""
        parts = self._added_pattern.split(text)
        plain, tokens = parts[::2], [self._added[spelling] for spelling in parts[1::2]]
        for mark in marks:
            plain = [part.replace(mark, "") for part in plain]
        for index, token in enumerate(tokens):
            if token.strips_left:
                plain[index] = plain[index].rstrip(_WHITE_SPACE)
            if token.strips_right:
                plain[index + 1] = plain[index + 1].lstrip(_WHITE_SPACE)
        if self._adds_first_space and plain[0][:1] not in ("", " ", "▁"):
            plain[0] = " " + plain[0]

        encoded = iter(self._encode_plain([part for part in plain if part]))
        ids = next(encoded) if plain[0] else []
        for token, part in zip(tokens, plain[1:], strict=True):
            ids.append(token.id)
            if part:
                ids += next(encoded)
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """The text of ``ids``, without control tokens."""
        spelled = b"".join(self.spell(id_) for id_ in ids if id_ not in self.control_ids)
        text = spelled.decode(errors="replace")
        return text.removeprefix(" ") if self.drops_first_space else text

    def _encode_plain(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        spans = ir.pack([text.encode() for text in texts])
        with self._request_lock:
            begins, ends, ids = (array.tolist() for array in self._request.infer(spans).values())
        return [ids[begin:end] for begin, end in zip(begins, ends, strict=True)]


def _derive(files: ModelFiles, folder: Path) -> None:
    """Writes, once for each tokenizer, all that ``Tokenizer`` loads."""
    encoder, decoder = ir.read(files.tokenizer), ir.read(files.detokenizer)
    spellings, drops_first_space = read_spellings(decoder)
    added = added_tokens(files.folder, spellings)
    spellings += [b""] * (max((token.id + 1 for token in added), default=0) - len(spellings))
    for token in added:
        spellings[token.id] = token.text.replace(ir.SPACE, " ").encode()
    before, after = surrounding_ids(encoder.clone())
    graph, adds_first_space = plain_graph(
        encoder, {token.id for token in added}, spaces_first_text_only(files.folder)
    )

    ov.save_model(graph, folder / _GRAPH, compress_to_fp16=False)
    (folder / _SPELLINGS).write_bytes(b"".join(spellings))
    np.save(folder / _OFFSETS, ir.offsets(spellings))
    facts = {
        "added": [astuple(token) for token in added],
        "before": before,
        "after": after,
        "adds_first_space": adds_first_space,
        "drops_first_space": drops_first_space,
    }
    (folder / _FACTS).write_text(json.dumps(facts), encoding="utf-8")


def _key(files: ModelFiles, store: Store) -> object:
    graphs = [files.tokenizer, files.detokenizer]
    paths = graphs + [graph.with_suffix(".bin") for graph in graphs]
    paths += [files.folder / name for name in DECLARING_FILES]
    hashes = [store.content_hash(path) if path.is_file() else None for path in paths]
    return ["plain text", _FORMAT, ov.__version__, hashes]
