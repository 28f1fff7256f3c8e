"""The angle θ between a von Mises–Fisher sample and its mean direction, by the inverse CDF.

Its density is proportional to `exp(κ cos θ) sinᵐ θ`, where a point has `m + 2` coordinates. A tail
of it is integrated by a Gauss–Legendre rule, and inverted by Newton's method. The derivative in `κ`
is that of the implicit function: see Figurnov, Mohamed and Mnih, "Implicit reparameterization
gradients" (2018). All tensors have a last axis of 1, along which the rule's nodes go.
"""

import functools
import math

import numpy as np

from riemkit.backend import Function, Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.distributions._bessel import hypot, moments
from riemkit.numerics._batches import broadcast
from riemkit.numerics._norms import total
from riemkit.numerics._scalar import log_ratio, safe_sqrt

_RULES = {
    "float32": np.polynomial.legendre.leggauss(16),
    "float64": np.polynomial.legendre.leggauss(32),
}
_NEWTON_STEPS = {"float32": 5, "float64": 6}  # They reach rounding from −6 to 6 deviations.


def polar_angle(z: Tensor, kappa: Tensor, size: int) -> Tensor:
    """The angle in `size` coordinates that has the quantile of the standard normal number `z`."""
    return _differentiable(size - 2)(*broadcast(z, kappa))


@functools.cache
def _differentiable(m: int) -> Function:
    def rule(change: Tensor, angle: Tensor, z: Tensor, kappa: Tensor) -> Tensor:
        """`dθ/dκ = −(∂F/∂κ) / (∂F/∂θ)` for the CDF `F`. It can be differentiated in its turn."""
        nodes, masses = _tail(angle, _side(z), kappa, m)
        deviations = moments(kappa, m + 2).one_less_mean - 2 * ops.square(ops.sin(nodes / 2))
        return change * total(masses * deviations)

    return native.with_derivative(lambda z, kappa: _quantile(z, kappa, m), None, rule)


def _quantile(z: Tensor, kappa: Tensor, m: int) -> Tensor:
    """Newton's method for the logarithm of the nearer tail, as a function of `log tan(θ/2)`.

    That function is nearly linear towards either pole. The start is from Laplace's approximation.
    """
    side, root = _side(z), hypot(kappa, (m + 1) / 2)
    mode = ops.sqrt((m + 1) / 2 / (kappa + root))
    centre, one = _angle(mode), ops.ones_like(z)
    whole = total(_tail(centre, one, kappa, m)[1]) - total(_tail(centre, -one, kappa, m)[1])
    target = ops.log(whole * ops.erfc(ops.abs(z) * constant(0.5**0.5, z)) / 2)

    def improve(_: Tensor, tangent: Tensor) -> Tensor:
        angle = _angle(tangent)
        mass = total(_tail(angle, side, kappa, m)[1])
        fall = _log_density_ratio(centre, angle - centre, angle, kappa, m)
        return tangent * ops.exp((ops.log(side * mass) + fall - target) * mass / ops.sin(angle))

    deviation = ops.rsqrt(2 * root) / ops.sin(centre)
    start = mode * ops.exp(side * ops.log1p(ops.abs(z) * deviation))
    return _angle(ops.fori_loop(0, _NEWTON_STEPS[dtype_of(z)], improve, start))


def _side(z: Tensor) -> Tensor:
    """The direction of the nearer tail: −1 towards the mean direction, and 1 away from it."""
    return 1 - 2 * ops.cast(z < 0, dtype_of(z))


def _angle(tangent: Tensor) -> Tensor:
    """θ from `tan(θ/2)`. It stays short of π, so that its sine and its tail are positive."""
    last = constant(math.pi * (1 - 2 * epsilon(dtype_of(tangent))), tangent)
    angle = 2 * ops.arctan(tangent)
    return ops.where(angle > last, last, angle)


def _tail(angle: Tensor, side: Tensor, kappa: Tensor, m: int) -> tuple[Tensor, Tensor]:
    """The nodes from `angle` to one side, and their signed masses over the density at `angle`."""
    places, weights = _RULES[dtype_of(angle)]
    width = ops.stop_gradient(_end(angle, side, kappa, m)) - angle
    offsets = width * constant((places + 1) / 2, angle)
    nodes = angle + offsets
    densities = ops.exp(_log_density_ratio(angle, offsets, nodes, kappa, m))
    return nodes, width * constant(weights / 2, angle) * densities


def _end(angle: Tensor, side: Tensor, kappa: Tensor, m: int) -> Tensor:
    """A pole, or an angle at which the density is below a rounding error of that at `angle`.

    In the chord `2 sin(θ/2)`, the second derivative of the log density is below `−(κ + m)`.
    """
    fall, sine = constant(2 - math.log(epsilon(dtype_of(angle))), angle), ops.sin(angle)
    slope = side * (m * ops.cos(angle) / sine - kappa * sine) / ops.cos(angle / 2)
    reach = 2 * fall / (ops.sqrt(slope * slope + 2 * fall * (kappa + m)) - slope)
    half_chord = ops.relu(ops.sin(angle / 2) + side * reach / 2)
    return 2 * ops.arctan2(half_chord, safe_sqrt(1 - half_chord * half_chord))


def _log_density_ratio(start: Tensor, offset: Tensor, end: Tensor, kappa: Tensor, m: int) -> Tensor:
    """The log density at `end = start + offset` less that at `start`, which are both large."""
    chord, middle = 2 * ops.sin(offset / 2), start + offset / 2
    ratio = -kappa * chord * ops.sin(middle)
    if not m:
        return ratio
    return ratio + m * log_ratio(ops.abs(ops.sin(end)), ops.sin(start), chord * ops.cos(middle))
