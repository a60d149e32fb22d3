"""Renders Markdown for a terminal as it arrives.

What has been given out never changes, and little is held back: a word, a span such as **this one**
until it closes, or a table. So each token costs the same, however long the reply is.
"""

import re
from collections.abc import Iterator
from itertools import islice

from markdown_it import MarkdownIt
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.style import Style
from rich.table import Table
from rich.text import Text

_LONGEST_SPAN = 300  # characters. A marker that is still open after these is only text.
_MOST_ROWS = 100  # of a table; the rest of a longer one is shown as it is
_WIDE = "\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef"  # a line may break between any two of these
_WORD = re.compile(rf"\s+|[{_WIDE}]|[^\s{_WIDE}]+")
_WHOLE_WORDS = re.compile(rf".*[\s{_WIDE}]")
_MARGIN, _ITEM = r"[\s>]*", r"[-*+] |\d{1,9}[.)] "
# The start of a line that may still become a heading, a list item, a rule or a code fence.
_UNDECIDED = re.compile(
    rf"{_MARGIN}([-*+#]*|\d{{1,9}}[.)]?|[-*_ ]*|({_ITEM})? *(`{{0,2}}|~{{1,2}}|(```|~~~).*))"
)
_BLOCK = re.compile(rf"(?P<heading> {{0,3}}#{{1,6}} )|{_MARGIN}(?:{_ITEM})?")
_FENCE = re.compile(rf"{_MARGIN}(?:{_ITEM})? *(`{{3,}}|~{{3,}})[^`]*")
_CELL = re.compile(r"\|((?:\\.|`[^`]*`|[^|])*)")
# What must precede and follow a marker that opens emphasis. So 2*3*4, COUNT(*) and *.py stay text.
_BEFORE_EMPHASIS, _EMPHASISED = re.compile(rf"|[\s(\[\"'“{_WIDE}]"), re.compile(r"[\w\"'“$¿¡]")
_RULE = re.compile(r"\s*([-*_])(\s*\1){2,}\s*")
_OPEN_MARKER = re.compile(r"`|(?<![\w*])\*+[^\s*]")
_CODE, _HEADING, _DIM = Style(color="cyan"), Style(bold=True, underline=True), Style(dim=True)
_STYLES = {"strong": Style(bold=True), "em": Style(italic=True)}
# Links, escapes and HTML stay as they are, so that no address or formula loses a character.
_INLINE = MarkdownIt("zero").enable(["emphasis", "backticks"])


class Renderer:
    def __init__(self, width: int, styled: bool = True) -> None:
        """Unless it is ``styled``, it only wraps lines, and every marker stays."""
        self._width, self._styled = max(width, 20), styled
        self._held = ""  # of the current line
        self._fence: str | None = None
        self._table: list[str] = []
        self._begin_line()

    def push(self, text: str) -> str:
        *lines, rest = text.split("\n")
        shown = [self._end_line(line) for line in lines]
        self._held += rest
        return "".join(shown) + self._ready(at_end=False)

    def finish(self) -> str:
        return (self._end_line("") if self._held or self._is_begun else "") + self._end_table()

    def _begin_line(self) -> None:
        self._is_begun, self._style = False, Style.null()
        self._column, self._indent, self._space = 0, "", ""

    def _end_line(self, rest: str) -> str:
        self._held += rest
        line = self._held
        if self._is_begun:
            shown = self._ready(at_end=True)
        elif self._is_table_row():
            self._table.append(line)
            self._held = ""
            return self._end_table() if len(self._table) >= _MOST_ROWS else ""
        elif (fence := _FENCE.fullmatch(line)) and self._fence is None:
            self._fence, shown = fence[1], self._end_table() + self._paint(line, _DIM)
        elif self._fence and self._fence in line and not line.strip(" \t>`~"):
            self._fence, shown = None, self._paint(line, _DIM)
        elif self._styled and not self._fence and _RULE.fullmatch(line):
            shown = self._end_table() + self._paint("─" * self._width, _DIM)
        else:
            shown = self._ready(at_end=True)
        self._held = ""
        self._begin_line()
        return shown + "\n"

    def _ready(self, at_end: bool) -> str:
        """Takes from the line all that later text cannot change."""
        shown, is_long = "", len(self._held) > _LONGEST_SPAN
        if not self._is_begun:
            may_change = self._is_table_row() or (not is_long and _UNDECIDED.fullmatch(self._held))
            if may_change and not at_end:
                return ""
            shown, self._is_begun = self._end_table() + self._line_start(), True
        if self._fence:  # code is neither wrapped nor indented, so that it can be copied
            code, self._held = self._held, ""
            return shown + self._paint(code, _CODE)
        words = _WHOLE_WORDS.match(self._held)
        end = len(self._held) if at_end or (is_long and not words) else words.end() if words else 0
        spans, is_open = self._spans(self._held[:end])
        if is_open and not (at_end or is_long):
            return shown
        self._held = self._held[end:]
        return shown + "".join(self._wrapped(spans))

    def _is_table_row(self) -> bool:
        return self._styled and not self._fence and self._held.lstrip().startswith("|")

    def _end_table(self) -> str:
        lines, self._table = self._table, []
        rows = [_CELL.findall(line.strip().removesuffix("|")) for line in lines]
        is_regular = len(rows) > 1 and len(set(map(len, rows))) == 1
        if not is_regular or lines[1].strip(" |:-") or 6 * len(rows[0]) > self._width:
            return "".join(f"{line}\n" for line in lines)
        header, _, *body = ([Text.assemble(*self._spans(c.strip())[0]) for c in r] for r in rows)
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for cell in header:
            table.add_column(cell, overflow="fold")
        for row in body:
            table.add_row(*row)
        console = Console(width=self._width, force_terminal=True, color_system="standard")
        with console.capture() as captured:
            console.print(table)
        return captured.get()

    def _line_start(self) -> str:
        block = _BLOCK.match(self._held)
        if self._fence or not block:
            return ""
        start, self._held = block[0], self._held[block.end() :]
        if self._styled and block["heading"]:
            start, self._style = "", _HEADING
        elif self._styled and start.endswith("* "):
            start = f"{start[:-2]}• "
        self._indent = re.sub(r"[^>\t]", " ", start)[: self._width // 2]
        self._column = cell_len(start.expandtabs())
        return start

    def _spans(self, text: str) -> tuple[list[tuple[str, Style]], bool]:
        """The styled parts of ``text``, and whether it has a marker that may yet be closed."""
        if not (self._styled and ("*" in text or "`" in text)):
            return [(text, self._style)], False
        spans: list[tuple[str, Style]] = []
        styles: list[Style | None] = []  # of the open spans. None for one whose markers stay.
        is_open = False
        tokens = [t for t in _INLINE.parseInline(text)[0].children or () if t.nesting or t.content]
        for at, token in enumerate(tokens):
            style = Style.combine([self._style, *filter(None, styles)])
            if token.nesting > 0:
                first = next(each for each in islice(tokens, at, None) if not each.nesting)
                is_text = "_" in token.markup or not (
                    _BEFORE_EMPHASIS.fullmatch(spans[-1][0][-1:] if spans else "")
                    and (first.type == "code_inline" or _EMPHASISED.match(first.content))
                )
                styles.append(None if is_text else _STYLES[token.tag])
                spans += [(token.markup, style)] if is_text else []
            elif token.nesting < 0:
                spans += [(token.markup, style)] if styles.pop() is None else []
            elif token.type == "code_inline":
                spans.append((token.content, style + _CODE))
            else:
                spans.append((token.content, style))
                is_open |= bool(_OPEN_MARKER.search(token.content))
        return spans, is_open

    def _wrapped(self, spans: list[tuple[str, Style]]) -> Iterator[str]:
        word: list[tuple[str, Style]] = []  # its style may change, as in "**this**,"
        for text, style in spans:
            for part in _WORD.findall(text):
                if part.isspace() or cell_len(part[0]) > 1:
                    yield self._placed(word)
                    word = []
                if part.isspace():
                    self._space += part.replace("\t", " ")
                else:
                    word.append((part, style))
        yield self._placed(word)

    def _placed(self, word: list[tuple[str, Style]]) -> str:
        if not word:
            return ""
        length = sum(cell_len(text) for text, _ in word)
        before, self._space = self._space, ""
        self._column += len(before) + length
        if self._column > self._width and self._column - len(before) - length > len(self._indent):
            before, self._column = "\n" + self._indent, len(self._indent) + length
        return before + "".join(self._paint(*part) for part in word)

    def _paint(self, text: str, style: Style) -> str:
        return style.render(text) if self._styled else text
