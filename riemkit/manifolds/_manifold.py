"""The base class of all manifolds, with defaults for one that is embedded in Euclidean space."""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn, Self, TypeAlias, cast

import keras
import numpy as np

from riemkit._config import is_builtin_class
from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import (
    constant,
    dtype_of,
    epsilon,
    first_tensor,
    is_usable_float,
    require_float,
    working_dtype,
)
from riemkit.manifolds._fused import FusedKernel
from riemkit.manifolds._hessian import connection_term
from riemkit.manifolds._tangent_basis import orthonormal_basis, projection_rank
from riemkit.manifolds._validation import (
    Shape,
    add_validation,
    as_static_shape,
    complex_as_pairs,
    convert,
    require_compatible,
    shape_of,
    static_shape,
)
from riemkit.manifolds._value import Value
from riemkit.numerics._batches import expand_like, ones_for, weighted_sum
from riemkit.numerics._chords import Array, Chords
from riemkit.numerics._complex import PART_DTYPES, as_complex
from riemkit.numerics._norms import dot, every, length, range_scale
from riemkit.numerics._pairwise import all_pairs, pairwise_flat, wants_products
from riemkit.numerics._scalar import nonzero, safe_sqrt

Seed: TypeAlias = int | keras.random.SeedGenerator | None
Named: TypeAlias = dict[str, Tensor]
# (manifold, points and tangents, scalars) -> (tangents, scalars)
FactorStep: TypeAlias = Callable[["Manifold", Named, Named], tuple[Named, Named]]
# (manifold, points, weights) -> their Fréchet mean, found by iteration
MeanSolver: TypeAlias = Callable[["Manifold", Tensor, Tensor], Tensor]

# The fraction by which a point may miss an equation of its manifold: enough for one that was
# rounded to bfloat16 or typed with two digits, and for a finite difference.
SLACK = 0.01
# The methods that a built-in geometry may have in closed form, and those on which each depends.
_PREMISES = {
    "_point_dim": ("proju", "inner"),
    "to_coordinates": ("proju", "inner"),
    "from_coordinates": ("proju", "inner"),
    "ehess2rhess": ("proju", "inner", "egrad2rgrad"),
}
_PAIRS = (
    " The last axis of 2 holds the real and the imaginary part, as `numerics.as_real` gives them."
    " An array of a complex dtype needs none, and is counted here as if it had one. Cast"
    " numbers that have no imaginary part, such as `np.eye(n)`, to such a dtype."
)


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
        is_complex: Whether the last of those axes holds the two parts of a complex number. Methods
            then also take complex arrays, which lack that axis, and return complex tensors.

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
    is_complex = False
    _points_are = "those that pass `check_point_on_manifold`"  # In an error message.
    _validates = True  # False on the copy that `unchecked` returns.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        add_validation(cls)
        if is_builtin_class(cls):
            return
        # The closed forms of a built-in parent do not hold for other tangents or metrics.
        for name, premises in _PREMISES.items():
            if cls._inherits(name) and not cls._inherits(*premises):
                setattr(cls, name, getattr(Manifold, name))

    @classmethod
    def _inherits(cls, *methods: str) -> bool:
        """Whether each of these methods is riemkit's, and not an override in a user's class."""
        owners = (next(base for base in cls.__mro__ if name in vars(base)) for name in methods)
        return all(map(is_builtin_class, owners))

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

    def ehess2rhess(self, x: Tensor, egrad: Tensor, ehess: Tensor, u: Tensor) -> Tensor:
        """The Riemannian Hessian of a cost at `x`, applied to the tangent `u`.

        It is a tangent, and self-adjoint in `inner`. On a quotient, such as `Grassmannian`, the
        cost must be the same for all representatives of a point. A subclass gets it from the
        derivatives of its `proju`, `inner` and `egrad2rgrad`, or else `NotImplementedError`.

        Args:
            x: The points.
            egrad: The Euclidean gradient of the cost at `x`.
            ehess: Its Euclidean Hessian at `x`, times `u`.
            u: A tangent at `x`.
        """
        return self.egrad2rgrad(x, ehess + connection_term(self, x, egrad, u))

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
        self._not_implemented("exp", "retr(x, u)")

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """A shortest tangent that `exp` takes from `x` to `y`."""
        self._not_implemented(
            "log, nor for dist and pairmean, which need it", "proju(x, y - x) for near y"
        )

    def ptransp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Parallel transport of `v` along the geodesic of `log(x, y)`."""
        self._not_implemented("ptransp", "transp(x, y, v)")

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

        A large table comes from matrix products where the geometry allows. The close pairs, for
        which those cancel, are then computed one by one.

        Args:
            xs: Points of the shape `[..., n, *point]`.
            ys: Points of the shape `[..., m, *point]`. The axes before `n` and `m` broadcast.
        """
        if self.is_builtin and wants_products(xs, ys, self.ndims):
            return self._pairwise_by_products(xs, ys)
        return self._pairwise_directly(xs, ys)

    # Coordinates in a tangent space

    def dim(self, shape: Any) -> int:
        """The dimension of the manifold whose points have this shape.

        Args:
            shape: The shape of a point. Any axes before the last `ndims` are a batch, and ignored.
        """
        shape = static_shape((shape,) if isinstance(shape, int) else shape)
        self.require_shape(shape, "the argument of `dim`")
        point = shape[len(shape) - self.ndims :]
        if None in point:
            raise ValueError(f"{self!r}: `dim` needs every size of a point; got {shape}.")
        return self._point_dim(cast(tuple[int, ...], point))

    def tangent_basis(self, x: Tensor) -> Tensor:
        """An orthonormal basis of the tangent space at each point, as `[..., dim, *point]`.

        The same `x` always gives the same basis, but it may jump as `x` moves.
        """
        dim, batch_rank = self._point_dim(self._point_shape(x)), len(x.shape) - self.ndims
        if type(self).from_coordinates is Manifold.from_coordinates:
            project, inner = functools.partial(self.proju, x), functools.partial(self.inner, x)
            basis = orthonormal_basis(x, self.ndims, dim, project, inner)
        else:
            axes = ops.reshape(constant(np.eye(dim), x), (dim, *[1] * batch_rank, dim))
            basis = self.from_coordinates(x, axes * ones_for(x, self.ndims)[..., None])
        return ops.moveaxis(basis, 0, batch_rank)

    def to_coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        """The `[..., dim]` coordinates of `u` in `tangent_basis(x)`, of length `norm(x, u)`."""
        # The basis axis goes first, where it broadcasts like any batch axis.
        basis = self.tangent_basis(x)[(None,) * (len(u.shape) - len(x.shape))]
        basis = ops.moveaxis(basis, -self.ndims - 1, 0)
        return ops.moveaxis(self.inner(x, u, basis + ops.zeros_like(u)), 0, -1)

    def from_coordinates(self, x: Tensor, c: Tensor) -> Tensor:
        """The tangent at `x` with the coordinates `c`, `[..., dim]`: undoes `to_coordinates`."""
        terms = c[(..., *[None] * self.ndims)] * self.tangent_basis(x)
        return ops.sum(terms, axis=-self.ndims - 1)

    # Random points and tangents

    @native.no_autograph
    def random(self, shape: Any, dtype: Any = None, seed: Seed = None) -> Tensor:
        """Points that fill `shape`: uniform on a compact manifold, near the origin elsewhere.

        On `Stereographic` they are near the origin for either sign of the curvature.

        Args:
            shape: That of the result: any batch axes, and then the axes of a point.
            dtype: A float type; `keras.config.floatx()` by default. A complex manifold also takes a
                complex type, for which `shape` has no last axis of 2.
            seed: An integer, which gives the same points each time, or a `SeedGenerator`.
        """
        shape = (shape,) if isinstance(shape, int) else tuple(shape)
        if self.is_complex and dtype is not None:
            name = {complex: "complex128"}.get(dtype) or keras.backend.standardize_dtype(dtype)
            if name in PART_DTYPES:
                return as_complex(self.random((*shape, 2), PART_DTYPES[name], seed))
        self.require_shape(static_shape(shape), "the result of `random(shape)`")
        dtype = dtype or keras.config.floatx()
        if not (isinstance(dtype, str) and is_usable_float(dtype)):
            dtype = require_float(dtype, f"{self!r}: `dtype`")
        # Drawn in float32: Keras cannot draw float64 on JAX, and a seed means the same in both.
        like = first_tensor(self.array_parameters()) if self.has_tensor_parameters else None
        noise = native.noise(shape, seed, like)
        points = self.unchecked()._from_noise(ops.cast(noise, working_dtype(dtype)))
        return self.cast_point(points, dtype)

    def random_tangent(self, x: Tensor, seed: Seed = None) -> Tensor:
        """A tangent of length 1 at each point, or 0 where the manifold has dimension zero.

        Args:
            x: The points.
            seed: An integer, which gives the same tangents each time, or a `SeedGenerator`.
        """
        # The first draw is what `random` made the point from, if it had the same seed.
        once = self.proju(x, ops.cast(native.noise((2, *ops.shape(x)), seed, x)[1], dtype_of(x)))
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
        shape = as_static_shape(shape_or_tensor)
        return len(shape) >= self.ndims and 0 not in shape[len(shape) - self.ndims :]

    @native.no_autograph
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
        return ops.all(self.check_each_point(x, atol, rtol))

    @native.no_autograph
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
        given = {"x": x, "u": u}
        (x, u), dtype = convert(self, complex_as_pairs(self, given, "pp") or given, "pp")
        try:
            require_compatible(self, {"x": shape_of(x), "u": shape_of(u)}, "pp")
        except ValueError:
            return native.full((), False, x, "bool")
        tolerances = self._tolerances(x, dtype, atol, rtol)
        return ops.all(self.unchecked()._is_tangent(x, u + ops.zeros_like(x), *tolerances))

    # What riemkit's other folders ask of a manifold: see "The manifold protocol" in the manual.

    @property
    def is_builtin(self) -> bool:
        """Whether all of its code is riemkit's, and so is known to treat each point by itself."""
        return is_builtin_class(type(self))

    @property
    def has_ambient_metric(self) -> bool:
        """Whether `inner(x, u, v)` is known to be `sum(u * v)`, and `norm` to be its root."""
        return self._inherits("inner", "norm") and self._inner_is_ambient

    def implements(self, method: str) -> bool:
        """Whether the method of this name has an algorithm other than the base class's default."""
        return getattr(type(self), method) is not getattr(Manifold, method)

    def unchecked(self) -> Self:
        """This manifold with methods that neither convert nor check their arguments.

        They need tensors of one dtype, float32 or float64, of which the last has the whole batch.
        A user's subclass, and a manifold with tensor parameters, return themselves and still check.
        """
        if not (self._validates and self.is_builtin) or self.has_tensor_parameters:
            return self
        return self._copy_with(_validates=False)

    @property
    def shape_requirement(self) -> str:
        """The shapes that `check_shape` accepts, in words for an error message."""
        return f"at least {self.ndims} axes, of which the last {self.ndims} hold one point"

    def require_shape(self, shape: Shape, subject: str) -> None:
        """Raise a `ValueError` that names `subject` unless `shape` holds points."""
        if not self.check_shape(shape):
            raise ValueError(
                f"{self!r}: {subject} has shape {shape}, but needs {self.shape_requirement}."
                + _PAIRS * self.is_complex
            )

    def check_each_point(
        self, x: Tensor, atol: float | None = None, rtol: float | None = None
    ) -> Tensor:
        """`check_point_on_manifold` with a boolean for each point, whose axes stay at size 1."""
        (x,), dtype = convert(self, complex_as_pairs(self, {"x": x}, "p") or {"x": x}, "p")
        if not self.check_shape(shape_of(x)):
            return native.full((), False, x, "bool")
        is_on = self.unchecked()._contains(x, *self._tolerances(x, dtype, atol, rtol))
        # The default `atol` would pass any matrix in small units, however lopsided.
        is_off = self.is_far_off(x, dtype) if atol is None and rtol is None else None
        return is_on if is_off is None else is_on & ~expand_like(is_off, is_on)

    def is_far_off(self, x: Tensor, dtype: str) -> Tensor | None:
        """For each point of the tensor `x`, whether it is too far off the manifold to be used.

        That is beyond `SLACK` of an equation, such as `|x| = 1`, or beyond a rounding error of
        `dtype` outside an open set. NaN does not count, as it spoils a result by itself. None
        stands for no test: every array is a point, or the geometry is not built in.
        """
        if not self.is_builtin:
            return None
        off = self._is_far_off(ops.stop_gradient(x), self._tolerances(x, dtype, None, None)[0])
        return None if off is None else self._per_point(off, keepdims=False)

    def off_message(self, name: str, index: tuple[int, ...]) -> str:
        """The error for the point at `index` of the argument `name`, which `is_far_off`."""
        place = f"{name}{list(index)}" if index else name
        return (
            f"{self!r}: `{place}` is not on the manifold, whose points are {self._points_are}. "
            "Correct it, or move it there with `projx`."
        )

    def ensure_on_manifold(self, x: Tensor) -> Tensor:
        """A copy of `x` in which only the points that are off the manifold are projected."""
        is_on = self.check_each_point(x)
        if native.is_concrete(is_on) and ops.all(is_on):
            return ops.copy(x)  # Optimizers write in place, and `x` may be the user's.
        if dtype_of(projected := self.projx(x)) != dtype_of(x):  # Under autocast.
            projected = self.cast_point(projected, dtype_of(x))
        return ops.where(is_on, x, projected)

    def cast_point(self, x: Tensor, dtype: str) -> Tensor:
        """`x` in a dtype that may be narrower, rounded so that it stays inside an open set."""
        return ops.cast(x, dtype)

    def project_input(self, x: Tensor) -> Tensor:
        """The point that a layer takes `x` for: `projx`, but no true point is moved to a bound."""
        return self.projx(x)

    def has_no_projection(self, x: Tensor) -> Tensor | None:
        """For each of `x`, whether it is outside an open set, where no point is the nearest.

        `projx` takes it to a bound that depends on the dtype alone. A rounding error is forgiven,
        and NaN does not count. None stands for a closed manifold.
        """
        return None

    @property
    def needs_32_bits(self) -> bool:
        """Whether rounding to 16 bits can move an ordinary point by a long distance."""
        return False

    def origin_like(self, x: Tensor) -> Tensor:
        """The base point, such as 0, the identity or the first axis, in the shape of `x`."""
        return self._from_noise(ops.zeros_like(ops.stop_gradient(x)))

    def recenter(self, x: Tensor, old: Tensor, new: Tensor, scale: Tensor | None) -> Tensor:
        """Points that lie about `new` as `x` lies about `old`, and `scale` times as far out."""
        transport = self.ptransp if self._recenters_by_ptransp else self.transp
        u = transport(old, new, self.log(old, x))
        return self.exp(new, u if scale is None else scale * u)

    @property
    def factor_shape(self) -> tuple[int, ...]:
        """The shape that holds one number for each factor of a point, such as a second moment."""
        return (1,) * self.ndims

    def map_factors(self, step: FactorStep, ambient: Named, scalars: Named) -> tuple[Named, Named]:
        """Call `step` on each factor of a product, or once on any other manifold; join the results.

        Args:
            step: From a factor's manifold and its parts of the two dicts to two new dicts.
            ambient: Points and tangents, by name.
            scalars: Tensors that end in `factor_shape`, by name.
        """
        return step(self, ambient, scalars)

    @property
    def needs_transport(self) -> bool:
        """Whether a solver must transport old tangents, or need only project its new step."""
        return True

    def damp_step(self, x: Tensor, u: Tensor) -> Tensor:
        """The step that a solver takes in place of `u`, where `retr` would stray far from it."""
        return u

    def coordinate_units(self, x: Tensor) -> Tensor:
        """For a solver, the unit of each coordinate of `x`, or 0 where the geometry gives none."""
        return ops.zeros_like(x)

    @property
    def limits_steps(self) -> bool:
        """Whether the manifold has an edge, at which an optimizer needs `limit_step`."""
        return False

    def limit_step(self, x: Tensor, u: Tensor, *momenta: Tensor) -> tuple[Tensor, ...]:
        """An optimizer's step and momenta, shortened where the step is long for the room at `x`.

        Gradients grow without bound at an edge, so one step too close to it would make the next
        one cross the manifold. In a direction where the step is cut to a fraction, the momenta are
        cut to its square: they would otherwise repeat the step. The results need not be tangents,
        as long as `retr` and `transp` take them.
        """
        return u, *momenta

    @property
    def has_complete_exp(self) -> bool:
        """Whether it has an `exp` that was written for its metric, and never meets an edge."""
        is_stale = self._inherits("exp") and not self._inherits("proju", "inner")
        return self.implements("exp") and not is_stale

    def quick_dist(self, x: Tensor, y: Tensor) -> Tensor:
        """`dist` where it has a closed form, and else the chord's length. The point's axes stay."""
        if self._has_closed_dist:
            return self.dist(x, y, keepdims=True)
        return self.norm(x, y - x, keepdims=True)

    def frame_shape(self, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """The rows and columns of a point of `shape` that is an orthonormal frame, or else None.

        A frame whose tangents meet a further condition does not count: they cannot be made even.
        """
        return None

    def map_frame(self, function: Callable[[Tensor], Tensor], u: Tensor) -> Tensor:
        """A function of the singular values of real matrices, applied to the tangent of a frame."""
        return function(u)

    def fused_kernel(self, x: Tensor, g: Tensor, v: Tensor | None) -> FusedKernel | None:
        """The kernel for a step of the float32 rows `x`, or None if the geometry has none.

        Args:
            x: The points.
            g: Their Euclidean gradient.
            v: A tangent to transport, if any.
        """
        return None

    def tiled(self) -> "Manifold | None":
        """This geometry's cheap steps on matrices in tiles, or None if it has no such form."""
        return None

    # What a built-in geometry may override

    @property
    def _inner_is_ambient(self) -> bool:
        """`has_ambient_metric`, given that no user's class overrides the metric."""
        return type(self).inner is Manifold.inner

    @property
    def _has_closed_dist(self) -> bool:
        """Whether `dist` needs no iteration, as far as is known."""
        return self.implements("dist") or self.implements("log")

    @property
    def _recenters_by_ptransp(self) -> bool:
        """Whether `recenter` uses `ptransp`, or else `transp`. Trained layers depend on it."""
        return self.implements("ptransp")

    def _point_dim(self, shape: tuple[int, ...]) -> int:
        """The dimension for the shape of one point."""
        with native.constant_folding():
            x = self.random(shape, "float32", seed=0)
            return projection_rank(functools.partial(self.proju, x), shape)

    def _from_noise(self, noise: Tensor) -> Tensor:
        """Random points, from standard normal numbers of their shape."""
        return self.projx(noise)

    def _contains(self, x: Tensor, atol: float, rtol: float) -> Tensor:
        """Whether each point is on the manifold, with the point's axes kept."""
        return self._close(self.projx(x), x, atol, rtol)

    def _is_far_off(self, x: Tensor, rounding: float) -> Tensor | None:
        """`is_far_off` with the point's axes kept, given the relative error of rounding."""
        return None

    def _is_tangent(self, x: Tensor, u: Tensor, atol: float, rtol: float) -> Tensor:
        """Whether each `u` is tangent, with the point's axes kept."""
        return self._close(self.proju(x, u), u, atol, rtol)

    def _chart(self, x: Tensor) -> Tensor | None:
        """On a flat manifold, coordinates of the shape of `x` whose distances are Euclidean."""
        return None

    def _chords(self, x: Array) -> Chords | None:
        """Where the curvature is one number, rows of flattened points as `nearest` screens them."""
        return None

    def _pairwise_directly(self, xs: Tensor, ys: Tensor) -> Tensor:
        """`pairwise_dist` by `dist`, in memory that holds a point for each pair."""
        return self.dist(*all_pairs(xs, ys, self.ndims))

    def _pairwise_by_products(self, xs: Tensor, ys: Tensor) -> Tensor:
        """`pairwise_dist` for a large table."""
        if (charted := self._chart(xs)) is None:
            return self._pairwise_directly(xs, ys)
        return pairwise_flat(charted, self._chart(ys), xs, ys, self.ndims, self.dist)

    def _bind(
        self, tensors: list[Tensor], names: list[str], takes: str
    ) -> tuple[Self, list[Tensor]]:
        """The manifold that runs one checked call, and the call's arguments.

        A manifold with tensor parameters broadcasts them against the arguments here.
        """
        return self.unchecked(), tensors

    # For the Fréchet mean. The first axis holds the sample; `weights` have the batch axes and sum
    # to 1 along it.

    def _mean(self, points: Tensor, weights: Tensor, solve: MeanSolver) -> Tensor:
        """The Fréchet mean, by a formula or by the iteration `solve`."""
        return solve(self, points, weights)

    def _eager_mean(self, points: Tensor, weights: Tensor, axis: int) -> Tensor | None:
        """`frechet_mean` by a fast route, which checks the points itself; None if none serves."""
        return None

    def _mean_guess(self, points: Tensor, weights: Tensor) -> Tensor:
        """The point at which that iteration starts."""
        return self.projx(weighted_sum(weights, points))

    def _aligned(self, anchor: Tensor, x: Tensor) -> Tensor:
        """On a quotient, the representative of `x` that is nearest to `anchor`."""
        return x

    def _convexity_radius(self, shape: tuple[int, ...]) -> float:
        """A distance such that, if all points lie within it of the start, no saddle is met.

        Built-in geometries of positive curvature override it. Nothing is known of a user's.
        """
        return math.inf if self.is_builtin else 0.0

    def _mean_resolution(self, mean: Tensor) -> Tensor:
        """The error that is forgiven in a mean: the length of a few roundings of its entries."""
        signs = np.sign(np.random.RandomState(0).standard_normal(self._point_shape(mean)))
        rounding = constant(8 * epsilon(dtype_of(mean)) * signs, mean) * mean
        return self.norm(mean, rounding, keepdims=True)

    def _mean_hessian(
        self, mean: Tensor, points: Tensor, weights: Tensor
    ) -> Callable[[Tensor], Tensor] | None:
        """The Hessian of `Σ w dist² / 2` at the mean as a map of tangents, if it has a formula."""
        return None

    # Helpers for formulas

    def _copy_with(self, **attributes: Any) -> Self:
        twin = object.__new__(type(self))  # `copy.copy` takes several microseconds.
        if native.is_tracing_python() and self.is_builtin:
            # PyTorch 2.11 cannot trace `vars`. A built-in manifold has no other attributes.
            names = (*getattr(type(self), "__dataclass_fields__", ()), "ndims", "_validates")
            for name, value in ({n: getattr(self, n) for n in names} | attributes).items():
                object.__setattr__(twin, name, value)
        else:
            vars(twin).update(vars(self), **attributes)
        return twin

    def _point_shape(self, x: Tensor) -> tuple[int, ...]:
        return tuple(x.shape)[len(x.shape) - self.ndims :]

    def _tolerances(
        self, x: Tensor, dtype: str, atol: float | None, rtol: float | None
    ) -> tuple[float, float]:
        if atol is not None or rtol is not None:
            return atol or 0.0, rtol or 0.0
        terms = 1
        for size in shape_of(x)[len(x.shape) - self.ndims :]:
            terms = max(terms, size or 1)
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

    def _not_implemented(self, operation: str, alternative: str) -> NoReturn:
        raise NotImplementedError(f"{self!r} has no algorithm for {operation}. Use {alternative}.")


add_validation(Manifold)


def as_manifold(manifold: Any, *, constant: bool = True) -> Manifold:
    """The argument `manifold`, given as an object or as the config that Keras saves for it."""
    if isinstance(manifold, dict) and "class_name" in manifold:
        manifold = keras.saving.deserialize_keras_object(manifold)
    if isinstance(manifold, keras.Layer) and hasattr(manifold, "curvature"):
        raise TypeError(
            "A LearnedCurvature is no manifold; its `.manifold` is. To store points under it, keep "
            "plain features, as keras.layers.Embedding does, and pass them through ExpMap0."
        )
    if not isinstance(manifold, Manifold):
        raise TypeError(
            "`manifold` must be a Manifold object, such as Poincare(), or the result of "
            f"keras.saving.serialize_keras_object for one; got {manifold!r}."
        )
    if not isinstance(getattr(manifold, "ndims", None), int):
        raise TypeError(f"{manifold!r} must set `ndims`, the number of axes of one point.")
    if constant and manifold.has_tensor_parameters:
        raise ValueError(
            f"{manifold!r} has a tensor as its curvature, so it cannot be assigned to a variable. "
            "Train tangents as plain weights, and map them with exp0 inside the loss."
        )
    return manifold
