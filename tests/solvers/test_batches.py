"""Independent problems in one call."""

import numpy as np
import pytest
from keras import ops

from riemkit import manifolds, minimize
from tests.budget import all_slow, beyond_tensorflow_share, jax_share, share, slow_to_compile
from tests.solvers.problems import METHODS, rotations
from tests.support import array, assert_close, assert_same, tensor, variable

SO = manifolds.SpecialOrthogonal()
COUNT = 80  # Enough for the written-out products.


@pytest.mark.parametrize("method", share(METHODS, jax_share(["lbfgs"], ["trust-region"])))
@slow_to_compile
def test_each_problem_has_its_own_steps_and_its_own_end(method):
    rng = np.random.default_rng(0)
    matrices = rng.standard_normal((COUNT, 3, 3)) * 10 ** rng.uniform(-6, 6, (COUNT, 1, 1))
    u, _, vt = np.linalg.svd(matrices)
    u[..., -1] *= np.linalg.det(u @ vt)[:, None]
    x0, best, data = rotations(rng, COUNT), u @ vt, variable(matrices)
    x0[0] = best[0]

    def cost(x):
        return -ops.sum(x * data.value, axis=(1, 2))

    def solve(**options):
        return minimize(cost, x0, SO, method, batched=True, **options)

    sound = solve()
    assert sound.converged.all()
    assert_close(sound.x, best, 1e-6)
    assert np.all(sound.grad_norm <= sound.tol)
    assert sound.iterations[0] == 0
    assert len(set(sound.iterations)) > 3
    assert sound.history.shape == (sound.iterations.max() + 1, COUNT)
    for column, count, last in zip(sound.history.cost.T, sound.iterations, sound.cost, strict=True):
        assert np.all(column[count:] == last)
    assert_close(sound.history.cost[0], -np.sum(x0 * matrices, axis=(1, 2)), rtol=1e-12)

    matrices[1], matrices[2, 0, 0] = np.nan, np.inf
    data.assign(tensor(matrices))
    mixed = solve(callback=lambda so_far: (np.arange(COUNT) == 3) & (so_far.iterations == 2))
    assert mixed.converged.tolist() == [i not in (1, 2, 3) for i in range(COUNT)]
    assert all("not finite at the start" in message for message in mixed.message[1:3])
    assert (mixed.message[3], mixed.iterations[3]) == ("Stopped by the callback.", 2)
    assert_same(mixed.x[1:3], x0[1:3])
    assert_close(mixed.x[4:], best[4:], 1e-6)


@pytest.mark.parametrize("method", share(METHODS, all_slow(["cg"])))
@beyond_tensorflow_share
def test_a_problem_in_a_batch_takes_the_steps_that_it_takes_alone(method):
    """The last has a wall of NaN before its minimum."""
    goals, x0 = np.float32([[1, 1], [3, 9], [-9, 0]]), np.float32([[0.5, 2]] * 3)
    flat = manifolds.Euclidean(1)

    def cost(x, goal):
        return ops.sum(ops.cosh((x - goal) / 3), axis=-1) + 0 * ops.sqrt(x[..., 0] + 1)

    together = minimize(lambda x: cost(x, tensor(goals)), x0, flat, method, batched=True)
    assert together.converged.tolist() == [True, True, False]
    assert "not finite" in together.message[2]
    for i in range(2):
        alone = minimize(lambda x, i=i: cost(x, tensor(goals[i])), x0[i], flat, method)
        assert together.iterations[i] == alone.iterations
        assert_close(array(together.x)[i], alone.x, 1e-6)


@pytest.mark.parametrize("count", share([0, 1, 3], all_slow([0])))
def test_a_batch_of_tuples_of_any_size(count):
    goals = np.arange(1.0, count + 1)

    def cost(x):
        return ops.square(x[0] - tensor(goals)) - ops.sum(x[1][..., 0], axis=-1)

    x0 = np.ones(count), np.tile([0.6, 0.8], (count, 2, 1))
    result = minimize(cost, x0, (manifolds.Positive(), manifolds.Sphere()), batched=True)
    assert result.converged.tolist() == [True] * count
    assert_close(result.x[0], goals, 1e-7)
    assert_close(result.cost, np.full(count, -2), 1e-12)
