"""What other folders rely on: static configs, array parameters, and checking arguments once."""

import numpy as np
import pytest
from keras import ops

from riemkit import manifolds
from riemkit.manifolds import _validation
from tests.oracles import FOR_THIS_BACKEND
from tests.support import assert_close, compiled, gradient, tensor


class Ellipsoid(manifolds.Manifold):
    """The vectors with `Σ axes x² = 1`: a manifold with an array parameter."""

    ndims = 1

    def __init__(self, axes, label="a"):
        self.axes, self.label = axes, label

    def projx(self, x):
        return x / ops.sqrt(ops.sum(ops.multiply(x * x, self.axes), axis=-1, keepdims=True))

    def proju(self, x, u):
        return u - ops.sum(ops.multiply(x * u, self.axes), axis=-1, keepdims=True) * x


def floats(*values):
    return np.array(values, "float32")


def test_the_static_config_holds_all_but_the_values_of_arrays():
    config = Ellipsoid(floats(1, 2)).static_config()
    assert {config} == {Ellipsoid(floats(3, 4)).static_config()}
    for other in (
        Ellipsoid(floats(1, 2, 3)),
        Ellipsoid(np.array([1.0, 2.0])),
        Ellipsoid(floats(1, 2), label="b"),
    ):
        assert other.static_config() != config
    assert manifolds.Poincare(-1).static_config() != manifolds.Poincare(-2).static_config()
    assert manifolds.Poincare().static_config() != manifolds.Hyperboloid().static_config()


def test_a_constant_array_parameter_is_saved_and_compared_by_value():
    manifold = Ellipsoid(np.array([1.0, 1 / 3]))
    rebuilt = Ellipsoid.from_config(manifold.get_config())
    np.testing.assert_array_equal(rebuilt.axes, manifold.axes, strict=True)
    assert rebuilt == manifold != Ellipsoid(np.array([1.0, 0.5]))
    assert hash(rebuilt) == hash(manifold)


def test_array_parameters_of_factors_are_inputs_of_compiled_code():
    ball = manifolds.Poincare(tensor(-1.0, "float32"))
    product = manifolds.Product((Ellipsoid(floats(1, 1)), 2), (manifolds.Sphere(), 2), (ball, 1))
    assert [tuple(a.shape) for a in product.array_parameters()] == [(2,), ()]

    def project(axes, curvature):
        return product.with_array_parameters([axes, curvature]).projx(floats(1, 0, 0, 2, 9))

    project = compiled(project)
    for scale in (4, 16):
        result = project(tensor(floats(scale, 1)), tensor(-scale, "float32"))
        assert_close(result, [scale**-0.5, 0, 0, 1, scale**-0.5], 1e-5)
    with pytest.raises(ValueError, match="has 2 array parameters; got 1"):
        product.with_array_parameters([floats(1, 1)])


def test_an_array_parameter_receives_gradients():
    ball = manifolds.Poincare(tensor(-1.0, "float32"))

    def squared_length(curvature):  # 4 / (1 + k/4)², whose slope at k = −1 is −2 / 0.75³.
        return ball.with_array_parameters([curvature]).inner([0.5], [1.0], [1.0])

    assert_close(gradient(squared_length, np.float32(-1))[0], -2 / 0.75**3, 1e-5)


@pytest.mark.parametrize("geometry", FOR_THIS_BACKEND, ids=repr)
def test_arguments_are_checked_once(geometry, monkeypatch):
    rng, checks, check = np.random.default_rng(0), [], _validation.require_compatible
    x = geometry.points(rng, 2).astype("float32")
    u = geometry.tangents(rng, x.astype("float64"), 0.1).astype("float32")
    monkeypatch.setattr(_validation, "require_compatible", lambda *a: checks.append(check(*a)))
    geometry.manifold.retr_transp(x, u, u)
    geometry.manifold.norm(x, u)
    assert len(checks) == 2
    geometry.manifold.unchecked().egrad2rgrad(tensor(x), tensor(u))
    assert len(checks) == 2


def test_a_users_methods_always_receive_checked_tensors():
    manifold = Ellipsoid(floats(1, 4))
    assert not manifold.is_builtin
    assert not manifolds.Product((manifold, 2)).is_builtin
    assert_close(manifold.unchecked().projx([0, 1]), [0, 0.5])
