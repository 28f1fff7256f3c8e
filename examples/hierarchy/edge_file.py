"""Read (child, parent) rows from a CSV or TSV file, as people and spreadsheets save them."""

import codecs
import collections
import csv
import io
import re
import unicodedata
import warnings
from pathlib import Path
from typing import NamedTuple

from hierarchy.graph import Hierarchy, HierarchyError, Link

# In order of preference: names are likelier to hold a comma than a semicolon or a tab.
DELIMITERS = "\t;,|"
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
PARENT_WORDS = re.compile(
    r"\b(parent|hypernym|ancestor|broader|manager|boss|super(class|category|type|visor))s?\b"
)
CHILD_WORDS = re.compile(
    r"\b(child|children|hyponym|descendant|narrower|employee|sub(class|category|type))s?\b"
)
OTHER_HEADER_WORDS = re.compile(
    r"\b(id|name|node|source|target|src|dst|from|to|term|concept|category|label|item|col|column)\b"
)


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_edges(path: Path, header: bool | None = None) -> Hierarchy:
    """The hierarchy in a file. `header` says whether the first row names the columns."""
    try:
        links = _links(_rows(_decode(path.read_bytes())), header)
        _warn_of_lookalikes(links)
        return Hierarchy.from_links(links)
    except OSError as error:
        raise HierarchyError(f"{path}: {error.strerror}") from None
    except HierarchyError as error:
        raise HierarchyError(f"{path}: {error}") from None


def _decode(data: bytes) -> str:
    marked = [name for mark, name in BYTE_ORDER_MARKS.items() if data.startswith(mark)]
    for encoding in marked[:1] or ["utf-8", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return unicodedata.normalize("NFC", text.replace("\ufeff", "").rstrip("\x1a"))
    raise HierarchyError("line 1: this is not text. Save the file as CSV in UTF-8")


def _rows(text: str) -> list[Row]:
    """The rows that hold anything, without the columns that hold nothing."""
    # Blanked and not dropped, so that lines keep their numbers.
    text = re.sub(r"\r\n?", "\n", text)
    text = re.sub(r"(?m)^(#( .*|[^\t;,|\n]*)|\"?sep=.\"?)$", "", text)
    rows = max((_split(text, delimiter) for delimiter in DELIMITERS), key=_regularity)
    used = sorted({i for row in rows for i, cell in enumerate(row.cells) if cell})
    return [Row(line, [cells[i] for i in used if i < len(cells)]) for line, cells in rows]


def _split(text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows, line = [], 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells):
                rows.append(Row(line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise HierarchyError(f"line {line}: {error}. Is a quote not closed?") from None
    return rows


def _regularity(rows: list[Row]) -> int:
    """How many rows share one number of columns, of at least two."""
    widths = collections.Counter(_filled(row) for row in rows if _filled(row) > 1)
    return max(widths.values(), default=0)


def _filled(row: Row) -> int:
    return sum(map(bool, row.cells))


def _links(rows: list[Row], header: bool | None) -> list[Link]:
    if not rows:
        raise HierarchyError("line 1: the file is empty. It needs rows of child, parent")
    # Above a header, rows of one cell are titles.
    top = next((i for i, row in enumerate(rows) if _filled(row) > 1), 0)
    first = rows[top]
    body = [row for row in rows[top:] if row.cells != first.cells]
    width, (child, parent) = 2, (0, 1)
    if _is_header(first, body) if header is None else header:
        width = max(i for i, cell in enumerate(first.cells) if cell) + 1
        rows, (child, parent) = body, _columns(first.line, first.cells[:width])
        if not rows:
            raise HierarchyError(f"line {first.line}: the file is empty below its header")

    links = []
    for line, cells in rows:
        if any("\n" in cell for cell in cells):
            raise HierarchyError(f"line {line}: a name runs over lines. Is a quote not closed?")
        if len(cells) <= max(child, parent) or any(cells[width:]):
            found = [cell for cell in cells if cell]
            raise HierarchyError(
                f"line {line}: ragged row: expected {max(width, 2)} columns, with the child and "
                f"its parent, but found {len(found)}: {found}"
            )
        links.append(Link(cells[child], cells[parent], line))
    return _without_root_rows(links)


def _without_root_rows(links: list[Link]) -> list[Link]:
    """Tables list a root with an empty parent. Any other empty cell is a mistake."""
    whole = [link for link in links if link.child and link.parent]
    roots = {link.parent for link in whole} - {link.child for link in whole}
    for child, parent, line in links:
        if not child or not (parent or child in roots):
            missing = "parent" if child else "child"
            raise HierarchyError(f"line {line}: ragged row: {child or parent!r} has no {missing}")
    return whole


def _warn_of_lookalikes(links: list[Link]) -> None:
    """A slip in typing a name silently splits a tree, but `Turkey` is not `turkey`: only warn."""
    spellings: dict[str, str] = {}
    for child, parent, line in links:
        for name in (child, parent):
            key = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split())
            if (known := spellings.setdefault(key, name)) != name:
                message = f"line {line}: {name!r} and {known!r} are read as different nodes."
                warnings.warn(message, stacklevel=2)
                return


def _words(cell: str) -> str:
    """`parentID` and `parent_id2` as `parent id`."""
    return " ".join(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", cell).lower()))


def _is_header(first: Row, body: list[Row]) -> bool:
    """Whether the first row names the columns: it is no part of the rest, and reads like one."""
    words = [_words(cell) for cell in first.cells if cell]
    if sorted(words) == ["child", "parent"]:
        return True
    names = {cell for row in body for cell in row.cells if cell}
    if names & set(first.cells):
        return False
    patterns = (PARENT_WORDS, CHILD_WORDS, OTHER_HEADER_WORDS)
    if sum(any(pattern.search(word) for pattern in patterns) for word in words) >= 2:
        return True
    if not body:
        return False
    if any(map(PARENT_WORDS.search, words)) or (all(words) and not any(map(_words, names))):
        return True
    warnings.warn(
        f"line {first.line}: {first.cells} is linked to no other row. It is read as a child and "
        "its parent; pass --header if it names the columns, or --no-header if it does not.",
        stacklevel=2,
    )
    return False


def _columns(line: int, titles: list[str]) -> tuple[int, int]:
    """Where a header puts the child and the parent."""
    words = [_words(title) for title in titles]
    parents = [i for i, word in enumerate(words) if PARENT_WORDS.search(word)]
    children = [i for i, word in enumerate(words) if CHILD_WORDS.search(word)]
    if len(children) == len(parents) == 1 and children != parents:
        return children[0], parents[0]
    if len(titles) > 2:
        raise HierarchyError(
            f"line {line}: of the columns {titles}, name one 'child' and one 'parent'"
        )
    return (1, 0) if parents == [0] or children == [1] else (0, 1)
