"""Convolution of images whose pixels are points of hyperbolic space."""

from typing import Any

import keras
from keras import ops

from riemkit.backend import Tensor, native
from riemkit.layers._arguments import checked_pair, checked_size
from riemkit.layers._base import InputShape
from riemkit.layers._manifold_layer import ManifoldArgument
from riemkit.layers.hyperbolic._dense import HyperbolicDense
from riemkit.manifolds.protocol import Shape

_WANTED = "(batch, rows, columns, coordinates)"


@keras.saving.register_keras_serializable(package="riemkit")
class HyperbolicConv2D(HyperbolicDense):
    """Join the points of each window into one, and apply a `HyperbolicDense` to it.

    This is the convolution of Shimizu, Mukuta and Harada, "Hyperbolic neural networks++" (2021),
    with the dense layer of Ganea et al. in place of theirs. Points are joined by concatenating
    their features at the origin; the paper's constant factor for that is left to the kernel. So
    the layer is `y = exp0(conv(log0(x), kernel)) ⊕ bias`, and then `exp0(activation(log0(y)))`.

    A pixel's point is on the last axis, whatever Keras's `image_data_format`.

    Args:
        filters: The dimensions of the output's space.
        kernel_size: The window's rows and columns, or one number for both.
        manifold: A `Poincare`, `Hyperboloid` or `Stereographic`, or a `LearnedCurvature`.
        activation: A Keras activation, or its name.
        strides: As in `keras.layers.Conv2D`.
        padding: `"valid"`, or `"same"`, which pads with the origin.
        dilation_rate: As in `keras.layers.Conv2D`.
        use_bias: Whether to add the bias.
        kernel_initializer: As in `keras.layers.Conv2D`.
        bias_initializer: Its values are projected on the manifold.
        kernel_regularizer: As in `keras.layers.Conv2D`.
        kernel_constraint: As in `keras.layers.Conv2D`.

    Examples:
        >>> from riemkit.manifolds import Poincare
        >>> tuple(HyperbolicConv2D(8, 3, Poincare(), strides=2)(ops.zeros((4, 9, 9, 2))).shape)
        (4, 4, 4, 8)
    """

    def __init__(
        self,
        filters: int,
        kernel_size: int | tuple[int, int],
        manifold: ManifoldArgument,
        activation: Any = None,
        *,
        strides: int | tuple[int, int] = 1,
        padding: str = "valid",
        dilation_rate: int | tuple[int, int] = 1,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        kernel_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            checked_size("filters", filters),
            manifold,
            activation,
            use_bias=use_bias,
            kernel_initializer=kernel_initializer,
            bias_initializer=bias_initializer,
            kernel_regularizer=kernel_regularizer,
            kernel_constraint=kernel_constraint,
            **kwargs,
        )
        self.filters, self.supports_masking = self.units, False
        self.kernel_size = checked_pair("kernel_size", kernel_size)
        self.strides = checked_pair("strides", strides)
        self.dilation_rate = checked_pair("dilation_rate", dilation_rate)
        self.padding = str(padding).lower()
        if self.padding not in ("valid", "same"):
            raise ValueError(f"`padding` must be 'valid' or 'same'; got {padding!r}.")
        if max(self.strides) > 1 and max(self.dilation_rate) > 1:
            raise ValueError("`strides` and `dilation_rate` cannot both be above 1, as in Keras.")

    def compute_output_shape(self, input_shape: InputShape) -> Shape:
        """`[batch, rows, columns, filters]`, with `filters + 1` on the hyperboloid."""
        if len(input_shape) != 4:
            self._refuse(tuple(input_shape), _WANTED)
        sizes = []
        for axis, size in enumerate(input_shape[1:3]):
            lost = self.dilation_rate[axis] * (self.kernel_size[axis] - 1)
            if size is not None and self.padding == "valid" and (size := size - lost) < 1:
                self._refuse(tuple(input_shape), f"{_WANTED}, no smaller than its window")
            sizes.append(size and -(-size // self.strides[axis]))
        return super().compute_output_shape((input_shape[0], *sizes, input_shape[3]))

    def _kernel_shape(self, input_shape: InputShape) -> Shape:
        self.compute_output_shape(input_shape)
        shape = (*self.kernel_size, *super()._kernel_shape(input_shape))
        self.input_spec = keras.InputSpec(ndim=4, axes=self.input_spec.axes)
        return shape

    def _linear(self, features: Tensor) -> Tensor:
        self.compute_output_shape(features.shape)  # A later image may be too small.
        return native.unnarrowed(ops.conv)(
            features,
            self._floats(self.kernel),
            strides=self.strides,
            padding=self.padding,
            data_format="channels_last",
            dilation_rate=self.dilation_rate,
        )
