import warnings

import pytest
from hierarchy.edge_file import read_edges
from hierarchy.graph import HierarchyError
from hierarchy.wordnet_files import read_wordnet
from wordnet import MAMMALS

CLEAN = "dog,canine\ncanine,mammal\ncafé cat,mammal\n"
PAIRS = {("dog", "canine"), ("dog", "mammal"), ("canine", "mammal"), ("café cat", "mammal")}
SAVED = {
    "clean": CLEAN,
    "header": "child,parent\n" + CLEAN,
    "other header": "Node ID,Parent_ID\n" + CLEAN,
    "source and target": "source,target\n" + CLEAN,
    "header twice": "child,parent\n" + CLEAN + "child,parent\n",
    "parent first": "Parent,Child\ncanine,dog\nmammal,canine\nmammal,café cat\n",
    "more columns": "child,note,parent\ndog,,canine\ncanine,x,mammal\ncafé cat,y,mammal\n",
    "title": "Our animals\n\nchild,parent\n" + CLEAN,
    "comments": "# child, parent\n#animals\n" + CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "sep line": "sep=;\r\n" + CLEAN.replace(",", ";"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,\n  \n"),
    "empty columns": "".join(f",{row},,\n" for row in CLEAN.splitlines()),
    "spaces": CLEAN.replace(",", " , "),
    "quoted": '"dog","canine"\n"canine", "mammal"\n"café cat",mammal\n',
    "root row": CLEAN + "mammal,\n",
    "repeated and implied rows": "dog,mammal\n" + CLEAN + CLEAN,
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
    "byte-order mark": ("child;parent\n" + CLEAN.replace(",", ";")).encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "edges.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_edges(path, **options)

    return read


def named(hierarchy):
    return {(hierarchy.names[a], hierarchy.names[b]) for a, b in hierarchy.pairs}


@pytest.mark.parametrize("form", SAVED)
def test_saved_forms_equal_the_clean_file(read, form):
    with warnings.catch_warnings(action="error"):
        hierarchy, clean = read(SAVED[form]), read(CLEAN)
    assert named(hierarchy) == PAIRS
    assert hierarchy.names == clean.names
    assert hierarchy.pairs.tolist() == clean.pairs.tolist()
    assert hierarchy.links.tolist() == clean.links.tolist()


@pytest.mark.parametrize(
    ("content", "pairs"),
    [
        ('"Smith, J.",staff\n"a ""b""",staff\n', {("Smith, J.", "staff"), ('a "b"', "staff")}),
        ("Smith, J.\tstaff\nDoe, A.\tstaff\n", {("Smith, J.", "staff"), ("Doe, A.", "staff")}),
        ("child,person\nparent,person\n", {("child", "person"), ("parent", "person")}),
        ("NA,null\n007,null\n7,null\n", {("NA", "null"), ("007", "null"), ("7", "null")}),
        ("a,b\n1,0\n2,0\n", {("1", "0"), ("2", "0")}),
        ("a,b\n", {("a", "b")}),
    ],
)
def test_names_are_kept_as_written(read, content, pairs):
    assert named(read(content)) == pairs


def test_a_doubtful_first_row_is_kept_and_reported_unless_the_user_decides(read):
    content = "Tier,Gattung\n" + CLEAN
    with pytest.warns(UserWarning, match="line 1.*--header"):
        assert named(read(content)) == PAIRS | {("Tier", "Gattung")}
    assert named(read(content, header=True)) == PAIRS
    assert ("child", "parent") in named(read("child,parent\n" + CLEAN, header=False))


@pytest.mark.parametrize("name", ["Mammal", "mammal."])
def test_names_that_look_alike_are_reported(read, name):
    with pytest.warns(UserWarning, match=f"line 4: '{name}' and 'mammal' are read as different"):
        assert named(read(f"{CLEAN}bat,{name}\n")) == PAIRS | {("bat", name)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1: the file is empty"),
        ("\ufeff\r\n \r\n", "line 1: the file is empty"),
        ("\nchild,parent\n", "line 2: the file is empty below its header"),
        ("a,b\n\nb,c\nc,a\nx,a\n", r"line 4 closes a cycle: .*'b' is under 'c' \(line 3\)"),
        ("a,b\r\nb,b\r\n", "line 2 closes a cycle: 'b' is under 'b'"),
        ("a,b\n\nc\n", r"line 3: ragged row.*found 1: \['c'\]"),
        ("c\na,b\nd,b\n", "line 1: ragged row"),
        ("a,b\nc,b,d\ne,b\n", "line 2: ragged row.*found 3"),
        ("child,parent\na,b\nc,b,d\n", "line 3: ragged row.*found 3"),
        ("a,b\nc,\n", "line 2: ragged row: 'c' has no parent"),
        ("a,b\n,b\n", "line 2: ragged row: 'b' has no child"),
        ('a,b\nc,b\nd,"b\ne,b\n', "line 3.*quote not closed"),
        ("id,name,label\n1,2,3\n", "line 1.*name one 'child' and one 'parent'"),
        (b"PK\x03\x04\x00\x00", "not text"),
    ],
)
def test_errors_name_the_cause_and_the_line(read, content, message):
    with pytest.raises(HierarchyError, match=rf"edges\.csv: .*{message}"):
        read(content)


def test_a_chain_deeper_than_the_recursion_limit(read):
    assert len(read("".join(f"n{i + 1},n{i}\n" for i in range(1100))).pairs) == 1100 * 1101 // 2


def test_the_bundled_mammals():
    mammals = read_edges(MAMMALS)
    assert (len(mammals.names), len(mammals.pairs)) == (1182, 6542)
    assert ("dog.n.01", "carnivore.n.01") in named(mammals.subtree("carnivore"))
    with pytest.raises(HierarchyError, match="'unicorn' is not in the hierarchy"):
        mammals.subtree("unicorn")


def test_wordnet_database_files(tmp_path):
    with pytest.raises(HierarchyError, match=r"index\.noun.*wordnet-base"):
        read_wordnet(tmp_path, "animal")
    (tmp_path / "index.noun").write_text(
        "  1 A licence\nanimal n 1 1 ~ 1 0 01\nbeast n 1 1 ~ 1 0 01\ndog n 2 1 @ 2 0 04 02\n"
        "pet n 1 1 ~ 1 0 05\nrex n 1 1 @ 1 0 03\n"
    )
    data = (
        "  1 A licence\n01 05 n 02 animal 0 beast 0 001 ~ 02 n 0000 | gloss\n"
        "02 05 n 01 dog 0 003 @ 01 n 0000 @ 05 n 0000 #m 04 n 0000 | gloss @ 04\n"
        "03 05 n 01 Rex 0 001 @i 02 n 0000 | gloss\n04 05 n 01 dog 1 000 | gloss\n"
        "05 05 n 01 pet 0 000 | gloss\n"
    )
    (tmp_path / "data.noun").write_text(data)
    below = {("rex.n.01", "dog.n.02")}
    assert named(read_wordnet(tmp_path, "dog.n.02")) == below
    above = {("dog.n.02", "animal.n.01"), ("rex.n.01", "animal.n.01")}
    assert named(read_wordnet(tmp_path, "Beast")) == below | above
    (tmp_path / "data.noun").write_text(data[:70])
    with pytest.raises(HierarchyError, match="line 3: not a complete WordNet"):
        read_wordnet(tmp_path, "animal")
