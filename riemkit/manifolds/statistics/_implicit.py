"""A Fréchet mean or median by iteration, with its derivative by the implicit function theorem.

The mean is the `m` with `Σ w log(m, x) = 0`. Its derivative follows from that equation, as in Lou
et al., "Differentiating through the Fréchet mean" (2020), so it costs no memory for each iteration.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.manifolds._manifold import Manifold
from riemkit.manifolds._mixins import Linear
from riemkit.manifolds.hyperbolic._curvature import Curved
from riemkit.manifolds.statistics._karcher import karcher_descent
from riemkit.numerics._batches import weighted_sum
from riemkit.numerics._derivatives import first_order_only
from riemkit.numerics.linalg._krylov import conjugate_gradient

MAX_CG_ITERATIONS = 200


class Equation(NamedTuple):
    """An equation `residual = 0` for a centre of points. Each function takes the manifold first.

    Attributes:
        name: That of the centre, for an error.
        search: From the points and the weights to the centre, or NaN.
        residual: From the centre, the points and the weights to a tangent.
        newton_step: From a Euclidean gradient and those three to the product with the inverse of
            the Hessian, which is minus the derivative of the residual in the centre.
    """

    name: str
    search: Callable[..., Tensor]
    residual: Callable[..., Tensor]
    newton_step: Callable[..., Tensor]


def iterative_mean(manifold: Manifold, points: Tensor, weights: Tensor) -> Tensor:
    """The minimum of `Σ w dist²`, over the first axis, that descent reaches; NaN if none."""
    return solve_equation(_MEAN, manifold, points, weights)


def solve_equation(
    equation: Equation, manifold: Manifold, points: Tensor, weights: Tensor
) -> Tensor:
    """The centre that the search finds, with a first derivative."""
    if manifold.is_builtin and manifold.has_tensor_parameters:
        if isinstance(manifold, Curved):
            solve = _kept_solver(equation, type(manifold))
        else:
            solve = _solver(equation, lambda *arrays: manifold.with_array_parameters(arrays))
        return solve(points, weights, *map(native.read, manifold.array_parameters()))
    solver = _kept_solver if manifold.is_builtin else _solver
    return solver(equation, manifold)(points, weights)


def _solver(equation: Equation, given: Manifold | Callable[..., Manifold]) -> Callable[..., Tensor]:
    """The function from points and weights to their centre, with its derivative rule.

    For a class or a function in place of a manifold, it also takes the tensors that make one.
    """

    def manifold(*parameters: Tensor) -> Manifold:
        return given if isinstance(given, Manifold) else given(*parameters)

    def covector(u: Tensor, mean: Tensor, *sample: Tensor) -> Tensor:
        return _covector(manifold(*sample[2:]), mean, u)

    def newton_step(g: Tensor, mean: Tensor, *sample: Tensor) -> Tensor:
        return equation.newton_step(manifold(*sample[2:]), g, mean, *sample[:2])

    # The inverse Hessian is symmetric as a map from covectors, so the metric first makes one.
    lower = native.with_derivative(covector, linear=True)
    newton = native.with_derivative(newton_step, linear=True)

    def jvp(change: Tensor, _y: Tensor, _residual: Tensor, *at: Tensor) -> Tensor:
        return newton(lower(change, *at), *at)

    def vjp(change: Tensor, _y: Tensor, _residual: Tensor, *at: Tensor) -> Tensor:
        return lower(newton(change, *at), *at)

    root = native.with_derivative(lambda _residual, mean, *_: mean, (jvp, vjp))

    @native.jit
    def solve(points: Tensor, weights: Tensor, *parameters: Tensor) -> Tensor:
        sample = [ops.stop_gradient(z) for z in (points, weights, *parameters)]
        mean = ops.stop_gradient(equation.search(manifold(*sample[2:]), *sample[:2]))
        residual = equation.residual(manifold(*parameters), mean, points, weights)
        return first_order_only(root(residual, mean, *sample), equation.name)

    return solve


_kept_solver = functools.lru_cache(maxsize=64)(_solver)  # Or JAX would compile each eager call.


def _covector(manifold: Manifold, x: Tensor, u: Tensor) -> Tensor:
    """The `g` with `sum(g * v) == inner(x, u, v)` for every `v`."""
    return native.gradient(lambda v: ops.sum(manifold.inner(x, u, v)), ops.zeros_like(x))


def mean_residual(manifold: Manifold, mean: Tensor, points: Tensor, weights: Tensor) -> Tensor:
    """`Σ w log(mean, x)`."""
    return weighted_sum(weights, manifold.log(mean, points))


def mean_hessian(manifold: Manifold, mean: Tensor, points: Tensor, weights: Tensor) -> Linear:
    """The Hessian of `Σ w dist² / 2` where its gradient is 0, as a map of tangents."""
    return manifold._mean_hessian(mean, points, weights) or functools.partial(
        _hessian_from_log, manifold, mean, points, weights
    )


def _newton_step(
    manifold: Manifold, g: Tensor, mean: Tensor, points: Tensor, weights: Tensor
) -> Tensor:
    """`H⁻¹ g`, for the Hessian `H` of `Σ w dist² / 2` at the mean and a Euclidean gradient `g`.

    In flat space `H` is the identity. It is singular where the mean is not unique.
    """
    eps = constant(epsilon(dtype_of(g)), g)
    return conjugate_gradient(
        mean_hessian(manifold, mean, points, weights),
        manifold.egrad2rgrad(mean, g),
        8 * eps,
        MAX_CG_ITERATIONS,
        ndims=manifold.ndims,
        inner=functools.partial(manifold.inner, mean, keepdims=True),
        least_curvature=ops.sqrt(eps),
    )


def _hessian_from_log(
    manifold: Manifold, mean: Tensor, points: Tensor, weights: Tensor, u: Tensor
) -> Tensor:
    """`H u`, as minus the derivative of `Σ w log(mean, x)` when the mean moves along `u`."""
    tangent = manifold.proju(mean, u)

    def along(x: Tensor) -> Tensor:
        residual = mean_residual(manifold, x, points, weights)
        return ops.sum(manifold.inner(mean, tangent, residual))

    # Off the tangent space it is the identity, so that rounding there does not grow.
    return (u - tangent) - manifold.egrad2rgrad(mean, native.gradient(along, mean))


_MEAN = Equation("an iterative Fréchet mean", karcher_descent, mean_residual, _newton_step)
