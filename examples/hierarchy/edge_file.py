"""Read (child, parent) rows from a text table, as people, spreadsheets and databases save them."""

import collections
import csv
import re
import unicodedata
from pathlib import Path

from chardet import EncodingEra, detect

from hierarchy.graph import Hierarchy, HierarchyError, Link, warn_of_lookalikes

Rows = dict[int, list[str]]  # The cells of each row, by the number of its line.

# In order of preference: names are likelier to hold a comma than a semicolon or a tab.
SEPARATORS = ["\t", "aligned", ";", ",", "|", " "]
ALIGNMENT = re.compile(r"(?<=[^\s;,|])\s{2,}(?=[^\s;,|])")
COMMENT = re.compile(r"(#( .*|[^\t;,|]*)|\"?sep=.\"?|[-=+|:\s]*---[-=+|:\s]*)\n?")
NUMBERS = re.compile(r"([-+.,eE]*\d)*\.?")
MISSING = re.compile(r"(?i)[(<#]?(null|none|nil|nan|n/?a|\\n|-+|-1|)[)>]?")
NODE = "id|name|code|key|node|source|target|src|dst|from|to|term|concept|category|label|item|column"
PARENT = "parent|hypernym|ancestor|broader|manager|boss|super ?(class|category|type|visor)"
CHILD = "child|children|hyponym|descendant|narrower|employee|sub ?(class|category|type)"
TITLE = re.compile(rf"(({NODE}|{PARENT}|{CHILD}|col)s? ?)+")


def read_edges(
    path: Path, header: bool | None = None, parent_first: bool | None = None, encoding: str = ""
) -> Hierarchy:
    """The hierarchy in a file. What the options leave open must be clear from the file itself."""
    try:
        rows = _rows(_decode(path.read_bytes(), encoding))
        links = _resolve_names(_links(rows, header, parent_first))
        warn_of_lookalikes(links)
        return Hierarchy.from_links(links)
    except OSError as error:
        raise HierarchyError(f"{path}: {error.strerror}") from None
    except UnicodeError as error:
        raise HierarchyError(f"{path}: {error}. Pass --encoding, or save as UTF-8 CSV") from None
    except (HierarchyError, csv.Error) as error:
        raise HierarchyError(f"{path}: {error}") from None


def _decode(data: bytes, encoding: str) -> str:
    # Words in ASCII say nothing about the encoding, and would drown the few that do.
    words = b" ".join(word for word in re.split(rb"[\s;,|]", data) if not word.isascii())
    guess = detect(words, encoding_era=EncodingEra.MODERN_WEB, exclude_encodings=["cp1257"])
    text = data.decode(encoding or guess["encoding"] or "utf-8")
    if "\0" in text:
        raise UnicodeError("this is not text, or it is UTF-16 with no byte-order mark")
    if not encoding and guess["confidence"] < 0.05 and text != data.decode("cp1252", "replace"):
        raise UnicodeError(f"the names may be in {guess['encoding']} or in Windows-1252")
    return unicodedata.normalize("NFC", text.replace("\ufeff", "").rstrip("\x1a"))


def _rows(text: str) -> Rows:
    """The rows that hold anything, without comments and the columns that hold nothing."""
    lines = [f"{line}\n" for line in re.split(r"\r\n?|\n", text)]
    plain = ["\n" if COMMENT.fullmatch(line) else line for line in lines]
    separator = max(SEPARATORS, key=lambda separator: _regularity(plain[:1000], separator))
    rows = _split(plain, separator)
    names = {cell for cells in rows.values() for cell in cells if cell}
    for number, comment in [(i + 1, line) for i, line in enumerate(lines) if line != plain[i]]:
        first, *others = _split([comment], separator).get(1, [""])
        is_row, is_linked = not re.search("[:;,] ", comment), not names.isdisjoint(others)
        if others and (first in names or (first.startswith("# of ") and (is_row or is_linked))):
            rows[number] = [first, *others]
        elif is_row and is_linked and first != "#" and first.strip("# ") not in names:
            raise HierarchyError(f"line {number}: quote the name {first!r}, or delete the comment")
    used = sorted({i for cells in rows.values() for i, cell in enumerate(cells) if cell})
    return {line: [rows[line][i] for i in used if i < len(rows[line])] for line in sorted(rows)}


def _split(lines: list[str], separator: str) -> Rows:
    if separator == "aligned":
        lines, separator = [ALIGNMENT.sub("\t", line) for line in lines], "\t"
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, line = {}, 1
    for cells in reader:
        rows[line], line = [cell.strip() for cell in cells], reader.line_num + 1
    return {line: cells for line, cells in rows.items() if any(cells)}


def _regularity(lines: list[str], separator: str) -> int:
    """How many rows share one number of columns. Spaces count only where nothing else could."""
    lines = [line for line in lines if separator != " " or not re.search(r"[\t;,|]", line)]
    widths = [len(cells) for cells in _split(lines, separator).values() if any(cells[1:])]
    return max(collections.Counter(widths).values(), default=0)


def _links(rows: Rows, header: bool | None, parent_first: bool | None) -> list[Link]:
    # Above a header, rows of one cell are titles.
    top = next((line for line, cells in rows.items() if sum(map(bool, cells)) > 1), 0)
    if not top:
        raise HierarchyError("line 1: the file is empty, or has no row of child and parent")
    width = max(i for i, cell in enumerate(rows[top]) if cell) + 1
    body = {line: cells for line, cells in rows.items() if line > top and cells != rows[top]}
    titles = ["unknown"] * width
    if _is_header(top, rows[top][:width], [*body.values()]) if header is None else header:
        rows, titles = body, [_words(cell) for cell in rows[top][:width]]
    if not rows:
        raise HierarchyError(f"line {top}: the file is empty below its header")
    for line, cells in rows.items():
        if "\n" in "".join(cells):
            raise HierarchyError(f"line {line}: a name runs over lines. Is a quote not closed?")
        if any(cells[width:]):
            raise HierarchyError(f"line {line}: ragged row: found {len(cells)} columns: {cells}")
        cells += [""] * width
    left, right = _link_columns(top, titles, [*rows.values()])
    links = [Link(cells[left], cells[right], line) for line, cells in rows.items()]
    if _is_reversed(titles[left], titles[right], links) if parent_first is None else parent_first:
        return [Link(child, parent, line) for parent, child, line in links]
    return links


def _words(cell: str) -> str:
    """`parentID` and `parent_id2` as `parent id`."""
    return " ".join(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", cell).lower()))


def _has(role: str, title: str) -> bool:
    return bool(re.search(rf"\b({role})s?({NODE})*\b", title))


def _is_header(line: int, first: list[str], body: list[list[str]]) -> bool:
    """A header reads like titles, and does not name a node of another row."""
    body = [cells for cells in body if sum(map(bool, cells)) > 1]
    words, names = [_words(cell) for cell in first], {c for cells in body for c in cells if c}
    is_known = sum(bool(TITLE.fullmatch(word)) for word in words) > 1
    is_linked = first[0] == first[1] or not names.isdisjoint(first[:2])
    if not is_known and (is_linked or not body or NUMBERS.fullmatch(first[-1] + body[0][-1])):
        return False
    has_parent = any(f"parent {word}".strip() in words for word in ["", "id", *words])
    has_ids = all(MISSING.fullmatch(name) for name in names if _words(name))
    if {"child", "parent"} <= set(words) or (not is_linked and (is_known or has_parent or has_ids)):
        return True
    raise HierarchyError(f"line {line}: {first} may be titles. Pass --header or --no-header")


def _link_columns(line: int, titles: list[str], rows: list[list[str]]) -> list[int]:
    """The two columns that hold the links, from left to right."""
    values = [{cells[i].removesuffix(".0") for cells in rows} - {""} for i in range(len(titles))]
    is_numeric = [bool(NUMBERS.fullmatch("".join(column))) for column in values]
    chosen = [i for i, title in enumerate(titles) if title or len(titles) == 2]
    parents = [i for i in chosen if _has(PARENT, titles[i])]
    parents = [i for i in parents if titles[i].endswith("id")] or parents
    if len(chosen) > 2 and len(parents) == 1:
        named = [i for i in chosen if _has(CHILD, titles[i]) and TITLE.fullmatch(titles[i])]
        linked = [i for i in chosen if i not in parents and values[i] & values[parents[0]]]
        chosen = parents + (named or [i for i in linked if _has(NODE, titles[i])] or linked)
    elif len({is_numeric[i] for i in chosen[:2]}) == 1:  # Two of a kind, and then their weights.
        chosen[2:] = [i for i in chosen[2:] if not is_numeric[i] or _has(NODE, titles[i])]
    if len(set(chosen)) != 2:
        raise HierarchyError(f"line {line}: in a header, name one 'child' and one 'parent' column")
    return sorted(set(chosen))


def _is_reversed(left: str, right: str, links: list[Link]) -> bool:
    """Whether the titles put the parent first. Unless they are plain, the links must agree."""
    flip = (_has(PARENT, left), _has(CHILD, right)) > (_has(PARENT, right), _has(CHILD, left))
    is_plain = any(TITLE.fullmatch(t) and _has(f"{PARENT}|{CHILD}", t) for t in (left, right))
    pairs = [(b, a) if flip else (a, b) for a, b, _ in links if a != b]
    pairs = [(child, parent) for child, parent in pairs if not MISSING.fullmatch(parent)]
    if not is_plain and len({child for child, _ in pairs}) < len({parent for _, parent in pairs}):
        reason = "the file looks reversed: it has more roots than leaves"
        raise HierarchyError(f"{reason}. Give its order with --parent-first or --child-first")
    return flip


def _resolve_names(links: list[Link]) -> list[Link]:
    """Link a root with a parent such as NULL to itself, and read the id `2.0` of pandas as `2`."""
    if all(re.fullmatch(r"\d+", child) for child, _, _ in links):
        links = [Link(c, re.sub(r"^(-?\d+)[.,]0$", r"\1", p), line) for c, p, line in links]
    children, parents = {c for c, p, _ in links}, {p for c, p, _ in links}
    missing = {p for c, p, _ in links if MISSING.fullmatch(p) and c in parents} - children
    if parents - children - missing:  # Other roots need no such word, so NA is a name.
        missing.discard("NA")
    for child, parent, line in links:
        if not (child and (parent or child in parents or (child.isdigit() and "" in missing))):
            name, lacks = (child, "parent") if child else (parent, "child")
            problem = f"{name!r} has no {lacks}. Expected 2 names, but found 1: {[name]}"
            raise HierarchyError(f"line {line}: ragged row: {problem}")
    return [Link(c, c if p in missing else p, line) for c, p, line in links]
