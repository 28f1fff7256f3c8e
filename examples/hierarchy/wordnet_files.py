"""Read the noun hierarchy from WordNet's database files, whose format is in `man wndb`."""

from collections.abc import Iterator
from pathlib import Path

from hierarchy.graph import Hierarchy, HierarchyError, Link

HYPERNYM_POINTERS = ("@", "@i")  # A kind of, and an instance of.


def read_wordnet(folder: Path, root: str) -> Hierarchy:
    """The nouns from `root` down, named like `dog.n.01` after their first word and its sense."""
    if not (folder / "data.noun").exists() and (folder / "dict").is_dir():
        folder = folder / "dict"
    senses: dict[str, list[str]] = {}
    names: dict[str, str] = {}
    pointers: list[tuple[str, str, int]] = []
    place = str(folder)
    try:
        for place, _, fields in _records(folder / "index.noun"):  # noqa: B007
            senses[fields[0]] = fields[-int(fields[2]) :]
        for place, line, fields in _records(folder / "data.noun"):  # noqa: B007
            synset, word = fields[0], fields[4].lower()
            names[synset] = f"{word}.n.{senses[word].index(synset) + 1:02}"
            pointers += [(synset, target, line) for target in _hypernyms(fields)]
        place = str(folder / "data.noun")
        links = [Link(names[child], names[parent], line) for child, parent, line in pointers]
    except OSError as error:
        raise HierarchyError(
            f"{error.filename}: {error.strerror}. --wordnet needs the folder with data.noun and "
            "index.noun; Debian's wordnet-base puts them in /usr/share/wordnet"
        ) from None
    except (IndexError, KeyError, ValueError):
        raise HierarchyError(f"{place}: not a complete WordNet database") from None

    # Any word of a synset finds it, such as `mammalian` for mammal.n.01.
    word, _, sense = root.lower().replace(" ", "_").partition(".n.")
    synsets = {f"{i:02}": synset for i, synset in enumerate(senses.get(word, []), 1)}
    return Hierarchy.from_links(links).subtree(
        names.get(synsets.get(sense.zfill(2) if sense else "01", ""), root)
    )


def _records(path: Path) -> Iterator[tuple[str, int, list[str]]]:
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip() and not line.startswith(" "):  # The licence is indented.
                yield f"{path}: line {number}", number, line.split()


def _hypernyms(fields: list[str]) -> list[str]:
    start = 5 + 2 * int(fields[3], 16)
    places = range(start, start + 4 * int(fields[start - 1]), 4)
    return [fields[i + 1] for i in places if fields[i] in HYPERNYM_POINTERS]
