"""On NumPy arrays, the formulas that a solver uses give what they give in the backend."""

import threading

import numpy as np
import pytest

from riemkit.backend import in_numpy, native, ops
from tests.budget import dtypes, jax_share
from tests.oracles import BY_NAME
from tests.support import array, assert_close, only_on, tensor

pytestmark = only_on("tensorflow", "jax")
both_dtypes = dtypes(tensorflow="float32", jax="float64")


def results(manifold, x, g, h):
    u = manifold.proju(x, g)
    u = u / (4 * (manifold.norm(x, u, keepdims=True) + 1))
    y, moved = manifold.retr_transp(x, manifold.damp_step(x, u), ops.stack([u, u + u]))
    return {
        "projx": manifold.projx(x + u / 8),
        "retr": manifold.retr(x, u),
        "retr_transp": ops.concatenate([y[None], moved]),
        "transp": manifold.transp(x, y, u),
        "inner": manifold.inner(y, moved, moved),
        "egrad2rgrad": manifold.egrad2rgrad(x, g),
        "ehess2rhess": manifold.ehess2rhess(x, g, h, u),
        "units": manifold.coordinate_units(x),
        "basis": manifold.inner(x, u, ops.swapaxes(manifold.tangent_basis(x), 0, 1)) ** 2,
    }


@pytest.mark.parametrize("name", jax_share(BY_NAME, ["Sphere"]))
def test_each_geometry_agrees_with_the_backend_in_its_own_dtype(name, dtype):
    geometry, rng = BY_NAME[name], np.random.default_rng(0)
    x = geometry.points(rng, 2).astype(dtype)
    arrays, manifold = (x, *rng.normal(size=(2, *x.shape)).astype(dtype)), geometry.manifold
    with np.errstate(all="ignore"):
        found = in_numpy(results, manifold.unchecked(), *arrays)
        assert in_numpy(manifold.check_each_point, x).all()
    expected = results(manifold.unchecked(), *(tensor(a, dtype) for a in arrays))
    for method, value in found.items():
        assert (type(value), value.dtype) == (np.ndarray, dtype), method
        wanted = array(expected[method])
        if method == "basis":  # Two bases may differ, but not the lengths that they give.
            value, wanted = value.sum(0), wanted.sum(0)
        assert_close(value, wanted, 512 * np.finfo(dtype).eps * np.abs(wanted).max(initial=0))


def test_a_factorisation_that_fails_spares_the_rest_of_its_batch():
    matrices = np.array([np.diag([4.0, 9.0]), np.diag([1.0, 0.0])])
    factors = in_numpy(lambda: native.cholesky(matrices))
    inverses = in_numpy(lambda: native.factorize(ops.inv, matrices))
    assert_close(factors[0], np.diag([2, 3]))
    assert_close(inverses[0], np.diag([1 / 4, 1 / 9]))
    assert np.isnan([factors[1], inverses[1]]).all()


def test_it_ends_with_its_call_and_reaches_no_other_thread():
    seen = []

    def fail():
        thread = threading.Thread(target=lambda: seen.append(ops.is_tensor(np.ones(1))))
        thread.start()
        thread.join()
        seen.append(ops.is_tensor(np.ones(1)))
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        in_numpy(fail)
    assert [*seen, ops.is_tensor(np.ones(1))] == [False, True, False]
