"""End streamed text at a stop string, without ever emitting part of it."""

from collections.abc import Iterable


class StopFilter:
    """Passes text on up to the first stop string to be completed, however the text is cut."""

    def __init__(self, stop_strings: Iterable[str]) -> None:
        self._matchers = [_Matcher(string) for string in set(stop_strings) if string]
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        if self.stopped:
            return ""
        if not self._matchers:
            return text
        pending = self._held + text
        for end, character in enumerate(text, len(self._held) + 1):
            found = [matcher.matched for matcher in self._matchers if matcher.completes(character)]
            if found:
                self.stopped, self._held = True, ""
                return pending[: end - max(found)]
        safe = len(pending) - max(matcher.matched for matcher in self._matchers)
        self._held = pending[safe:]
        return pending[:safe]

    def finish(self) -> str:
        """The ending that was held back because it might have begun a stop string."""
        held, self._held = self._held, ""
        return held


class _Matcher:
    """Knuth-Morris-Pratt: a character costs the same however long the string is."""

    def __init__(self, string: str) -> None:
        self._string = string
        self._fallbacks = [0, 0]  # by length matched: the longest shorter match that it implies
        for character in string[1:]:
            self._fallbacks.append(self._extend(self._fallbacks[-1], character))
        self.matched = 0

    def completes(self, character: str) -> bool:
        self.matched = self._extend(self.matched, character)
        return self.matched == len(self._string)

    def _extend(self, matched: int, character: str) -> int:
        while matched and self._string[matched] != character:
            matched = self._fallbacks[matched]
        return matched + (self._string[matched] == character)
