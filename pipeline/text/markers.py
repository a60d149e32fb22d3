"""Finds a marker such as ``</think>`` in text that arrives in pieces."""


def split_at(text: str, marker: str) -> tuple[str, str, bool]:
    """The text that surely precedes the marker, the rest, and whether the rest has the marker.

    White space before the marker belongs to the rest. If the marker was not found, the rest
    may yet become it, and should be offered again with the next piece.
    """
    end = text.find(marker)
    found = end >= 0
    if not found:
        starts = range(max(len(text) - len(marker) + 1, 0), len(text) + 1)
        end = next(start for start in starts if marker.startswith(text[start:]))
    before = text[:end].rstrip()
    return before, text[len(before) :], found


def opens_with(text: str, marker: str) -> bool | None:
    """Whether the marker comes first, after any white space. None while it is too early to say."""
    text = text.lstrip()
    if text.startswith(marker):
        return True
    return None if marker.startswith(text) else False
