"""The rows of `FURTHER` under XLA: methods, a gradient and Adam, against their oracles."""

import importlib

import numpy as np
import pytest
from keras import ops

from tests.optimizers.table import BY_NAME as CASES
from tests.optimizers.table import RATE
from tests.oracles import FURTHER
from tests.support import BACKEND, array, assert_close, compiled, eps, only_on, tensor, variable

pytestmark = [
    only_on("tensorflow", "jax"),
    pytest.mark.slow,
    pytest.mark.parametrize("geometry", FURTHER, ids=repr),
]
DTYPE = "float32" if BACKEND == "tensorflow" else "float64"


def test_methods(geometry):
    manifold, each, rng = geometry.manifold, geometry.each, np.random.default_rng(0)
    x = geometry.points(rng, 3).astype(DTYPE).astype("float64")
    u = geometry.tangents(rng, x, np.array([0, 0.05, 0.25]) * geometry.oracle.reach)
    v = geometry.tangents(rng, x, geometry.unit)
    y = each("exp" if geometry.has("exp") else "retr", x, u)
    expected = {"projx": x, "retr": each("retr", x, u), "transp": each("transp", x, y, v)}
    if geometry.has("exp"):
        expected["exp"] = y
    if geometry.has("log"):
        expected |= {"log": u, "gradient": -2 * u}
    if geometry.has("ptransp"):
        expected["ptransp"] = each("ptransp", x, u, v)

    def methods(x, y, u, v):
        calls = {
            "projx": lambda: manifold.projx(x),
            "retr": lambda: manifold.retr(x, u),
            "transp": lambda: manifold.transp(x, y, v),
            "exp": lambda: manifold.exp(x, u),
            "log": lambda: manifold.log(x, y),
            "ptransp": lambda: manifold.ptransp(x, y, v),
            "gradient": lambda: manifold.egrad2rgrad(
                x, ops.grad(lambda x: ops.sum(manifold.dist2(x, y)))(x)
            ),
        }
        return {name: calls[name]() for name in expected}

    results = compiled(methods)(*(tensor(a, DTYPE) for a in (x, y, u, v)))
    for name, wanted in expected.items():
        size = max(geometry.unit, np.abs(wanted).max())
        np.testing.assert_allclose(
            array(results[name]), wanted, 0, 100 * eps(DTYPE) * size, False, name
        )


def by_keras(manifold, start, grads):
    w, optimizer = variable(start, manifold), CASES["adam"].make()
    for grad in grads:
        optimizer.apply([tensor(grad)], [w])
    return w.value


def by_optax(manifold, start, grads):
    from tests.optax.loops import run

    adam = importlib.import_module("riemkit.optax").adam
    return run(adam(RATE, eps=1e-7, manifolds=manifold), tensor(start), tensor(grads))[0]


def test_adam(geometry):
    rng = np.random.default_rng(0)
    start = geometry.points(rng, 4).astype("float32")
    grads = rng.standard_normal((8, *start.shape)).astype("float32") / 4
    end = (by_optax if BACKEND == "jax" else by_keras)(geometry.manifold, start, grads)
    expected = CASES["adam"].reference(geometry.oracle, start, grads)
    size = geometry.unit * geometry.each("resolution", expected).max()
    assert_close(end, expected, 100 * eps("float32") * size)
