"""The square root of the Lyapunov operator `s ↦ 2 (x s + s x)`, with two derivatives in `x`."""

from riemkit.backend import Tensor, native, ops
from riemkit.numerics._batches import broadcast
from riemkit.numerics._derivatives import no_derivative
from riemkit.numerics._matrix import sym, transpose
from riemkit.numerics.linalg._eigen import Spectrum
from riemkit.numerics.linalg._resolvents import LyapunovRootHessian

_THIRD = "third derivative of SPDBuresWasserstein's coordinates"


def lyapunov_root(x: Spectrum, s: Tensor) -> Tensor:
    """The operator's root applied to the symmetric `s`. Both are in the eigenbasis of `x`."""
    return _root(*broadcast(s, x.rotated), x.values)


def _roots(values: Tensor) -> Tensor:
    return ops.sqrt(2 * (values + transpose(values)))


def _terms(s: Tensor, values: Tensor) -> Tensor:
    """At `[i, k, j]`, the derivative of entry `[i, j]` in `x[i, k]`, before it is symmetrised."""
    roots = _roots(values)
    return 4 * s[..., None, :, :] / (roots[..., None, :] + roots[..., None, :, :])


def _jvp(dx: Tensor, _y: Tensor, s: Tensor, x: Tensor, values: Tensor) -> Tensor:
    change = sym(ops.sum(_terms(s, values) * dx[..., None], axis=-2))
    return change + _remainder(ops.stack([dx, 0 * dx]), s, x, values)[1]


def _vjp(g: Tensor, _y: Tensor, s: Tensor, x: Tensor, values: Tensor) -> Tensor:
    gradient = ops.sum(_terms(s, values) * sym(g)[..., None, :], axis=-1)
    return gradient + _remainder(ops.stack([0 * g, g]), s, x, values)[0]


def _remainder_jvp(
    e: Tensor, _y: Tensor, pair: Tensor, s: Tensor, x: Tensor, values: Tensor
) -> Tensor:
    hessian = LyapunovRootHessian.at(values)
    halves = hessian.gradient(pair[1], e, s), hessian.along(pair[0], e, s)
    return ops.stack([no_derivative(half, x, _THIRD) for half in halves])


def _remainder_vjp(
    change: Tensor, _y: Tensor, pair: Tensor, s: Tensor, x: Tensor, values: Tensor
) -> Tensor:
    hessian = LyapunovRootHessian.at(values)
    gradient = hessian.gradient(pair[1], change[0], s) + hessian.gradient(change[1], pair[0], s)
    return no_derivative(gradient, x, _THIRD)


# The rules above hold `x` constant. This is what they lack: it is 0, and has their derivative in
# `x`, so a first derivative costs no integral. It maps the pair `(dx, g)` to the pair of `_vjp`'s
# and `_jvp`'s remainders, which makes it symmetric.
_remainder = native.with_derivative(
    lambda pair, *_: 0 * pair,
    (
        lambda ds, _y, _pair, _s, x, _values: ops.stack([no_derivative(0 * ds, x, _THIRD)] * 2),
        lambda change, _y, _pair, _s, x, _values: no_derivative(0 * change[0], x, _THIRD),
    ),
    (_remainder_jvp, _remainder_vjp),
    linear=True,
)
_root = native.with_derivative(lambda s, _x, values: _roots(values) * s, (_jvp, _vjp), linear=True)
