"""Keras's dense, convolutional and recurrent layers, with a kernel that stays orthonormal."""

import math
from typing import Any, NoReturn

import keras
from keras import ops

from riemkit.backend import Tensor, Variable
from riemkit.backend.dtypes import dtype_of
from riemkit.layers._base import GeometricLayer, InputShape
from riemkit.manifolds import Manifold, Reshaped, Stiefel
from riemkit.manifolds.protocol import Shape


class Orthogonal(GeometricLayer):
    """A mixin that makes one weight of a Keras layer orthonormal. List it before that layer."""

    _weight = "kernel"
    _option_prefix = "kernel"  # Of that weight's `*_initializer` and `*_constraint`.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for name in (f"{self._option_prefix}_constraint", *_REFUSED):
            if kwargs.get(name) is not None:
                raise ValueError(
                    f"{type(self).__name__} refuses `{name}`, as its {self._weight} would not stay "
                    "orthonormal."
                )
        kwargs.setdefault(f"{self._option_prefix}_initializer", None)
        super().__init__(*args, **kwargs)
        self.input_spec = None  # Until `build`, whose errors say more.

    def add_weight(self, *args: Any, **options: Any) -> Variable:
        """As in Keras, but the orthonormal kernel is put on its manifold."""
        if options.get("name") != self._weight:
            return super().add_weight(*args, **options)
        return self._add_points(_orthonormal(tuple(options["shape"])), **options)

    def enable_lora(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refused: with a low-rank term the kernel would not be orthonormal."""
        raise ValueError(f"{type(self).__name__} refuses LoRA, which is not orthonormal.")


_REFUSED = ("lora_rank", "lora_alpha", "quantization_config")


def _orthonormal(shape: tuple[int, ...]) -> Manifold:
    """Orthonormal columns for the matrix `[-1, shape[-1]]`, or rows if it is wide."""
    is_wide = math.prod(shape[:-1]) < shape[-1]
    return Reshaped(Stiefel(), shape, transpose=is_wide) if is_wide or shape[2:] else Stiefel()


@keras.saving.register_keras_serializable(package="riemkit")
class OrthogonalDense(Orthogonal, keras.layers.Dense):
    """A `keras.layers.Dense` whose kernel has orthonormal columns, or rows if it is wide.

    See Huang et al., "Orthogonal weight normalization" (2018), for the constraint. The kernel
    starts uniformly at random, or at the projection of `kernel_initializer`.

    Args:
        units: The size of the output's last axis.
        activation: A Keras activation, or its name.
        use_bias: Whether to add a bias, which is a plain weight.
        **kwargs: The other arguments of `keras.layers.Dense`. `kernel_constraint`, LoRA and
            quantization are refused.

    Examples:
        >>> wide = OrthogonalDense(8, use_bias=False)  # It keeps lengths.
        >>> round(float(ops.norm(wide(ops.array([[3.0, 4.0]])))), 4)
        5.0
    """

    def __init__(self, units: int, activation: Any = None, use_bias: bool = True, **kwargs: Any):
        super().__init__(units, activation, use_bias, **kwargs)

    def build(self, input_shape: InputShape) -> None:
        """Add `kernel`, `[features, units]`, and `bias` if `use_bias`."""
        super().build(self._expect(input_shape, "(batch, ..., features)", rank=2, known=1))


@keras.saving.register_keras_serializable(package="riemkit")
class OrthogonalConv2D(Orthogonal, keras.layers.Conv2D):
    """A `keras.layers.Conv2D` whose filters, each flattened to a vector, are orthonormal.

    If there are more filters than entries in one, it is the transpose that has orthonormal
    columns. See Ozay and Okatani, "Optimization on submanifolds of convolution kernels in CNNs"
    (2016). Where windows overlap, the convolution as a whole is not an orthogonal map.

    Args:
        filters: The number of output channels.
        kernel_size: The height and width of the window, or one integer for both.
        strides: The steps of the window, likewise.
        padding: `"valid"` or `"same"`.
        data_format: `"channels_last"` or `"channels_first"`; Keras's setting by default.
        dilation_rate: The spacing of the window's entries.
        groups: The number of groups of channels that are convolved apart. The filters of all
            groups are orthonormal together.
        activation: A Keras activation, or its name.
        use_bias: Whether to add a bias, which is a plain weight.
        **kwargs: The other arguments of `keras.layers.Conv2D`. `kernel_constraint` and LoRA are
            refused.

    Examples:
        >>> tuple(OrthogonalConv2D(4, 3, padding="same")(ops.ones((1, 8, 8, 2))).shape)
        (1, 8, 8, 4)
    """

    def __init__(
        self,
        filters: int,
        kernel_size: Any,
        strides: Any = (1, 1),
        padding: str = "valid",
        data_format: str | None = None,
        dilation_rate: Any = (1, 1),
        groups: int = 1,
        activation: Any = None,
        use_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        window = (kernel_size, strides, padding, data_format, dilation_rate)
        super().__init__(filters, *window, groups, activation, use_bias, **kwargs)
        self.supports_masking = False

    def build(self, input_shape: InputShape) -> None:
        """Add `kernel`, `[*kernel_size, channels / groups, filters]`, and `bias` if `use_bias`."""
        is_last = self.data_format == "channels_last"
        axes = "height, width, channels" if is_last else "channels, height, width"
        if len(input_shape) != 4 or not input_shape[-1 if is_last else 1]:
            self._refuse(tuple(input_shape), f"(batch, {axes}), with a known number of channels")
        super().build(input_shape)

    def convolution_op(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        """As in Keras, also for a kernel that PyTorch's `half()` has rounded."""
        return super().convolution_op(inputs, self._floats(kernel))


@keras.saving.register_keras_serializable(package="riemkit")
class OrthogonalRNNCell(Orthogonal, keras.layers.SimpleRNNCell):
    """A cell for `keras.layers.RNN` whose recurrent kernel is orthogonal, so that memory lasts.

    With `z = x kernel + h recurrent_kernel`, the new state is `sign(z) relu(|z| + bias)`. See
    Helfrich, Willmott and Ye, "Orthogonal recurrent neural networks with scaled Cayley transform"
    (2018). The recurrent kernel starts uniformly at random, or at the projection of
    `recurrent_initializer`.

    Args:
        units: The size of the state.
        activation: `"modrelu"`, the function above, or any Keras activation, which is applied to
            `z + bias`.
        use_bias: Whether there is a bias. Without one, `"modrelu"` leaves `z` as it is.
        **kwargs: The other arguments of `keras.layers.SimpleRNNCell`. `recurrent_constraint` is
            refused.

    Examples:
        >>> tuple(keras.layers.RNN(OrthogonalRNNCell(16))(ops.ones((2, 5, 1))).shape)
        (2, 16)
    """

    _weight, _option_prefix = "recurrent_kernel", "recurrent"

    def __init__(
        self, units: int, activation: Any = "modrelu", use_bias: bool = True, **kwargs: Any
    ) -> None:
        is_modrelu = activation == "modrelu"
        super().__init__(units, None if is_modrelu else activation, use_bias, **kwargs)
        self._is_modrelu = is_modrelu
        self.autocast = False  # A stack of cells under mixed precision wants 16-bit states back.

    def build(self, input_shape: InputShape) -> None:
        """Add the plain `kernel`, the orthogonal `recurrent_kernel`, and `bias` if `use_bias`."""
        wanted = "(batch, features) at each step"
        if len(input_shape) != 2:
            self._refuse(tuple(input_shape), wanted)
        super().build(self._expect(input_shape, wanted, rank=2, known=1))

    def call(self, sequence: Tensor, states: Any, training: bool = False) -> tuple[Tensor, Any]:
        """The output and the new state, which are equal, for one step, `[batch, features]`."""
        is_nested = isinstance(states, list | tuple)
        before = states[0] if is_nested else states
        x, state = self._floats(sequence), self._floats(before)
        masks = self.get_dropout_mask(x), self.get_recurrent_dropout_mask(state)
        if training:
            pairs = zip((x, state), masks, strict=True)
            x, state = (z if mask is None else z * self._floats(mask) for z, mask in pairs)
        z = ops.matmul(x, self.kernel) + ops.matmul(state, self.recurrent_kernel)
        state = self._activated(z)
        if dtype_of(before) in ("float16", "bfloat16"):
            state = ops.cast(state, dtype_of(before))
        return state, [state] if is_nested else state

    def compute_output_shape(
        self, sequence_shape: InputShape, states_shape: Any = None
    ) -> tuple[Shape, list[Shape]]:
        """`[batch, units]`, for the output and for the state."""
        shape = (sequence_shape[0], self.units)
        return shape, [shape]

    def get_config(self) -> dict[str, Any]:
        """The arguments that rebuild this cell."""
        return super().get_config() | ({"activation": "modrelu"} if self._is_modrelu else {})

    def _activated(self, z: Tensor) -> Tensor:
        if not self.use_bias:
            return self.activation(z)
        if not self._is_modrelu:
            return self.activation(z + self.bias)
        # In this form the slope at z = 0 is 1 while the bias is 0, as it is on either side.
        return ops.where(ops.abs(z) + self.bias < 0, ops.zeros_like(z), z + ops.sign(z) * self.bias)
