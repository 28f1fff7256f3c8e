"""The base of the layers that are given a manifold, whose curvature may be learned."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
from keras import ops

from riemkit.backend import Tensor, Variable, native
from riemkit.layers._base import GeometricLayer
from riemkit.layers._curvature import LearnedCurvature
from riemkit.manifolds import Manifold
from riemkit.manifolds.protocol import Learned, Shape, as_manifold, from_features, to_features
from riemkit.numerics._batches import masked
from riemkit.variable import ManifoldInitializer
from riemkit.variable._initializer import Projected

ManifoldArgument: TypeAlias = Manifold | LearnedCurvature | dict[str, Any]

_POINT_AXES = {0: [], 1: ["coordinates"], 2: ["rows", "columns"]}


class ManifoldLayer(GeometricLayer):
    """A layer that is given a manifold.

    Attributes:
        manifold: The manifold, with the present curvature if that is learned.
    """

    def __init__(self, manifold: ManifoldArgument, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if isinstance(manifold, dict) and "class_name" in manifold:
            manifold = keras.saving.deserialize_keras_object(manifold)
        if isinstance(manifold, LearnedCurvature):
            manifold = manifold.manifold
        self.manifold = as_manifold(manifold, constant=False)
        # In a list, Keras tracks it and PyTorch makes it no submodule: `torch.func.functional_call`
        # does not give a module its parameters back if several others hold it.
        self._curvatures = [manifold.source] if isinstance(manifold, Learned) else []
        if self.manifold.has_tensor_parameters and self.learned_curvature is None:
            raise ValueError(
                f"{type(self).__name__} could neither train nor save the curvature of "
                f"{self.manifold!r}. Give it a LearnedCurvature, or call the manifold's methods "
                "in a layer that owns the curvature."
            )

    @property
    def learned_curvature(self) -> LearnedCurvature | None:
        """The `LearnedCurvature` that the layer was given, or None."""
        return self._curvatures[0] if self._curvatures else None

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | (
            {} if self.learned_curvature is None else {"manifold": self.learned_curvature}
        )

    @property
    def _needs_32_bits(self) -> bool:  # type: ignore[override]
        return self.manifold.needs_32_bits

    def _expect_points(self, input_shape: Any, leading: Sequence[str] = ("batch",)) -> Shape:
        """`_expect` for an input that holds points, after at least the axes named `leading`."""
        manifold, ndims = self.manifold, self.manifold.ndims
        pair = ["2"] * manifold.is_complex
        point = _POINT_AXES.get(ndims - len(pair), ["*point"])
        wanted = f"({', '.join([*leading, '...', *point, *pair])})"
        wanted += ", the real pairs of `numerics.as_real`" * manifold.is_complex
        shape = self._expect(input_shape, wanted, rank=len(leading) + ndims, known=ndims)
        if not manifold.check_shape(shape):
            self._refuse(shape, f"{wanted}, and {manifold!r} needs {manifold.shape_requirement}")
        return shape

    def _points(self, inputs: Tensor, mask: Tensor | None) -> Tensor:
        """The input on the manifold. A point that `mask` keeps must have a projection."""
        x = self._refuse_outside(self.manifold, self._floats(inputs), mask)
        return self.manifold.unchecked().project_input(x)

    def _kept_points(self, inputs: Tensor, mask: Tensor | None) -> Tensor:
        """`_points`, and finite where `mask`, a `full_mask`, leaves a point out."""
        x = self._floats(inputs)
        return self._points(x if mask is None else masked(x, mask, ops.zeros_like(x)), None)

    # Weights that are points. A learned curvature would move the manifold from under them, so
    # they are then plain weights, which hold the points' features at the origin.

    def _add_own_points(
        self, *, shape: Shape, initializer: Callable[..., Tensor] | None, **options: Any
    ) -> Variable:
        """`_add_points` on the layer's manifold. `_read_points` gives the weight's points."""
        if self.learned_curvature is None:
            return self._add_points(self.manifold, shape=shape, initializer=initializer, **options)
        start = self.learned_curvature.start
        points = Projected(start, initializer or ManifoldInitializer(start))
        with native.outside_trace():
            return self.add_weight(
                shape=(*shape[:-1], start.dim(shape[-1:])),
                initializer=lambda _, dtype: to_features(start, points(shape, dtype)),
                **options,
            )

    def _read_points(self, weight: Variable) -> Tensor:
        stored = self._floats(weight)
        return stored if self.learned_curvature is None else from_features(self.manifold, stored)

    def _as_stored(self, points: Tensor) -> Tensor:
        """The inverse of `_read_points`."""
        return points if self.learned_curvature is None else to_features(self.manifold, points)
