import numpy as np
import pytest
from matplotlib import pyplot

import riemkit
from riemkit import plot
from riemkit.solvers import Result
from tests.support import assert_close, only_on

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


def result(norms, iterations=None):
    norms = np.array(norms, float)
    history = np.rec.fromarrays([norms - 5, norms], names="cost,grad_norm")
    return Result(None, 0, 0, iterations or len(norms) - 1, True, "", 0, history)


def test_one_result():
    ax = plot.history(result([3, 1, 0.1]))
    assert ax.lines[0].get_xydata().tolist() == [[0, 3], [1, 1], [2, 0.1]]
    assert (ax.get_yscale(), ax.get_legend()) == ("log", None)
    ax = plot.history(result([3, 1]), field="cost", c="red", marker="x")
    assert ax.lines[0].get_ydata().tolist() == [-2, -4]
    assert (ax.get_yscale(), ax.get_ylabel(), ax.lines[0].get_color()) == ("linear", "cost", "red")


def test_a_batch_has_one_colour_and_one_name_and_each_line_ends_with_its_problem():
    batch = result([[4, 5, np.nan], [2, 3, np.nan], [1, 3, np.nan]], [2, 1, 0])
    ax = pyplot.figure().add_subplot()
    assert plot.history({"batch": batch, "one": result([7, 6])}, ax=ax) is ax
    ax.figure.canvas.draw()
    assert [line.get_ydata().tolist() for line in ax.lines[:2]] == [[4, 2, 1], [5, 3]]
    colours = [line.get_color() for line in ax.lines]
    assert colours[0] == colours[1] == colours[2] != colours[3]
    assert [text.get_text() for text in ax.get_legend().texts] == ["batch", "one"]


@pytest.mark.parametrize("norms", [[1, 0.01, 0], [0]])
def test_a_gradient_of_zero_is_marked_on_the_lower_edge(norms):
    ax = plot.history(result(norms))
    ax.figure.canvas.draw()
    mark = ax.lines[-1]
    ((x, y),) = mark.get_transform().transform(mark.get_xydata())
    assert_close([x, y], ax.transData.transform([len(norms) - 1, ax.get_ylim()[0]]), 1e-6)
    assert ax.get_ylim()[0] > 1e-3


@only_on("torch")
def test_what_minimize_returns():
    sphere, starts = riemkit.manifolds.Sphere(), [[0.6, 0, 0.8], [0, 0.8, -0.6]]
    found = riemkit.minimize(lambda x: x[:, 2], starts, sphere, batched=True)
    ends = [line.get_xydata()[-1] for line in plot.history(found, field="cost").lines]
    assert_close(np.array(ends), np.stack([found.iterations, [-1, -1]], axis=1), 1e-6)


def test_the_cost_is_drawn_if_a_run_has_no_gradient():
    runs = {"simplex": result([np.nan, np.nan]), "gradient": result([3, 1])}
    runs["simplex"].history.cost[:] = [0, -1]
    ax = plot.history(runs)
    assert [line.get_ydata().tolist() for line in ax.lines] == [[0, -1], [-2, -4]]
    assert (ax.get_yscale(), ax.get_ylabel()) == ("linear", "cost")
    with pytest.raises(ValueError, match='field="cost"'):
        plot.history(runs, field="grad_norm")
