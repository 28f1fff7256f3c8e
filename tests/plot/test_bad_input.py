import re

import numpy as np
import pytest
from matplotlib import pyplot

from riemkit import plot
from riemkit.manifolds import Hyperboloid, Poincare, Sphere, Stiefel
from tests.support import only_on, run_python

DISC, X = Poincare(), [[0.1, 0.2], [0.5, -0.3]]
CASES = [
    (plot.points, (Stiefel(), X), {}, TypeError, "or Sphere(); got Stiefel("),
    (plot.points, (Poincare, X), {}, TypeError, "got <class"),
    (plot.points, (X, DISC), {}, TypeError, "got list"),
    (plot.points, (Poincare(-np.ones(2)), X), {}, ValueError, "one negative curvature"),
    (plot.points, (DISC, np.zeros((4, 5))), {}, ValueError, "(4, 5), but only points of 2"),
    (plot.points, (Hyperboloid(), X), {}, ValueError, "only points of 3"),
    (plot.points, (Sphere(), np.eye(4)), {}, ValueError, "only points of 2 or 3"),
    (plot.points, (DISC, [[0, 0], [0]]), {}, ValueError, "one shape"),
    (plot.points, (DISC, [1j, 0]), {}, TypeError, "real numbers"),
    (plot.points, (DISC, [[0, 0], [0, np.nan]]), {}, ValueError, "is not finite"),
    (plot.points, (Poincare(-4.0), X), {}, ValueError, "`x[1]` = [ 0.5 -0.3] is off"),
    (plot.points, (Sphere(), [0, 0]), {}, ValueError, "off the manifold"),
    (plot.points, (Hyperboloid(), [-1, 0, 0]), {}, ValueError, "off the manifold"),
    (plot.points, (DISC, X), {"labels": "ab"}, ValueError, "1 entries, for 2 points"),
    (plot.points, (DISC, X), {"labels": {"a", "b"}}, TypeError, "has no order"),
    (plot.points, (DISC, X), {"labels": {2: "a"}}, ValueError, "keys of `labels`"),
    (plot.points, (DISC, X), {"color": "no such"}, ValueError, "color"),
    (plot.geodesics, (DISC, X, np.zeros((3, 2))), {}, ValueError, "broadcast"),
    (plot.geodesics, (Sphere(), [1, 0], [1, 0, 0]), {}, ValueError, "of one size"),
    (plot.edges, (DISC, X, [(0, 1), (1, 2)]), {}, ValueError, "row 1 is [1, 2]"),
    (plot.edges, (DISC, X, [(0, -1)]), {}, ValueError, "row 0 is [0, -1]"),
    (plot.edges, (DISC, X, [(0.0, 1.0)]), {}, TypeError, "integers"),
    (plot.edges, (DISC, X, [0, 1]), {}, ValueError, "[edges, 2]"),
    (plot.edges, (DISC, X[0], [(0, 1)]), {}, ValueError, "[nodes, coordinates]"),
    (plot.edges, (DISC, X, [(0, 1)]), {"colour": "red"}, AttributeError, "colour"),
    (plot.path, (DISC, X[0]), {}, ValueError, "single point"),
    (plot.history, ([1.0, 0.5],), {}, TypeError, "result of `minimize`"),
    (plot.history, ({},), {"field": "loss"}, ValueError, "'grad_norm' or 'cost'"),
]


@pytest.mark.parametrize(("draw", "args", "options", "error", "message"), CASES)
def test_an_error_names_its_cause_and_leaves_nothing_drawn(draw, args, options, error, message):
    ax = pyplot.figure().add_subplot()
    before = ax.get_children(), ax.get_xlim(), ax.axison, pyplot.get_fignums()
    for given in (ax, None):
        with pytest.raises(error, match=re.escape(message)):
            draw(*args, ax=given, **options)
    assert (ax.get_children(), ax.get_xlim(), ax.axison, pyplot.get_fignums()) == before


def test_the_wrong_kind_of_axes():
    figure = pyplot.figure()
    with pytest.raises(ValueError, match=r'sphere needs axes from .*projection="3d"'):
        plot.points(Sphere(), [0, 0, 1], ax=figure.add_subplot())
    for projection in ("3d", "polar"):
        with pytest.raises(ValueError, match=f"disc needs .* has the projection '{projection}'"):
            plot.path(DISC, X, ax=figure.add_subplot(projection=projection))
    with pytest.raises(TypeError, match="one matplotlib Axes; got ndarray"):
        plot.points(DISC, X, ax=figure.subplots(2))


@only_on("jax")
def test_matplotlib_is_needed_only_by_a_call_and_float64_needs_no_mode():
    script = """
import sys
sys.modules["matplotlib"] = sys.modules["tensorflow"] = None
import numpy as np, riemkit
draw = lambda: riemkit.plot.points(riemkit.manifolds.Poincare(), np.array([0, 1 - 1e-12]))
try:
    draw()
except ImportError as error:
    print(error)
del sys.modules["matplotlib"]
print(draw().collections[0].get_offsets()[0, 1])
"""
    result = run_python("-c", script, KERAS_X64_MODE="off", MPLBACKEND="agg")
    assert 'pip install ".[plot]"' in result.stdout, result.stderr
    assert result.stdout.split()[-1] == "0.999999999999", result.stderr
