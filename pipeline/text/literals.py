"""Find many fixed strings in one pass, and mark the occurrences that must stay plain text."""

import re
from collections.abc import Iterable
from itertools import groupby
from os.path import commonprefix


def well_formed(text: str) -> str:
    """Join surrogate pairs and turn lone surrogates, which UTF-8 cannot hold, into U+FFFD."""
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def longest_of(strings: Iterable[str]) -> str:
    """A pattern shaped like a trie, so that thousands of strings cost no more than a few."""
    ordered = sorted(set(strings))
    if not ordered:
        return "(?!)"
    shared = commonprefix(ordered)  # noqa: RUF071 (these are not paths)
    tails = [string[len(shared) :] for string in ordered]
    branches = [longest_of(group) for first, group in groupby(tails, lambda t: t[:1]) if first]
    if not branches:
        return re.escape(shared)
    return f"{re.escape(shared)}(?:{'|'.join(branches)}){'' if tails[0] else '?'}"


class Shield:
    """Breaks every spelling of some tokens with a mark, which the tokenizer later removes."""

    def __init__(self, tokens: Iterable[str], deleted: Iterable[str], added: Iterable[str]) -> None:
        """``deleted`` is what the template removes from texts. Other ``added`` tokens survive."""
        tokens = [token for token in tokens if len(token) > 1]
        self._openings = {token[:end] for token in tokens for end in range(1, len(token))}
        starts = longest_of(tokens)
        if cuts := [text[0] for text in deleted]:  # a deletion could join two halves of a token
            starts += f"|(?!{longest_of(added)}){longest_of(self._openings)}{longest_of(cuts)}"
        self._starts = re.compile(f"(?={starts}).", re.DOTALL)
        self._longest = max(map(len, tokens), default=0)

    def __call__(self, text: str, mark: str) -> str:
        text = self._starts.sub(lambda first: first[0] + mark, text)
        # The template may put another text right after this one, which could finish a token.
        end = len(text.rstrip())
        tail = range(max(0, end - self._longest), end)
        for start in [start for start in reversed(tail) if text[start:end] in self._openings]:
            text = text[: start + 1] + mark + text[start + 1 :]
        return text
