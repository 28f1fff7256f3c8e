"""What the ball and the hyperboloid share: a curvature, which is a number or a tensor."""

import abc
import copy
import dataclasses
import math
import numbers
from typing import Any, ClassVar, Self

import numpy as np
from keras import ops

from riemkit.backend import Tensor, native
from riemkit.backend.dtypes import as_tensor, constant, dtype_of, require_float
from riemkit.manifolds._boundary import Operation, require_compatible, shape_of
from riemkit.manifolds._manifold import Manifold, Named
from riemkit.manifolds._traits import Linear
from riemkit.numerics._ball import pairwise_length
from riemkit.numerics._batches import weighted_sum
from riemkit.numerics._matrix import matmul, transpose
from riemkit.numerics._norms import dot, length
from riemkit.numerics._scalar import asinhc_sqrt, nan_where, nonzero, tanhc_sqrt


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Hyperbolic(Manifold):
    """A model of hyperbolic space. Formulas call the negated curvature `c`."""

    curvature: Any = -1.0
    ndims = 1
    _time_axes: ClassVar[int]  # How many more coordinates a point has than space has dimensions.
    _origin_factor: ClassVar[int]  # The length of a unit coordinate vector at the origin.
    _fitted_c = None  # On the copy that serves one call: `c`, in the shape of its batch.

    def __post_init__(self) -> None:
        given = self.curvature
        if isinstance(given, np.ndarray) and not given.ndim:
            given = given.item()
        if isinstance(given, numbers.Real):
            object.__setattr__(self, "curvature", float(given))
            values = np.array(self.curvature)
        elif isinstance(given, np.ndarray) or ops.is_tensor(given) or native.is_variable(given):
            if not isinstance(given, np.ndarray):
                require_float(dtype_of(given), "`curvature`")
                given = native.read(given)
                if not native.is_concrete(given):
                    return
            values = ops.convert_to_numpy(given)
        else:
            raise TypeError(
                f"`curvature` must be a negative number, tensor or variable; got {given!r}."
            )
        if not np.all(np.isfinite(values) & (values < 0)):
            raise ValueError(f"`curvature` must be negative and finite; got {values}.")

    @abc.abstractmethod
    def exp0(self, u: Tensor) -> Tensor:
        """`exp` at the origin."""

    @abc.abstractmethod
    def log0(self, y: Tensor) -> Tensor:
        """`log` at the origin."""

    @abc.abstractmethod
    def mobius_add(self, x: Tensor, y: Tensor) -> Tensor:
        """x ⊕ y."""

    @Operation("np", gives_point=True)
    def mobius_scalar_mul(self, r: Tensor, x: Tensor) -> Tensor:
        """r ⊗ x = exp0(r log0(x)), where `r` is a number or a batch of numbers."""
        return self.exp0(r * self.log0(x))

    # A manifold with a tensor is no value

    def get_config(self) -> dict[str, Any]:
        if self._holds_tensors:
            raise ValueError(
                f"{self!r} has a tensor as its curvature, so it cannot be saved. Make it inside "
                "the layer that owns the curvature."
            )
        return super().get_config()

    def __eq__(self, other: object) -> bool:
        if self._holds_tensors or getattr(other, "_holds_tensors", False):
            return self is other
        return super().__eq__(other)

    def __hash__(self) -> int:
        return id(self) if self._holds_tensors else super().__hash__()

    def __repr__(self) -> str:
        if not self._holds_tensors:
            return super().__repr__()
        return f"{type(self).__name__}(curvature=<tensor of shape {shape_of(self.curvature)}>)"

    @property
    def _holds_tensors(self) -> bool:
        return not isinstance(self.curvature, float)

    def _for_call(self, arguments: Named, takes: str) -> tuple[Self, list[Tensor]]:
        if not self._holds_tensors or self._fitted_c is not None:
            return super()._for_call(arguments, takes)
        fitted, c = copy.copy(self), self._fit(arguments, takes)
        object.__setattr__(fitted, "_fitted_c", c)
        zero = ops.zeros_like(c)
        pairs = zip(arguments.values(), takes, strict=True)
        return fitted, [tensor + zero if kind in "pt" else tensor for tensor, kind in pairs]

    def _fit(self, arguments: Named, takes: str) -> Tensor:
        """`c` with the axes of a point or table; NaN where training has changed its sign."""
        own_axes = 2 if "t" in takes else 1
        points = [x for x, kind in zip(arguments.values(), takes, strict=True) if kind in "pt"]
        c = -native.read(as_tensor(self.curvature, dtype_of(points[0])))
        batch_axes = max(len(x.shape) for x in points) - own_axes
        for _ in range(own_axes):  # It may have been given with those axes already.
            if len(c.shape) > batch_axes and c.shape[-1] == 1:
                c = c[..., 0]
        c = nan_where(c <= 0, c)[(..., *[None] * own_axes)]
        shapes = {name: shape_of(x) for name, x in (arguments | {"curvature": c}).items()}
        require_compatible(self, shapes, takes + ("m" if "t" in takes else "n"))
        return c

    def _mean(self, points: Tensor, weights: Tensor) -> Tensor:
        if not self._holds_tensors:
            return super()._mean(points, weights)
        # The search needs a constant manifold, and a change of units gives it one.
        radius = ops.rsqrt(self._fit({"points": points[0]}, "p"))
        return radius * type(self)()._mean(points / radius, weights)

    def _mean_hessian(self, mean: Tensor, points: Tensor, weights: Tensor) -> Linear:
        """Each point adds 1 along its geodesic, and θ coth θ across it, where θ = √c dist."""
        logs = self.log(mean, points)
        dist2 = self.inner(mean, logs, logs, keepdims=True)
        across = 1 / tanhc_sqrt(self._c(mean) * dist2)
        along = (1 - across) / nonzero(dist2, ops.equal(dist2, 0)) * logs
        return lambda u: weighted_sum(
            weights, across * u + self.inner(mean, logs, u, keepdims=True) * along
        )

    # What layers need of either model

    @abc.abstractmethod
    def _in_ball(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The point in the Poincaré ball, and the conformal factor there."""

    def _as_tangent(self, coordinates: Tensor) -> Tensor:
        """The tangent at the origin with these coordinates, one for each dimension of space."""
        times = [ops.zeros_like(coordinates[..., :1])] * self._time_axes
        return ops.concatenate([*times, coordinates], axis=-1) if times else coordinates

    def _as_coordinates(self, u: Tensor) -> Tensor:
        """The inverse of `_as_tangent`."""
        return u[..., self._time_axes :]

    def _heights(self, xs: Tensor, offsets: Tensor, normals: Tensor) -> Tensor:
        """The table of signed distances from points to hyperplanes, times their normals' lengths.

        A plane passes through its offset `p`. Its normal `a` is given by coordinates at the origin,
        and transported to `p`. The distance is `asinh(√c s·a/|a|) / √c`, where `s` is the spatial
        part of `−p ⊕ x` on the hyperboloid; in the ball, `s = λₓ (x − p − c λₚ |x − p|² p / 2)`.
        """
        (xs, x_factor), (offsets, p_factor) = self._in_ball(xs), self._in_ball(offsets)
        apart2 = self._c(xs) * ops.square(pairwise_length(xs, offsets, self._exact_c(xs)))
        level = transpose(dot(offsets, normals)) * (1 + apart2 * transpose(p_factor) / 2)
        along = x_factor * (matmul(xs, transpose(normals)) - level)
        size = transpose(length(normals))
        unit = nonzero(size, ops.equal(size, 0)) * self._radius(xs)  # A zero normal still trains.
        return self._origin_factor * unit * ops.arcsinh(along / unit)

    # Helpers for formulas

    def _exact_c(self, like: Tensor) -> float | Tensor:
        if not self._holds_tensors:
            return -self.curvature
        return self._fit({"x": like}, "p") if self._fitted_c is None else self._fitted_c

    def _c(self, like: Tensor) -> Tensor:
        return self._exact_c(like) if self._holds_tensors else constant(-self.curvature, like)

    def _radius(self, like: Tensor) -> Tensor:
        """1/√c."""
        if self._holds_tensors:
            return 1 / ops.sqrt(self._c(like))
        return constant((-self.curvature) ** -0.5, like)

    def _c_dot(self, u: Tensor, v: Tensor) -> Tensor:
        return self._c(u) * dot(u, v)

    def _dist(self, chord: Tensor) -> Tensor:
        """The distance `d` for which `sinh(√c d/2) / √c` is `chord`."""
        return 2 * chord * asinhc_sqrt(self._c(chord) * chord * chord)

    def _dist2(self, chord2: Tensor) -> Tensor:
        return 4 * chord2 * ops.square(asinhc_sqrt(self._c(chord2) * chord2))

    def _spread(self, noise: Tensor) -> Tensor:
        """The factor that makes standard normal vectors short steps from the origin."""
        return ops.minimum(self._radius(noise), 1) / constant(4 * math.sqrt(noise.shape[-1]), noise)

    def _times(self, m: Tensor, u: Tensor) -> Tensor:
        if m.shape[-1] != u.shape[-1]:
            raise ValueError(
                f"{self!r}: `m` has {m.shape[-1]} columns and the space of `x` has "
                f"{u.shape[-1]} dimensions, but they must be equal."
            )
        return matmul(u[..., None, :], transpose(m))[..., 0, :]
