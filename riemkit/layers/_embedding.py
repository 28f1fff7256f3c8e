"""An embedding table on a manifold."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import keras
import numpy as np
from keras import ops

from riemkit._config import config_of
from riemkit.backend import Tensor, Variable, native
from riemkit.backend import ops as backend_ops
from riemkit.backend.dtypes import as_tensor, dtype_of, is_integer, require_float, working_dtype
from riemkit.backend.keras_internals import set_embedding_table
from riemkit.layers._ids import as_integers, require_ids, visible_ids
from riemkit.layers._precision import unrounded
from riemkit.manifolds import Euclidean, Manifold
from riemkit.manifolds.protocol import as_manifold, fixed_shape
from riemkit.numerics._batches import expand_like
from riemkit.numerics._complex import pairs_of
from riemkit.numerics._refusal import raise_if_any
from riemkit.variable import ManifoldInitializer, OnManifold
from riemkit.variable._initializer import Projected
from riemkit.variable._projection import unchecked_assignments
from riemkit.variable._tags import is_unchecked, mark_table, mark_unchecked


@keras.saving.register_keras_serializable(package="riemkit")
class ManifoldEmbedding(keras.layers.Embedding):
    """A `keras.layers.Embedding` whose table starts and stays on a manifold.

    A Riemannian optimizer moves only the rows that a batch touches, on every backend. The id −1
    is padding: it reads zeros and trains no row. Any other id outside the table raises an error, or
    reads NaN in compiled code. Under a mixed-precision policy the table and the output stay in
    float32.

    Args:
        input_dim: The number of ids.
        output_dim: The length of each id's vector, or a tuple for the shape of its matrix. With an
            integer and a matrix manifold, the whole table is one point. On a complex manifold it
            ends in 2, for the real and the imaginary part, and each id has whole points.
        manifold: A manifold or its serialized config; `Euclidean()` by default.
        embeddings_initializer: Its values are projected on the manifold. By default the table
            starts at `manifold.random`.
        weights: A table to start from, which is projected likewise. A complex one has no axis of 2.
        sparse: On PyTorch, whether the table's gradient is sparse in a training loop of your own,
            as with `torch.nn.Embedding`. `fit` needs no such option.
        frozen_rows: How many of the first rows are never trained. They are a weight of their own,
            `frozen_embeddings`, which no optimizer sees. `embeddings` is then a tensor of all rows.

    The other arguments are those of `keras.layers.Embedding`, except that constraints, LoRA and
    quantization would leave the manifold and are refused.

    Examples:
        >>> from riemkit.manifolds import Stiefel
        >>> frames = ManifoldEmbedding(1000, (8, 3), manifold=Stiefel())
        >>> tuple(frames(keras.ops.array([4, 7])).shape)
        (2, 8, 3)
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int | Sequence[int],
        manifold: Manifold | dict[str, Any] | None = None,
        *,
        embeddings_initializer: Any = None,
        weights: Any = None,
        sparse: bool = False,
        frozen_rows: int = 0,
        **kwargs: Any,
    ) -> None:
        manifold = Euclidean() if manifold is None else as_manifold(manifold)
        row_shape = _row_shape(output_dim)
        for name, feature in _REFUSED.items():
            if kwargs.get(name) is not None:
                raise ValueError(_refusal(feature, manifold) + f" Remove `{name}`.")
        kwargs["dtype"] = _table_dtype(kwargs.get("dtype"), manifold)
        if embeddings_initializer is None:
            embeddings_initializer = ManifoldInitializer(manifold)
        super().__init__(input_dim, row_shape[-1], embeddings_initializer, **kwargs)
        self.manifold, self.sparse = manifold, bool(sparse)
        self.output_dim = row_shape[0] if isinstance(output_dim, numbers.Integral) else row_shape
        self._row_shape = row_shape
        table_shape = (self.input_dim, *row_shape)
        manifold.require_shape(table_shape, "the table (`input_dim`, `output_dim`)")
        if manifold.is_complex and len(row_shape) < manifold.ndims and not fixed_shape(manifold):
            # Most likely the 2 is meant as a size, and the axis of pairs was forgotten.
            raise ValueError(
                f"{manifold!r}: `output_dim` must be the shape of a complex point and then 2, for "
                f"the real and imaginary parts, such as {(*row_shape, 2)}; got {output_dim}. To "
                f"make the whole table one point, use Reshaped({manifold!r}, {table_shape})."
            )
        self.frozen_rows = _checked_frozen_rows(frozen_rows, self.input_dim)
        if self.frozen_rows:
            self._require_separate_rows("`frozen_rows`")
        self._given_table = None
        if weights is not None:
            self._given_table = self._checked_rows(weights, self.input_dim, "weights")
            self.build()

    def build(self, input_shape: Any = None) -> None:
        if self.built:
            return
        # `weights` are set in this way too, because Keras discards assignments as it infers shapes.
        given = self._given_table
        initializer = self.embeddings_initializer if given is None else lambda *_, **__: given
        initializer, frozen = Projected(self.manifold, initializer), self.frozen_rows
        with native.outside_trace():
            table = self.add_weight(
                name="embeddings",
                shape=(self.input_dim - frozen, *self._row_shape),
                initializer=self._rows_of(initializer, slice(frozen, None))
                if frozen
                else initializer,
                regularizer=self.embeddings_regularizer,
                constraint=OnManifold(self.manifold),
                autocast=False,
            )
            if frozen:  # With no constraint, so that neither loading nor `fit` projects them.
                self.frozen_embeddings = self.add_weight(
                    name="frozen_embeddings",
                    shape=(frozen, *self._row_shape),
                    initializer=self._rows_of(initializer, slice(frozen)),
                    trainable=False,
                    autocast=False,
                )
        mark_table(table)
        set_embedding_table(self, table)
        self._given_table = None

    @property
    def embeddings(self) -> Any:
        """The table: its variable, or under `frozen_rows` a new tensor of all the rows."""
        if not self.frozen_rows:
            return self._trained_rows
        return backend_ops.concatenate(
            list(map(native.read, (self.frozen_embeddings, self._trained_rows)))
        )

    def resized(
        self, input_dim: int, new_points: Any = None, *, frozen_rows: int | None = None
    ) -> Self:
        """A built copy of this layer with another number of rows. The old ones keep every bit.

        A smaller table keeps the first rows. The copy has this layer's name and other arguments,
        and shares no memory with it.

        Args:
            input_dim: The new number of ids.
            new_points: A point for each added row. By default they come from the initializer.
            frozen_rows: That of the copy; by default this layer's. Give the old `input_dim` to
                train only the new rows, or 0 to train all.

        Raises:
            ValueError: If this layer is not built, its whole table is one point, or `new_points`
                have the wrong shape, are not finite or are off the manifold.

        Examples:
            >>> from riemkit.manifolds import Poincare
            >>> old = ManifoldEmbedding(2, 1, Poincare(), weights=[[0.0], [0.25]])
            >>> new = old.resized(3, [[0.5]], frozen_rows=2)
            >>> keras.ops.convert_to_numpy(new.embeddings).tolist()
            [[0.0], [0.25], [0.5]]
        """
        if not self.built:
            raise ValueError(
                f"ManifoldEmbedding {self.name!r} has no rows yet: call `build` first."
            )
        self._require_separate_rows("`resized`")
        if not is_integer(input_dim, least=1):
            raise ValueError(f"`input_dim` must be a positive integer; got {input_dim!r}.")
        frozen_rows = self.frozen_rows if frozen_rows is None else frozen_rows
        config = self.get_config() | self._objects() | {"input_dim": input_dim}
        if _checked_frozen_rows(frozen_rows, input_dim) or self.frozen_rows:
            config["frozen_rows"] = frozen_rows
        layer = type(self).from_config(config)
        kept = min(self.input_dim, layer.input_dim)
        added = None if new_points is None else self._checked_points(new_points, input_dim - kept)
        layer.build()
        added = native.read(layer.embeddings)[kept:] if added is None else added
        rows = backend_ops.concatenate([native.read(self.embeddings)[:kept], added])
        rows = backend_ops.stop_gradient(rows)
        table = layer._trained_rows
        with unchecked_assignments():
            table.assign(backend_ops.copy(rows[layer.frozen_rows :]))
        if layer.frozen_rows:
            layer.frozen_embeddings.assign(rows[: layer.frozen_rows])
        # Rows that were never compared with the manifold still are, before they are trained.
        mark_unchecked(
            table, is_unchecked(self._trained_rows) or layer.frozen_rows < self.frozen_rows
        )
        table.trainable = self._trained_rows.trainable
        return layer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args:
            args = (unrounded(args[0]), *args[1:])
        ids = args[0] if args else kwargs.get("inputs")
        if seen := visible_ids(getattr(ids, "flat_values", ids)):
            remedy = "or -1 for padding. Correct the id, or raise `input_dim`"
            require_ids(seen, self.input_dim, seen.values == -1, self, "inputs", remedy)
        return super().__call__(*args, **kwargs)

    def call(self, inputs: Tensor) -> Tensor:
        if hasattr(inputs, "flat_values") and "int" not in dtype_of(inputs):
            return inputs.with_flat_values(self.call(inputs.flat_values))
        return self._rows(as_integers(inputs))

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> tuple[int | None, ...]:
        return (*input_shape, *self._row_shape)

    @property
    def dtype_policy(self) -> keras.DTypePolicy:
        """The policy of the table's own dtype, as a 16-bit output would be off the manifold."""
        return super().dtype_policy

    @dtype_policy.setter
    def dtype_policy(self, value: Any) -> None:
        keras.layers.Embedding.dtype_policy.fset(self, _table_dtype(value, self.manifold))

    def enable_lora(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise ValueError, as a low-rank term would take the table off the manifold."""
        raise ValueError(_refusal("LoRA", self.manifold))

    def quantize(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise NotImplementedError, so that `model.quantize` skips this layer with a warning."""
        raise NotImplementedError(_refusal("quantization", self.manifold))

    def get_config(self) -> dict[str, Any]:
        options = [name for name in ("sparse", "frozen_rows") if getattr(self, name)]
        return super().get_config() | config_of(self, ["manifold", *options])

    def save_own_variables(self, store: Any) -> None:
        """Store the table, or under `frozen_rows` its two parts."""
        (keras.Layer if self.frozen_rows else keras.layers.Embedding).save_own_variables(
            self, store
        )

    def load_own_variables(self, store: Any) -> None:
        """Load what `save_own_variables` stored."""
        (keras.Layer if self.frozen_rows else keras.layers.Embedding).load_own_variables(
            self, store
        )

    @property
    def _trained_rows(self) -> Variable:
        """The variable of the rows that are not frozen."""
        return super().embeddings

    def _rows(self, ids: Tensor) -> Tensor:
        if not self.frozen_rows:
            return self._lookup(ids)
        if hasattr(ids, "flat_values"):
            return ids.with_flat_values(self._rows(ids.flat_values))
        places = native.row_ids(ids, self.input_dim)
        is_trained = (places >= self.frozen_rows) & (places < self.input_dim)
        trained = self._lookup(places - self.frozen_rows)
        frozen = native.lookup(self.frozen_embeddings, ids)  # Or padding, or NaN.
        return backend_ops.where(expand_like(is_trained, trained), trained, frozen)

    def _lookup(self, ids: Tensor) -> Tensor:
        if not self.sparse:
            return native.lookup(self._trained_rows, ids)
        with native.sparse_lookups():
            return native.lookup(self._trained_rows, ids)

    def _rows_of(self, initializer: Projected, rows: slice) -> Callable[..., Tensor]:
        """An initializer of some rows, which are those that the whole table would have."""
        shape = (self.input_dim, *self._row_shape)
        return lambda _shape, dtype=None: backend_ops.copy(initializer(shape, dtype)[rows])

    def _objects(self) -> dict[str, Any]:
        """Arguments for `resized` as objects, since their classes may not be registered."""
        names = ("manifold", "embeddings_regularizer", "activity_regularizer")
        initializer = self.embeddings_initializer
        if np.ndim(getattr(initializer, "value", 0)) > len(self._row_shape):
            initializer = None  # A constant table fits the old size alone.
        elif type(initializer) is ManifoldInitializer:  # Without a seed, a copy draws other rows.
            initializer = ManifoldInitializer(initializer.manifold, seed=initializer.seed)
        elif type(initializer).__module__.startswith("keras."):
            initializer = initializer.clone()
        return {name: getattr(self, name) for name in names} | {
            "embeddings_initializer": initializer
        }

    def _require_separate_rows(self, feature: str) -> None:
        if len(self._row_shape) < self.manifold.ndims:
            raise ValueError(
                f"{feature} needs a point for each id, but the whole table of ManifoldEmbedding "
                f"{self.name!r} is one point of {self.manifold!r}."
            )

    def _checked_rows(self, rows: Any, count: int, name: str) -> Any:
        shape = (count, *self._row_shape)
        table = ops.convert_to_numpy(rows)
        if np.iscomplexobj(table):
            if not self.manifold.is_complex:
                require_float(table.dtype, f"`{name}`")
            table = pairs_of(table)
        if table.shape not in (shape, (1, *shape)):  # Keras also takes a list of one table.
            raise ValueError(f"`{name}` must have shape {shape}; got {table.shape}.")
        if not np.isfinite(table).all():
            raise ValueError(f"`{name}` must be finite; got NaN or infinity.")
        return table.reshape(shape)

    def _checked_points(self, new_points: Any, count: int) -> Tensor:
        """`new_points` as rows of the table. Only one that is slightly off is projected."""
        rows, dtype = self._checked_rows(new_points, count, "new_points"), self.variable_dtype
        rows = as_tensor(rows, working_dtype(dtype), native.read(self._trained_rows))
        if (is_off := self.manifold.is_far_off(rows, dtype)) is not None:
            raise_if_any(is_off, functools.partial(self.manifold.off_message, "new_points"))
        return self.manifold.ensure_on_manifold(self.manifold.cast_point(rows, dtype))


_REFUSED = {
    "embeddings_constraint": "another constraint",
    "lora_rank": "LoRA",
    "lora_alpha": "LoRA",
    "quantization_config": "quantization",
}


def _checked_frozen_rows(count: Any, input_dim: int) -> int:
    if not (is_integer(count, least=0) and count < input_dim):
        raise ValueError(
            f"`frozen_rows` must be an integer from 0 to {input_dim - 1}, below `input_dim`; got "
            f"{count!r}. To freeze every row, set `trainable` to False."
        )
    return int(count)


def _refusal(feature: str, manifold: Manifold) -> str:
    return f"ManifoldEmbedding refuses {feature}, which would take its table off {manifold!r}."


def _table_dtype(dtype_or_policy: Any, manifold: Manifold) -> str:
    """The dtype of the table. Unlike other weights it may have 16 bits, to halve its memory."""
    policy = keras.dtype_policies.get(dtype_or_policy)
    if policy.quantization_mode:
        raise ValueError(_refusal("quantization", manifold) + " Use a float `dtype`.")
    return require_float(policy.variable_dtype, "`dtype`", in_keras=True)


def _row_shape(output_dim: Any) -> tuple[int, ...]:
    sizes = tuple(output_dim) if isinstance(output_dim, list | tuple) else (output_dim,)
    if not sizes or not all(is_integer(n, least=1) for n in sizes):
        raise ValueError(
            f"`output_dim` must be a positive integer or a tuple of them; got {output_dim!r}."
        )
    return tuple(map(int, sizes))
