"""Classification by the distances to learned points."""

from typing import Any

import keras
from keras import ops

from riemkit.backend import Tensor
from riemkit.backend.dtypes import constant
from riemkit.layers._arguments import checked_positive, checked_size
from riemkit.layers._base import InputShape
from riemkit.layers._manifold_layer import ManifoldArgument, ManifoldLayer
from riemkit.layers._masks import full_mask, point_mask
from riemkit.manifolds import Product
from riemkit.manifolds.protocol import Shape, require_mean


@keras.saving.register_keras_serializable(package="riemkit")
class ManifoldPrototypes(ManifoldLayer):
    """The logits `−dist(x, p) / temperature`, with one learned point `p` for each class.

    See Snell, Swersky and Zemel, "Prototypical networks for few-shot learning" (2017), and Khrulkov
    et al., "Hyperbolic image embeddings" (2020).

    Args:
        classes: The number of logits.
        manifold: A geometry that has distances. Inputs are projected on it, but one outside an open
            set, such as the ball, is refused. Where a point is one number, the last axis is one
            point of a product of such.
        temperature: Go below 1 where distances are bounded, as on a sphere.
        squared: Whether to square the distances, as Snell et al. do.
        prototypes_initializer: Its values are projected. By default, `manifold.random`.

    Examples:
        >>> from riemkit.manifolds import SPDLogEuclidean
        >>> tuple(ManifoldPrototypes(5, SPDLogEuclidean())(ops.eye(3)[None]).shape)
        (1, 5)
    """

    def __init__(
        self,
        classes: int,
        manifold: ManifoldArgument,
        *,
        temperature: float = 1.0,
        squared: bool = False,
        prototypes_initializer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(manifold, **kwargs)
        if not self.manifold.implements("dist"):
            require_mean(self.manifold, type(self).__name__)
        self.classes = checked_size("classes", classes)
        self.temperature = checked_positive("temperature", temperature)
        self.squared = bool(squared)
        self.prototypes_initializer = keras.initializers.get(prototypes_initializer)
        self._point_axes = max(self.manifold.ndims, 1)

    def build(self, input_shape: InputShape) -> None:
        """Add `prototypes`, of the shape `[classes, *point]`."""
        if self.manifold.ndims:
            shape = self._expect_points(input_shape)
        else:
            shape = self._expect(input_shape, "(batch, ..., coordinates)", rank=2, known=1)
        self.prototypes = self._add_own_points(
            name="prototypes",
            shape=(self.classes, *shape[-self._point_axes :]),
            initializer=self.prototypes_initializer,
        )

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        """The logits of points, `[..., *point]`."""
        prototypes = self._read_points(self.prototypes)
        point = tuple(prototypes.shape)[1:]
        x = self._kept_points(inputs, full_mask(mask, inputs, self._point_axes))
        space = self.manifold if self.manifold.ndims else Product((self.manifold, point))
        table = space.pairwise_dist(ops.reshape(x, (-1, *point)), prototypes)
        logits = (ops.square(table) if self.squared else table) / constant(-self.temperature, x)
        return ops.reshape(logits, (*ops.shape(x)[: -self._point_axes], self.classes))

    def compute_output_shape(self, input_shape: InputShape) -> Shape:
        """`[..., classes]`."""
        return (*input_shape[: -self._point_axes], self.classes)

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor | None:
        """The mask, with one boolean for each point."""
        return point_mask(mask, len(inputs.shape) - self._point_axes)
