import re
from itertools import pairwise
from random import Random

import pytest
from rich.cells import cell_len

from pipeline.chat.markdown import Renderer

REPLY = """\
# A **title**

Some *prose*, with `code` and **bold words that run on**, is wrapped at words.

* An item that is long enough to need a second line
  1. and one within it
> A quotation that is long enough to need a second line

```python
def f(*args, **more):  # a line of code is never wrapped
```
---
| Name | Size |
|---|---|
| `a` | 1 |
The end"""


def rendered(pieces, width=30, styled=True):
    renderer = Renderer(width, styled)
    return "".join(map(renderer.push, pieces)) + renderer.finish()


def plain(text):
    return re.sub(r"\x1b\[[\d;]*m", "", text)


def test_markers_become_styles_and_lines_wrap_at_words():
    shown = rendered([REPLY])
    assert "\x1b[1mbold\x1b[0m" in shown and "\x1b[3mprose\x1b[0m," in shown
    text, _, table = plain(shown).partition("─" * 30 + "\n")
    assert text.splitlines() == [
        *("A title", "", "Some prose, with code and bold", "words that run on, is wrapped"),
        *("at words.", "", "• An item that is long enough", "  to need a second line"),
        *("  1. and one within it", "> A quotation that is long", "> enough to need a second line"),
        *("", "```python", "def f(*args, **more):  # a line of code is never wrapped", "```"),
    ]
    assert re.findall(r"[\w|`]+", table) == ["Name", "Size", "a", "1", "The", "end"]


@pytest.mark.parametrize("styled", [True, False])
def test_the_cut_into_tokens_does_not_show(styled):
    random = Random(0)
    for _ in range(20):
        cuts = [0, *sorted(random.sample(range(len(REPLY)), 120)), len(REPLY)]
        pieces = [REPLY[start:stop] for start, stop in pairwise(cuts)]
        assert plain(rendered(pieces, styled=styled)) == plain(rendered([REPLY], styled=styled))
    assert rendered(REPLY, 80, styled=False) == REPLY + "\n"


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4 = 24",
        "a * b * c",
        "__init__ and _x_",
        r"\(x\) &amp; <b>",
        "[a](http://b.test)",
        "**a",
        "COUNT(*), SUM(*)",
        "*.py,*.txt",
        "(a+b)*(c+d)*(e+f)",
        "    # code",
        "1. ```sh\n   # code\n   ```",
        "| a |\n|---|\n| b | c |",
        "| a <b> |",
    ],
)
def test_what_only_looks_like_markdown_stays(text):
    assert plain(rendered(text)) == text + "\n"


def test_wide_characters_wrap_too():
    assert {cell_len(line) for line in rendered("你好" * 30).splitlines()} == {30}


@pytest.mark.parametrize("token", ["word ", "a", "*a ", "`", "-", " ", "你", "| a |\n", "```"])
def test_little_is_ever_held_back(token):
    renderer = Renderer(80)
    for _ in range(2000):
        renderer.push(token)
        assert len(renderer._held) <= 310 and len(renderer._table) <= 100
