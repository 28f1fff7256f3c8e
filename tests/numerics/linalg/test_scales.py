"""Factorisations and matrix functions do not depend on the units of a matrix."""

import numpy as np
import pytest
from keras import ops

from riemkit.numerics import sym_funcm, sym_logm, sym_sqrtm
from riemkit.numerics.linalg._cholesky import CholeskyFactor
from riemkit.numerics.linalg._eigen import Spectrum
from riemkit.numerics.linalg._orthonormal import polar_factor, qr_factor, rotation_factor
from riemkit.numerics.linalg._spectral import clamp_eigenvalues, inverse_sqrtm
from tests.budget import dtypes, share, slow_except
from tests.derivatives import along, gradients
from tests.manifolds.spd.test_spd import with_spectra
from tests.support import array, assert_close, compiled, eps, tensor

_dtype = dtypes(tensorflow="float32", jax="float64")
SCALES = {
    "float32": [1, 1e-30, 1e-26, 1e-19, 1e-13, 2e-12, 1e-6, 1e14, 1e19, 1e30],
    "float64": [1, 1e-290, 1e-160, 1e-98, 1e-95, 1e-26, 1e26, 1e119, 1e160, 1e290],
}
# Each takes matrices and their units, and gives a result without a unit.
FUNCTIONS = {
    "logm": lambda x, unit: sym_logm(x) * (1 - ops.eye(3, dtype=x.dtype)),
    "sqrtm": lambda x, unit: sym_sqrtm(x) / ops.sqrt(unit),
    "inverse sqrtm": lambda x, unit: inverse_sqrtm(Spectrum.of(x)) * ops.sqrt(unit),
    "funcm": lambda x, unit: sym_funcm(
        x, lambda t: ops.sin(t / unit[..., 0]), lambda t: ops.cos(t / unit[..., 0]) / unit[..., 0]
    ),
    "clamp": lambda x, unit: clamp_eigenvalues(Spectrum.of(x), 0.75 * unit, 9 * unit) / unit,
    "cholesky": lambda x, unit: CholeskyFactor.of(x).lower / ops.sqrt(unit),
    "inverse cholesky": lambda x, unit: CholeskyFactor.of(x).inverse * ops.sqrt(unit),
    "polar": lambda x, unit: polar_factor(ops.flip(x, -1)),
    "rotation": lambda x, unit: rotation_factor(ops.flip(x, -1)),
    "qr": lambda x, unit: qr_factor(x),
}


@pytest.mark.parametrize("name", slow_except(list(FUNCTIONS), []))
def test_values_and_gradients_follow_the_unit(name, dtype):
    units = np.array(SCALES[dtype])[:, None, None, None]
    x, unit = tensor(units * with_spectra([[0.5, 1, 3], [0.6, 2, 2]]), dtype), tensor(units, dtype)
    weights = tensor(np.random.default_rng(0).standard_normal((3, 3)), dtype)

    def both(x, unit):
        grad = ops.grad(lambda x: ops.sum(weights * FUNCTIONS[name](x, unit)))(x)
        return FUNCTIONS[name](x, unit), grad * unit

    for result in map(array, compiled(both)(x, unit)):
        # A logarithm's rounding is that of the logarithm of the unit.
        tolerance = (2000 if name == "logm" else 100) * eps(dtype)
        assert_close(result, np.broadcast_to(result[0], result.shape), tolerance)


@pytest.mark.parametrize("name", slow_except(share(list(FUNCTIONS), ["clamp"]), []))
def test_second_derivatives_follow_the_unit(name):
    # The second derivative of the sine would itself leave float32's range in smaller units.
    units = np.array([1, 1e-13, 1e10, 1e-15 if name == "funcm" else 1e-26])[:, None, None]
    x, unit = tensor(units * with_spectra([[0.6, 2, 2]]), "float32"), tensor(units, "float32")
    weights, direction = np.random.default_rng(0).standard_normal((2, 3, 3))

    def loss(x):
        return ops.sum(tensor(weights, "float32") * FUNCTIONS[name](x, unit))

    result = array(gradients(along(loss, [units * direction]), [x])[0] * unit)
    assert_close(result, np.broadcast_to(result[0], result.shape), 1e-4)
