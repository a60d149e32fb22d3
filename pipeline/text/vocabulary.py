"""All that a tokenizer is apart from its encoder, read from its file or from its IRs."""

import json
import re
from dataclasses import astuple, dataclass
from functools import cached_property
from itertools import pairwise, starmap
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import openvino as ov

from pipeline.sources.declarations import AddedToken, added_tokens, named_texts
from pipeline.sources.tokenizer_file import SPACE
from pipeline.text import tokenizer_ir as ir
from pipeline.text.literals import longest_of
from pipeline.text.tokenizer_graph import surrounding_ids

if TYPE_CHECKING:
    import tokenizers

_SPELLINGS, _OFFSETS, _FACTS = "spellings.bin", "offsets.npy", "vocabulary.json"
_BYTE_TOKENS = {b"<0x%02X>" % byte: bytes([byte]) for byte in range(256)}
# Byte-level vocabularies write these bytes as the characters from U+0100 on.
_UNPRINTABLE = dict(enumerate([*range(33), *range(127, 161), 173], 256))

# Unicode's White_Space. Python's own list has four more, which tokenizers do not strip.
_WHITE_SPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)


@dataclass(frozen=True)
class Vocabulary:
    spellings: bytes  # what each id spells in the middle of a text, end to end
    offsets: np.ndarray
    added: list[AddedToken]
    before: list[int]  # the ids that go before a text, such as BOS
    after: list[int]
    drops_first_space: bool  # a text's first space is a dummy

    @classmethod
    def of_file(cls, file: tokenizers.Tokenizer, folder: Path) -> Vocabulary:
        named = named_texts(folder)
        added = [
            AddedToken(id_, t.content, t.special or t.content in named, t.lstrip, t.rstrip)
            for id_, t in sorted(file.get_added_tokens_decoder().items())
        ]
        # A decoder may treat the first token differently, so each is decoded after a word.
        word = file.encode("a", add_special_tokens=False).ids
        start = len(file.decode(word, skip_special_tokens=False))
        ids = range(max(file.get_vocab().values()) + 1)
        texts = file.decode_batch([[*word, id_] for id_ in ids], skip_special_tokens=False)
        spellings = [text[start:].encode() for text in texts]
        is_byte_level = "ByteLevel" in repr(file.decoder)
        for id_, text in enumerate(texts):
            if "\ufffd" in text:  # only a part of a character
                name = file.id_to_token(id_).encode()
                whole = _from_printable(name) if is_byte_level else spellings[id_]
                spellings[id_] = _BYTE_TOKENS.get(name, whole)
        for token in added if is_byte_level else ():
            spellings[token.id] = token.text.encode()

        marked = file.encode("a")
        first = marked.sequence_ids.index(0)
        spaced = next((id_ for id_ in ids if re.fullmatch(rb" \w+", spellings[id_])), None)
        drops = spaced is not None and not file.decode([spaced]).startswith(" ")
        before, after = marked.ids[:first], marked.ids[first + len(word) :]
        return cls(b"".join(spellings), ir.offsets(spellings), added, before, after, drops)

    @classmethod
    def of_ir(cls, encoder: ov.Model, decoder: ov.Model, folder: Path) -> Vocabulary:
        spellings, drops = ir.strings(ir.only(decoder, "VocabDecoder"), 1), False
        for node in decoder.get_ordered_ops():
            match node.get_type_name():
                case "CharsToBytes":
                    spellings = list(map(_from_printable, spellings))
                case "ByteFallback":
                    spellings = [_BYTE_TOKENS.get(spelling, spelling) for spelling in spellings]
                case "RegexNormalization":
                    search = ir.searched_for(node)
                    drops |= search.startswith((b"^ ", b"(^ )"))
                    if search == SPACE.encode():
                        spellings = [spelling.replace(search, b" ") for spelling in spellings]
        ids = {spelling: id_ for id_, spelling in enumerate(spellings)}
        added = added_tokens(folder, lambda text: ids.get(text.encode()))
        spellings += [b""] * (max((token.id + 1 for token in added), default=0) - len(spellings))
        for token in added:
            spellings[token.id] = token.text.replace(SPACE, " ").encode()
        before, after = surrounding_ids(encoder)
        return cls(b"".join(spellings), ir.offsets(spellings), added, before, after, drops)

    @classmethod
    def load(cls, folder: Path) -> Vocabulary:
        added, *facts = json.loads((folder / _FACTS).read_bytes())
        spellings, offsets = (folder / _SPELLINGS).read_bytes(), np.load(folder / _OFFSETS)
        return cls(spellings, offsets, [AddedToken(*fields) for fields in added], *facts)

    def save(self, folder: Path) -> None:
        (folder / _SPELLINGS).write_bytes(self.spellings)
        np.save(folder / _OFFSETS, self.offsets)
        facts = [list(map(astuple, self.added)), self.before, self.after, self.drops_first_space]
        (folder / _FACTS).write_text(json.dumps(facts), encoding="utf-8")

    def entries(self) -> list[bytes]:
        bounds = self.offsets.tolist()
        return list(map(self.spellings.__getitem__, starmap(slice, pairwise(bounds))))

    def split(self, text: str, mark: str = "") -> tuple[list[str], list[AddedToken]]:
        """The plain texts without ``mark``, and between them the added tokens that have none."""
        parts = self._added_pattern.split(text)
        plain, tokens = parts[::2], [self._added_by_text[spelling] for spelling in parts[1::2]]
        if mark:
            plain = [part.replace(mark, "") for part in plain]
        for index, token in enumerate(tokens):
            if token.strips_left:
                plain[index] = plain[index].rstrip(_WHITE_SPACE)
            if token.strips_right:
                plain[index + 1] = plain[index + 1].lstrip(_WHITE_SPACE)
        return plain, tokens

    @cached_property
    def _added_by_text(self) -> dict[str, AddedToken]:
        return {token.text: token for token in self.added}

    @cached_property
    def _added_pattern(self) -> re.Pattern[str]:
        return re.compile(f"({longest_of(self._added_by_text)})")


def _from_printable(name: bytes) -> bytes:
    return name.decode().translate(_UNPRINTABLE).encode("latin-1", "replace")
