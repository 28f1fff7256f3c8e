"""Taylor tests: the error of a model must fall with the step, by one order more than its own."""

from typing import Any, NamedTuple

import numpy as np
from keras import ops

from riemkit.backend import Tensor, native
from riemkit.backend.dtypes import as_tensor
from riemkit.numerics._batches import broadcast
from riemkit.solvers._problem import Function, Problem, require_cost
from riemkit.solvers._taylor import (
    ROUNDING_STEPS,
    Expansion,
    as_float64,
    order_of,
    sizes_of,
    trial_steps,
)
from riemkit.solvers._unknowns import Unknowns

_LEAST_ORDER, _LEAST_HESSIAN_ORDER = 1.8, 2.8
_NO_SECOND_DERIVATIVE = (
    "`cost` has no finite second derivative at `x` that can be computed automatically. Pass "
    "`hessp`, the Euclidean Hessian times a tangent. Without it there is no Hessian to check: the "
    "trust region uses differences of gradients, which check_gradient tests."
)


class Check(NamedTuple):
    """The outcome of a Taylor test, which is true if it has passed.

    Attributes:
        order: The power of the step at which the error falls, at the shortest steps that rise above
            rounding. If all is well it is at least 2, or 3 for a Hessian, and a wrong derivative
            makes it less by 1. It is infinite if the model is exact, and NaN if the dtype cannot
            tell.
        passed: Whether the order is at least the expected one, within 0.2, and any further
            test of the check holds.
    """

    order: float
    passed: bool

    def __bool__(self) -> bool:
        return self.passed


@native.no_autograph
def check_gradient(
    cost: Function,
    x: Any,
    manifold: Any,
    *,
    args: Any = (),
    grad: Function | None = None,
    seed: int = 0,
) -> Check:
    """Measure the order of `cost(retr(x, u)) − cost(x) − inner(x, gradient, u)` in random `u`.

    It fails for a wrong custom gradient, for a kink at `x`, and for a manifold whose `egrad2rgrad`
    does not fit its `inner`. It resolves far smaller faults in float64 than in float32.

    Args:
        cost: A function from a point to a scalar, as for `minimize`.
        x: The point to test at, on the manifold: an array, or a tuple or dict of them.
        manifold: A geometry, or a tuple or dict of them that matches `x`.
        args: Further arguments for `cost` and `grad`, as for `minimize`.
        grad: The Euclidean gradient to test, on NumPy arrays. By default, the automatic one.
        seed: Decides the directions.

    Returns:
        The measured order, and whether it is the expected one.

    Examples:
        >>> from riemkit.manifolds import Sphere
        >>> check = check_gradient(lambda x: x[0] * x[1], [0.6, 0.8, 0.0], Sphere())
        >>> round(check.order), check.passed
        (2, True)
    """
    require_cost(cost)
    near = Expansion(Problem(cost, Unknowns(x, manifold, "x", batched=False), args, grad), seed)
    gradient = near.space.egrad2rgrad(near.x, near.egrad)
    order = near.order([as_float64(near.space.metric(near.x, gradient, near.steps))], _LEAST_ORDER)
    return Check(order, order >= _LEAST_ORDER)


@native.no_autograph
def check_hessian(
    cost: Function,
    x: Any,
    manifold: Any,
    *,
    args: Any = (),
    grad: Function | None = None,
    hessp: Function | None = None,
    seed: int = 0,
) -> Check:
    """Measure the order of `cost(y) − cost(x) − egrad · (y − x) − u · ehess(u) / 2`.

    Here `y = retr(x, u)` for random tangents `u`, and the order is 3 for any retraction and at any
    point. The check also fails, whatever the order, if the Riemannian Hessian that `ehess2rhess`
    makes of this is not tangent, is not symmetric, or does not fit the metric. That is the Hessian
    of the trust region. It resolves far smaller faults in float64 than in float32.

    Args:
        cost: A function from a point to a scalar, as for `minimize`. On a quotient, such as
            `Grassmannian`, it must be the same for all representatives of a point.
        x: The point to test at, on the manifold: an array, or a tuple or dict of them.
        manifold: A geometry, or a tuple or dict of them that matches `x`.
        args: Further arguments for `cost`, `grad` and `hessp`, as for `minimize`.
        grad: The Euclidean gradient, on NumPy arrays. By default, the automatic one.
        hessp: `hessp(x, u, *args)`, the Euclidean Hessian times `u`, on NumPy arrays. By default,
            the automatic one.
        seed: Decides the directions.

    Returns:
        The measured order, and whether the check has passed. A wrong Hessian gives the order 2, and
            a wrong gradient 1.

    Raises:
        ValueError: If there is no Hessian to check: `hessp` is missing, and `grad` is given or the
            cost has no second derivative.

    Examples:
        >>> from riemkit.manifolds import Sphere
        >>> check = check_hessian(lambda x: x[0] * x[1] ** 2, [0.6, 0.8, 0.0], Sphere())
        >>> round(check.order), check.passed
        (3, True)
    """
    require_cost(cost)
    problem = Problem(cost, Unknowns(x, manifold, "x", batched=False), args, grad, hessp)
    if grad is not None and hessp is None:
        raise ValueError(
            "With `grad`, check_hessian also needs `hessp`, as a cost in NumPy has no automatic "
            "Hessian. The trust region then uses differences of `grad`, which check_gradient tests."
        )
    near = Expansion(problem, seed)
    u = near.steps[-1, 0]
    ehess = ops.stack([_hessian_product(problem, near.x, tangent) for tangent in ops.unstack(u)])
    fractions = 2.0 ** np.arange(1 - len(near.changes), 1)  # Each step is such a multiple of `u`.
    linear = (as_float64(near.ends) - as_float64(near.x)) @ as_float64(near.egrad)
    second = np.vecdot(as_float64(u), as_float64(ehess))
    quadratic = np.broadcast_to(np.outer(fractions**2, second / 2)[:, None], linear.shape)
    order = near.order([linear, quadratic], _LEAST_HESSIAN_ORDER)
    return Check(order, order >= _LEAST_HESSIAN_ORDER and _is_riemannian(near, ehess, fractions))


@native.no_autograph
def check_retraction(manifold: Any, x: Any, *, seed: int = 0) -> Check:
    """Measure the order of `retr(x, u) − (x + u)` in random tangents `u`.

    It also fails, whatever the order, if a step ends off the manifold.

    Args:
        manifold: A geometry, or a tuple or dict of them that matches `x`.
        x: The point to test at, on the manifold: an array, or a tuple or dict of them.
        seed: Decides the directions.

    Returns:
        The measured order, and whether it is the expected one.

    Examples:
        >>> from riemkit.manifolds import Sphere
        >>> check = check_retraction(Sphere(), [0.6, 0.8, 0.0])
        >>> round(check.order), check.passed
        (2, True)
    """
    unknowns = Unknowns(x, manifold, "x", batched=False)
    space, (x, steps, ends) = unknowns.space, trial_steps(unknowns, seed)
    errors = sizes_of(as_float64(ends) - as_float64(x) - as_float64(steps))
    lengths = sizes_of(as_float64(steps))
    rounding = space.epsilon * (np.linalg.norm(as_float64(x)) + lengths)
    # Beyond this bound it is not rounding, but a retraction that moves x for a step of 0.
    order = order_of(errors, np.clip(errors[:ROUNDING_STEPS].max(), rounding, 100 * rounding))
    return Check(
        order, order >= _LEAST_ORDER and bool(space.manifold.check_point_on_manifold(ends))
    )


def _hessian_product(problem: Problem, x: Tensor, u: Tensor) -> Tensor:
    """The Euclidean Hessian times `u`: the user's, or else the automatic one."""
    if problem.hessp is not None:
        product = problem.numpy_hessp(native.to_numpy(x), native.to_numpy(u))
        if not np.isfinite(product).all():
            raise ValueError("`hessp` is not finite at `x`.")
        return native.from_numpy(product, x)
    try:
        product = problem.hessian_product(x, u)
    except Exception as error:  # Each backend has errors of its own for a missing derivative.
        raise ValueError(_NO_SECOND_DERIVATIVE) from error
    if not np.isfinite(as_float64(product)).all():
        raise ValueError(_NO_SECOND_DERIVATIVE)
    return product


def _is_riemannian(near: Expansion, ehess: Tensor, fractions: Any) -> bool:
    """Whether `ehess2rhess` gives tangents, is symmetric, and has the right quadratic form."""
    space, x, u = near.space, near.x, near.steps[-1, 0]
    rhess = space.ehess2rhess(*broadcast(x, near.egrad, ehess, u))
    matrix = as_float64(space.metric(x, rhess[:, None], u[None]))
    products = as_float64(ehess) @ as_float64(u).T
    terms = _connection_terms(near, fractions)
    errors = sizes_of(np.diag(matrix) - np.diag(products) - terms.sum(axis=1))
    best = np.argmin(np.nan_to_num(errors, nan=np.inf))  # Between truncation and rounding.
    # A gradient that is normal to the manifold leaves its rounding in the Hessian.
    sums = [np.linalg.norm(abs(as_float64(u)) @ abs(as_float64(v)).T) for v in (ehess, near.egrad)]
    rounding = 64 * space.epsilon * sum(sums)
    size = np.linalg.norm(products) + np.linalg.norm(terms[best])
    normal = abs(as_float64(rhess - space.proju(x, rhess)))
    ambient = sum(abs(as_float64(v)).max() for v in (rhess, space.egrad2rgrad(x, ehess), ehess))
    return bool(
        errors[best] <= 4 * space.epsilon ** (1 / 3) * size + rounding
        and np.linalg.norm(matrix - matrix.T) <= 4 * space.epsilon**0.5 * size + rounding
        and normal.max() <= 4 * space.epsilon**0.5 * ambient
    )


def _connection_terms(near: Expansion, fractions: Any) -> Any:
    """What the geometry adds to `u · ehess(u)`, by central differences over each length of step.

    It is half the Lie derivative of the metric along the field `egrad2rgrad(·, egrad)`, which has a
    term for the change of the field and one for that of the metric: `[length, term, direction]`.
    """
    space, x, u = near.space, near.x, near.steps[-1, 0]
    field = space.egrad2rgrad(*broadcast(near.ends, near.egrad))
    turn = as_float64(space.metric(x, space.proju(x, field[:, 0] - field[:, 1]), u))
    gradient = space.egrad2rgrad(x, near.egrad)
    speed = as_float64(space.metric_norm(x, gradient)) / as_float64(space.metric_norm(x, u)).max()
    times = np.outer(fractions, [1, -1])[..., None, None] / (speed if speed > 0 else 1)
    ends = space.manifold.retr(x, as_tensor(times, space.dtype, x) * gradient)
    ends, u = broadcast(ends, u)
    moved = space.proju(ends, u)
    squares = as_float64(space.metric(ends, moved, moved))
    stretch = speed * (squares[:, 0] - squares[:, 1]) / 2
    return np.stack([turn, stretch], axis=1) / (2 * fractions[:, None, None])
