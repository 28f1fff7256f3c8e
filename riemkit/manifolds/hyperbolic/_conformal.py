"""What the ball and the stereographic model share: a metric that rescales the Euclidean one."""

import abc
import dataclasses

from riemkit.backend import Tensor
from riemkit.manifolds._validation import validated
from riemkit.manifolds.hyperbolic._base import Hyperbolic
from riemkit.numerics._chords import Array, Chords, chords, rounding, squared_lengths
from riemkit.numerics._norms import dot, length


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Conformal(Hyperbolic):
    """A model with the conformal factor `λ = 2 / (1 − c|x|²)`."""

    time_coordinates, _origin_factor = 0, 2

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """`u` itself: every vector is a tangent."""
        return u

    def ehess2rhess(self, x: Tensor, egrad: Tensor, ehess: Tensor, u: Tensor) -> Tensor:
        """`(ehess − (a·u) egrad − (egrad·u) a + (a·egrad) u) / λ²`, where `a = ∇ log λ`."""
        a = 2 * self._c(x) / self._gap(x) * x
        return self.egrad2rgrad(
            x, ehess - dot(a, u) * egrad - dot(egrad, u) * a + dot(a, egrad) * u
        )

    def norm(self, x: Tensor, u: Tensor, keepdims: bool = False) -> Tensor:
        """`λ |u|`, where `λ` is the conformal factor at `x`."""
        return self._per_point(2 / self._gap(x) * length(u), keepdims)

    def to_coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        """`λ u`, where `λ` is the conformal factor at `x`."""
        return 2 / self._gap(x) * u

    def from_coordinates(self, x: Tensor, c: Tensor) -> Tensor:
        """`c / λ`, where `λ` is the conformal factor at `x`."""
        return self._gap(x) / 2 * c

    @validated("pp")
    def ptransp0(self, y: Tensor, v: Tensor) -> Tensor:
        """Parallel transport of `v` from the origin to `y`."""
        return self._gap(y) * v

    @validated("mp", gives_point=True)
    def mobius_matvec(self, m: Tensor, x: Tensor) -> Tensor:
        """m ⊗ x = exp0(m log0(x)), for a matrix of shape `[..., outputs, inputs]`."""
        return self.exp0(self._matvec(m, self.log0(x)))

    def _in_ball(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x, 2 / self._gap(x)

    def _chords(self, x: Array) -> Chords:
        squares = squared_lengths(x)
        gaps = 1 + self.curvature * squares
        # Where it cancels, its terms are at most 1.
        return chords(x, squares, gaps + rounding(x), is_on=gaps > 0, curvature=self.curvature)

    @abc.abstractmethod
    def _gap(self, x: Tensor) -> Tensor:
        """1 − c|x|²."""
