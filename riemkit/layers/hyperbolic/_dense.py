"""The dense layers of Ganea, Bécigneul and Hofmann, "Hyperbolic neural networks" (2018)."""

from typing import Any

import keras
from keras import ops

from riemkit.backend import Tensor
from riemkit.layers._arguments import checked_size
from riemkit.layers._base import InputShape
from riemkit.layers._manifold_layer import ManifoldArgument
from riemkit.layers.hyperbolic._base import HyperbolicLayer
from riemkit.manifolds.protocol import Shape
from riemkit.numerics._matrix import matmul, transpose


@keras.saving.register_keras_serializable(package="riemkit")
class HyperbolicDense(HyperbolicLayer):
    """`y = (kernelᵀ ⊗ x) ⊕ bias`, and then `exp0(activation(log0(y)))`.

    See Ganea, Bécigneul and Hofmann, "Hyperbolic neural networks" (2018). The kernel is a
    plain weight, and the bias a point that starts at the origin.

    Args:
        units: The dimensions of the output's space.
        manifold: A `Poincare`, `Hyperboloid` or `Stereographic`, or a `LearnedCurvature`.
        activation: A Keras activation, or its name.
        use_bias: Whether to add the bias.
        kernel_initializer: As in `keras.layers.Dense`.
        bias_initializer: Its values are projected on the manifold.
        kernel_regularizer: As in `keras.layers.Dense`.
        kernel_constraint: As in `keras.layers.Dense`.

    Examples:
        >>> from riemkit.manifolds import Poincare
        >>> tuple(HyperbolicDense(3, Poincare(), "relu")(ops.zeros((4, 8))).shape)
        (4, 3)
    """

    def __init__(
        self,
        units: int,
        manifold: ManifoldArgument,
        activation: Any = None,
        *,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        kernel_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(manifold, **kwargs)
        self.units = checked_size("units", units)
        self.activation = keras.activations.get(activation)
        self.use_bias = bool(use_bias)
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.bias_initializer = keras.initializers.get(bias_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.kernel_constraint = keras.constraints.get(kernel_constraint)

    def build(self, input_shape: InputShape) -> None:
        """Add `kernel`, `[d, units]` for a space of `d` dimensions, and `bias` if `use_bias`."""
        self.kernel = self.add_weight(
            name="kernel",
            shape=self._kernel_shape(input_shape),
            initializer=self.kernel_initializer,
            regularizer=self.kernel_regularizer,
            constraint=self.kernel_constraint,
        )
        self.bias = None
        if self.use_bias:
            self.bias = self._add_own_points(
                name="bias",
                shape=(self.units + self.manifold.time_coordinates,),
                initializer=self.bias_initializer,
            )

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        """The images of points. One outside the ball is refused, unless it is masked."""
        y = self._affine(self._log0(self._points(inputs, mask)))
        if self.activation is keras.activations.linear:
            return y
        return self._exp0(self.activation(self._log0(y)))

    def compute_output_shape(self, input_shape: InputShape) -> Shape:
        """`[..., units]` in the ball, and `[..., units + 1]` on the hyperboloid."""
        return (*input_shape[:-1], self.units + self.manifold.time_coordinates)

    def get_config(self) -> dict[str, Any]:
        """The arguments that rebuild this layer."""
        return super().get_config() | {"activation": keras.activations.serialize(self.activation)}

    def _kernel_shape(self, input_shape: InputShape) -> Shape:
        return self._dimensions(input_shape), self.units

    def _linear(self, features: Tensor) -> Tensor:
        return matmul(features, self._floats(self.kernel))

    def _affine(self, features: Tensor) -> Tensor:
        """`(kernelᵀ ⊗ x) ⊕ bias`, from the features `log0(x)`."""
        y = self._exp0(self._linear(features))
        return self.manifold.mobius_add(y, self._read_points(self.bias)) if self.use_bias else y


@keras.saving.register_keras_serializable(package="riemkit")
class HyperbolicMLR(HyperbolicLayer):
    """Multinomial logistic regression: a logit is `|a|` times the signed distance to a hyperplane.

    See Ganea, Bécigneul and Hofmann, "Hyperbolic neural networks" (2018). The plane of
    class `k` passes through the point `offsets[k]`, which starts at the origin. Its normal `a` is
    `kernel[:, k]`, a plain weight, transported there from the origin.

    Args:
        classes: The number of logits.
        manifold: A `Poincare`, `Hyperboloid` or `Stereographic`, or a `LearnedCurvature`.
        kernel_initializer: As in `keras.layers.Dense`.
        offsets_initializer: Its values are projected on the manifold.
        kernel_regularizer: As in `keras.layers.Dense`.

    Examples:
        >>> from riemkit.manifolds import Poincare
        >>> tuple(HyperbolicMLR(10, Poincare())(ops.zeros((4, 2))).shape)
        (4, 10)
    """

    def __init__(
        self,
        classes: int,
        manifold: ManifoldArgument,
        *,
        kernel_initializer: Any = "glorot_uniform",
        offsets_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(manifold, **kwargs)
        self.classes = checked_size("classes", classes)
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.offsets_initializer = keras.initializers.get(offsets_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)

    def build(self, input_shape: InputShape) -> None:
        """Add `kernel`, `[d, classes]` for a space of `d` dimensions, and the points `offsets`."""
        self.kernel = self.add_weight(
            name="kernel",
            shape=(self._dimensions(input_shape), self.classes),
            initializer=self.kernel_initializer,
            regularizer=self.kernel_regularizer,
        )
        self.offsets = self._add_own_points(
            name="offsets",
            shape=(self.classes, input_shape[-1]),
            initializer=self.offsets_initializer,
        )

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        """The logits of points. One outside the ball is refused, unless it is masked."""
        x = self._points(inputs, mask)
        offsets, kernel = self._read_points(self.offsets), self._floats(self.kernel)
        rows = ops.reshape(x, (-1, x.shape[-1]))
        logits = self.manifold.hyperplane_logits(rows, offsets, transpose(kernel))
        return ops.reshape(logits, (*ops.shape(x)[:-1], self.classes))

    def compute_output_shape(self, input_shape: InputShape) -> Shape:
        """`[..., classes]`."""
        return (*input_shape[:-1], self.classes)
