"""Dynamic loss scaling that keeps sparse gradients sparse."""

import copyreg
from collections.abc import Iterable, Sequence
from typing import Any

import keras
from keras import ops

from riemkit.backend import SparseRows, Tensor, Variable, native
from riemkit.backend.dtypes import dtype_of
from riemkit.backend.keras_internals import LossScaleInternals, wrap
from riemkit.numerics._batches import masked
from riemkit.optimizers._arguments import Hyperparameter, Period
from riemkit.optimizers._optimizer import RiemannianOptimizer
from riemkit.optimizers._validation import as_rows, checked_gradients
from riemkit.updates import normalized_ids


@keras.saving.register_keras_serializable(package="riemkit")
class LossScaleOptimizer(LossScaleInternals):
    """`keras.optimizers.LossScaleOptimizer`, for training loops with sparse gradients.

    Keras's own serves in `fit`. This one has the same arguments and state, and also takes
    `SparseRows` and torch sparse tensors, and an eager `apply` on JAX.

    Examples:
        >>> from riemkit.optimizers import RiemannianSGD
        >>> table = keras.Variable("zeros", shape=(3, 1))
        >>> optimizer = LossScaleOptimizer(RiemannianSGD(1.0), initial_scale=8.0)
        >>> optimizer.apply([SparseRows([2], [[16.0]])], [table])
        >>> table.numpy().tolist()
        [[0.0], [0.0], [-2.0]]
    """

    initial_scale = Hyperparameter("(0, inf)")
    dynamic_growth_steps = Period(off=())
    _copied: tuple[float, int] | None = None  # The original's scale and counter, until `build`.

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
            if self._copied:
                with native.outside_trace():
                    native.replicas.assign(self.dynamic_scale, self._copied[0])
                    native.replicas.assign(self.step_counter, self._copied[1])

    def scale_loss(self, loss: Tensor) -> Tensor:
        """`loss` times the present scale."""
        if self._copied and not self.built:
            return ops.multiply(loss, self._copied[0])
        return super().scale_loss(loss)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        """Exclude variables from the weight decay of the inner optimizer."""
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reduce(self)

    def __setstate__(self, state: tuple[float, int]) -> None:
        self._copied = state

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

    def _divided(self, gradient: Tensor | SparseRows) -> Tensor | SparseRows:
        if isinstance(gradient, SparseRows):
            return SparseRows(gradient.indices, self._divided(gradient.values))
        return gradient / ops.cast(self.dynamic_scale, dtype_of(gradient))


def _reduce(scaler: keras.optimizers.LossScaleOptimizer) -> tuple[Any, ...]:
    """How a loss scaler is pickled and copied. Keras's own way drops all of the state."""
    if not isinstance(scaler.inner_optimizer, RiemannianOptimizer):
        return scaler.__reduce__()
    cls = type(scaler) if isinstance(scaler, LossScaleOptimizer) else LossScaleOptimizer
    state = getattr(scaler, "_copied", None)
    if scaler.built:
        state = float(scaler.dynamic_scale.numpy()), int(scaler.step_counter.numpy())
    options = scaler.initial_scale, scaler.dynamic_growth_steps, scaler.name
    return cls, (scaler.inner_optimizer, *options), state


# `compile` makes Keras's class under `mixed_float16`. A copy of that is one of its subclass here.
copyreg.pickle(keras.optimizers.LossScaleOptimizer, _reduce)


def _finite_on_all_replicas(original: Any, scaler: Any, grads: Sequence[Any]) -> Tensor:
    """Keras's scaler heeds only the first replica, and lets another's overflow into the sum.

    Nor can it check a sparse tensor of PyTorch's.
    """
    rows = [as_rows(grad) for grad in grads]
    values = [grad if r is None else r.values for grad, r in zip(grads, rows, strict=True)]
    finite = original(scaler, values)
    is_ours = isinstance(scaler.inner_optimizer, RiemannianOptimizer)
    return native.replicas.all(finite) if is_ours else finite


wrap("check_finite", _finite_on_all_replicas)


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
