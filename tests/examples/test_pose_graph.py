"""The pose graph example, from end to end."""

import dataclasses
import re

import gtsam
import matplotlib.image
import numpy as np
import pose_graph
import pytest
import scipy.optimize
from poses.chordal import chordal_start
from poses.g2o import read_g2o, write_g2o
from poses.generated import grid, manhattan, torus, with_false_closures
from poses.graph import to_matrices
from scipy.spatial.transform import Rotation

from tests.budget import beyond_share, share, slow_to_compile
from tests.support import assert_close, assert_same, only_on


@pytest.fixture
def run(tmp_path):
    def run(graph, *options):
        """The graph that the command writes, given a graph or the text of a file."""
        path = tmp_path / r"a $\b$.g2o"  # Matplotlib would refuse it as a formula.
        if isinstance(graph, str):
            path.write_text(graph)
        else:
            write_g2o(path, graph, graph.given)
        pose_graph.main([str(path), "--out", str(tmp_path), *options])
        return read_g2o(tmp_path / f"{path.stem}-solved.g2o")

    return run


def printed_cost(output, stage):
    return float(re.search(rf"chordal cost {stage}: (\S+)", output)[1])


def minimum_by_scipy(graph):
    """The least chordal cost, over angles or rotation vectors and with finite differences."""
    d, start, is_free = graph.dim, chordal_start(graph), ~graph.is_anchor
    first, second = graph.edges.T

    def residuals(x):
        rows, poses = x.reshape(is_free.sum(), -1), start.copy()
        if d == 3:
            rows = np.column_stack([rows[:, :3], Rotation.from_rotvec(rows[:, 3:]).as_quat()])
        poses[is_free] = start[is_free] @ to_matrices(rows)
        error = poses[second] - poses[first] @ graph.measured
        return (error[:, :d] * np.sqrt(graph.weights)[:, None]).ravel()

    x0 = np.zeros(is_free.sum() * 3 * (d - 1))
    return 2 * scipy.optimize.least_squares(residuals, x0, method="lm", ftol=1e-12).cost


def position_error(poses, truth):
    return np.sqrt(np.mean(np.sum((poses - truth)[:, :, -1] ** 2, axis=1)))


@slow_to_compile
@pytest.mark.parametrize("dim", share([2, 3], [3]))
def test_an_untidy_graph_reaches_its_minimum(dim, run, capsys, tmp_path):
    """It has two pieces, a lone vertex, two fixed poses, and edges twice and to their own pose."""
    whole, _ = manhattan(40) if dim == 2 else grid(3)
    size, (first, second) = len(whole.ids), whole.edges.T
    is_cut = ((first < size - 9) != (second < size - 9)) | (second == size - 1)
    graph = whole.with_edges(np.r_[np.flatnonzero(~is_cut), 0, 1])
    graph.edges[-1], graph.measurements[-1, :dim] = 4, 0.01
    graph.information[-1] /= 1000  # No pose can satisfy this edge.
    vertices = np.where(np.arange(size)[:, None] == 5, np.nan, graph.vertices)
    is_fixed = np.isin(np.arange(size), [2, 11])
    graph = dataclasses.replace(graph, ids=graph.ids * 10**17, vertices=vertices, is_fixed=is_fixed)

    solved, output = run(graph), capsys.readouterr()
    assert "3 pieces" in output.out
    assert not output.err
    assert solved.cost(solved.given) == pytest.approx(minimum_by_scipy(graph), rel=1e-6)
    assert printed_cost(output.out, "at the end") == pytest.approx(solved.cost(solved.given))
    assert_same(solved.vertices[graph.is_anchor], graph.vertices[graph.is_anchor])
    factors, values = gtsam.readG2o(str(*tmp_path.glob("*-solved.g2o")), dim == 3)
    assert (factors.size(), values.keys()) == (len(graph.edges), graph.ids.tolist())


@slow_to_compile
@pytest.mark.parametrize(
    ("dim", "loss", "kind"),
    share(
        [
            (2, "cauchy", "random"),
            (3, "cauchy", "grouped"),
            (2, "huber", "grouped"),
            (3, "soft_l1", "same-place"),
        ],
        [(2, "cauchy", "random")],
    ),
)
def test_false_closures_do_no_harm_under_a_robust_loss(dim, loss, kind, run):
    graph, truth = manhattan(300) if dim == 2 else torus(200)
    spoilt = with_false_closures(graph, 0.1, kind=kind)
    clean_error = position_error(chordal_start(graph), truth)
    assert position_error(chordal_start(spoilt), truth) > 5 * clean_error
    solved = run(spoilt, "--loss", loss)
    assert position_error(solved.given, truth) < 1.2 * clean_error
    assert_same(solved.edges, spoilt.edges)


@beyond_share
def test_false_closures_draw_a_warning_under_the_linear_loss(run, capsys):
    run(with_false_closures(manhattan(100)[0], 0.1))
    assert "try --loss cauchy" in capsys.readouterr().err


@beyond_share
def test_ids_in_no_order_draw_a_warning_under_a_robust_loss(run, capsys):
    graph, _ = manhattan(100)
    run(dataclasses.replace(graph, edges=graph.edges * 37 % 100), "--loss", "cauchy")
    assert "not in the order of travel" in capsys.readouterr().err


@beyond_share
def test_with_no_file_a_generated_graph_is_solved_and_drawn(tmp_path, capsys):
    pose_graph.main(["--out", str(tmp_path)])
    output, (graph, truth) = capsys.readouterr().out, manhattan(1000)
    costs = [printed_cost(output, stage) for stage in ("as given", "at the start", "at the end")]
    assert costs[0] > graph.cost(truth) > costs[1] > costs[2]
    picture = matplotlib.image.imread(tmp_path / "generated-solved.png")
    for half in np.array_split(picture, 2, axis=1):
        assert np.mean(half[..., 2] - half[..., 0] > 0.2) > 0.005  # The trajectory is blue.


@only_on("torch")
@pytest.mark.parametrize(
    ("text", "loss", "expected"),
    [
        ("VERTEX_SE3:QUAT 3 1 2 3 0 0 0 1", "cauchy", [[1, 2, 3, 0, 0, 0, 1]]),
        ("EDGE_SE2 5 3 2 0 0 1 0 0 1 0 1", "linear", [[0, 0, 0], [-2, 0, 0]]),
    ],
)
def test_a_graph_with_no_loop_needs_no_solve(text, loss, expected, run):
    assert_close(run(text, "--loss", loss).vertices, expected, 1e-12)


@pytest.mark.parametrize(
    "options", ["--scale 2", "--loss huber --scale 0", "--loss huber --scale nan"]
)
def test_a_scale_is_positive_and_has_a_robust_loss(options, capsys):
    with pytest.raises(SystemExit):
        pose_graph.main(options.split())
    assert "--scale" in capsys.readouterr().err.splitlines()[-1]
