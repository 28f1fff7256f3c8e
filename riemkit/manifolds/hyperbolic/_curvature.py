"""A curvature, which is a number, or a tensor that broadcasts over the batch."""

import dataclasses
import math
import numbers
from typing import Any, Self

import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import as_tensor, constant, dtype_of, require_float
from riemkit.manifolds._manifold import Manifold, Named
from riemkit.manifolds._validation import require_compatible, shape_of
from riemkit.numerics._norms import dot
from riemkit.numerics._pairwise import all_pairs
from riemkit.numerics._scalar import nan_where


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Curved(Manifold):
    """A manifold of vectors that is given its curvature. Formulas call the negated one `c`."""

    curvature: Any = -1.0
    ndims = 1
    _is_negative = True  # Whether the curvature must be.
    _bound_c = None  # On the copy that serves one call: `c`, in the shape of its batch.

    def __post_init__(self) -> None:
        given, bound = self.curvature, 0 if self._is_negative else math.inf
        if isinstance(given, np.ndarray) and not given.ndim:
            given = given.item()
        if isinstance(given, numbers.Real):
            object.__setattr__(self, "curvature", float(given))
            is_valid = -math.inf < self.curvature < bound
        elif isinstance(given, np.ndarray):
            is_valid = np.all(np.isfinite(given) & (given < bound))
        elif ops.is_tensor(given) or native.is_variable(given):
            require_float(dtype_of(given), "`curvature`")
            given = native.read(given)
            if not native.is_cheap_to_read(given):
                return
            is_valid = ops.all((given < bound) & (given > -math.inf))
        else:
            number = "negative number" if self._is_negative else "number"
            raise TypeError(f"`curvature` must be a {number}, tensor or variable; got {given!r}.")
        if not is_valid:
            shown = ops.convert_to_numpy(given) if ops.is_tensor(given) else given
            wanted = "negative and finite" if self._is_negative else "finite"
            raise ValueError(f"`curvature` must be {wanted}; got {shown}.")

    @property
    def has_tensor_parameters(self) -> bool:
        return not isinstance(self.curvature, float)

    def _bind(
        self, tensors: list[Tensor], names: list[str], takes: str
    ) -> tuple[Self, list[Tensor]]:
        if not self.has_tensor_parameters or self._bound_c is not None:
            return super()._bind(tensors, names, takes)
        c = self._broadcast_c(dict(zip(names, tensors, strict=True)), takes)
        bound = self._copy_with(_bound_c=c, _validates=not self.is_builtin)
        if shape_of(c) == (1,):  # One curvature for all adds nothing to the batch.
            return bound, tensors
        zero = ops.zeros_like(c)
        pairs = zip(tensors, takes, strict=True)
        return bound, [tensor + zero if kind in "pt" else tensor for tensor, kind in pairs]

    def _pairwise_directly(self, xs: Tensor, ys: Tensor) -> Tensor:
        if self._bound_c is None:
            return super()._pairwise_directly(xs, ys)
        return self._copy_with(_bound_c=self._bound_c[..., None]).dist(*all_pairs(xs, ys, 1))

    def _broadcast_c(self, arguments: Named, takes: str) -> Tensor:
        """`c` with the axes of a point or table; NaN where training has given it a wrong sign."""
        own_axes = 2 if "t" in takes else 1
        points = [x for x, kind in zip(arguments.values(), takes, strict=True) if kind in "pt"]
        c = -native.read(as_tensor(self.curvature, dtype_of(points[0]), points[0]))
        batch_axes = max(len(x.shape) for x in points) - own_axes
        for _ in range(own_axes):  # It may have been given with those axes already.
            if len(c.shape) > batch_axes and c.shape[-1] == 1:
                c = c[..., 0]
        c = (nan_where(c <= 0, c) if self._is_negative else c)[(..., *[None] * own_axes)]
        shapes = {name: shape_of(x) for name, x in (arguments | {"curvature": c}).items()}
        require_compatible(self, shapes, takes + ("m" if "t" in takes else "n"))
        return c

    # Helpers for formulas

    def _exact_c(self, like: Tensor) -> float | Tensor:
        """`c` as a Python number where it is one, which no dtype has rounded."""
        if not self.has_tensor_parameters:
            return -self.curvature
        return self._broadcast_c({"x": like}, "p") if self._bound_c is None else self._bound_c

    def _c(self, like: Tensor) -> Tensor:
        return (
            self._exact_c(like) if self.has_tensor_parameters else constant(-self.curvature, like)
        )

    def _radius(self, like: Tensor) -> Tensor:
        """1/√c."""
        if self.has_tensor_parameters:
            return 1 / ops.sqrt(self._c(like))
        return constant((-self.curvature) ** -0.5, like)

    def _c_dot(self, u: Tensor, v: Tensor) -> Tensor:
        is_unit = not self.has_tensor_parameters and self.curvature == -1
        return dot(u, v) if is_unit else self._c(u) * dot(u, v)
