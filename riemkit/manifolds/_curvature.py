"""A negative curvature, which is a number, or a tensor that broadcasts over the batch."""

import copy
import dataclasses
import numbers
from typing import Any, Self

import numpy as np
from keras import ops

from riemkit.backend import Tensor, native
from riemkit.backend.dtypes import as_tensor, constant, dtype_of, require_float
from riemkit.manifolds._boundary import require_compatible, shape_of
from riemkit.manifolds._manifold import Manifold, Named
from riemkit.numerics._norms import dot
from riemkit.numerics._scalar import nan_where


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Curved(Manifold):
    """A manifold of vectors that is given its curvature. Formulas call the negated one `c`."""

    curvature: Any = -1.0
    ndims = 1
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

    # A manifold with a tensor is no value

    def get_config(self) -> dict[str, Any]:
        """The curvature, which must be a number: a tensor cannot be saved."""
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

    # Helpers for formulas

    def _exact_c(self, like: Tensor) -> float | Tensor:
        """`c` as a Python number where it is one, which no dtype has rounded."""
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
