import warnings

import pytest
from hierarchy.edge_file import read_edges
from hierarchy.graph import HierarchyError
from hierarchy.wordnet_files import read_wordnet
from wordnet import MAMMALS, load, parse_arguments

CLEAN = "dog,canine\ncanine,mammal\ncafé cat,mammal\n"
REVERSED = "canine,dog\nmammal,canine\nmammal,café cat\n"
MISSING = ["NULL", "null", "None", "NaN", "NA", "#N/A", "<NA>", "\\N", "-", "-1"]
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
    "utf-16, big-endian": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "self pairs": "dog,dog\n" + CLEAN + "mammal,mammal\n",
    "weights": CLEAN.replace("\n", ",0.5\n"),
    "weights with a header": "id1,id2,weight\n" + CLEAN.replace("\n", ",1\n"),
    "aligned": "child   parent\n-----   ------\ndog     canine\ncanine  mammal\ncafé cat  mammal",
    "aligned by tabs": "dog\t\tcanine\ncanine\t\tmammal\ncafé cat\tmammal\n",
    "single spaces": 'dog canine\ncanine  mammal\n"café cat" mammal\n',
    "title over spaced commas": "Our animals\nchild, parent\n" + CLEAN.replace(",", ", "),
    "markdown": "|child|parent|\n|---|---|\n|dog|canine|\n|canine|mammal|\n|café cat|mammal|\n",
    "pandas index": ",name,parent\n0,dog,canine\n1,canine,mammal\n2,café cat,mammal\n",
    "parent by name": "id,name,parent\n1,dog,canine\n2,canine,mammal\n3,café cat,mammal\n",
    "a row as a comment": "# dog,mammal\n# of course, by hand\n# see: dog, mammal\n" + CLEAN,
    **{f"root under {word}": f"{CLEAN}mammal,{word}\n" for word in MISSING},
    **{
        title: f"{title}\n{CLEAN}" for title in ["ID,PARENTID", "Taxon,Parent Taxon", "Tier,Parent"]
    },
    **{title: f"{title}\n{REVERSED}" for title in ["parentid,childid", "Category,Subcategory"]},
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
        ("1.0,1\n1.1,1\n", {("1.0", "1"), ("1.1", "1")}),
        ("NA,Africa\nZA,Africa\n", {("NA", "Africa"), ("ZA", "Africa")}),
        ("US,NA\nOhio,US\nFR,EU\n", {("US", "NA"), ("Ohio", "US"), ("Ohio", "NA"), ("FR", "EU")}),
        ("# of legs,trait\nsize,trait\n", {("# of legs", "trait"), ("size", "trait")}),
        ("# 1,top\nb,# 1\n", {("# 1", "top"), ("b", "# 1"), ("b", "top")}),
        ('"# legs",trait\nsize,trait\n', {("# legs", "trait"), ("size", "trait")}),
    ],
)
def test_names_are_kept_as_written(read, content, pairs):
    assert named(read(content)) == pairs


@pytest.mark.parametrize(
    "content",
    [
        "id,parent_id\n1,\n2,1.0\n3,1.0\n4,2.0\n",
        "id;parent_id\n1;\n2;1,0\n3;1,0\n4;2,0\n",
        "id,parent_id\n1,NULL\n2,1\n3,1\n4,2\n",
        "1,nan\n2,1.0\n3,1.0\n4,2.0\n",
        "id,name,parent_id\n1,mammal,\n2,canine,1\n3,cat,1\n4,dog,2\n",
        ",parent_id,depth,id\n0,,0,1\n1,1.0,1,2\n2,1.0,1,3\n3,2.0,2,4\n",
        "id,name,parent_id,parent_name\n1,a,,\n2,b,1,a\n3,c,1,a\n4,d,2,b\n",
        "id,parent_id,child_count\n1,,2\n2,1,1\n3,1,0\n4,2,0\n",
        "id  name       parent\n1   mammal\n2   wild dog   1\n3   cat        1\n4   wolf       2\n",
        "2 1 0.5\n3 1 1e-3\n4 2 7\n",
    ],
)
def test_tables_of_ids(read, content):
    assert named(read(content)) == {("2", "1"), ("3", "1"), ("4", "2"), ("4", "1")}


@pytest.mark.parametrize("row", ["3,", "3,NULL", "3,3"])
def test_a_root_with_no_children_is_a_node(read, row):
    hierarchy = read(f"id,parent_id\n1,{row[2:].replace('3', '1')}\n2,1\n{row}\n")
    assert (hierarchy.names, named(hierarchy)) == (["1", "2", "3"], {("2", "1")})


@pytest.mark.parametrize(
    "row", ["Tier,Gattung", "von,nach", "sales manager,ceo", "single parent,family", "0,1"]
)
def test_the_user_decides_about_a_doubtful_first_row(read, row):
    content = f"{row}\n{CLEAN}"
    with pytest.raises(HierarchyError, match=r"line 1.*--header or --no-header"):
        read(content)
    assert named(read(content, header=False)) == PAIRS | {tuple(row.split(","))}
    assert named(read(content, header=True, parent_first=False)) == PAIRS


def test_the_user_decides_about_a_header(read):
    assert named(read("Tier,Gattung\n" + CLEAN, header=True)) == PAIRS
    assert ("child", "parent") in named(read("child,parent\n" + CLEAN, header=False))
    with pytest.raises(HierarchyError, match="looks reversed"):
        read("sales manager,ceo\n" + CLEAN, header=True)


@pytest.mark.parametrize(
    "start",
    ["", "source,target\n", "NULL,mammal\n", "dog,dog\ncafé cat,café cat\nmammal,mammal\n"],
)
def test_the_user_decides_about_a_file_that_looks_reversed(read, start):
    with pytest.raises(HierarchyError, match=r"more roots than leaves.*--parent-first"):
        read(start + REVERSED)
    assert named(read(start + REVERSED, parent_first=True)) == PAIRS
    assert ("mammal", "dog") in named(read(start + REVERSED, parent_first=False))


@pytest.mark.parametrize("name", ["mammifère", "Säugetier", "niño", "cœur", "maçã", "“dog” €"])
def test_windows_1252(read, name):
    assert name in read(f"dog,mammal\n{name},mammal\n".encode("cp1252")).names


@pytest.mark.parametrize("others", [1, 3000])
@pytest.mark.parametrize("name", ["żółw", "koń", "Gdańsk", "źrebię", "gęś", "jeż", "Łódź"])
def test_a_polish_name_is_never_garbled(read, name, others):
    content = ("dog,mammal\n" * others + f"{name},mammal\n").encode("cp1250")
    try:
        outcome = read(content).names
    except HierarchyError as error:
        outcome = str(error).replace(",", " ").split()
    assert name in outcome or "--encoding" in outcome
    assert name in read(content, encoding="cp1250").names


def test_enough_polish_is_recognised(read):
    content = "żółw,gad\nwąż,gad\ngad,zwierzę\nźrebię,koń\nkoń,zwierzę\nłoś,zwierzę\n"
    assert read(content.encode("cp1250")).names == read(content).names


def test_the_command_passes_its_flags_on(tmp_path, capsys):
    path = tmp_path / "edges.csv"
    path.write_bytes("od,do\nzwierzę,koń\nzwierzę,łoś\n".encode("cp1250"))
    flags = ["--edges", str(path), "--header", "--encoding", "cp1250"]
    down = {("koń", "zwierzę"), ("łoś", "zwierzę")}
    assert named(load(parse_arguments([*flags, "--parent-first"]))) == down
    assert named(load(parse_arguments([*flags, "--child-first"]))) == {p[::-1] for p in down}
    with pytest.raises(SystemExit):
        parse_arguments(["--encoding", "polish"])
    assert "polish is not a text encoding" in capsys.readouterr().err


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
        ("a,b\r\nb,a\r\n", "line 2 closes a cycle"),
        ("a,a\n", "no node has a parent other than itself"),
        ("a,b\n# c,b\n", "line 2: quote the name '# c', or delete the comment"),
        ("1,mammal,0\n2,canine,1\n", "line 1.*name one 'child' and one 'parent'"),
        ("child,parent 1,parent 2\na,b,c\n", "line 1.*name one 'child' and one 'parent'"),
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
