"""Dynamic loss scaling that keeps sparse gradients sparse."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from riemkit.backend import SparseRows, Tensor, Variable, native
from riemkit.backend.dtypes import as_tensor, dtype_of, working_dtype
from riemkit.backend.keras_internals import LossScaleInternals
from riemkit.optimizers._gradients import as_rows
from riemkit.optimizers._optimizer import RiemannianOptimizer


@keras.saving.register_keras_serializable(package="riemkit")
class LossScaleOptimizer(LossScaleInternals):
    """`keras.optimizers.LossScaleOptimizer`, for training loops with sparse gradients.

    Keras's own serves in `fit`. This one has the same arguments and state, and also takes
    `SparseRows` and torch sparse tensors, and an eager `apply` on JAX.

    Example:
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

    def apply(
        self, grads: Sequence[Any], trainable_variables: Sequence[Variable] | None = None
    ) -> None:
        """Take one step, or halve the scale in its place if a gradient is not finite."""
        finite = self.check_finite(grads)
        if not native.is_concrete(finite):
            super().apply(grads, trainable_variables)
            return
        if not self.built:
            self.build(trainable_variables)
        self._step_with_known(bool(finite), list(grads), trainable_variables)

    def check_finite(self, grads: Sequence[Any]) -> Tensor:
        """Whether all the gradients are finite, as one boolean."""
        rows = [as_rows(grad) for grad in grads]
        values = [grad if r is None else r.values for grad, r in zip(grads, rows, strict=True)]
        return super().check_finite(values)

    def _divided(self, gradient: Any, variable: Variable) -> Tensor | SparseRows:
        dtype, rows = working_dtype(dtype_of(variable)), as_rows(gradient)
        values = as_tensor(gradient if rows is None else rows.values, dtype)
        values = values / ops.cast(self.dynamic_scale, dtype)
        return values if rows is None else SparseRows(rows.indices, values)
