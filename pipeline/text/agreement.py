"""Finds, once for a model, the characters on which its tokenizer IR agrees with tokenizer.json."""

import random
from collections.abc import Iterable, Iterator
from itertools import groupby

from pipeline.text.encoders import Encoder
from pipeline.text.vocabulary import Vocabulary

# Tried one by one, with those of the vocabulary: alphabets, symbols, kana, wide forms and emoji.
_RANGES = ((0, 0x30FF), (0xFE00, 0xFFFF), (0x1F300, 0x1FAFF))
# These are letters in every version of Unicode that is in use, and are tried in runs.
_HAN_AND_HANGUL = ((0x4E00, 0x9FEF), (0xAC00, 0xD7A3))
# Samples of each kind of text that normalisers and pre-tokenizers treat differently.
_FRAGMENTS = [
    *("a", "The", " the", "I", "HTTP", "camelCase", "'s", "'LL", "’t", "İß", "é", "e\u0301"),
    *(" ", " ", "  ", "     ", "\n", "\n\n", "\t", "\r\n", "\0", "\xa0", "\u3000", "▁", "\u200d"),
    *("1", "23", "4567", "٣", "²", ".", ",", "?!", "-", "_", "/", "<", "<0x41>", '"', "```", "{}"),
    *("你好", "あ", "가", "\u1100\u1161", "\u0323", "\u0302", "ﬁ", "Ａ", "привет", "हिं", "😀"),
]
_MIXTURES = 3000
_RUN = 32
_BATCH = 4096  # texts at once, which bounds the memory


def agreed_characters(ir: Encoder, file: Encoder, vocabulary: Vocabulary) -> str:
    """The characters that the IR may encode, as the inside of a regex class. Empty for none.

    The two libraries know different versions of Unicode, so a single character that they differ
    on is only left out. A difference on a mixed text or a vocabulary entry rules the IR out.
    """
    entries = [entry.decode(errors="ignore") for entry in vocabulary.entries()]
    letters = _characters_in(_HAN_AND_HANGUL)
    if any(_differing(ir, file, _varied_texts(entries, vocabulary) + _runs(letters))):
        return ""
    others = set("".join([*entries, *_characters_in(_RANGES)])).difference(letters)
    # Each is tried beside a space, letters and digits. Only runs that differ are tried singly.
    trials = [f" {each}the{each}12{each}'s\n" for each in sorted(others)]
    runs = _runs(trials)
    doubtful = [runs.index(run) * _RUN for run in _differing(ir, file, runs)]
    failed = _differing(ir, file, [trial for at in doubtful for trial in trials[at : at + _RUN]])
    return _as_class(others.difference(trial[1] for trial in failed).union(letters))


def _characters_in(ranges: Iterable[tuple[int, int]]) -> list[str]:
    return [chr(code) for first, last in ranges for code in range(first, last + 1)]


def _runs(texts: list[str]) -> list[str]:
    return ["".join(texts[start : start + _RUN]) for start in range(0, len(texts), _RUN)]


def _as_class(characters: set[str]) -> str:
    codes = sorted(map(ord, characters))
    spans = ([*span] for _, span in groupby(enumerate(codes), lambda pair: pair[1] - pair[0]))
    return "".join(rf"\U{span[0][1]:08x}-\U{span[-1][1]:08x}" for span in spans)


def _varied_texts(entries: list[str], vocabulary: Vocabulary) -> list[str]:
    choose = random.Random(0).choices
    added = [token.text for token in vocabulary.added]
    pools = [_FRAGMENTS, _FRAGMENTS + choose(added, k=8) if added else _FRAGMENTS, entries]
    mixtures = ["".join(choose(pools[n % 3], k=1 + n % 11)) for n in range(_MIXTURES)]
    return [*mixtures, *(f"a{text}b {text} {text}\n" for text in added), *entries]


def _differing(first: Encoder, second: Encoder, texts: list[str]) -> Iterator[str]:
    for start in range(0, len(texts), _BATCH):
        batch = texts[start : start + _BATCH]
        results = zip(batch, first.encode(batch), second.encode(batch), strict=True)
        yield from (text for text, one, other in results if one != other)
