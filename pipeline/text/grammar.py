"""Keeps a reply inside a grammar, token by token, through llguidance."""

from collections.abc import Collection
from functools import lru_cache
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import InvalidInput
from pipeline.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher


def cause_of(problem: str) -> str:
    """llguidance's message without its quotes of the grammar, which the user never saw."""
    if "oneOf constraints are not supported" in problem:  # its own advice is not for users
        return "the branches of a oneOf may overlap, which anyOf would allow"
    first, *rest = problem.strip().splitlines()
    details = [line.removeprefix("error:") for line in rest if line.startswith("error:")]
    return "".join([first.rpartition("JSON schema: ")[2], *details[:1]])[:300].rstrip(":.")


def refusal(name: str, problem: str) -> InvalidInput:
    return InvalidInput(f"Cannot enforce {name}: {cause_of(problem)}. Change or remove that.")


class Grammar:
    """Where one reply stands in its grammar."""

    def __init__(self, matcher: LLMatcher, vocabulary_size: int, name: str) -> None:
        self._matcher = matcher
        self._size = vocabulary_size
        self._name = name
        self._forced: list[int] | None = None
        self._check(*matcher.get_grammar_warnings())

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def forced(self) -> list[int]:
        """The tokens of the text that must come next. Asking changes nothing."""
        if self._forced is None:
            tokens = self._matcher.compute_ff_tokens()
            self._forced = tokens[: self._matcher.validate_tokens(tokens)] if tokens else []
        return list(self._forced)

    def allows(self, token: int) -> bool:
        return self._matcher.validate_tokens([token]) == 1

    def forbidden(self) -> NDArray[np.bool_]:
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: self._size] == 0
        self._check()
        if mask.all():
            raise InvalidInput(f"This model has no token that continues {self._name}. Relax it.")
        return mask

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()
        forced = self._forced or []
        self._forced = forced[1:] if len(forced) > 1 and forced[0] == token else None

    def _check(self, *warnings: str) -> None:
        problems = (self._matcher.get_error(),) if self._matcher.is_error() else warnings
        if problems:
            raise refusal(self._name, problems[0])


class GrammarCompiler:
    """Holds llguidance's index of the vocabulary, which is slow to make."""

    def __init__(self, tokenizer: Tokenizer, marker_ids: Collection[int]) -> None:
        """``marker_ids`` are the control tokens that a grammar may spell as text."""
        from llguidance import LLTokenizer, TokenizerWrapper

        self._tokenizer = tokenizer
        self._hidden = tokenizer.control_ids.difference(marker_ids) | tokenizer.end_ids
        spellings = list(tokenizer.token_bytes)
        self._byte_ids = {
            spelling[0]: token
            for token, spelling in enumerate(spellings)
            if len(spelling) == 1 and token not in self._hidden
        }
        spellings.append(b"")  # an end token for llguidance, should the model have none
        for token, spelling in enumerate(spellings):
            if token in self._hidden or not spelling:
                spellings[token] = b"\xff<[%d]>" % token  # llguidance's mark of a special token

        class Vocabulary(SimpleNamespace):
            __call__ = staticmethod(lru_cache(maxsize=512)(self._encode))

        end_ids = sorted(tokenizer.end_ids) or [tokenizer.size]
        vocabulary = Vocabulary(tokens=spellings, eos_token_id=end_ids[0], bos_token_id=None)
        self._index = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=end_ids)

    def compile(self, lark: str, name: str) -> Grammar:
        """``name`` says in messages what the grammar was made from."""
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._index, lark, log_level=0, limits=limits)
        return Grammar(matcher, self._tokenizer.size, name)

    def _encode(self, text: bytes) -> list[int]:
        """Tokens that spell exactly ``text`` in the middle of a reply."""
        # Some tokenizers put a space before the first word. A line break in front takes it.
        for lead in ("", "\n"):
            tokens = self._tokenizer.encode(lead + text.decode(), add_special_tokens=False)
            spellings = list(map(self._tokenizer.spell, tokens))
            for start in range(3 if lead else 1):
                if b"".join(spellings[start:]) == text and self._hidden.isdisjoint(tokens[start:]):
                    return tokens[start:]
        return [self._byte_ids[byte] for byte in text if byte in self._byte_ids]
