"""Figures and tables as plain text."""

from collections.abc import Iterable, Sequence


def size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  " + "  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)
    return "\n".join([title, *lines])
