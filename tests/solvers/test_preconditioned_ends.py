"""The tests for a minimum see as far as a preconditioner lets the descent see."""

import numpy as np
import pytest

from riemkit import minimize
from riemkit.manifolds import Euclidean, Sphere

SIZES = [500, 5000]  # Either side of the size at which the review changes its method.


@pytest.mark.parametrize("size", SIZES)
def test_a_saddle_is_left_along_its_softest_direction(size, dtype):
    weights = np.geomspace(1, 1e5, size).astype(dtype)
    weights[0] = 0.5
    result = minimize(
        lambda x: x @ (weights * x),
        np.eye(1, size, 1, dtype)[0],
        Sphere(),
        grad=lambda x: 2 * weights * x,
        preconditioner=lambda x, u: u / weights,
    )
    assert result.converged
    assert result.cost == pytest.approx(0.5, rel=1e-5)


@pytest.mark.parametrize("size", SIZES)
def test_a_saddle_is_left_along_its_stiffest_direction(size, dtype):
    weights, is_last = np.geomspace(1, 1e6, size).astype(dtype), np.arange(size) == size - 1
    result = minimize(
        lambda x: weights @ np.where(is_last, (x * x - 1) ** 2 / 4, (x - 1) ** 2 / 2),
        (~is_last).astype(dtype),
        Euclidean(),
        grad=lambda x: weights * np.where(is_last, x**3 - x, x - 1),
        preconditioner=lambda x, u: u / weights,
    )
    assert result.converged
    np.testing.assert_allclose(abs(result.x), 1, atol=1e-3)


@pytest.mark.parametrize("size", SIZES)
def test_the_newton_step_shows_a_direction_that_is_flat_without_it(size):
    weights = np.linspace(1, 4, size)
    weights[0] = 1e-14
    result = minimize(
        lambda x: weights @ (x - 1) ** 2 / 2,
        np.zeros(size),
        Euclidean(),
        grad=lambda x: weights * (x - 1),
        preconditioner=lambda x, u: u / np.sqrt(weights),
    )
    assert result.converged
    np.testing.assert_allclose(result.x, 1, atol=1e-5)
