import keras
import numpy as np
import pytest
from keras import ops

from riemkit import check_gradient, check_retraction, manifolds, minimize
from tests.budget import share
from tests.support import compiled, only_on, tensor

SPHERE, UNIT = manifolds.Sphere(), np.array([0.6, 0.8], "float32")
UNITS = np.stack([UNIT] * 3)

# The arguments that differ from a sound call, the error, and what it must say.
REFUSED_AT_ONCE = [
    ({"method": "newton"}, ValueError, "Unknown `method` 'newton'.*trust-region"),
    ({"tol": -1.0}, ValueError, "`tol`"),
    ({"tol": np.nan}, ValueError, "`tol`"),
    ({"max_iterations": 2.5}, ValueError, "`max_iterations`"),
    ({"callback": 3}, TypeError, "`callback`"),
    ({"cost": 1.0}, TypeError, "`cost` must be a function"),
    ({"manifold": "sphere"}, TypeError, "Manifold object"),
    ({"manifold": manifolds.Stiefel()}, ValueError, r"`x0` has shape \(2,\)"),
    ({"manifold": (SPHERE, SPHERE)}, ValueError, "one array and a tuple of 2"),
    ({"x0": (UNIT, UNIT)}, ValueError, "a tuple of 2 and one manifold"),
    ({"x0": {"a": UNIT}, "manifold": {"b": SPHERE}}, ValueError, r"keys \['a'\].*keys \['b'\]"),
    ({"x0": [[0.6, 0.8], [1.0]]}, ValueError, "`x0` is ragged.*a manifold for each"),
    ({"x0": [[UNIT, 1.0], [UNIT, 1.0]]}, ValueError, "`x0` is ragged"),
    ({"x0": [tensor(UNIT), tensor(UNITS)]}, ValueError, "`x0` is ragged"),
    ({"x0": {"a": [UNIT, UNITS]}, "manifold": {"a": SPHERE}}, ValueError, r"x0\['a'\]` is ragged"),
    ({"x0": []}, ValueError, r"`x0` has shape \(0,\)"),
    ({"x0": (), "manifold": ()}, ValueError, "no array"),
    ({"x0": np.zeros((0, 2))}, ValueError, "no unknowns"),
    ({"x0": None}, TypeError, "`x0`"),
    ({"x0": keras.KerasTensor((2,))}, TypeError, "symbolic"),
    ({"batched": True}, ValueError, "first axis"),
    ({"x0": (UNITS, UNITS[:2]), "manifold": (SPHERE,) * 2, "batched": True}, ValueError, "same"),
]
REFUSED_ON_EVALUATION = [
    ({"cost": lambda x: ops.sum(tensor(UNIT))}, ValueError, "does not depend on x"),
    (
        {"x0": UNITS * np.float32([[1], [2], [1]])},
        ValueError,
        r"`x0\[1\]` is not on the manifold Sphere.*projx",
    ),
    ({"cost": lambda x: x}, ValueError, r"must return a scalar; got the shape \(2,\)"),
    ({"cost": lambda x: ops.log(-x[0])}, ValueError, "The cost is not finite at the start"),
    ({"x0": {"a": UNIT * np.nan}, "manifold": {"a": SPHERE}}, ValueError, r"x0\['a'\].*not finite"),
    ({"cost": lambda x: None}, TypeError, "got NoneType"),
    ({"cost": lambda x: (x[0], x[1])}, TypeError, "got tuple"),
    ({"cost": lambda x: 1.0}, ValueError, "does not depend on x"),
    ({"cost": lambda x: ops.sum(ops.stop_gradient(x))}, ValueError, "does not depend on x"),
    ({"cost": lambda x: ops.sum(x > 0)}, ValueError, "does not depend on x"),
    ({"cost": lambda x: ops.sqrt(x[0] - 0.6)}, ValueError, "gradient of the cost is not finite"),
    ({"x0": UNITS, "batched": True}, ValueError, r"one value for each problem, the shape \(3,\)"),
    ({"x0": UNITS, "batched": True, "cost": lambda x: x[:, 0] / 0}, ValueError, "any problem"),
    ({"callback": lambda _: [True, False]}, ValueError, "`callback` must return"),
    ({"cost": lambda x: x.no_such_thing}, AttributeError, "no_such_thing"),
]


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    REFUSED_AT_ONCE + share(REFUSED_ON_EVALUATION, REFUSED_ON_EVALUATION[:3]),
)
def test_bad_input_names_its_cause(arguments, error, cause):
    with pytest.raises(error, match=cause):
        minimize(**{"cost": ops.sum, "x0": UNIT, "manifold": SPHERE} | arguments)


@only_on("tensorflow", "jax")
def test_a_call_in_a_trace_is_refused():
    with pytest.raises(TypeError, match="being traced"):
        compiled(lambda x: minimize(ops.sum, x, SPHERE).x)(tensor(UNIT))


@only_on("jax", "torch")
def test_float64_without_its_mode_says_what_to_set(monkeypatch):
    monkeypatch.setattr(keras.config, "x64_mode", lambda: "off")
    start = np.array([0.6, 0.8])
    with pytest.raises(ValueError, match=r"`x0` is float64.*set_x64_mode"):
        minimize(ops.sum, start, SPHERE)
    with pytest.raises(ValueError, match=r"`x` is float64.*set_x64_mode"):
        check_gradient(ops.sum, start, SPHERE)
    with pytest.raises(ValueError, match=r"`x` is float64.*set_x64_mode"):
        check_retraction(SPHERE, start)
