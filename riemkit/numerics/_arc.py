"""Great-circle arcs: an angle given by its cosine and a vector whose length is its sine."""

from typing import NamedTuple

from riemkit.backend import Tensor, ops
from riemkit.numerics._norms import dot, length, normalize
from riemkit.numerics._scalar import atanc_sqrt, nonzero


class Arc(NamedTuple):
    """The arc from a unit vector `x` to `cos * x + across`, with `across` orthogonal to `x`."""

    across: Tensor
    cos: Tensor

    def angle(self) -> Tensor:
        """The length of the arc, in [0, π]."""
        return ops.arctan2(length(self.across), self.cos)

    def angle2(self) -> Tensor:
        """The square of the angle, which is smooth at 0."""
        u = self._short_log()
        return ops.where(self._is_short(), dot(u, u), ops.square(self.angle()))

    def log(self, *, default: Tensor) -> Tensor:
        """The tangent at `x` that spans the arc. For half a turn it points along `default`."""
        long = self.angle() * normalize(self.across, default=default)
        return ops.where(self._is_short(), self._short_log(), long)

    def _is_short(self) -> Tensor:
        return self.cos > 0.5

    def _short_log(self) -> Tensor:
        tangent = self.across / nonzero(self.cos, ~self._is_short())
        return atanc_sqrt(dot(tangent, tangent)) * tangent
