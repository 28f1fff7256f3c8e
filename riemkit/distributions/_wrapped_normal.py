"""The wrapped normal distribution, in spaces of constant curvature."""

import dataclasses
import math
from typing import Any, NamedTuple

import keras
import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import as_tensor, constant, dtype_of, epsilon
from riemkit.distributions._distribution import Distribution, per_point
from riemkit.manifolds import Manifold, Stereographic
from riemkit.manifolds.protocol import Hyperbolic, shape_of
from riemkit.numerics._norms import dot, largest, length, total
from riemkit.numerics._refusal import refuse_where
from riemkit.numerics._scalar import nonzero, sinc_and_cos_sqrt

_TURNS = 8  # How often, in each direction, the tangents that a density counts go around a sphere.
_DEVIATIONS = 8  # A normal vector is this much longer than √d with a probability below 2e-14.


class _Parameters(NamedTuple):
    manifold: Hyperbolic
    curvature: Tensor
    scale: Tensor  # With an entry for each dimension.
    loc: Tensor  # With the whole batch.


class WrappedNormal(Distribution):
    """`exp(loc, u)` for a normal tangent `u`, whose coordinates are independent and have mean 0.

    See Nagano et al., "A wrapped normal distribution on hyperbolic space for gradient-based
    learning" (2019). For a positive curvature, many tangents lead to each point, and the density is
    their sum. Variables are read at each call.

    Args:
        manifold: A `Poincare`, `Hyperboloid` or `Stereographic`. Its curvature may be a tensor.
        loc: The centres, `[*batch, *point]`.
        scale: The standard deviation of `u` in the manifold's own metric, along each axis of
            `to_coordinates`: those of the origin, transported to `loc`. It broadcasts with
            `[*batch, d]`, where `d` is the dimension, one less than the hyperboloid's coordinates.
            So it is a number, `[d]`, `[*batch, d]`, or `[*batch, 1]` for one at each centre.

    Raises:
        ValueError: If a point is off the manifold, a scale is not positive and finite, or the
            shapes do not fit. Compiled code gives NaN for the first two.

    Examples:
        >>> from riemkit.manifolds import Poincare
        >>> normal = WrappedNormal(Poincare(), [0.5, 0.0], [0.3, 0.1])
        >>> tuple(normal.sample(5, seed=0).shape)
        (5, 2)
        >>> round(float(normal.log_prob([0.5, 0.0])), 3)
        1.669
    """

    def __init__(self, manifold: Manifold, loc: Any, scale: Any) -> None:
        if not isinstance(manifold, Hyperbolic):
            raise TypeError(
                f"{self!r}: `manifold` must be a Poincare, a Hyperboloid or a Stereographic, such "
                f"as the `.manifold` of a learned curvature; got {manifold!r}."
            )
        self.manifold, self.loc, self.scale = manifold, loc, scale
        self._read()

    @native.no_autograph
    def sample(self, n: int, seed: int | keras.random.SeedGenerator | None = None) -> Tensor:
        """`n` points from each distribution, as `[n, *batch, *point]`.

        They are differentiable in `loc`, `scale` and the curvature, and saturate as `exp` does.

        Args:
            n: The number of samples.
            seed: An integer, which gives the same points each time, or a `SeedGenerator`.
        """
        (manifold, _, scale, loc), _ = self._read()
        coordinates = scale * self._noise(n, loc, scale.shape[-1], seed)
        return manifold.exp(loc, manifold.from_coordinates(loc, coordinates))

    @native.no_autograph
    def log_prob(self, x: Any) -> Tensor:
        """The log density with respect to the manifold's volume, which is the same in each model.

        Args:
            x: Points, whose batch broadcasts with the distribution's.

        Raises:
            ValueError: Also if the curvature `K` is positive and `scale √K (√d + 8)` exceeds `17π`,
                so that tangents go around the sphere more often than the sum follows them.
        """
        (manifold, curvature, scale, loc), (x,) = self._read(x=x)
        dim = scale.shape[-1]
        u = manifold.to_coordinates(loc, manifold.log(loc, x))
        exponent = -dot(u / scale, u / scale) / 2
        if isinstance(manifold, Stereographic) and (
            manifold.has_tensor_parameters or manifold.curvature > 0
        ):
            exponent = _sum_of_turns(exponent, u, self._within_turns(scale, curvature), curvature)
        normaliser = total(ops.log(scale)) + constant(dim / 2 * math.log(2 * math.pi), u)
        return (exponent - normaliser - (dim - 1) * _log_sinc_sqrt(curvature * dot(u, u)))[..., 0]

    @native.no_autograph
    def _read(self, **others: Any) -> tuple[_Parameters, list[Tensor]]:
        """The parameters, and any other points."""
        given, manifold = {"loc": self.loc} | others, self.manifold
        (*tensors, scale), dtype = self._convert(given, scale=self.scale)
        points, loc = dict(zip(given, tensors, strict=True)), tensors[0]
        curvature = per_point(native.read(as_tensor(manifold.curvature, dtype_of(loc), loc)), loc)
        self._require_shapes(manifold, points, scale=scale, curvature=curvature)
        dim = manifold.dim(shape_of(loc))
        if shape_of(scale)[-1:] not in ((), (1,), (dim,)):
            raise ValueError(
                f"{self!r}: `scale` has shape {shape_of(scale)}, but its last axis must be {dim}, "
                "with an entry for each dimension, or 1. For one at each centre, pass "
                "`scale[..., None]`."
            )
        if manifold.has_tensor_parameters:  # A last axis of 1 would pass for a batch of samples.
            manifold = dataclasses.replace(manifold, curvature=curvature[..., 0])
            points = {name: x + ops.zeros_like(curvature) for name, x in points.items()}
        scale = self._in_range(
            "scale", scale, (scale <= 0) | ops.isinf(scale), "positive and finite"
        )
        scale = scale + native.full((dim,), 0, loc)
        loc, *rest = (self._on_manifold(manifold, name, x, dtype) for name, x in points.items())
        return _Parameters(manifold, curvature, scale, loc + ops.zeros_like(scale[..., :1])), rest

    def _within_turns(self, scale: Tensor, curvature: Tensor) -> Tensor:
        """`scale`, unless tangents may be longer than those that `_sum_of_turns` counts."""
        limit = (2 * _TURNS + 1) * math.pi / (math.sqrt(scale.shape[-1]) + _DEVIATIONS)
        message = (
            f"{self!r}: `log_prob` needs a `scale` of at most {limit:.3g} / sqrt(curvature) in "
            f"{scale.shape[-1]} dimensions. A larger one wraps around the sphere too many times."
        )
        is_wide = curvature * scale * scale > constant(limit**2, scale)
        return refuse_where(is_wide, scale, lambda _: message)


def _log_sinc_sqrt(t: Tensor) -> Tensor:
    """`log |sin(√t) / √t|` for either sign of `t`: how `exp` stretches each direction across."""
    is_far = t < -1
    root = ops.sqrt(nonzero(-t, ~is_far))
    far = root + ops.log((1 - ops.exp(-2 * root)) / (2 * root))  # sinh would overflow.
    return ops.where(is_far, far, ops.log(ops.abs(sinc_and_cos_sqrt(nonzero(t, is_far))[0])))


def _sum_of_turns(exponent: Tensor, u: Tensor, scale: Tensor, curvature: Tensor) -> Tensor:
    """The `exponent` of `u`, with the terms of the tangents that are whole great circles longer.

    They lie on the line of `u`, and `exp` stretches each less by the ratio of their lengths. So
    from two dimensions up they are infinite at `u = 0`, and are left out at that one point.
    """
    dim, rounding2 = u.shape[-1], constant(epsilon(dtype_of(u)) ** 2, u)
    is_unused = curvature * ops.square(largest(scale)) <= rounding2
    if dim == 1:
        distance, precision = u, 1 / (scale * scale)
    else:
        is_unused = is_unused | (curvature * dot(u, u) <= rounding2)
        u = nonzero(u + ops.zeros_like(exponent), is_unused)
        distance = length(u)
        precision = total(ops.square(u / distance / scale))
    turns = np.delete(np.arange(-_TURNS, _TURNS + 1), _TURNS)
    lengths = distance + constant(2 * math.pi * turns, u) * ops.rsqrt(nonzero(curvature, is_unused))
    terms = -precision * lengths * lengths / 2
    if dim > 1:
        terms = terms + (dim - 1) * ops.log(ops.abs(nonzero(lengths, is_unused)) / distance)
    terms = ops.where(is_unused, constant(-math.inf, u), terms)
    top = ops.stop_gradient(ops.maximum(exponent, largest(terms)))
    return top + ops.log(ops.exp(exponent - top) + total(ops.exp(terms - top)))
