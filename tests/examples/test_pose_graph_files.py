"""The parts of the pose graph example that are in NumPy: files, the cost, and the starts."""

import dataclasses
import re

import gtsam
import numpy as np
import pose_graph
import pytest
from poses.chordal import chordal_start
from poses.g2o import read_g2o, write_g2o
from poses.generated import grid, manhattan, torus, with_false_closures, with_few_closures
from poses.graph import PoseGraph, PoseGraphError, to_matrices
from poses.linearised import Linearised
from poses.robust import is_odometry, robust_start
from scipy.linalg import orthogonal_procrustes

from tests.support import assert_close, assert_same, only_on

pytestmark = only_on("torch")  # They use no backend, so one runs them.

PLANE = """\
VERTEX_SE2 0 1 2 4
VERTEX_SE2 1 0.5 1 -2
VERTEX_SE2 2 3 0 1
EDGE_SE2 0 1 1 0.25 0.5 4 1 0.5 3 0.25 9
EDGE_SE2 2 1 -1 0.5 2 5 0 0 2 0 7
EDGE_SE2 0 2 2 1 -1 1 0 0 1 0 1
"""
INFORMATION = "9 1 0 0.5 0 0 8 2 0 0 0 7 0 0 0.25 6 1 0 5 2 4"
SPACE = f"""\
VERTEX_SE3:QUAT 0 1 2 3 0.5 -0.5 0.5 -0.501
VERTEX_SE3:QUAT 1 0 1 0 0 0.6 0 0.8
EDGE_SE3:QUAT 0 1 1 0 2 0.36 0.48 0 0.79 {INFORMATION}
EDGE_SE3:QUAT 1 0 0 1 2 0 0 0.8 0.6 {INFORMATION}
"""
STEP = "1 0 0 1 0 0 1 0 1"
GRAPHS = {"manhattan": lambda: manhattan(600), "grid": lambda: grid(5), "torus": lambda: torus(200)}


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "in.g2o").write_bytes(text.encode() if isinstance(text, str) else text)
        return read_g2o(tmp_path / "in.g2o")

    return read


def assert_same_graph(graph, other):
    for field in dataclasses.fields(PoseGraph):
        assert_same(getattr(graph, field.name), getattr(other, field.name))


def gtsam_poses(values, dim):
    at = values.atPose3 if dim == 3 else values.atPose2
    return {key: at(key).matrix() for key in values.keys()}  # noqa: SIM118


@pytest.mark.parametrize(("text", "d"), [(PLANE, 2), (SPACE, 3)], ids=["plane", "space"])
def test_the_cost_is_that_of_the_graph_that_gtsam_reads(text, d, read, tmp_path):
    graph = read(text)
    factors, values = gtsam.readG2o(str(tmp_path / "in.g2o"), d == 3)
    poses, expected = gtsam_poses(values, d), 0.0
    for factor in map(factors.at, range(factors.size())):
        (a, b), step = (poses[key] for key in factor.keys()), factor.measured().matrix()  # noqa: SIM118
        omega = factor.noiseModel().information()  # In space its rotation comes first.
        tau = d / np.trace(np.linalg.inv(omega[:2, :2] if d == 2 else omega[3:, 3:]))
        kappa = omega[2, 2] if d == 2 else 3 / (2 * np.trace(np.linalg.inv(omega[:3, :3])))
        expected += kappa * np.sum((b[:d, :d] - a[:d, :d] @ step[:d, :d]) ** 2)
        expected += tau * np.sum((b[:d, d] - a[:d, d] - a[:d, :d] @ step[:d, d]) ** 2)
    assert graph.cost(graph.given) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    "text",
    [
        PLANE.replace("\n", "\r\n"),
        PLANE.replace("\n", "\r"),
        PLANE.rstrip(),
        "\ufeff" + PLANE,
        PLANE.replace(" ", " \t").replace("\n", " \n\n  "),
        "# EDGE_SE2 0 1\n" + PLANE.replace("\n", "# why\n"),
        ("# café\n" + PLANE).encode("cp1252"),
        "".join(PLANE.splitlines(keepends=True)[i] for i in (3, 2, 4, 0, 5, 1)),
        PLANE + f"VERTEX_SE2 0 1 2 {4 - 2 * np.pi}\n",
        PLANE.replace("SE2 2 ", "SE2 2.0 ").replace("0.25", "+2.5E-1"),
    ],
    ids=range(10),
)
def test_the_form_of_a_file_does_not_matter(text, read):
    assert_same_graph(read(text), read(PLANE))


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("# nothing\n", 1, "no vertex and no edge"),
        (PLANE.encode("utf-16"), 1, "UTF-8"),
        (PLANE + "VERTEX_XY 5 1 2", 7, "unknown record 'VERTEX_XY'"),
        (PLANE + "\r\n\rEDGE_SE2 0 1 1 0 0", 9, "takes 11 values, but the line has 5"),
        (PLANE + "VERTEX_SE2 5 1 2 3 4", 7, "takes 4 values, but the line has 5"),
        (PLANE + "VERTEX_SE2 5 1,5 2 3", 7, "'1,5' is not a number"),
        (PLANE + "VERTEX_SE2 5 nan 2 3", 7, "'nan' is not a finite"),
        (PLANE + "VERTEX_SE2 5 1e200 2 3", 7, "'1e200' is not a finite"),
        (PLANE + "VERTEX_SE2 -1 1 2 3", 7, "the id '-1'"),
        (PLANE + "VERTEX_SE2 1.5 1 2 3", 7, "the id '1.5'"),
        (PLANE + f"VERTEX_SE2 {2**64} 1 2 3", 7, "the id"),
        (PLANE + "VERTEX_SE2 1 0.5 1 -2.001", 7, "another pose on line 2"),
        (PLANE + SPACE, 7, "mixes 2D and 3D"),
        (PLANE + "EDGE_SE2 0 1 1 0 0 1 0 0 1 0 0", 7, "rotation block"),
        (PLANE + "EDGE_SE2 0 1 1 0 0 1 2 0 1 0 1", 7, "translation block"),
        (PLANE + "EDGE_SE2 0 1 1 0 0 0.1 0.3 0 0.9 0 1", 7, "translation block"),
        (SPACE.replace("5 2 4", "5 2 -4"), 3, "rotation block"),
        (SPACE.replace("0 0.6 0 0.8", "0 0 0 0"), 2, "quaternion has length 0"),
        (SPACE.replace("0 0 0.8 0.6", "0 0 8 6"), 4, "quaternion has length 10"),
        ("FIX 0 3\n" + PLANE, 1, "FIX names 3"),
        (PLANE + "FIX", 7, "at least one id"),
        (PLANE + f"EDGE_SE2 2 3 {STEP}\nFIX 3\nFIX 0", 8, "no vertex to keep"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_bad_file_gives_one_line_and_no_output(text, line, cause, tmp_path):
    (tmp_path / "in.g2o").write_bytes(text.encode() if isinstance(text, str) else text)
    with pytest.raises(SystemExit, match=rf"^error: .*in\.g2o: line {line}: .*{cause}.*\Z"):
        pose_graph.main([str(tmp_path / "in.g2o"), "--out", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


def test_files_that_cannot_be_read_or_written_are_refused(tmp_path):
    (target := tmp_path / "a-solved.g2o").write_text(PLANE)
    (tmp_path / "a.g2o").symlink_to(target)
    for file, out, cause in [
        (tmp_path / "a.g2o", tmp_path, "is the input"),
        (tmp_path / "missing.g2o", tmp_path, "No such file"),
        (target, target, "cannot write"),
    ]:
        with pytest.raises(SystemExit, match=cause):
            pose_graph.main([str(file), "--out", str(out)])
    assert target.read_text() == PLANE


@pytest.mark.parametrize("text", [PLANE, SPACE], ids=["plane", "space"])
def test_gtsam_reads_all_that_is_written(text, read, tmp_path):
    """With a comment, FIX lines, a gap and the largest id, which a float would round."""
    names = {"0": "7", "1": str(2**64 - 1), "2": str(2**64 - 2)}
    rows = [line.split() for line in text.splitlines()]
    for row in rows:
        end = 3 if row[0].startswith("EDGE") else 2
        row[1:end] = [names[old] for old in row[1:end]]
    graph = read("# first\nFIX 7\n" + "\n".join(map(" ".join, rows)))
    start = chordal_start(graph)
    write_g2o(tmp_path / "out.g2o", graph, start)

    factors, values = gtsam.readG2o(str(tmp_path / "out.g2o"), graph.dim == 3)
    poses = gtsam_poses(values, graph.dim)
    assert [factors.at(i).keys() for i in range(factors.size())] == graph.ids[graph.edges].tolist()
    assert list(poses) == graph.ids.tolist()
    assert_close(np.array([*poses.values()]), start, 1e-12)
    again = read_g2o(tmp_path / "out.g2o")
    assert_same(again.vertices[0], graph.vertices[0])
    assert_same_graph(dataclasses.replace(again, vertices=graph.vertices), graph)


def test_each_piece_has_an_anchor(read):
    edges = "".join(f"EDGE_SE2 {pair} {STEP}\n" for pair in ["1 2", "4 3", "5 6", "7 8", "8 9"])
    vertices = "".join(f"VERTEX_SE2 {i} {i} 1 0\n" for i in (4, 7, 8, 9, 20))
    graph = read(f"{edges}{vertices}FIX 6\nFIX 9 8")
    assert graph.ids[graph.is_anchor].tolist() == [1, 4, 6, 8, 9, 20]
    x = [0, 1, 5, 4, -1, 0, 7, 8, 9, 20]
    y = [0, 0, 1, 1, 0, 0, 1, 1, 1, 1]
    assert_close(chordal_start(graph), to_matrices(np.column_stack([x, y, np.zeros(10)])), 1e-12)


@pytest.mark.parametrize("name", GRAPHS)
def test_the_start_solves_two_linear_problems(name):
    graph, _ = GRAPHS[name]()
    size, d, rng = 40, graph.dim, np.random.default_rng(0)
    graph = graph.with_edges((graph.edges < size).all(axis=1))
    is_fixed = np.isin(np.arange(size), [3, 30])
    graph = dataclasses.replace(
        graph,
        ids=graph.ids[:size],
        vertices=graph.vertices[:size],
        is_fixed=is_fixed,
        information=graph.information * rng.uniform(0.1, 10, (len(graph.edges), 1, 1)),
    )
    first, second = graph.edges.T

    def dense_fit(errors, given):
        """The least squares of an affine function, whose matrix is found column by column."""
        x = given * is_fixed[:, None, None]
        units = np.eye(x.size).reshape(size, -1, *x.shape)[~is_fixed].reshape(-1, *x.shape)
        matrix = np.array([(errors(x + unit) - errors(x)).ravel() for unit in units]).T
        return x + np.tensordot(np.linalg.lstsq(matrix, -errors(x).ravel())[0], units, 1)

    kappa, *_, tau = np.sqrt(graph.weights.T)[..., None, None]
    turns, shifts = graph.measured[:, :d, :d], graph.measured[:, :d, d:]
    relaxed = dense_fit(lambda r: kappa * (r[second] - r[first] @ turns), graph.given[:, :d, :d])
    rotations = np.array([orthogonal_procrustes(np.eye(d), matrix)[0] for matrix in relaxed])
    steps = rotations[first] @ shifts
    positions = dense_fit(lambda t: tau * (t[second] - t[first] - steps), graph.given[:, :d, d:])
    start = chordal_start(graph)
    assert_close(start[:, :d], np.concatenate([rotations, positions], axis=-1), 1e-9)
    assert_same(start[is_fixed], graph.given[is_fixed])


def test_the_start_does_not_underflow_along_a_noisy_corridor(read):
    """Twin edges that turn by 0.3 ± 1 shrink the relaxation by more than half at each step."""
    twins = [(i, turn) for i in range(1500) for turn in (1.3, -0.7)]
    graph = read("".join(f"EDGE_SE2 {i} {i + 1} 1 0 {turn} 1 0 0 1 0 1\n" for i, turn in twins))
    assert_close(chordal_start(graph)[:, 1, 0], np.sin(0.3 * np.arange(1501)), 1e-9)


@pytest.mark.parametrize("name", GRAPHS)
def test_generated_edges_have_the_noise_that_they_state(name):
    graph, truth = GRAPHS[name]()
    # An angle in the plane counts twice in the chordal cost.
    assert graph.cost(truth) / len(graph.edges) == pytest.approx(2 * graph.dim, rel=0.1)


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize(
    ("share", "kind"), [(0, "random"), (0.2, "random"), (0.1, "same-place"), (0.1, "grouped")]
)
def test_the_robust_start_rejects_just_the_false_closures(name, share, kind):
    graph, _ = GRAPHS[name]()
    start = robust_start(with_false_closures(graph, share, kind=kind))
    assert_same(start.is_kept, np.arange(len(start.is_kept)) < len(graph.edges))
    assert start.rival is None


@pytest.mark.parametrize(
    ("dim", "kind", "seed"), [(2, "grouped", 4), (2, "same-place", 6), (3, "grouped", 5)]
)
def test_false_closures_that_bend_a_graph_with_few_loops_are_rejected(dim, kind, seed):
    """Graduated non-convexity alone keeps a false closure in each of these."""
    graph = with_few_closures((manhattan(300) if dim == 2 else grid(5))[0], 9, seed)
    is_kept = robust_start(with_false_closures(graph, 0.2, seed, kind)).is_kept
    assert_same(is_kept, np.arange(len(graph.edges) + 2) < len(graph.edges))


@pytest.mark.parametrize("factor", [0.01, 1, 100])
def test_few_true_closures_are_kept_whatever_the_scale_of_the_information(factor):
    graph = with_few_closures(manhattan(200)[0], 12)
    start = robust_start(dataclasses.replace(graph, information=factor * graph.information))
    assert start.is_kept.all()
    assert start.rival is None


def test_two_maps_that_fit_equally_draw_a_warning(read, capsys):
    """Straight odometry could have drifted to the left, as one closure says, or to the right."""
    rows = [f"{i} {i + 1} 1 0 0" for i in range(30)]
    rows += ["0 30 26.3 12.3 0.9", "0 30 26.3 -12.3 -0.9"]
    graph = read("".join(f"EDGE_SE2 {row} 100 0 0 100 0 100\n" for row in rows))
    _, is_kept, _ = pose_graph.begin(graph, pose_graph.parse_arguments(["--loss", "huber"]))
    assert is_kept.sum() == 31
    assert re.search(r"ambiguous.*in doubt: 2 \(0-30, 0-30\)", capsys.readouterr().err)


@pytest.mark.parametrize("dim", [2, 3])
def test_the_linear_model_predicts_the_fit_with_other_edges(dim):
    graph = with_few_closures((manhattan(100) if dim == 2 else torus(60))[0], 6)
    edges = len(graph.edges) - np.array([2, 1])
    fits = [Linearised(graph, ~np.isin(np.arange(len(graph.edges)), out)) for out in ([], edges)]
    for fit, other in (fits, fits[::-1]):
        cost, positions = fit.flip(edges)
        assert cost - fit.cost == pytest.approx(other.cost - fit.cost, rel=0.1)
        start, end = fit.poses[:, :-1, -1], other.poses[:, :-1, -1]
        assert np.linalg.norm(positions - end) < 0.2 * np.linalg.norm(start - end)


def test_exact_edges_are_all_kept(read):
    square = [f"EDGE_SE2 {i} {(i + 1) % 4} 1 0 {np.pi / 2} 1 0 0 1 0 1\n" for i in range(4)]
    assert robust_start(read("".join(square))).is_kept.all()


def test_the_robust_start_takes_repeated_edges():
    graph, truth = manhattan(300)
    twice = with_false_closures(graph.with_edges(np.tile(np.arange(len(graph.edges)), 2)), 0.1)
    # One of the random closures happens to be true.
    assert_same(robust_start(twice).is_kept, twice.column_costs(truth).sum(axis=1) < 100)


def test_true_edges_are_kept_where_the_ids_are_in_no_order():
    graph, _ = manhattan(300)
    shuffled = np.random.default_rng(0).permutation(len(graph.ids))[graph.edges]
    graph = dataclasses.replace(graph, edges=shuffled)
    assert not is_odometry(graph).any()
    assert robust_start(graph).is_kept.all()


def test_odometry_leads_to_the_next_id_and_agrees_with_its_repeats(read):
    steps = ["10 20 9", "20 10 -9", "30 20 9", "30 40 9", "40 30 9", "10 40 9"]
    graph = read("".join(f"EDGE_SE2 {step} 0 0 1 0 0 1 0 1\n" for step in steps))
    assert is_odometry(graph).tolist() == [True, True, True, False, False, False]


@pytest.mark.parametrize("factor", [1e20, 1e30])
def test_weights_that_float64_cannot_add_are_refused(factor):
    graph, _ = manhattan(12)
    graph.information[1::2] *= factor
    with pytest.raises(PoseGraphError, match="too much for float64"):
        chordal_start(graph)
