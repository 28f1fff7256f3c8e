"""What the models of constant curvature share: Möbius operations, means and hyperplanes."""

import abc
import dataclasses
import math
from typing import ClassVar

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant
from riemkit.manifolds._manifold import MeanSolver
from riemkit.manifolds._mixins import Linear
from riemkit.manifolds._validation import validated
from riemkit.manifolds.hyperbolic._curvature import Curved
from riemkit.numerics._ball import pairwise_squares
from riemkit.numerics._batches import weighted_sum
from riemkit.numerics._matrix import matmul, transpose
from riemkit.numerics._norms import dot, length
from riemkit.numerics._scalar import asinhc_sqrt, nonzero, tanhc_sqrt


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Hyperbolic(Curved):
    """A model of hyperbolic space, of curvature `−c`. `Stereographic` continues it to `c <= 0`."""

    # How many more coordinates a point has than space has dimensions.
    time_coordinates: ClassVar[int]
    _origin_factor: ClassVar[int]  # The length of a unit coordinate vector at the origin.

    @abc.abstractmethod
    def exp0(self, u: Tensor) -> Tensor:
        """`exp` at the origin."""

    @abc.abstractmethod
    def log0(self, y: Tensor) -> Tensor:
        """`log` at the origin."""

    @abc.abstractmethod
    def mobius_add(self, x: Tensor, y: Tensor) -> Tensor:
        """x ⊕ y."""

    @validated("np", gives_point=True)
    def mobius_scalar_mul(self, r: Tensor, x: Tensor) -> Tensor:
        """`r ⊗ x = exp0(r log0(x))`, where `r` is a number or a batch of numbers."""
        return self.exp0(r * self.log0(x))

    def _point_dim(self, shape: tuple[int, ...]) -> int:
        return shape[0] - self.time_coordinates

    # Statistics

    def _mean(self, points: Tensor, weights: Tensor, solve: MeanSolver) -> Tensor:
        if not self.has_tensor_parameters:
            return super()._mean(points, weights, solve)
        # The search needs a constant manifold, and a change of units gives it one.
        radius = ops.rsqrt(self._broadcast_c({"points": points[0]}, "p"))
        unit = self._from_arguments({"curvature": -1.0})
        return radius * unit.unchecked()._mean(points / radius, weights, solve)

    def _mean_hessian(self, mean: Tensor, points: Tensor, weights: Tensor) -> Linear:
        """Each point adds 1 along its geodesic, and θ coth θ across it, where θ = √c dist."""
        logs = self.log(mean, points)
        dist2 = self.inner(mean, logs, logs, keepdims=True)
        across = self._angle_coth(self._c(mean) * dist2)
        along = (1 - across) / nonzero(dist2, ops.equal(dist2, 0)) * logs
        return lambda u: weighted_sum(
            weights, across * u + self.inner(mean, logs, u, keepdims=True) * along
        )

    def _angle_coth(self, angle2: Tensor) -> Tensor:
        """θ coth θ, from θ²."""
        return 1 / tanhc_sqrt(angle2)

    # What layers need of either model

    @property
    def needs_32_bits(self) -> bool:
        return True

    @abc.abstractmethod
    def _in_ball(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The point in the Poincaré ball, and the conformal factor there."""

    def from_spatial(self, coordinates: Tensor) -> Tensor:
        """The tangent at the origin with these coordinates, one for each dimension of space."""
        times = [ops.zeros_like(coordinates[..., :1])] * self.time_coordinates
        return ops.concatenate([*times, coordinates], axis=-1) if times else coordinates

    def to_spatial(self, u: Tensor) -> Tensor:
        """The inverse of `from_spatial`."""
        return u[..., self.time_coordinates :]

    def hyperplane_logits(self, xs: Tensor, offsets: Tensor, normals: Tensor) -> Tensor:
        """The table of signed distances from points to hyperplanes, times their normals' lengths.

        A plane passes through its offset `p`. Its normal `a` is given by coordinates at the origin,
        and transported to `p`. The distance is `asinh(√c s·a/|a|) / √c`, where `s` is the spatial
        part of `−p ⊕ x` on the hyperboloid; in the ball, `s = λₓ (x − p − c λₚ |x − p|² p / 2)`.
        """
        (xs, x_factor), (offsets, p_factor) = self._in_ball(xs), self._in_ball(offsets)
        apart2 = self._c(xs) * pairwise_squares(xs, offsets, self._exact_c(xs))[0]
        level = transpose(dot(offsets, normals)) * (1 + apart2 * transpose(p_factor) / 2)
        along = x_factor * (matmul(xs, transpose(normals)) - level)
        size = transpose(length(normals))
        unit = nonzero(size, ops.equal(size, 0)) * self._radius(xs)  # A zero normal still trains.
        return self._origin_factor * unit * native.asinh(along / unit)

    # Helpers for formulas

    def _dist(self, chord: Tensor) -> Tensor:
        """The distance `d` for which `sinh(√c d/2) / √c` is `chord`."""
        if not (native.compiles or self.has_tensor_parameters) and self.curvature == -1:
            return 2 * native.asinh(chord)  # In a third of the operations.
        return 2 * chord * asinhc_sqrt(self._c(chord) * chord * chord)

    def _dist2(self, chord2: Tensor, like: Tensor | None = None) -> Tensor:
        """For a table, whose last axis may be empty, `like` gives the points of its rows."""
        c = self._c(chord2 if like is None else like)
        return 4 * chord2 * ops.square(asinhc_sqrt(c * chord2))

    def _noise_scale(self, noise: Tensor) -> Tensor:
        """The factor that makes standard normal vectors short steps from the origin."""
        return ops.minimum(self._radius(noise), 1) / constant(4 * math.sqrt(noise.shape[-1]), noise)

    def _matvec(self, m: Tensor, u: Tensor) -> Tensor:
        """`m u`, for a batch of matrices and one of vectors."""
        if m.shape[-1] != u.shape[-1]:
            raise ValueError(
                f"{self!r}: `m` has {m.shape[-1]} columns and the space of `x` has "
                f"{u.shape[-1]} dimensions, but they must be equal."
            )
        return matmul(u[..., None, :], transpose(m))[..., 0, :]
