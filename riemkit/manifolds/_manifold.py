"""The methods that every geometry has, with defaults for one embedded in Euclidean space."""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn, Self, TypeAlias

import keras
from keras import ops

from riemkit.backend import Tensor, native
from riemkit.backend.dtypes import dtype_of, epsilon, require_float, working_dtype
from riemkit.manifolds._boundary import (
    Shape,
    add_boundary,
    convert,
    given_shape,
    require_compatible,
    shape_of,
    static_shape,
)
from riemkit.manifolds._karcher import hessian_from_log, karcher_mean
from riemkit.manifolds._value import Value
from riemkit.numerics._batches import weighted_sum
from riemkit.numerics._norms import dot, every, last_axes, length, range_scale
from riemkit.numerics._pairwise import pairwise_flat
from riemkit.numerics._scalar import nonzero, safe_sqrt

Seed: TypeAlias = int | keras.random.SeedGenerator | None
Named: TypeAlias = dict[str, Tensor]
# (manifold, points and tangents, scalars) -> (tangents, scalars)
FactorStep: TypeAlias = Callable[["Manifold", Named, Named], tuple[Named, Named]]


class Manifold(Value, abc.ABC):
    """A Riemannian manifold whose points and tangent vectors are in ambient coordinates.

    The last `ndims` axes of a tensor are one point. Leading axes are a batch, and broadcast
    between arguments. Methods take tensors, variables, NumPy arrays or lists, and return backend
    tensors of the input's float type.

    A subclass trains with every optimizer once it has `ndims`, `projx` and `proju`, and also
    `inner` and `egrad2rgrad` if its metric is not the ambient one. Its methods receive tensors of
    one dtype whose shapes have been checked.

    In the methods, `x` and `y` are points and `u` and `v` are tangents at `x`. A length or an inner
    product has the shape of the batch, followed under `keepdims=True` by the point's axes at size
    1. An exact operation that a geometry has no algorithm for raises `NotImplementedError`.

    Attributes:
        ndims: The number of axes of one point.

    Examples:
        >>> class ZeroSum(Manifold):
        ...     ndims = 1
        ...     def projx(self, x):
        ...         return x - ops.mean(x, axis=-1, keepdims=True)
        ...     def proju(self, x, u):
        ...         return self.projx(u)
        >>> [float(z) for z in ZeroSum().retr([1.0, -1.0], [2.0, -2.0])]
        [3.0, -3.0]
    """

    ndims: int

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        add_boundary(cls)

    # Projections and the metric

    @abc.abstractmethod
    def projx(self, x: Tensor) -> Tensor:
        """A point of the manifold near `x`: `x` itself if it is on it."""

    @abc.abstractmethod
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """The projection of `u` on the tangent space at `x`."""

    def egrad2rgrad(self, x: Tensor, g: Tensor) -> Tensor:
        """The Riemannian gradient for the Euclidean gradient `g`.

        It is the tangent `r` with `inner(x, r, v) == sum(g * v)` for every tangent `v`.
        """
        return self.proju(x, g)

    def inner(self, x: Tensor, u: Tensor, v: Tensor, keepdims: bool = False) -> Tensor:
        """The inner product of two tangents at `x`."""
        return self._per_point(dot(u, v, self.ndims), keepdims)

    def norm(self, x: Tensor, u: Tensor, keepdims: bool = False) -> Tensor:
        """The length of a tangent at `x`. Its gradient at 0 is 0."""
        scale = range_scale(u, self.ndims)
        u = u * scale
        return self._per_point(safe_sqrt(self.inner(x, u, u, keepdims=True)) / scale, keepdims)

    # Cheap steps

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """A point that agrees with `exp(x, u)` to first order, for a step of any length."""
        return self.projx(x + u)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Carry the tangent `v` from `x` to `y`, by a cheap linear map."""
        return self.proju(y, v)

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """`y = retr(x, u)` and `transp(x, y, v)`, sharing their work."""
        y = self.retr(x, u)
        return y, self.transp(x, y, v)

    # Exact geometry

    def exp(self, x: Tensor, u: Tensor) -> Tensor:
        """The end of the geodesic that leaves `x` with velocity `u`."""
        self._lacks("exp", "retr(x, u)")

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """A shortest tangent that `exp` takes from `x` to `y`."""
        self._lacks("log, nor for dist and pairmean, which need it", "proju(x, y - x) for near y")

    def ptransp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Parallel transport of `v` along the geodesic of `log(x, y)`."""
        self._lacks("ptransp", "transp(x, y, v)")

    def geodesic(self, x: Tensor, u: Tensor, t: Tensor) -> Tensor:
        """`exp(x, t * u)`, where `t` is a number or a batch of numbers."""
        return self.exp(x, t * u)

    def pairmean(self, x: Tensor, y: Tensor) -> Tensor:
        """The midpoint of a shortest geodesic between `x` and `y`."""
        return self.exp(x, self.log(x, y) / 2)

    def dist(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """The geodesic distance. Its gradient at `x == y` is 0."""
        return self.norm(x, self.log(x, y), keepdims=keepdims)

    def dist2(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """The squared distance, which is smooth at `x == y`."""
        u = self.log(x, y)
        return self.inner(x, u, u, keepdims=keepdims)

    def pairwise_dist(self, xs: Tensor, ys: Tensor) -> Tensor:
        """The `[..., n, m]` table of distances between `n` points and `m` points.

        Unlike `dist`, it may lose small distances: near 0 its error is about the square root of the
        dtype's epsilon.

        Args:
            xs: Points of the shape `[..., n, *point]`.
            ys: Points of the shape `[..., m, *point]`. The axes before `n` and `m` broadcast.
        """
        if self.ndims and (charted := self._chart(xs)) is not None:
            return pairwise_flat(charted, self._chart(ys), self.ndims)
        return self.dist(*self._all_pairs(xs, ys))

    # Random points and tangents

    @native.untransformed
    def random(self, shape: Any, dtype: Any = None, seed: Seed = None) -> Tensor:
        """Points that fill `shape`: uniform on a compact manifold, near the origin elsewhere.

        Args:
            shape: That of the result: any batch axes, and then the axes of a point.
            dtype: A float type; `keras.config.floatx()` by default.
            seed: An integer, which gives the same points each time, or a `SeedGenerator`.
        """
        shape = (shape,) if isinstance(shape, int) else tuple(shape)
        self._require_shape(static_shape(shape), "the result of `random(shape)`")
        dtype = require_float(dtype or keras.config.floatx(), f"{self!r}: `dtype`")
        points = self._from_noise(_noise(shape, working_dtype(dtype), seed))
        return self._round_point(points, dtype)

    def random_tangent(self, x: Tensor, seed: Seed = None) -> Tensor:
        """A tangent of length 1 at each point, or 0 where the manifold has dimension zero.

        Args:
            x: The points.
            seed: An integer, which gives the same tangents each time, or a `SeedGenerator`.
        """
        # The first draw is what `random` made the point from, if it had the same seed.
        once = self.proju(x, _noise((2, *ops.shape(x)), dtype_of(x), seed)[1])
        u = self.proju(x, once)
        size = self.norm(x, u, keepdims=True)
        # A tangent survives a second projection; rounding noise does not.
        zero = size <= self.norm(x, once, keepdims=True) / 2
        return ops.where(zero, ops.zeros_like(u), u / nonzero(size, zero))

    # Checks

    def check_shape(self, shape_or_tensor: Any) -> bool:
        """Whether a tensor of this shape holds points of the manifold.

        Args:
            shape_or_tensor: A tensor or array, or a shape, in which None is an unknown size.
        """
        shape = given_shape(shape_or_tensor)
        return len(shape) >= self.ndims and 0 not in shape[len(shape) - self.ndims :]

    @native.untransformed
    def check_point_on_manifold(
        self, x: Tensor, atol: float | None = None, rtol: float | None = None
    ) -> Tensor:
        """Whether every point of `x` is on the manifold, as one boolean.

        The default tolerances allow for rounding at the dtype and size of a point. If only one
        tolerance is given, the other is 0.

        Args:
            x: The points. A shape that does not fit gives false.
            atol: The absolute tolerance.
            rtol: The tolerance relative to the size of a point.
        """
        return ops.all(self._members(x, atol, rtol))

    @native.untransformed
    def check_vector_on_tangent(
        self, x: Tensor, u: Tensor, atol: float | None = None, rtol: float | None = None
    ) -> Tensor:
        """Whether every `u` is within `atol + rtol |u|` of a tangent, as one boolean.

        The defaults are those of `check_point_on_manifold`.

        Args:
            x: The points.
            u: A vector at each. A shape that does not fit gives false.
            atol: The absolute tolerance.
            rtol: The tolerance relative to the length of `u`.
        """
        (x, u), dtype = convert(self, {"x": x, "u": u}, "pp")
        try:
            require_compatible(self, {"x": shape_of(x), "u": shape_of(u)}, "pp")
        except ValueError:
            return ops.zeros((), "bool")
        return ops.all(self._is_tangent(x, u, *self._tolerances(x, dtype, atol, rtol)))

    # What a built-in geometry may override

    @property
    def _shape_rule(self) -> str:
        return f"at least {self.ndims} axes, of which the last {self.ndims} hold one point"

    def _from_noise(self, noise: Tensor) -> Tensor:
        """Random points, from standard normal numbers of their shape."""
        return self.projx(noise)

    def _contains(self, x: Tensor, atol: float, rtol: float) -> Tensor:
        """Whether each point is on the manifold, with the point's axes kept."""
        return self._close(self.projx(x), x, atol, rtol)

    def _is_tangent(self, x: Tensor, u: Tensor, atol: float, rtol: float) -> Tensor:
        """Whether each `u` is tangent, with the point's axes kept."""
        return self._close(self.proju(x, u), u, atol, rtol)

    def _round_point(self, x: Tensor, dtype: str) -> Tensor:
        """A point in a type that may be narrower than the one it was computed in."""
        return ops.cast(x, dtype)

    def _chart(self, x: Tensor) -> Tensor | None:
        """On a flat manifold, coordinates of the shape of `x` whose distances are Euclidean."""
        return None

    @property
    def _holds_tensors(self) -> bool:
        """Whether a parameter is a tensor, so that the manifold is no constant value."""
        return False

    def _for_call(self, arguments: Named, takes: str) -> tuple[Self, list[Tensor]]:
        """The manifold and the arguments of one call, with such tensors fitted to its batch."""
        return self, list(arguments.values())

    @property
    def _scalar_shape(self) -> tuple[int, ...]:
        """The shape of one number for each factor of a point, as optimizers store it."""
        return (1,) * self.ndims

    def _each_factor(self, step: FactorStep, ambient: Named, scalars: Named) -> tuple[Named, Named]:
        """Run `step` on each factor that has scalars of its own, and join the results."""
        return step(self, ambient, scalars)

    def _has(self, operation: str) -> bool:
        """Whether there is an algorithm for this method beyond the default."""
        return getattr(type(self), operation) is not getattr(Manifold, operation)

    @property
    def _is_built_in(self) -> bool:
        """Whether none of its code is a user's."""
        return type(self).__module__.startswith("riemkit.")

    # Statistics. The first axis holds the sample, and `weights` have the batch axes and sum to 1.

    def _mean(self, points: Tensor, weights: Tensor) -> Tensor:
        """The Fréchet mean."""
        return karcher_mean(self, points, weights)

    def _mean_guess(self, points: Tensor, weights: Tensor) -> Tensor:
        """Where the search for it starts."""
        return self.projx(weighted_sum(weights, points))

    def _mean_hessian(
        self, mean: Tensor, points: Tensor, weights: Tensor
    ) -> Callable[[Tensor], Tensor]:
        """The Hessian of `Σ w dist² / 2` at the mean, as a map of tangents."""
        return functools.partial(hessian_from_log, self, mean, points, weights)

    def _recentred(self, x: Tensor, old: Tensor, new: Tensor, factor: Tensor | None) -> Tensor:
        """Points that lie about `new` as `x` does about `old`, and `factor` times as far out."""
        carry = self.ptransp if self._has("ptransp") else self.transp
        u = carry(old, new, self.log(old, x))
        return self.exp(new, u if factor is None else factor * u)

    # Shared helpers

    def _origin(self, like: Tensor) -> Tensor:
        """The point without any noise, such as 0, I or the first axis, in the shape of `like`."""
        return self._from_noise(ops.zeros_like(ops.stop_gradient(like)))

    def _all_pairs(self, xs: Tensor, ys: Tensor) -> tuple[Tensor, Tensor]:
        return ops.expand_dims(xs, -self.ndims - 1), ops.expand_dims(ys, -self.ndims - 2)

    def _members(self, x: Tensor, atol: float | None = None, rtol: float | None = None) -> Tensor:
        (x,), dtype = convert(self, {"x": x}, "p")
        if not self.check_shape(shape_of(x)):
            return ops.zeros((), "bool")
        return self._contains(x, *self._tolerances(x, dtype, atol, rtol))

    def _tolerances(
        self, x: Tensor, dtype: str, atol: float | None, rtol: float | None
    ) -> tuple[float, float]:
        if atol is not None or rtol is not None:
            return atol or 0.0, rtol or 0.0
        terms = max((shape_of(x)[axis] or 1 for axis in last_axes(self.ndims)), default=1)
        # Rounding in storage, and in sums along the longest axis of a point.
        default = epsilon(dtype) + 8 * epsilon(dtype_of(x)) * (4 + math.sqrt(terms))
        return default, default

    def _close(self, a: Tensor, b: Tensor, atol: float, rtol: float) -> Tensor:
        near = length(a - b, self.ndims) <= atol + rtol * length(b, self.ndims)
        return near & every(ops.isfinite(b), self.ndims)

    def _per_point(self, values: Tensor, keepdims: bool) -> Tensor:
        if keepdims or not self.ndims:
            return values
        return values[(..., *[0] * self.ndims)]

    def _require_shape(self, shape: Shape, subject: str) -> None:
        if not self.check_shape(shape):
            raise ValueError(
                f"{self!r}: {subject} has shape {shape}, but needs {self._shape_rule}."
            )

    def _lacks(self, operation: str, alternative: str) -> NoReturn:
        raise NotImplementedError(f"{self!r} has no algorithm for {operation}. Use {alternative}.")


add_boundary(Manifold)


def _noise(shape: tuple[Any, ...], dtype: str, seed: Seed) -> Tensor:
    # Drawn in float32: Keras cannot draw float64 on JAX, and a seed means the same in both types.
    return ops.cast(keras.random.normal(shape, dtype="float32", seed=seed), dtype)


def as_manifold(manifold: Any, *, constant: bool = True) -> Manifold:
    """The argument `manifold`, given as an object or as the config that Keras saves for it."""
    if isinstance(manifold, dict) and "class_name" in manifold:
        manifold = keras.saving.deserialize_keras_object(manifold)
    if not isinstance(manifold, Manifold):
        raise TypeError(
            "`manifold` must be a Manifold object, such as Poincare(), or the result of "
            f"keras.saving.serialize_keras_object for one; got {manifold!r}."
        )
    if not isinstance(getattr(manifold, "ndims", None), int):
        raise TypeError(f"{manifold!r} must set `ndims`, the number of axes of one point.")
    if constant and manifold._holds_tensors:
        raise ValueError(
            f"{manifold!r} has a tensor as its curvature, so it cannot be assigned to a variable. "
            "Train tangents as plain weights, and map them with exp0 inside the loss."
        )
    return manifold
