"""Batch normalisation of points on a manifold."""

import functools
from typing import Any

import keras
from keras import ops

from riemkit.backend import Tensor, native
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.backend.keras_internals import assign_unchecked
from riemkit.layers._arguments import checked_axis, checked_fraction, checked_positive
from riemkit.layers._base import InputShape
from riemkit.layers._manifold_layer import ManifoldArgument, ManifoldLayer
from riemkit.layers._masks import full_mask
from riemkit.manifolds import SPDAffineInvariant
from riemkit.manifolds.protocol import Shape, batch_axis, masked_mean, require_mean, shape_of
from riemkit.numerics._batches import expand_like, masked, ones_for, weighted_sum
from riemkit.numerics._norms import every, length


@keras.saving.register_keras_serializable(package="riemkit")
class ManifoldBatchNorm(ManifoldLayer):
    """Move a batch so that its Fréchet mean `m` comes to lie at a learned centre `c`.

    The output is `exp(c, s · ptransp(m, c, log(m, x)))`, as in Lou et al., "Differentiating through
    the Fréchet mean" (2020). `transp` stands in for a `ptransp` that is missing, or costly as on
    the Stiefel manifolds and `SPDBuresWasserstein`, and then on all factors of a product.
    Outside training, running statistics stand in for the batch's. Masked points do not count. On
    several devices, the statistics are those of the whole batch.

    Args:
        manifold: A geometry that has `exp` and `log`. Inputs are projected on it, but one outside
            an open set, such as the ball, is refused.
        axis: An axis of channels, each with statistics of its own. By default all points share
            them, except that where a point is one number, the last axis holds channels.
        momentum: The running statistics start as the first batch's. Each later step moves them
            `1 − momentum` of the way to its batch's. At 1 they never change.
        center: Whether to learn `c`, the weight `beta`. It starts, or else stays, at the origin.
        scale: Whether to normalise the spread too. Then `s = gamma / √(v + epsilon)`, where `v` is
            the mean squared distance from `m`. Otherwise `s = 1`.
        epsilon: What is added to `v`.

    Examples:
        >>> from riemkit.manifolds import Poincare
        >>> centred = ManifoldBatchNorm(Poincare())(ops.array([[0.0], [0.8]]), training=True)
        >>> [round(float(x), 4) for x in centred[:, 0]]
        [-0.5, 0.5]
    """

    def __init__(
        self,
        manifold: ManifoldArgument,
        *,
        axis: int | None = None,
        momentum: float = 0.9,
        center: bool = True,
        scale: bool = False,
        epsilon: float = 1e-5,
        **kwargs: Any,
    ) -> None:
        super().__init__(manifold, **kwargs)
        require_mean(self.manifold, type(self).__name__)
        self.axis = None if axis is None else checked_axis(axis)
        self.momentum = checked_fraction("momentum", momentum)
        self.center, self.scale = bool(center), bool(scale)
        self.epsilon = checked_positive("epsilon", epsilon)

    def build(self, input_shape: InputShape) -> None:
        """Add `beta` if `center`, `moving_mean`, and `gamma` and `moving_variance` if `scale`."""
        shape = self._expect_points(input_shape)
        axis_index = self._channel_axis(shape)
        channels = () if axis_index is None else (shape[axis_index],)
        if axis_index is not None:
            self.input_spec = keras.InputSpec(
                ndim=len(shape), axes=self.input_spec.axes | {axis_index: shape[axis_index]}
            )
        points = (*channels, *shape[len(shape) - self.manifold.ndims :])
        add_points = functools.partial(
            self._add_own_points, shape=points, initializer=self._at_origin
        )
        add_numbers = functools.partial(self.add_weight, shape=channels, initializer="ones")
        if self.center:
            self.beta = add_points(name="beta")
        self.moving_mean = add_points(name="moving_mean", trainable=False)
        if self.scale:
            self.gamma = add_numbers(name="gamma")
            self.moving_variance = add_numbers(name="moving_variance", trainable=False)

    def call(self, inputs: Tensor, training: bool | None = None, mask: Tensor = None) -> Tensor:
        """Points of the input's shape. In training it also moves the running statistics."""
        manifold, axis_index = self.manifold, self._channel_axis(shape_of(inputs))
        mask = full_mask(mask, inputs, manifold.ndims)
        x, last = self._kept_points(inputs, mask), len(inputs.shape) - manifold.ndims - 1
        if axis_index is not None:  # The channels go last, where they broadcast with the weights.
            x, mask = (None if z is None else ops.moveaxis(z, axis_index, last) for z in (x, mask))
        if training and self.trainable:
            mean, variance = self._batch_statistics(x, mask)
        else:
            mean = self._read_points(self.moving_mean)
            variance = self._floats(self.moving_variance) if self.scale else None
        x = masked(x, mask, mean)
        factor = None
        if self.scale:
            spread = ops.sqrt(variance + constant(self.epsilon, x))
            factor = expand_like(self._floats(self.gamma) / spread, mean)
        centre = self._read_points(self.beta) if self.center else manifold.origin_like(mean)
        outputs = manifold.unchecked().recenter(x, mean, centre, factor)
        return outputs if axis_index is None else ops.moveaxis(outputs, last, axis_index)

    def compute_output_shape(self, input_shape: InputShape) -> Shape:
        """The input's shape."""
        return tuple(input_shape)

    def _at_origin(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        """An initializer that puts every point at the manifold's origin."""
        return self.manifold.origin_like(ops.zeros(shape, dtype))

    def _batch_statistics(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the batch's mean and variance, and move the running ones towards them."""
        manifold, shape = self.manifold, tuple(self._read_points(self.moving_mean).shape)
        x = native.replicas.all_gather(ops.reshape(x, (-1, *shape)))
        weights = ones_for(x, manifold.ndims)
        if mask is not None:
            mask = ops.reshape(mask, (-1, *shape[: len(shape) - manifold.ndims]))
            weights = native.replicas.all_gather(ops.cast(mask, dtype_of(x)))
            mask = weights > 0
        mean, count = masked_mean(manifold, x, mask), ops.sum(weights, axis=0)
        self._update_moving_mean(ops.stop_gradient(mean), count > 0)
        if not self.scale:
            return mean, None
        x = masked(x, mask, mean)
        old = self._floats(self.moving_variance)
        variance = weighted_sum(weights, manifold.unchecked().dist2(mean, x)) / ops.maximum(
            count, 1
        )
        variance = ops.where(count > 1, variance, old)  # A lone point's spread is only rounding.
        new = old + constant(1 - self.momentum, old) * (ops.stop_gradient(variance) - old)
        if self.momentum < 1:
            new = ops.where(ops.equal(old, 1), ops.stop_gradient(variance), new)
        self.moving_variance.assign(ops.where(ops.isfinite(new), new, old))
        return mean, variance

    def _update_moving_mean(self, mean: Tensor, has_points: Tensor) -> None:
        if self.momentum == 1:
            return
        manifold, old = self.manifold.unchecked(), self._read_points(self.moving_mean)

        def finite_or(fallback: Tensor, x: Tensor) -> Tensor:
            return ops.where(every(ops.isfinite(x), manifold.ndims), x, fallback)

        new = manifold.exp(old, constant(1 - self.momentum, old) * manifold.log(old, mean))
        # A mean that `log` cannot reach, as on the Stiefel manifold, is taken over whole.
        new = finite_or(old, ops.where(self._is_untrained(old), mean, finite_or(mean, new)))
        assign_unchecked(self.moving_mean, self._as_stored(masked(new, has_points, old)))

    def _is_untrained(self, moving_mean: Tensor) -> Tensor:
        """Whether the statistics still have the values of `build`, which say nothing of the data.

        A count of steps would tell the same, but would add to the weights that are stored.
        """
        origin, ndims = self.manifold.origin_like(moving_mean), self.manifold.ndims
        rounding = constant(4 * epsilon(dtype_of(origin)), origin) * length(origin, ndims)
        is_at_origin = length(moving_mean - origin, ndims) <= rounding
        if not self.scale:
            return is_at_origin
        return is_at_origin & expand_like(ops.equal(self._floats(self.moving_variance), 1), origin)

    def _channel_axis(self, shape: Shape) -> int | None:
        ndims = self.manifold.ndims
        axis = -1 if self.axis is None and not ndims and len(shape) > 1 else self.axis
        if axis is None:
            return None
        axis_index = batch_axis(axis, len(shape), ndims)
        if not axis_index or not shape[axis_index]:
            self._refuse(
                shape,
                f"(batch, ..., *point), with a known number of channels on axis {axis}, between "
                f"the batch and the last {ndims} axes",
            )
        return axis_index


@keras.saving.register_keras_serializable(package="riemkit")
class SPDBatchNorm(ManifoldBatchNorm):
    """`ManifoldBatchNorm` on `SPDAffineInvariant()`.

    There the transport goes by way of the identity: `√c (√m⁻¹ x √m⁻¹)ˢ √c`. See Brooks et al.,
    "Riemannian batch normalization for SPD neural networks" (2019), and for `scale`, Kobler et al.,
    "SPD domain-specific batch normalization" (2022).

    Args:
        axis: An axis of channels, each with statistics of its own. By default all matrices share
            them.
        momentum: The running statistics start as the first batch's. Each later step moves them
            `1 − momentum` of the way to its batch's. At 1 they never change.
        center: Whether to learn `c`, the weight `beta`. It starts, or else stays, at the identity.
        scale: Whether to normalise the spread too. Then `s = gamma / √(v + epsilon)`, where `v` is
            the mean squared distance from the Fréchet mean `m`. Otherwise `s = 1`.
        epsilon: What is added to `v`.

    Examples:
        >>> centred = SPDBatchNorm()(ops.array([[[1.0]], [[16.0]]]), training=True)
        >>> [round(float(x), 4) for x in centred[:, 0, 0]]
        [0.25, 4.0]
    """

    def __init__(
        self,
        *,
        axis: int | None = None,
        momentum: float = 0.9,
        center: bool = True,
        scale: bool = False,
        epsilon: float = 1e-5,
        **kwargs: Any,
    ) -> None:
        if "manifold" in kwargs:
            raise TypeError("SPDBatchNorm takes no `manifold`. Use ManifoldBatchNorm(manifold).")
        kwargs |= {"axis": axis, "momentum": momentum, "center": center, "scale": scale}
        super().__init__(SPDAffineInvariant(), epsilon=epsilon, **kwargs)
