"""Project the user's preconditioner, and refuse one that is not positive definite."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from riemkit.numerics.linalg._krylov import cg_start, cg_step
from riemkit.solvers._objective import Oracle, Point
from riemkit.solvers._space import Space

_PRECONDITIONER_STEPS = 12


def positive_preconditioner(
    space: Space, function: Callable[[Any, Any], Any]
) -> Callable[..., Any]:
    """The user's `function` with its result projected. It raises if that is not positive."""

    def precondition(x: Any, u: Any) -> Any:
        # Near a minimum, the rounding error of a gradient is not small, and not tangent.
        u = space.proju(x, u)
        size = space.norm(x, u)
        is_given = np.isfinite(size) & (size > 0)
        if not is_given.any():
            return u
        unit = np.where(is_given, u / size, 0)
        image = space.proju(x, function(x, unit))
        product = space.inner(x, unit, image)
        # In a batch, a problem whose data is not finite fails alone.
        is_wrong = is_given & ((product <= 0) | (not space.batch and np.isnan(product)))
        if is_wrong.any():
            place = f" in problem {np.argmax(is_wrong)}" * bool(space.batch)
            raise ValueError(
                f"`preconditioner` must be positive definite, but{place} the inner product of a "
                f"unit tangent with its image is {np.extract(is_wrong, product)[0]:.3g}. It "
                "should approximate the inverse of the Hessian at the minimum."
            )
        return image * size

    return precondition


def check_preconditioner(oracle: Oracle, point: Point) -> None:
    """Look for a direction in which it is not positive, by a few steps of conjugate gradients."""
    assert oracle.precondition is not None
    space, x = oracle.space, point.x
    b = space.generic_tangent(x)
    cg = cg_start(b / space.norm(x, b), space.full(1))
    for _ in range(_PRECONDITIONER_STEPS):
        image = oracle.precondition(x, cg.direction)
        cg, _ = cg_step(cg, image, functools.partial(space.inners, x))
        # What is left of the residual is then rounding, which need not be a tangent.
        cg = cg._replace(direction=cg.direction * (cg.residual2 > space.epsilon))
