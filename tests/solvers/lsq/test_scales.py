"""Large offsets, heavy weights and unknowns with no effect do not mislead a run."""

import numpy as np
import pytest
import scipy.optimize
from keras import ops

from riemkit import least_squares
from riemkit.solvers import Residuals, marginal_covariance
from tests.budget import beyond_share, share
from tests.solvers.lsq.graphs import FLAT, SE, chordal, motions, points, ring, solve_ring
from tests.support import array, assert_close

TIMES = np.linspace(0, 4, 50)
NOISE = 0.02 * np.random.default_rng(0).normal(size=50)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
@pytest.mark.parametrize("factor", [1e-12, 1e12])
def test_the_units_do_not_matter(unit, factor):
    def misfit(x, unit, factor):
        return factor * ops.concatenate([(x / unit) ** 2 - 2, x / unit - 3])

    root = max(np.roots([4, 0, -6, -6]).real)
    found = least_squares(misfit, np.array([unit]), FLAT, args=(np.array(unit), np.array(factor)))
    assert found.converged
    assert_close(array(found.x) / unit, root, 1e-6)


def test_a_part_of_little_weight_is_solved_too():
    def misfit(x):
        return ops.stack([1e6 * (x[0] - 1), 1e6 * (x[0] + 1), (ops.exp(x[1]) - 5) / 1024])

    found = least_squares(misfit, np.array([0.0, -1.0]), FLAT)
    assert found.converged
    assert_close(found.x, [0, np.log(5)], 1e-6)


def test_a_peak_at_a_unix_time_is_the_one_at_0():
    def misfit(x, times, values):
        return x[0] * ops.exp(-(((times - x[1]) / x[2]) ** 2)) - values

    values = 3 * np.exp(-((TIMES - 2) ** 2)) + NOISE
    near, far = (
        least_squares(misfit, np.array([2, t + 2.5, 1.3]), FLAT, args=(t + TIMES, values))
        for t in (0, 1.7e9)
    )
    assert far.converged
    assert_close(array(far.x) - [0, 1.7e9, 0], near.x, 1e-5)


@beyond_share
@pytest.mark.parametrize(
    ("dtype", "offset", "weight"), [("float64", 5e6, 1e9), ("float32", 10, 1e7)]
)
def test_a_heavy_prior_far_out_acts_as_a_fixed_point(dtype, offset, weight):
    start, i, j, measured = ring()
    least = solve_ring(start, i, j, measured, fixed={"poses": [0]}).cost
    start[:, :3, 3] += offset
    start = start.astype(dtype)
    groups = [
        Residuals(chordal, [("poses", i), ("poses", j)], args=measured),
        Residuals(lambda a, m: weight * ops.reshape(a - m, (1, -1)), [("poses", 0)], start[:1]),
    ]
    found = least_squares(groups, {"poses": start}, {"poses": SE})
    assert found.converged
    poses = points(found, "poses").astype(float)  # The prior's own cost is all rounding.
    cost = np.sum((poses[j] - poses[i] @ measured) ** 2) / 2
    assert cost == pytest.approx(least, rel=1e-7 if dtype == "float64" else 1e-4)


@beyond_share
def test_a_long_chain_bends_in_float32():
    rng = np.random.default_rng(0)
    steps = motions(rng, 200, 0.05, 0)
    steps[:, 0, 3] = 1
    truth, start = [np.eye(4)], [np.eye(4)]
    for step, error in zip(steps, motions(rng, 200, 0.002, 0), strict=True):
        truth.append(truth[-1] @ step)
        start.append(start[-1] @ step @ error)
    i = np.arange(200)
    found = solve_ring(np.array(start, "float32"), i, i + 1, steps, fixed={"poses": [0]})
    assert abs(np.subtract(start, truth)).max() > 1
    assert_close(points(found, "poses"), truth, 0.01)


@beyond_share
@pytest.mark.parametrize("square", [1e-6, 1e5, 1e12])
def test_a_maximum_is_left_whatever_the_size_of_the_data(square):
    found = least_squares(lambda x, y: x * x - y, np.zeros(1), FLAT, args=np.array(square))
    assert abs(array(found.x)) == pytest.approx(np.sqrt(square), rel=1e-9)


@beyond_share
def test_a_rate_does_not_run_off_to_a_plateau():
    """BoxBOD from its first start, with the certified values of NIST's reference data."""
    days, demand = np.array([1.0, 2, 3, 5, 7, 10]), np.array([109.0, 149, 149, 191, 213, 224])
    found = least_squares(
        lambda x, t, y: x[0] * (1 - ops.exp(-x[1] * t)) - y, np.ones(2), FLAT, args=(days, demand)
    )
    assert_close(found.x, [213.80940889, 0.54723748542], rtol=1e-6)


@beyond_share
def test_a_heading_that_has_no_effect_stays_and_has_no_covariance():
    rng = np.random.default_rng(0)
    beacons, start = rng.uniform(-20, 20, (6, 3)), motions(rng, 1)
    ranges = np.linalg.norm(beacons, axis=1, keepdims=True) + 0.1 * rng.normal(size=(6, 1))

    def misfit(pose, beacon, measured):
        return ops.norm(SE.apply(SE.inverse(pose), beacon), axis=1, keepdims=True) - measured

    groups = [Residuals(misfit, [("pose", [0] * 6)], args=(beacons, ranges))]
    found = least_squares(groups, {"pose": start}, {"pose": SE})
    peer = scipy.optimize.least_squares(
        lambda x: np.linalg.norm(beacons - x, axis=1) - ranges[:, 0], np.zeros(3), ftol=1e-14
    )
    assert found.converged
    assert_close(found.x["pose"][0, :3], np.column_stack([start[0, :3, :3], peer.x]), 1e-4)
    with pytest.raises(ValueError, match="do not determine"):
        marginal_covariance(groups, found.x, {"pose": SE}, {"pose": [0]})


@pytest.mark.parametrize("dtype", share(["float32", "float64"], ["float64"]))
def test_a_wrong_jacobian_is_found_beside_a_large_unknown(dtype):
    def misfit(x, times, values):
        return x[0] * ops.exp(-ops.stop_gradient(x[1]) * times) + x[2] - values

    values = 2 * np.exp(-1.3 * TIMES) + 1e4 + NOISE
    with pytest.raises(ValueError, match="is not that of its residual"):
        least_squares(misfit, np.array([1, 0.5, 1e4], dtype), FLAT, args=(TIMES, values))
