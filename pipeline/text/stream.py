"""Turn tokens into text as they arrive."""

import codecs
from collections.abc import Sequence

from pipeline.text.tokenizer import Tokenizer

_LONGEST_UNFINISHED_CHARACTER = 3  # bytes, and so tokens


class TextStream:
    """The text that tokens add to ``context_ids``, in whole characters.

    Control tokens are dropped, but for those in ``keep``.
    """

    def __init__(
        self, tokenizer: Tokenizer, context_ids: Sequence[int], keep: frozenset[int] = frozenset()
    ) -> None:
        self._tokenizer = tokenizer
        self._dropped = tokenizer.control_ids - keep
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        for token_id in context_ids[-_LONGEST_UNFINISHED_CHARACTER:]:
            self._decoder.decode(tokenizer.spell(token_id))
        # A space that opens a text is the tokenizer's own. One that continues a text is real.
        opens_text = len(context_ids) == 0 or context_ids[-1] in tokenizer.control_ids
        self._expects_dummy_space = tokenizer.drops_first_space and opens_text

    def push(self, token_id: int) -> str:
        if token_id in self._dropped:
            return ""
        spelling = self._tokenizer.spell(token_id)
        if self._expects_dummy_space and spelling:
            self._expects_dummy_space = False
            spelling = spelling.removeprefix(b" ")
        return self._decoder.decode(spelling)

    def finish(self) -> str:
        """U+FFFD if the tokens ended inside a character."""
        return self._decoder.decode(b"", final=True)
