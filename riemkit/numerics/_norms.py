"""Euclidean inner products and lengths over the last `ndims` axes, which are kept with size 1."""

import math

import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.numerics._scalar import nonzero, safe_sqrt

_EXPONENT = {"float16": 16, "float32": 128, "float64": 1024}  # Of the first power of 2 to overflow.
# The squared lengths that need no scaling.
_ORDINARY = {name: (2.0 ** (-e * 20 // 32), 2.0 ** (e * 25 // 32)) for name, e in _EXPONENT.items()}


def last_axes(ndims: int) -> tuple[int, ...]:
    """The indices of the last `ndims` axes."""
    return tuple(range(-ndims, 0))


def total(u: Tensor, ndims: int = 1) -> Tensor:
    """The sum of the entries."""
    return ops.sum(u, axis=last_axes(ndims), keepdims=True) if ndims else u


def dot(u: Tensor, v: Tensor, ndims: int = 1) -> Tensor:
    """The Euclidean inner product."""
    return total(u * v, ndims)


def largest(u: Tensor, ndims: int = 1) -> Tensor:
    """The largest entry. PyTorch and TensorFlow want the initial value for an empty batch."""
    initial = -math.inf if 0 in tuple(u.shape) else None
    return ops.max(u, axis=last_axes(ndims), keepdims=True, initial=initial)


def every(condition: Tensor, ndims: int = 1) -> Tensor:
    """Whether `condition` holds on all of the last `ndims` axes."""
    return ops.all(condition, axis=last_axes(ndims), keepdims=True) if ndims else condition


def some(condition: Tensor, ndims: int = 1) -> Tensor:
    """Whether `condition` holds anywhere on the last `ndims` axes."""
    return ops.any(condition, axis=last_axes(ndims), keepdims=True) if ndims else condition


def is_known_finite(*tensors: Tensor) -> bool:
    """True only if all entries are finite, and eager code can see that at little cost."""
    can_see = native.can_branch_on(tensors[0])
    return can_see and math.isfinite(sum(u.sum().item() for u in tensors))


def range_scale(u: Tensor, ndims: int = 1) -> Tensor:
    """A power of two that brings `u` to where its squares neither overflow nor underflow.

    It is 1 for all but extreme lengths (below 1e-12 or above 1e15 in float32). It is no more
    extreme than it must be, as a gradient passes through the inverse of its square.
    """
    exponent, (low, high) = _EXPONENT[dtype_of(u)], _ORDINARY[dtype_of(u)]
    u = ops.stop_gradient(u)
    length2 = dot(u, u, ndims)
    # Its square must be finite: for a constant `u`, XLA turns (u s)² into u² s².
    most = constant(2.0 ** (exponent // 2 - 1), u)
    up = ops.where(length2 < constant(low, u), most, constant(1, u))
    return ops.where(length2 > constant(high, u), constant(2.0 ** (-exponent // 2 - 8), u), up)


def length(u: Tensor, ndims: int = 1) -> Tensor:
    """|u|, accurate over the dtype's whole range, with gradient 0 at 0."""
    if native.can_branch_on(u):
        length2, (low, high) = dot(u, u, ndims), _ORDINARY[dtype_of(u)]
        if native.is_known_between(length2, low, high):
            return ops.sqrt(length2)
        is_zero = ops.equal(total(ops.abs(ops.stop_gradient(u)), ndims), 0)  # As for `x − x`.
        if native.is_known_between(length2 := length2 + is_zero, low, high):
            return ops.sqrt(length2) * ~is_zero
    scale = range_scale(u, ndims)
    u = u * scale
    return safe_sqrt(dot(u, u, ndims)) / scale


def normalize(u: Tensor, ndims: int = 1, *, default: Tensor) -> Tensor:
    """u / |u| for every finite `u`, and `default` for 0 or a subnormal length."""
    if native.can_branch_on(u):
        length2 = dot(u, u, ndims)
        if native.is_known_between(length2, *_ORDINARY[dtype_of(u)]):
            return u * _inverse_root(length2)
    u = u * range_scale(u, ndims)
    length2 = dot(u, u, ndims)
    zero = length2 < constant(np.finfo(dtype_of(u)).tiny, u)
    return ops.where(zero, default, u * _inverse_root(nonzero(length2, zero)))


def clip_length(u: Tensor, limit: Tensor, ndims: int = 1, *, slack: float = 0.0) -> Tensor:
    """`u` shortened to `limit` where it is longer by more than the fraction `slack`."""
    if native.can_branch_on(u):
        fixed, low, high = ops.stop_gradient(u), *_ORDINARY[dtype_of(u)]
        if native.is_known_between(limit * limit - dot(fixed, fixed, ndims), low, high * 2**20):
            return u + 0 * limit  # A new tensor, which has a derivative in `limit`.
    scale = range_scale(u, ndims)
    scaled = u * scale
    length2 = dot(scaled, scaled, ndims)
    short = ops.sqrt(ops.stop_gradient(length2)) <= limit * scale * constant(1 + slack, u)
    return ops.where(short, u, scaled * (limit * _inverse_root(nonzero(length2, short))))


def clip_angle(u: Tensor, ndims: int) -> Tensor:
    """A step `u` in radians, shortened to 1 / epsilon, where its rounding error is a radian."""
    return clip_length(u, constant(1 / epsilon(dtype_of(u)), u), ndims)


def _inverse_root(t: Tensor) -> Tensor:
    """1 / √t. The derivative of `ops.rsqrt` forms its cube, which leaves the dtype's range."""
    return ops.reciprocal(ops.sqrt(t))
