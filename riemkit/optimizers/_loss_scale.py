"""Dynamic loss scaling that keeps sparse gradients sparse."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
from keras import ops

from riemkit.backend import SparseRows, Tensor, Variable, native
from riemkit.backend.dtypes import dtype_of
from riemkit.backend.keras_internals import LossScaleInternals
from riemkit.numerics._batches import masked
from riemkit.optimizers._optimizer import RiemannianOptimizer
from riemkit.optimizers._validation import as_rows, checked_gradients
from riemkit.updates import normalized_ids


@keras.saving.register_keras_serializable(package="riemkit")
class LossScaleOptimizer(LossScaleInternals):
    """`keras.optimizers.LossScaleOptimizer`, for training loops with sparse gradients.

    Keras's own serves in `fit`. This one has the same arguments and state, and also takes
    `SparseRows` and torch sparse tensors, and an eager `apply` on JAX. Under `tf.distribute` it
    looks at every replica's gradients, where Keras's looks at the first one's.

    Examples:
        >>> from riemkit.optimizers import RiemannianSGD
        >>> table = keras.Variable("zeros", shape=(3, 1))
        >>> optimizer = LossScaleOptimizer(RiemannianSGD(1.0), initial_scale=8.0)
        >>> optimizer.apply([SparseRows([2], [[16.0]])], [table])
        >>> table.numpy().tolist()
        [[0.0], [0.0], [-2.0]]
    """

    def __init__(self, inner_optimizer: RiemannianOptimizer, *args: Any, **kwargs: Any) -> None:
        if not isinstance(inner_optimizer, RiemannianOptimizer):
            raise TypeError(
                f"`inner_optimizer` must be a Riemannian optimizer; got {inner_optimizer!r}. "
                "Use keras.optimizers.LossScaleOptimizer for others."
            )
        super().__init__(inner_optimizer, *args, **kwargs)

    def build(self, var_list: Iterable[Variable]) -> None:
        """Create the scale, and the inner optimizer's state for `var_list`."""
        if not self.built:
            variables = list(var_list)
            self.inner_optimizer.build(variables)  # First, as it may refuse.
            super().build(variables)

    @native.no_autograph
    def apply(
        self, grads: Sequence[Any], trainable_variables: Iterable[Variable] | None = None
    ) -> None:
        """Take one step, or halve the scale in its place if a gradient is not finite."""
        given = trainable_variables
        variables = self.inner_optimizer._trained() if given is None else list(given)
        native.replicas.require_step(self.inner_optimizer._call_counter())
        grads = _without_padding(grads, variables)
        self.build(variables)
        finite = self.check_finite(grads)
        if native.is_concrete(finite):
            self._step_with_known(bool(finite), grads, variables)
        else:
            super().apply(grads, variables)

    @native.no_autograph
    def stateless_apply(
        self,
        optimizer_variables: Sequence[Tensor],
        grads: Sequence[Any],
        trainable_variables: Sequence[Tensor],
    ) -> tuple[list[Tensor], list[Tensor]]:
        """`apply` on values: the new `trainable_variables` and the new `optimizer_variables`."""
        grads = _without_padding(grads, self.inner_optimizer._trained())
        return super().stateless_apply(optimizer_variables, grads, trainable_variables)

    def check_finite(self, grads: Sequence[Any]) -> Tensor:
        """Whether all the gradients are finite on every replica, as one boolean."""
        rows = [as_rows(grad) for grad in grads]
        values = [grad if r is None else r.values for grad, r in zip(grads, rows, strict=True)]
        return native.replicas.all(super().check_finite(values))

    def _divided(self, gradient: Tensor | SparseRows) -> Tensor | SparseRows:
        if isinstance(gradient, SparseRows):
            return SparseRows(gradient.indices, self._divided(gradient.values))
        return gradient / ops.cast(self.dynamic_scale, dtype_of(gradient))


def _without_padding(grads: Sequence[Any], variables: list[Variable]) -> list[Any]:
    """Checked gradients, with zeros in the rows that are padding, whose NaN must skip nothing."""
    gradients = checked_gradients(grads, variables)
    for i, (rows, variable) in enumerate(zip(gradients, variables, strict=True)):
        if isinstance(rows, SparseRows):
            is_row = normalized_ids(rows.indices, variable.shape[0]) >= 0
            values = masked(rows.values, is_row, ops.zeros_like(rows.values))
            gradients[i] = SparseRows(rows.indices, values)
    return gradients


# Under `mixed_float16`, `compile` wraps the optimizer in Keras's own scaler.
keras.optimizers.LossScaleOptimizer.skipped_points = property(
    lambda scaler: scaler.inner_optimizer.skipped_points,
    doc="The `skipped_points` of the inner optimizer, if that is a Riemannian one.",
)
