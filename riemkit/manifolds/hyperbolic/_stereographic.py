"""Space of any constant curvature, in stereographic coordinates."""

import dataclasses
import functools
import math
import operator
from typing import Any

import keras

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of
from riemkit.manifolds._euclidean import Euclidean
from riemkit.manifolds._fused import FusedKernel
from riemkit.manifolds._manifold import MeanSolver
from riemkit.manifolds._sphere import Sphere
from riemkit.manifolds._validation import validated
from riemkit.manifolds.hyperbolic._conformal import Conformal
from riemkit.manifolds.hyperbolic._poincare import Poincare
from riemkit.manifolds.hyperbolic._projected_kernel import ProjectedKernel
from riemkit.manifolds.hyperbolic._projected_sphere import ProjectedSphere, only, select
from riemkit.manifolds.hyperbolic._saturation import NEAR_INFINITY, within
from riemkit.numerics._norms import dot, some
from riemkit.numerics._refusal import refuse_where
from riemkit.numerics._scalar import nonzero, sinc_and_cos_sqrt

_FLATTEST_BALL = -1e-30  # The squared radius of a flatter one may overflow.


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Stereographic(Conformal):
    """Space of constant curvature `K`, with the conformal factor `λ = 2 / (1 + K|x|²)`.

    For `K < 0` it is `Poincare(K)`. For `K = 0` it is flat, with the distance `2|x − y|`. For
    `K > 0` it is the sphere of radius `1/√K`, projected from the antipode of the origin. That point
    lies at infinity: steps cross it, and results saturate at 1e9 radii in float32 and 1e75 in
    float64. Values and derivatives are smooth through `K = 0`, so `random` gives points near the
    origin for either sign. See Bachmann, Bécigneul and Ganea, "Constant curvature graph
    convolutional networks" (2020).

    Args:
        curvature: A number, or a tensor or variable of them that broadcasts over the batch and
            receives gradients. Its entries may differ in sign, and change sign in training.

    Examples:
        >>> [round(float(Stereographic(k).dist([0.0], [0.5])), 4) for k in (-1, 0, 1)]
        [1.0986, 1.0, 0.9273]
    """

    curvature: Any = 0.0
    _is_negative = False
    _points_are = "vectors shorter than 1 / sqrt(-curvature), where the curvature is negative"

    def projx(self, x: Tensor) -> Tensor:
        """`x`, shortened if it is beyond the bound at which results saturate."""
        return self._by_sign("projx", x)

    def egrad2rgrad(self, x: Tensor, g: Tensor) -> Tensor:
        """`g / λ²`, where `λ` is the conformal factor at `x`."""
        half = self._gap(x) / 2  # Towards infinity, its square would overflow before the result.
        return half * (half * g)

    def inner(self, x: Tensor, u: Tensor, v: Tensor, keepdims: bool = False) -> Tensor:
        """`λ² u·v`, where `λ` is the conformal factor at `x`."""
        factor = 2 / self._gap(x)
        return self._per_point(dot(factor * u, factor * v), keepdims)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """`projx(x + u)`. Where `K|x|² > 3.5` the sum is taken in the chart `x / (K|x|²)`."""
        return self._by_sign("retr", x, u)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Rescale `v` to keep its length, in the chart that `retr` uses at `x`."""
        return self._by_sign("transp", x, y, v)

    def exp(self, x: Tensor, u: Tensor) -> Tensor:
        """`x ⊕ exp0(λu / 2)`."""
        return self._by_sign("exp", x, u)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """`2 log0((−x) ⊕ y) / λ`; for the antipode `y = −x / (K|x|²)`, one of many."""
        return self._by_sign("log", x, y)

    def ptransp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """The gyration gyr[y, −x] v, rescaled. To the antipode it follows `log`."""
        return self._by_sign("ptransp", x, y, v)

    def pairmean(self, x: Tensor, y: Tensor) -> Tensor:
        """The midpoint of the geodesic of `log(x, y)`."""
        return self._by_sign("pairmean", x, y)

    def dist(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """`2 atan(√K |(−x) ⊕ y|) / √K`, which is continued to `K <= 0`."""
        return self._per_point(self._by_sign("dist", x, y, keepdims=True), keepdims)

    def dist2(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """The square of `dist`, which is smooth at `x == y`."""
        return self._per_point(self._by_sign("dist2", x, y, keepdims=True), keepdims)

    @validated("p", gives_point=True)
    def exp0(self, u: Tensor) -> Tensor:
        """`exp` at the origin: tan(√K|u|) u / (√K|u|)."""
        return self._by_sign("exp0", u)

    @validated("p")
    def log0(self, y: Tensor) -> Tensor:
        """`log` at the origin: atan(√K|y|) y / (√K|y|)."""
        return self._by_sign("log0", y)

    @validated("pp", gives_point=True, reads_all=True)
    def mobius_add(self, x: Tensor, y: Tensor) -> Tensor:
        """x ⊕ y: the image of `y` under the translation that takes the origin to `x`."""
        return self._by_sign("mobius_add", x, y)

    @validated("p")
    def to_hyperboloid(self, x: Tensor) -> Tensor:
        """For `K < 0`, the same point on the hyperboloid `t² − |s|² = −1/K`, as `(t, s)`."""
        c = self._positive(self._c(x), "to_hyperboloid", "negative")
        return (self._ball or _bound_ball(c)).to_hyperboloid(x)

    @validated("p")
    def to_sphere(self, x: Tensor) -> Tensor:
        """For `K > 0`, the same point on `Sphere()`, of radius 1. The origin is its first axis."""
        k = self._positive(-self._c(x), "to_sphere", "positive")
        return ProjectedSphere(k).to_unit_sphere(x)

    # The protocol

    def fused_kernel(self, x: Tensor, g: Tensor, v: Tensor | None) -> FusedKernel | None:
        """`egrad2rgrad`, `inner` and `retr_transp` from the dot products of each row."""
        if self._ball:
            return self._ball.fused_kernel(x, g, v)
        return ProjectedKernel(self.curvature, x, g, v) if self._has_no_rim else None

    def hyperplane_logits(self, xs: Tensor, offsets: Tensor, normals: Tensor) -> Tensor:
        return self._by_sign("hyperplane_logits", xs, offsets, normals, ndims=2)

    @property
    def needs_32_bits(self) -> bool:
        return not self._has_no_rim

    def project_input(self, x: Tensor) -> Tensor:
        return x if self._has_no_rim else ops.where(dot(self._c(x) * x, x) < 1, x, self.projx(x))

    def has_no_projection(self, x: Tensor) -> Tensor | None:
        return self.is_far_off(x, dtype_of(x))

    def cast_point(self, x: Tensor, dtype: str) -> Tensor:
        if dtype == dtype_of(x):
            return x
        c = self._c(x)
        radius = ops.rsqrt(nonzero(ops.abs(c), ops.equal(c, 0)))
        bounded = ops.where(c < 0, within(x, constant(NEAR_INFINITY[dtype], x) * radius), x)
        inside = _bound_ball(nonzero(c, c <= 0)).cast_point(x, dtype)
        return ops.where(c > 0, inside, ops.cast(bounded, dtype))

    def _gap(self, x: Tensor) -> Tensor:
        return self._by_sign("_gap", x)

    def _pairwise_by_products(self, xs: Tensor, ys: Tensor) -> Tensor:
        if not self.has_tensor_parameters and self.curvature == 0:
            return 2 * Euclidean(1).unchecked().pairwise_dist(xs, ys)
        return self._by_sign("_pairwise_by_products", xs, ys, ndims=2)

    def _from_noise(self, noise: Tensor) -> Tensor:
        if self._ball:
            return self._ball._from_noise(noise)
        unit = ops.rsqrt(ops.maximum(ops.abs(self._c(noise)), 1))
        return self.exp0(noise * unit / constant(8 * math.sqrt(noise.shape[-1]), noise))

    def _contains(self, x: Tensor, atol: float, rtol: float) -> Tensor:
        return self._by_sign("_contains", x, atol=atol, rtol=rtol)

    def _is_far_off(self, x: Tensor, rounding: float) -> Tensor | None:
        if self._ball:
            return self._ball._is_far_off(x, rounding)
        return None if self._has_no_rim else dot(self._c(x) * x, x) > constant(1 + 2 * rounding, x)

    # The Fréchet mean

    def _mean(self, points: Tensor, weights: Tensor, solve: MeanSolver) -> Tensor:
        if not self.has_tensor_parameters:
            return solve(self, points, weights)
        # No change of units leads through 0, so the curvature is an input of the search.
        return solve(Stereographic(-self._c(points[0])[..., 0]), points, weights)

    def _mean_guess(self, points: Tensor, weights: Tensor) -> Tensor:
        flat = super()._mean_guess(points, weights)
        if not self.has_tensor_parameters and self.curvature <= 0:
            return flat
        c = self._c(flat)
        model = ProjectedSphere(nonzero(-c, c >= 0))
        guess = Sphere().unchecked()._mean_guess(model.to_unit_sphere(points), weights)
        return ops.where(c < 0, model.from_unit_sphere(guess), flat)

    def _convexity_radius(self, shape: tuple[int, ...]) -> float:
        if shape[0] == 1:  # The guess is the global minimum.
            return math.inf
        if self.has_tensor_parameters:
            return 0.0
        return math.pi / 2 / math.sqrt(self.curvature) if self.curvature > 0 else math.inf

    def _angle_coth(self, angle2: Tensor) -> Tensor:
        sinc, cos = sinc_and_cos_sqrt(ops.relu(-angle2))
        return ops.where(angle2 > 0, super()._angle_coth(ops.relu(angle2)), cos / sinc)

    # The choice of formulas

    @property
    def _ball(self) -> Poincare | None:
        """The ball that this manifold is, if its curvature is a negative number."""
        if self.has_tensor_parameters or self.curvature > _FLATTEST_BALL:
            return None
        return (_ball if native.is_tracing_python() else _kept_ball)(self.curvature)

    @property
    def _has_no_rim(self) -> bool:
        return not self.has_tensor_parameters and self.curvature >= 0

    def _by_sign(self, name: str, *arguments: Tensor, ndims: int = 1, **options: Any) -> Tensor:
        """The ball's method of this name, or the projected sphere's.

        Where the sign is not known, the choice is made for each point, or with `ndims=2` for each
        table. The sphere's formulas also take the middle of the ball, as their derivatives in the
        curvature stay accurate when it tends to 0.
        """
        if ball := self._ball:
            return getattr(ball, name)(*arguments, **options)
        c = self._c(arguments[0])
        if self._has_no_rim:
            return getattr(ProjectedSphere(-c), name)(*arguments, **options)
        is_deep = functools.reduce(
            operator.or_, (some(dot(c * z, z) > 1 / 16, ndims) for z in arguments)
        )

        def in_ball() -> Tensor:
            method = getattr(_bound_ball(nonzero(c, ~is_deep)), name)
            return method(*(only(is_deep, z) for z in arguments), **options)

        def on_sphere() -> Tensor:
            return getattr(ProjectedSphere(only(~is_deep, -c)), name)(*arguments, **options)

        return select(is_deep, in_ball, on_sphere)

    def _positive(self, value: Tensor, method: str, sign: str) -> Tensor:
        """`value`, which is plus or minus the curvature, or else an error."""
        message = f"{self!r}: `{method}` needs a {sign} curvature. `log0` serves every sign."
        if (
            not self.has_tensor_parameters
            and self.curvature * (1 if sign == "positive" else -1) <= 0
        ):
            raise ValueError(message)
        return refuse_where(value <= 0, value, lambda _: message)


def _ball(curvature: float) -> Poincare:
    return Poincare(curvature).unchecked()


_kept_ball = functools.lru_cache(maxsize=64)(_ball)  # One object, so that a step shares its gaps.


def _bound_ball(c: Tensor) -> Poincare:
    """The ball for a positive `c` that has the shape of the batch already."""
    return Poincare()._copy_with(curvature=-c, _bound_c=c, _validates=False)
