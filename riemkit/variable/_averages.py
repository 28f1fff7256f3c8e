"""Put the moving averages of `use_ema` into weights, of which some may be on manifolds.

Keras's own optimizers average a weight's entries, so their averages are projected on the way.
"""

from collections.abc import Iterable
from typing import TypeAlias

import keras
from keras import ops

from riemkit.backend import Tensor, Variable, native
from riemkit.backend.dtypes import dtype_of
from riemkit.backend.keras_internals import call_counter, moving_averages, trained_variables
from riemkit.variable._projection import on_manifold_of
from riemkit.variable._tags import tagged_manifold

Optimizer: TypeAlias = keras.optimizers.Optimizer


def write_averages(optimizer: Optimizer, variables: Iterable[Variable]) -> None:
    """Give each of `variables` its average, if the optimizer has one for it."""
    wanted = {id(alias) for variable in variables for alias in native.aliases(variable)}
    for variable, average in _pairs(optimizer):
        if any(id(alias) in wanted for alias in native.aliases(variable)):
            native.replicas.assign(variable, _as_weight(variable, average))


def swap_averages(optimizer: Optimizer) -> None:
    """Exchange the weights and their averages. A second exchange restores the weights exactly.

    On TensorFlow, Keras exchanges them by sums and differences, which lose a small weight.
    """
    for variable, average in _pairs(optimizer):
        weight = _copy(variable, dtype_of(average))
        native.replicas.assign(variable, _as_weight(variable, average))
        native.replicas.assign(average, weight)


def replace_averages(optimizer: Optimizer) -> None:
    """Make the weights their own averages."""
    for variable, average in _pairs(optimizer):
        native.replicas.assign(average, _copy(variable, dtype_of(average)))


def _pairs(optimizer: Optimizer) -> list[tuple[Variable, Variable]]:
    """Each weight with its average, once a step has made one."""
    averages = moving_averages(optimizer)
    if not averages:
        return []
    # The averages start at zero, and a loss scaler may have skipped every step.
    calls = native.read(call_counter(optimizer))
    if native.is_concrete(calls) and int(calls) == 0:
        return []
    pairs = zip(trained_variables(optimizer), averages, strict=True)
    return [(variable, average) for variable, average in pairs if average is not None]


def _as_weight(variable: Variable, average: Variable) -> Tensor:
    value, dtype = _copy(average, dtype_of(average)), dtype_of(variable)
    if dtype != dtype_of(value) and (manifold := tagged_manifold(variable)):
        narrow = ops.cast(value, dtype)  # Exact for a weight that is being swapped back.
        value = ops.where(
            manifold.check_each_point(narrow), narrow, manifold.cast_point(value, dtype)
        )
    return on_manifold_of(variable, value)


def _copy(variable: Variable, dtype: str) -> Tensor:
    # PyTorch assigns in place, and JAX's next `fit` would donate a shared array twice.
    return ops.copy(ops.stop_gradient(ops.cast(native.read(variable), dtype)))
