"""The Stiefel manifold of orthonormal frames."""

import dataclasses

import keras
from keras import ops

from riemkit.backend import Tensor
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.manifolds._frames import Frames, resolvable, sweep
from riemkit.numerics._matrix import (
    expm,
    identity,
    matmul,
    skew,
    sym,
    tmatmul,
    transpose,
    without_nan,
)
from riemkit.numerics._norms import clip_length, dot
from riemkit.numerics._orthonormal import polar_factor, qr_factor

_CHOICES = {"metric": ("euclidean", "canonical"), "retraction": ("polar", "qr", "cayley")}


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Stiefel(Frames):
    """`n x p` matrices with orthonormal columns, `n >= p`.

    Metrics and geodesics follow Edelman, Arias and Smith, "The geometry of algorithms with
    orthogonality constraints" (1998). No `n x n` matrix is formed. `log`, `dist` and `ptransp`
    have no closed form, and raise `NotImplementedError`.

    Args:
        metric: `"euclidean"`, `tr(uᵀv)`, or `"canonical"`, `tr(uᵀ(I − xxᵀ/2)v)`.
        retraction: `"polar"` (the fastest), `"qr"` or `"cayley"`.

    Example:
        >>> x = Stiefel().random((8, 3), seed=0)
        >>> bool(Stiefel().check_point_on_manifold(x))
        True
    """

    metric: str = "euclidean"
    retraction: str = "polar"

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"`{name}` must be one of {choices}; got {getattr(self, name)!r}.")

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return u - matmul(x, sym(tmatmul(x, u)))

    def egrad2rgrad(self, x: Tensor, g: Tensor) -> Tensor:
        if self.metric == "euclidean":
            return self.proju(x, g)
        return g - matmul(x, tmatmul(g, x))

    def inner(self, x: Tensor, u: Tensor, v: Tensor, keepdims: bool = False) -> Tensor:
        product = dot(u, v, 2)
        if self.metric == "canonical":
            product = product - dot(tmatmul(x, u), tmatmul(x, v), 2) / 2
        return self._per_point(product, keepdims)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        if self.retraction == "qr":
            return qr_factor(x + u)
        # The Cayley transform keeps whatever rounding `x` has, so it is projected too.
        return polar_factor(_cayley(x, u) if self.retraction == "cayley" else x + u)

    def exp(self, x: Tensor, u: Tensor) -> Tensor:
        turn, across = _split(x, resolvable(u))
        if self.metric == "canonical":
            return polar_factor(sweep(x, turn, across))
        return polar_factor(matmul(sweep(x, 2 * turn, across), expm(-turn)))


def _split(x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    """`u = x turn + across`, with `turn` skew and `across` orthogonal to `x`."""
    along = tmatmul(x, u)
    return skew(along), u - matmul(x, along)


def _cayley(x: Tensor, u: Tensor) -> Tensor:
    """`(I − w/2)⁻¹ (I + w/2) x` for the skew `w` with `w x = u`, by one `p x p` system."""
    # The system adds I to the square of the step, and is singular once rounding swallows I.
    turn, across = _split(x, clip_length(u, constant(epsilon(dtype_of(u)) ** -0.5 / 2, u), 2))
    system = identity(x) - turn / 2 + tmatmul(across, across) / 4
    return transpose(ops.solve(transpose(without_nan(system)), transpose(2 * x + across))) - x
