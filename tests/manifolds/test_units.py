"""No method has a scale of its own: tiny steps move, and tiny or huge data is treated like any."""

import numpy as np
import pytest

from riemkit import manifolds
from tests.budget import all_slow, share, slow_except
from tests.oracles import DISTINCT_CODE
from tests.support import array, assert_close, compiled, eps, gradient, tensor

SPD = [g for g in DISTINCT_CODE if repr(g).startswith(share("SPD", ("SPDA", "SPDLogE")))]
UNITS = [1e-30, 1e-26, 1e-13, 1e13, 1e24]


@pytest.mark.parametrize("geometry", slow_except(SPD, SPD[:1]), ids=repr)
@pytest.mark.parametrize("method", ["retr", "exp"])
def test_a_step_of_a_few_roundings_moves_a_matrix(geometry, method):
    steps = np.float32([k * eps("float32") * np.eye(2) for k in (1, -1, 3, 4e-7 / eps("float32"))])
    ends = getattr(geometry.manifold, method)(np.eye(2, dtype="float32"), steps)
    assert_close(ends, np.eye(2, dtype="float32") + steps, 0.1 * eps("float32"))


@pytest.mark.parametrize("geometry", all_slow(share(DISTINCT_CODE, SPD[:1])), ids=repr)
def test_a_tiny_step_moves_the_coordinates_that_can_show_it(geometry):
    manifold = geometry.manifold
    x = np.float32(array(manifold.origin_like(tensor(np.zeros(geometry.shape), "float32"))))
    u = np.float32(1e-20 * geometry.tangents(np.random.default_rng(0), [np.float64(x)])[0])
    for method in ("retr", "exp") if geometry.has("exp") else ("retr",):
        end = array(getattr(manifold, method)(x, u))
        assert_close(tensor(end[x == 0]), u[x == 0], 1e-5 * np.abs(u).max())


@pytest.mark.parametrize("geometry", all_slow(SPD), ids=repr)
def test_matrices_in_any_unit(geometry):
    rng, manifold = np.random.default_rng(0), geometry.manifold
    units = np.array(UNITS)[:, None, None]
    x = geometry.points(rng, 1)[0]
    xs, u = np.float32(units * x), np.float32(-0.3 * units * x)
    assert_close(manifold.projx(xs), xs)
    expected = geometry.each("exp", xs, u)
    assert_close(tensor(array(manifold.exp(xs, u)) / units), expected / units, 1e-5)
    assert_close(tensor(array(manifold.retr(xs, u)) / units), expected / units, 1e-3)


@pytest.mark.parametrize(
    "geometry", all_slow([g for g in SPD if "Cholesky" not in repr(g)]), ids=repr
)
def test_distances_and_their_gradients_in_any_unit(geometry):
    rng, manifold = np.random.default_rng(0), geometry.manifold
    units = np.array([1.0, *UNITS])[:, None, None]
    x, y = (np.float32(units * z) for z in geometry.points(rng, 2))
    lengths = np.sqrt(units) if "Bures" in repr(geometry) else np.ones_like(units)
    for values in (
        array(manifold.dist(x, y, keepdims=True)) / lengths,
        array(manifold.norm(x, y, keepdims=True)) / lengths,
        array(manifold.log(x, y)) / units,
        array(manifold.pairmean(x, y)) / units,
        array(manifold.transp(x, y, y)) / units,
        gradient(manifold.dist, x, y)[0] * units / lengths,
    ):
        assert_close(tensor(values), np.broadcast_to(values[0], values.shape), 1e-4)


@pytest.mark.parametrize("manifold", [manifolds.SPDLogCholesky(), manifolds.Cholesky()], ids=repr)
def test_a_tiny_matrix_is_checked_like_any_other(manifold):
    assert manifold.check_point_on_manifold(np.float32(1e-10 * np.eye(2)))
    assert not manifold.check_point_on_manifold(np.float32([[1e-10, 5e-11], [0, 1e-10]]))


@pytest.mark.rounding
def test_the_gradient_of_a_length_in_any_unit():
    units = np.array([1e-35, *UNITS, 1e-15, 1e-11, 1e16, 1e35])[:, None]
    x = np.float32(units * [3, 4])
    (slope,) = gradient(compiled(lambda x: manifolds.Euclidean(1).dist(x, 0 * x)), x)
    assert_close(tensor(slope), np.broadcast_to([0.6, 0.8], x.shape), 1e-6)
    (slope,) = gradient(compiled(lambda x: manifolds.Sphere().projx(x)[:, 0]), x)
    assert_close(tensor(slope * units), np.broadcast_to([0.128, -0.096], x.shape), 1e-6)
