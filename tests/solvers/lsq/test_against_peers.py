"""`least_squares` finds what SciPy, GTSAM and closed forms find."""

import gtsam
import numpy as np
import pytest
import scipy.optimize
from keras import ops

from riemkit import least_squares, manifolds
from riemkit.solvers import Residuals, marginal_covariance
from tests.budget import share, slow_to_compile
from tests.solvers.lsq.graphs import FLAT, SE, motions, points, ring, solve_ring
from tests.support import array, assert_close, assert_same, dtype_of

LOSSES = ["linear", "huber", "soft_l1", "cauchy"]
TIGHT = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "jac": "3-point"}


def decay():
    rng, times = np.random.default_rng(0), np.linspace(0, 3, 40)
    noise = rng.normal(size=40) * np.where(rng.random(40) < 0.2, 2, 0.05)
    return times, 2 * np.exp(-1.3 * times) + 0.5 + noise


@pytest.mark.parametrize("scale", [1.0, 0.1])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_curve_fit_agrees_with_scipy(loss, scale):
    def misfit(exp):
        return lambda x, times, values: x[0] * exp(-x[1] * times) + x[2] - values

    start = np.array([1.0, 1.0, 0.0])
    peer = scipy.optimize.least_squares(
        misfit(np.exp), start, args=decay(), loss=loss, f_scale=scale, **TIGHT
    )
    found = least_squares(misfit(ops.exp), start, FLAT, args=decay(), loss=loss, scale=scale)
    assert found.converged
    assert found.grad_norm <= found.tol
    assert found.cost == pytest.approx(peer.cost, rel=1e-11)
    assert_close(found.x, peer.x, 1e-6)


@pytest.mark.parametrize("loss", share(LOSSES, ["cauchy"]))
def test_a_loss_acts_on_the_length_of_a_row_as_in_scipy(loss):
    rng = np.random.default_rng(1)
    index = np.repeat([0, 1, 2], 10)
    seen = index[:, None] + rng.normal(size=(30, 2)) * rng.choice([0.1, 0.1, 3], (30, 1))
    start = np.repeat([[0.1], [1.1], [2.1]], 2, axis=1)

    def lengths(x):
        return np.linalg.norm(x.reshape(3, 2)[index] - seen, axis=1)

    group = Residuals(lambda x, z: x - z, [("x", index)], args=seen, loss=loss, scale=0.3)
    found = least_squares(group, {"x": start}, {"x": FLAT})
    options = {"loss": loss, "f_scale": 0.3, "max_nfev": 1000} | TIGHT
    peer = scipy.optimize.least_squares(lengths, start.ravel(), **options)
    assert found.cost == pytest.approx(peer.cost, rel=1e-10)
    assert_close(points(found), peer.x.reshape(3, 2), 1e-5)


def test_a_rotation_fit_is_that_of_the_svd(dtype):
    sources, targets = np.random.default_rng(2).normal(size=(2, 3, 20))
    u, _, vt = np.linalg.svd(targets @ sources.T)
    best = u @ np.diag([1, 1, np.linalg.det(u @ vt)]) @ vt
    start, so = np.eye(3, dtype=dtype), manifolds.SpecialOrthogonal()
    found = least_squares(lambda r, a, b: r @ a - b, start, so, args=(sources, targets))
    assert found.converged
    assert dtype_of(found.x) == dtype
    assert_close(found.x, best, 1e-5 if dtype == "float64" else 1e-4)


def gtsam_minimum(factors, values):
    options = gtsam.LevenbergMarquardtParams()
    options.setRelativeErrorTol(1e-14)
    options.setAbsoluteErrorTol(1e-14)
    return gtsam.LevenbergMarquardtOptimizer(factors, values, options).optimize()


def hold(factors, key, pose):
    factors.add(
        gtsam.PriorFactorPose3(key, gtsam.Pose3(pose), gtsam.noiseModel.Isotropic.Sigma(6, 1e-9))
    )


@slow_to_compile
def test_a_bundle_adjustment_and_its_covariances_agree_with_gtsam():
    rng = np.random.default_rng(3)
    cameras, marks = motions(rng, 5, 0.1, 1.5), rng.uniform(-2, 2, (20, 3)) + np.array([0, 0, 9])
    i, j = (index.ravel() for index in np.indices((5, 20)))
    local = np.einsum("nab,na->nb", cameras[i, :3, :3], marks[j] - cameras[i, :3, 3])
    pixels = 500 * local[:, :2] / local[:, 2:] + rng.normal(size=(100, 2))
    cameras[2:] = cameras[2:] @ motions(rng, 3, 0.05, 0.2)
    marks += 0.3 * rng.normal(size=marks.shape)

    def reprojection(camera, mark, focal, pixel):
        seen = SE.apply(SE.inverse(camera), mark)
        return focal * seen[:, :2] / seen[:, 2:] - pixel

    views = [Residuals(reprojection, [("cameras", i), ("marks", j), ("focal", 0)], args=(pixels,))]
    start = {"marks": marks, "focal": np.array([[500.0]]), "cameras": cameras}
    spaces, fixed = (
        {"cameras": SE, "marks": FLAT, "focal": FLAT},
        {"cameras": [0, 1], "focal": True},
    )
    found = least_squares(views, start, spaces, fixed=fixed)

    factors, values = gtsam.NonlinearFactorGraph(), gtsam.Values()
    lens, unit = gtsam.Cal3_S2(500, 500, 0, 0, 0), gtsam.noiseModel.Unit.Create(2)
    for a, b, pixel in zip(i, j, pixels, strict=True):
        factors.add(gtsam.GenericProjectionFactorCal3_S2(pixel, unit, a, 5 + b, lens))
    for a, camera in enumerate(cameras):
        values.insert(a, gtsam.Pose3(camera))
    for b, mark in enumerate(marks):
        values.insertPoint3(5 + b, mark)
    for a in (0, 1):
        hold(factors, a, cameras[a])
    peer = gtsam_minimum(factors, values)
    assert found.converged
    assert found.cost == pytest.approx(factors.error(peer), rel=1e-9)
    assert_close(found.x["marks"], [peer.atPoint3(5 + b) for b in range(20)], 1e-5)
    assert_close(found.x["cameras"], [peer.atPose3(a).matrix() for a in range(5)], 1e-5)
    assert_same(found.x["cameras"][:2], cameras[:2])

    marginals = gtsam.Marginals(factors, peer)
    own = marginal_covariance(views, found.x, spaces, {"marks": [7], "cameras": [3]}, fixed=fixed)
    assert_close(own["marks"][0], marginals.marginalCovariance(12), rtol=1e-4)
    # GTSAM's coordinates are the twist in the pose's own frame.
    change = np.eye(6) / np.sqrt(2)
    change[3:, 3:] = peer.atPose3(3).rotation().matrix().T
    assert_close(change @ own["cameras"][0] @ change.T, marginals.marginalCovariance(3), 1e-9)


@slow_to_compile
def test_a_pose_graph_of_logarithms_agrees_with_gtsam():
    start, i, j, measured = ring()

    def between(a, b, measured):
        return SE.group_log(SE.compose(SE.inverse(SE.compose(a, measured)), b))

    found = solve_ring(start, i, j, measured, between, fixed={"poses": [4]})
    factors, values = gtsam.NonlinearFactorGraph(), gtsam.Values()
    for a, b, step in zip(i, j, measured, strict=True):
        factors.add(
            gtsam.BetweenFactorPose3(a, b, gtsam.Pose3(step), gtsam.noiseModel.Unit.Create(6))
        )
    for a, pose in enumerate(start):
        values.insert(a, gtsam.Pose3(pose))
    hold(factors, 4, start[4])
    peer = gtsam_minimum(factors, values)
    assert found.cost == pytest.approx(factors.error(peer), rel=1e-8)
    assert_close(array(found.x["poses"]), [peer.atPose3(a).matrix() for a in range(12)], 1e-4)
