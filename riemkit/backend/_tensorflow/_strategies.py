"""Training under `tf.distribute`: each replica applies the summed gradients to its own copies."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from riemkit.backend._replicas import Replicas, is_distributed
from riemkit.backend._types import SparseRows, Tensor, Variable
from riemkit.backend.keras_internals import backing

_MIRRORED = (tf.distribute.MirroredStrategy, tf.distribute.MultiWorkerMirroredStrategy)
_INSTEAD = "Use MirroredStrategy or MultiWorkerMirroredStrategy."


class Strategies(Replicas):
    """The replicas of TensorFlow's mirrored strategies."""

    def replica_index(self) -> int:
        context = _replica_context()
        if context is None:
            return 0
        number = int(tf.get_static_value(context.replica_id_in_sync_group))
        return number % len(context.strategy.extended.worker_devices)

    def copies(self, variable: Variable) -> Sequence[Variable]:
        strategy = _strategy_of(variable)
        return strategy.experimental_local_results(backing(variable)) if strategy else [variable]

    def building(
        self, counter: Variable, variables: Iterable[tuple[str, Variable]]
    ) -> contextlib.AbstractContextManager[Any]:
        if is_distributed(keras.distribution.DataParallel, keras.distribution.ModelParallel):
            raise NotImplementedError(
                "On TensorFlow, Keras ignores `keras.distribution` and would train on one device. "
                f"{_INSTEAD} To shard a table, set KERAS_BACKEND=jax."
            )
        strategy = _strategy_of(counter)
        _require_usable(tf.distribute.get_strategy(), strategy)
        for name, variable in variables:
            origin = _strategy_of(variable)
            if backing(variable) is not None and origin is not strategy:
                raise ValueError(
                    f"Variable {name!r} was made {_where(origin)}, and its optimizer "
                    f"{_where(strategy)}. Make both inside one `strategy.scope()`, so that every "
                    "replica has a copy of each."
                )
        if strategy is None or tf.distribute.has_strategy():
            return contextlib.nullcontext()
        return strategy.scope()

    def require_step(self, counter: Variable) -> None:
        strategy = _strategy_of(counter)
        _require_usable(tf.distribute.get_strategy(), strategy)
        if strategy and _replica_context() is None:
            raise RuntimeError(
                f"This optimizer was made {_where(strategy)}, so it takes its steps inside "
                "`strategy.run`, where the replicas' gradients are summed."
            )

    def all_reduce_sum(self, values: list[Any]) -> list[Any]:
        context = _replica_context()
        if context is None:
            return values
        given = {i: _as_slices(value) for i, value in enumerate(values) if value is not None}
        sums = context.all_reduce(tf.distribute.ReduceOp.SUM, given)
        return [_shaped_like(value, sums.get(i)) for i, value in enumerate(values)]

    def all_gather(self, part: Tensor) -> Tensor:
        context = _replica_context()
        if context is None:
            return part
        # Not TensorFlow's `all_gather`, whose gradient holds only for parts of equal length.
        number, length = context.replica_id_in_sync_group, tf.shape(part)[0]
        own = tf.one_hot(number, context.num_replicas_in_sync, dtype=tf.int64)
        lengths = tf.cast(self.all_reduce_sum([own * tf.cast(length, tf.int64)])[0], tf.int32)
        around = [tf.reduce_sum(lengths[:number]), tf.reduce_sum(lengths[number + 1 :])]
        whole = self.all_reduce_sum([tf.pad(part, [around] + [[0, 0]] * (len(part.shape) - 1))])[0]
        return tf.ensure_shape(whole, (None, *part.shape[1:]))

    def all(self, flag: Tensor) -> Tensor:
        if _replica_context() is None:
            return flag
        return tf.equal(self.all_reduce_sum([tf.cast(~flag, tf.float32)])[0], 0)


def _replica_context() -> Any:
    """The context of the running replica, or None unless it is one of several."""
    context = tf.distribute.get_replica_context()
    return context if context and context.num_replicas_in_sync > 1 else None


def _strategy_of(variable: Variable) -> Any:
    """The strategy that keeps `variable` for several replicas, or None."""
    strategy = getattr(backing(variable), "distribute_strategy", None)
    return strategy if strategy and strategy.num_replicas_in_sync > 1 else None


def _where(strategy: Any) -> str:
    return f"under a {type(strategy).__name__}" if strategy else "outside the strategy's scope"


def _require_usable(current: Any, origin: Any) -> None:
    """Raise unless an optimizer that was made under `origin` can work under `current`."""
    if isinstance(current, tf.distribute.ParameterServerStrategy):
        raise NotImplementedError(
            "A Riemannian step rewrites a point and its state together, so the workers of a "
            "ParameterServerStrategy, which do not wait for each other, would lose steps and "
            f"leave momentum at the wrong point. {_INSTEAD}"
        )
    several = current if current.num_replicas_in_sync > 1 else origin
    if several and not isinstance(several, _MIRRORED):
        raise NotImplementedError(
            "Each replica of a Riemannian optimizer steps a copy of the variables that is its "
            f"own, which {type(several).__name__} does not hand out. {_INSTEAD}"
        )
    if several is not origin:
        raise ValueError(
            f"This optimizer was made {'under another strategy' if origin else _where(None)}, so "
            f"the replicas of this {type(current).__name__} have no copies of its state. Make it "
            "inside `strategy.scope()`."
        )


def _as_slices(value: Tensor | SparseRows) -> Any:
    if isinstance(value, SparseRows):
        return tf.IndexedSlices(value.values, value.indices)
    return value


def _shaped_like(value: Tensor | SparseRows | None, total: Any) -> Any:
    """`total` with what was known of the shape of `value`, which some collectives forget."""
    if isinstance(value, SparseRows):
        rows = tf.ensure_shape(total.values, (None, *value.values.shape[1:]))
        return SparseRows(tf.ensure_shape(total.indices, (None,)), rows)
    return None if value is None else tf.ensure_shape(total, value.shape)
