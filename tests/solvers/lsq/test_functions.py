"""A solve sees current data, new data compiles nothing, and bad input is named."""

import gc
import weakref

import keras
import numpy as np
import pytest
from keras import ops

from riemkit import least_squares, manifolds
from riemkit.backend import Native
from riemkit.solvers import Residuals
from riemkit.solvers.lsq.problem import _compile, _groups
from riemkit.solvers.lsq.problem._derivatives import Derivative
from riemkit.solvers.running import _cache
from tests.solvers.lsq.graphs import (
    FLAT,
    SE,
    chain,
    chain_solution,
    points,
    ring,
    solve_chain,
    solve_ring,
)
from tests.solvers.test_compiling import compiles  # noqa: F401
from tests.support import BACKEND, array, assert_close, only_on, tensor

DATA = np.random.default_rng(0).normal(size=(3, 4, 2))


def test_new_data_and_new_indices_compile_nothing(compiles):  # noqa: F811
    def closure(measured):
        return lambda a, b, _: b - a - tensor(measured)

    solve_chain(chain(function=closure(DATA[0]), loss="huber", scale=1e3))
    assert len(compiles) == 2 * (BACKEND != "torch")
    compiles.clear()
    found = solve_chain(chain(function=closure(DATA[1]), loss="huber", scale=1e4), tol=1e-9)
    assert_close(points(found), chain_solution(DATA[1]), 1e-9)
    backwards = chain(None, (1, 2, 3, 3), (0, 1, 2, 0), closure(-DATA[2]), loss="huber", scale=99)
    assert_close(points(solve_chain(backwards)), chain_solution(DATA[2]), 1e-9)
    assert not compiles


@pytest.mark.parametrize(
    "count", [4, 100]
)  # TensorFlow inlines small tensors, and captures others.
def test_one_function_sees_each_change_of_what_it_reads(count, monkeypatch):
    rng, traces, trace = np.random.default_rng(0), [], Native.trace_differentiable
    monkeypatch.setattr(Native, "trace_differentiable", lambda *a: traces.append(1) or trace(*a))
    first, second = rng.normal(size=(2, count, 2))
    read = {"factor": 2.0, "column": 0, "tensors": (tensor(first), tensor(second)), "array": None}

    def misfit(x, given):
        a, b = read["tensors"]
        extra = 0 if read["array"] is None else ops.convert_to_tensor(read["array"], "float64")
        return x * read["factor"] - given - a + 2 * b[:, read["column"], None] - extra

    def check(given):
        start = {"x": np.zeros((count, 2))}  # There the factor has no effect.
        found = least_squares(Residuals(misfit, [("x", range(count))], given), start, SPACES)
        a, b = map(array, read["tensors"])
        extra = 0 if read["array"] is None else read["array"]
        expected = (given + a - 2 * b[:, read["column"], None] + extra) / read["factor"]
        assert_close(points(found), expected, 1e-11)

    check(first)
    traces.clear()
    check(second)
    read["tensors"] = read["tensors"][::-1]
    check(second)
    assert len(traces) == {"jax": 2, "tensorflow": 2 * (count == 4), "torch": 0}[BACKEND]
    changes = [("factor", 4.0), ("column", 1), ("tensors", read["tensors"][:1] * 2)]
    for key, value in [*changes, ("array", first), ("array", second)]:
        read[key] = value
        check(second)


@only_on("tensorflow")
def test_a_branch_that_the_start_does_not_take_and_a_variable_are_read_anew():
    goal, weight = [3.0], keras.Variable(1.0, dtype="float64")

    def branching(x):
        return ops.cond(x[0] < 1, lambda: x - 2, lambda: x - goal[0])

    def weighted(x):
        return x * weight - 1

    for value in (1.5, 2.5):
        goal[0] = value
        weight.assign(value)
        assert_close(least_squares(branching, np.zeros(1), FLAT).x, value, 1e-12)
        assert_close(least_squares(weighted, np.zeros(1), FLAT).x, 1 / value, 1e-12)


def test_a_group_sees_its_data_as_it_is_now_and_nothing_keeps_it():
    measured = DATA[0].copy()
    group = chain(measured)
    assert_close(points(solve_chain(group)), chain_solution(DATA[0]), 1e-10)
    measured[:] = DATA[1]
    assert_close(points(solve_chain(group)), chain_solution(DATA[1]), 1e-10)
    watcher = weakref.ref(measured)
    del measured, group
    gc.collect()
    assert watcher() is None


@only_on("tensorflow")
def test_ever_new_shapes_are_not_all_compiled(compiles, monkeypatch):  # noqa: F811
    """A group that stays the same, as a prior does, must not reset the count of another."""
    monkeypatch.setattr(_compile, "_MOST_NEW_GRAPHS", 1)
    for count in (4, 5, 6):
        prior = Residuals(lambda y: y - 1, [("y", 0)])
        start = {"x": np.zeros((count, 2)), "y": np.zeros((1, 1))}
        found = least_squares(
            [prior, chain(DATA[0])], start, {"x": FLAT, "y": FLAT}, fixed={"x": 0}
        )
        assert_close(points(found)[:4], chain_solution(DATA[0]), 1e-10)
    assert len(compiles) == 4


@only_on("jax")
def test_the_cache_holds_all_groups_of_a_problem(compiles, monkeypatch):  # noqa: F811
    monkeypatch.setattr(_cache, "_SIZE", 1)
    groups = [Residuals(lambda x: x - 1, [("x", range(count))]) for count in (2, 3, 4)]
    for _ in range(2):
        assert_close(points(least_squares(groups, START, SPACES)), 1, 1e-12)
        assert len(compiles) == 6


@only_on("tensorflow", "jax")
def test_a_function_that_cannot_be_compiled_still_solves():
    def branching(a, b, measured):
        return b - a - measured if ops.sum(a) < 1e9 else a

    with pytest.warns(UserWarning, match=r"cannot compile `residuals\[0\]` \(branching\)"):
        found = solve_chain(chain(DATA[0], function=branching))
    assert_close(points(found), chain_solution(DATA[0]), 1e-10)


def test_a_custom_gradient_is_used():
    @ops.custom_gradient
    def doubled(x):
        def gradient(*args, upstream=None):
            return 2 * (args[0] if upstream is None else upstream)

        return 2 * ops.stop_gradient(x), gradient

    found = solve_chain(chain(DATA[0], function=lambda a, b, m: doubled(b - a) - m))
    assert_close(points(found), chain_solution(DATA[0] / 2), 1e-10)


def test_reverse_mode_serves_where_forward_mode_fails(monkeypatch):
    def refuse(*_):
        raise NotImplementedError

    expected = solve_ring(*ring(), fixed={"poses": [0]}, max_iterations=1)
    monkeypatch.setattr(_groups, "FORWARD_JACOBIAN", Derivative(refuse, True))
    found = solve_ring(*ring(), fixed={"poses": [0]}, max_iterations=1)
    assert_close(found.x["poses"], array(expected.x["poses"]), 1e-12)


@only_on("torch")
def test_a_solve_ignores_the_modes_of_autograd():
    import torch

    weight = torch.ones((), dtype=torch.float64, requires_grad=True)
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            group = chain(DATA[0], function=lambda a, b, m: (weight * (b - a) - m) * m)
            found = solve_chain(group)
        assert found.converged
        assert found.cost < found.history.cost[0]
        assert weight.grad is None


def cut_off(a, b, measured):
    return b - a - measured + ops.stop_gradient(b) / 4


def mixing_rows(a, b, measured):
    return b - a - measured + ops.sum(b, axis=0) / 8


def with_nan(row):
    return np.where(np.arange(4)[:, None] == row, np.nan, DATA[0])


BAD_GROUPS = {
    "past the end": (lambda: chain(j=(1, 2, 4, 3)), "row 2 has the index 4, which is out of range"),
    "negative": (lambda: chain(i=(0, -1, 2, 0)), "row 1 has the index -1"),
    "wrapping": (lambda: chain(i=(0, 1, 2, 2**32)), "row 3 has the index 4294967296"),
    "not finite": (lambda: chain(with_nan(2)), "residual of row 2 is not finite at the start"),
    "no Jacobian": (
        lambda: chain(function=lambda a, b, m: ops.sqrt(b + ops.square(m - 4))),
        "Jacobian of row 2 is not finite",
    ),
    "too few rows": (
        lambda: chain(function=lambda a, b, m: b[:3]),
        r"got \(3, 2\). Row 3 has none",
    ),
    "one axis": (lambda: chain(function=lambda a, b, m: b[:, 0]), r"shape \[4, r\].* got \(4,\)"),
    "summed": (lambda: chain(function=lambda a, b, m: ops.sum(b)), "squares and sums them"),
    "short args": (lambda: chain(DATA[0, :3]), r"4 rows .* `args` with the shapes \(3, 2\)"),
    "no block": (lambda: Residuals(abs, [("y", [0])]), r"block 'y', but the blocks are \['x'\]"),
    "cut off": (lambda: chain(function=cut_off), "Jacobian of row 0 is not that of its residual"),
    "mixing rows": (lambda: chain(function=mixing_rows), "depend on its own points alone"),
    "NumPy": (lambda: chain(function=lambda a, b, m: tensor(np.array(b)) - m), "not through NumPy"),
}


@pytest.mark.filterwarnings("ignore:least_squares cannot compile", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", BAD_GROUPS)
def test_a_bad_group_is_named_with_its_row(name):
    make, message = BAD_GROUPS[name]
    with pytest.raises(ValueError, match=rf"(?s)^`residuals\[1\]` \(.*{message}"):
        least_squares([chain(), make()], {"x": np.zeros((4, 2))}, {"x": FLAT}, fixed={"x": [0]})


START, SPACES = {"x": np.zeros((4, 2))}, {"x": FLAT}
BAD_CALLS = [
    (lambda: chain(j=(1, 2, 3)), ValueError, "'difference'.* row 3 lacks a point"),
    (lambda: chain(i=[0.0, 1, 2, 0], name="odometry"), TypeError, "'odometry'.* must be integers"),
    (lambda: chain(i=[True] * 4), TypeError, "must be integers"),
    (lambda: chain(i=[[0, 1], [2, 0]]), ValueError, "must have one axis"),
    (lambda: chain(loss="tukey"), ValueError, "`loss` must be one of 'linear', 'huber'"),
    (lambda: chain(scale=0), ValueError, "`scale` must be a positive"),
    (lambda: chain(scale=np.nan), ValueError, "`scale` must be a positive"),
    (lambda: Residuals(abs, ("x", [0])), TypeError, "list of pairs"),
    (lambda: Residuals(None, [("x", [0])]), TypeError, "must be a function"),
    (lambda: solve_chain(fixed={"x": [4]}), ValueError, r"fixed\['x'\]`: entry 0 has the index 4"),
    (lambda: solve_chain(fixed={"y": [0]}), ValueError, "`fixed` names the block 'y'"),
    (lambda: solve_chain(fixed={"x": [True]}), ValueError, r"a mask needs the shape \(4,\)"),
    (lambda: solve_chain(fixed={"x": [1, 0, 0, 0]}), ValueError, "looks like a mask"),
    (lambda: solve_chain(fixed=[0]), TypeError, "must be a dict"),
    (lambda: solve_chain(loss="huber"), ValueError, "give `args`, `loss` and `scale` to each"),
    (lambda: solve_chain(tol=-1), ValueError, "`tol` must be"),
    (lambda: solve_chain(callback=1), TypeError, "`callback` must be"),
    (lambda: solve_chain(x0=np.zeros(2)), ValueError, "needs a first axis"),
    (lambda: solve_chain(x0=with_nan(1)), ValueError, r"x0\['x'\]\[1\]` is not on the manifold"),
    (lambda: least_squares([], START, SPACES), ValueError, "is empty"),
    (lambda: least_squares([abs], START, SPACES), TypeError, "must be a list of"),
    (lambda: least_squares([chain()], START["x"], FLAT), TypeError, "must be a dict of arrays"),
    (lambda: least_squares([chain()], START, {"y": FLAT}), ValueError, "must match"),
    (lambda: least_squares(abs, START, SPACES, fixed={}), ValueError, "`fixed` needs `Residuals`"),
    (lambda: least_squares(lambda x: [x], np.ones(2), FLAT), TypeError, "must return one tensor"),
    (lambda: least_squares(abs, np.ones(10**6), FLAT), ValueError, "the limit is 4,096"),
    (lambda: least_squares(abs, 2 * np.eye(3), SE), ValueError, "not on the manifold"),
    (lambda: least_squares(abs, np.ones(3), manifolds.Sphere()), ValueError, "not on the manifold"),
]


@pytest.mark.parametrize(("call", "kind", "message"), BAD_CALLS)
def test_a_bad_argument_is_named(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_a_model_that_is_built_in_the_first_call():
    layer = keras.layers.Dense(2, dtype="float64")
    found = least_squares(lambda x: layer(x[None]) - 1, np.zeros(2), FLAT)
    assert_close(array(found.x) @ array(layer.kernel), [1, 1], 1e-9)
