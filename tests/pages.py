"""The code in the README and the manual."""

import re
import textwrap

_BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.DOTALL | re.MULTILINE)


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page, heading=None):
    """Each block of Python from `heading` on, padded so that a traceback gives the page's line."""
    text = read(page)
    for block in _BLOCK.finditer(text, text.index(f"## {heading}\n") if heading else 0):
        yield "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
