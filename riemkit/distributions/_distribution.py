"""What the distributions share: reading and checking their arguments, and drawing noise."""

from typing import Any

import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import dtype_of, first_tensor, is_integer
from riemkit.manifolds import Manifold
from riemkit.manifolds.protocol import convert, is_symbolic, shape_of
from riemkit.numerics._refusal import refuse_where


class Distribution:
    """A batch of distributions of vectors. Each call reads the parameters as they are then."""

    def __repr__(self) -> str:
        return type(self).__name__

    def _convert(self, points: dict[str, Any], **numbers: Any) -> tuple[list[Tensor], str]:
        """The points and then the numbers as tensors, and the type that they were rounded to."""
        if is_symbolic([*points.values(), *numbers.values()]):
            raise TypeError(f"{self!r} takes no symbolic tensor. Use it in the `call` of a layer.")
        kinds = ["n" if first_tensor(value) is None else "v" for value in numbers.values()]
        return convert(self, points | numbers, "p" * len(points) + "".join(kinds))

    def _require_shapes(
        self, manifold: Manifold, points: dict[str, Tensor], **numbers: Tensor
    ) -> None:
        """Raise unless the points have one size, and all axes before the last broadcast."""
        shapes = {name: shape_of(tensor) for name, tensor in (points | numbers).items()}
        for name in points:
            manifold.require_shape(shapes[name], f"`{name}`")
        sizes = {shapes[name][-1] for name in points}
        if len(sizes) > 1 or None in sizes:
            given = " and ".join(f"`{name}` has shape {shapes[name]}" for name in points)
            raise ValueError(f"{self!r}: {given}, but points need one known size on the last axis.")
        batches = {name: shape[:-1] for name, shape in shapes.items()}
        try:
            np.broadcast_shapes(*([1 if n is None else n for n in b] for b in batches.values()))
        except ValueError:
            given = ", ".join(f"{batch} for `{name}`" for name, batch in batches.items())
            raise ValueError(f"{self!r}: the batch shapes must broadcast; got {given}.") from None

    def _on_manifold(self, manifold: Manifold, name: str, x: Tensor, dtype: str) -> Tensor:
        """The points that `x` stands for. One that is far off the manifold is refused."""
        if (is_off := manifold.is_far_off(x, dtype)) is not None:
            x = refuse_where(is_off, x, lambda index: manifold.off_message(name, index))
        return manifold.project_input(x)

    def _in_range(self, name: str, value: Tensor, is_out: Tensor, wanted: str) -> Tensor:
        """`value`, unless an entry `is_out` of the range that is `wanted`."""

        def message(index: tuple[int, ...]) -> str:
            entry = ops.convert_to_numpy(ops.stop_gradient(value))[index]
            return f"{self!r}: `{name}` must be {wanted}; got {entry:g}."

        return refuse_where(is_out, value, message)

    def _noise(self, n: int, loc: Tensor, size: int, seed: Any) -> Tensor:
        """Standard normal numbers, `[n, *batch, size]`. A seed gives the same in each dtype."""
        if not is_integer(n, 0):
            raise ValueError(f"{self!r}: `n` must be a whole number of samples; got {n!r}.")
        noise = native.noise((int(n), *ops.shape(loc)[:-1], size), seed, loc)
        return ops.cast(noise, dtype_of(loc))


def per_point(numbers: Tensor, loc: Tensor) -> Tensor:
    """A number for each point of `loc`, with a last axis of 1, which it may have been given."""
    has_axis = len(numbers.shape) >= len(loc.shape) and tuple(numbers.shape)[-1:] == (1,)
    return numbers if has_axis else numbers[..., None]
