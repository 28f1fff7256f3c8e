"""A cost is compiled once, never goes stale, and still runs if it cannot be compiled."""

import collections
import dataclasses
import functools
import gc
import types
import weakref

import keras
import numpy as np
import scipy.sparse
from keras import ops

from riemkit import manifolds, minimize
from riemkit.solvers._reads import reads
from tests.support import assert_close, only_on, tensor, variable

FLAT = manifolds.Euclidean(1)
GOAL = np.zeros(2)


@only_on("tensorflow", "jax")
def test_compiled_code_is_kept_while_the_cost_lives_and_its_constants_stay():
    class Fit:
        def __init__(self):
            self.calls, self.shift, self.goal = [], np.zeros(2), variable([1.0, 2.0])

        def cost(self, x):
            self.calls.append(None)
            return ops.sum(ops.square(x - self.goal.value - tensor(self.shift)))

    def solve(fit, *start, **options):
        fit.calls.clear()
        return minimize(fit.cost, np.array(start), manifolds.Euclidean(1), "cg", **options).x

    fit = Fit()
    assert_close(solve(fit, 0.0, 0.0), [1, 2], 1e-8)
    assert len(fit.calls) == 2  # One to check it, and one to trace it.
    fit.goal.assign(tensor([3.0, 4.0]))
    assert_close(solve(fit, 5.0, 1.0, tol=1e-9, max_iterations=9, callback=[].append), [3, 4], 1e-8)
    assert not fit.calls
    fit.shift[1] = 10
    assert_close(solve(fit, 0.0, 0.0), [3, 14], 1e-7)
    alive = weakref.ref(fit)
    del fit
    gc.collect()
    assert alive() is None


@only_on("jax")
def test_data_that_is_converted_on_first_use_or_hidden_in_a_library_does_not_go_stale():
    store, hidden = {"goal": np.ones(2)}, functools.cache(lambda: np.zeros(2))

    def cost(x):
        store["goal"] = ops.convert_to_tensor(store["goal"], "float64")
        return ops.sum(ops.square(x - store["goal"] - tensor(hidden())))

    assert_close(minimize(cost, np.zeros(2), FLAT, "cg").x, [1, 1], 1e-8)
    store["goal"] = -np.ones(2)  # The cost at the start is the same.
    assert_close(minimize(cost, np.zeros(2), FLAT, "cg").x, [-1, -1], 1e-8)
    hidden()[0] = 5
    assert_close(minimize(cost, np.zeros(2), FLAT, "cg").x, [4, -1], 1e-8)


def test_a_cost_with_a_python_branch_still_runs(recwarn):
    def cost(x):
        if x[0] > 0:
            return ops.sum(ops.square(x - 1))
        return ops.sum(ops.square(x - 1)) + x[0] ** 4

    for _ in range(2):
        assert_close(minimize(cost, [-2.0, 3.0], FLAT, "gradient-descent").x, [1, 1], 1e-5)
    warned = [w for w in recwarn if "cannot compile" in str(w.message)]
    assert [w.filename for w in warned] == [__file__] * (keras.backend.backend() != "torch")


@dataclasses.dataclass(slots=True)
class Slotted:
    weight: float = 1.0


def _from_global():
    return [GOAL for _ in range(1)]


def changes():
    """Pairs of something that a cost may hold, and a change to what it would read there."""
    array, items, table = np.zeros((2, 3))[:, ::2], [1, [2.0]], {"a": {"b": 1}}
    options, slotted = types.SimpleNamespace(rate=0.1), Slotted()
    sparse, module = scipy.sparse.eye(3, format="csr"), types.ModuleType("settings")
    layer, number, constant = keras.layers.Dense(2), 1.0, tensor([1.0])

    class Base:
        rate = 1

    class Derived(Base):
        @property
        def twice(self):
            return 2 * number

    def rebind():
        nonlocal number, constant
        number, constant = number + 1, tensor([2.0])

    yield lambda: array, lambda: array.fill(1)
    yield lambda: _from_global(), lambda: GOAL.__iadd__(1)
    yield lambda: number, rebind
    yield lambda: constant, rebind
    yield lambda kept=items: kept, lambda: items[1].append(3.0)
    yield functools.partial(print, kept=table), lambda: table["a"].update(b=2)
    yield lambda: options, lambda: setattr(options, "rate", 0.2)
    yield lambda: slotted, lambda: setattr(slotted, "weight", 2.0)
    yield lambda: sparse, lambda: sparse.data.fill(2)
    yield lambda: module, lambda: setattr(module, "rate", 2)
    yield Derived(), lambda: setattr(Base, "rate", 2)
    yield Derived(), rebind
    yield (own := Derived()), lambda: setattr(own, "rate", 3)
    yield layer, lambda: layer.build((None, 3))
    yield keras.Sequential([layer]), lambda: setattr(layer, "use_bias", False)
    yield (queue := collections.deque([1], 1)), lambda: queue.append(2)


def test_a_change_is_noticed_wherever_a_cost_can_reach_it():
    for index, (cost, change) in enumerate(changes()):
        before = reads(cost)
        assert before.holds_in(reads(cost)), index
        change()
        assert not before.holds_in(reads(cost)), index


def test_the_weights_of_a_model_are_found_but_their_values_are_not_marked():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    before = reads(model)
    assert {id(v) for v in before.variables} == {id(v) for v in model.variables}
    model.layers[0].bias.assign([1.0, 2.0])
    assert before.holds_in(reads(model))
