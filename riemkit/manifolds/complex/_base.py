"""What the complex geometries share: a last axis for the real and the imaginary part."""

from typing import Any

from riemkit.manifolds._manifold import Manifold
from riemkit.manifolds._validation import as_static_shape


class Complex(Manifold):
    """A manifold of complex points, whose formulas see real pairs. `ndims` counts their axis."""

    is_complex = True

    def check_shape(self, shape_or_tensor: Any) -> bool:
        """Whether the shape holds points, and ends in 2. A complex array needs no such axis."""
        shape = as_static_shape(shape_or_tensor)
        return super().check_shape(shape) and shape[-1] in (2, None)

    @property
    def shape_requirement(self) -> str:
        return f"at least {self.ndims} axes, of which the last has the size 2"
