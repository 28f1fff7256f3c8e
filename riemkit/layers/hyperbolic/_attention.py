"""Multi-head attention in hyperbolic space."""

import functools
import math
import operator
from typing import Any

import keras
import numpy as np
from keras import ops

from riemkit.backend import Tensor, Variable
from riemkit.backend.dtypes import constant, dtype_of
from riemkit.layers._arguments import checked_dropout, checked_size
from riemkit.layers._base import InputShape
from riemkit.layers._manifold_layer import ManifoldArgument
from riemkit.layers._masks import full_mask
from riemkit.layers.hyperbolic._base import HyperbolicLayer
from riemkit.manifolds import Hyperboloid, Poincare
from riemkit.manifolds.protocol import Shape, shape_of
from riemkit.numerics._matrix import matmul
from riemkit.numerics._norms import total


@keras.saving.register_keras_serializable(package="riemkit")
class HyperbolicAttention(HyperbolicLayer):
    """Each query takes the midpoint of the values, weighted by how near their keys are.

    In each head, queries, keys and values are `exp0(log0(x) kernel + bias)`. The weights are
    `softmax(−dist(query, key)² / (2 √key_dim))`, and the midpoint is the weighted sum on the
    hyperboloid, scaled back to it. The heads' features at the origin are then joined, and mapped to
    the query's space in the same way. All kernels and biases are plain weights.

    This is the attention of Gulcehre et al., "Hyperbolic attention networks" (2019), with their
    Einstein midpoint, but with the square of their distance. In flat space it is therefore scaled
    dot-product attention, with `−|key|² / 2` added to each product. On the ball, where a feature
    lands twice as far out, the scores are 4 times those.

    It is called as `keras.layers.MultiHeadAttention` is, and `layer(x)` is self-attention. A query
    that is masked, or has no key left, gives `exp0` of the output's bias. On either model, the
    heads' points saturate where those of the ball do: 12 radii out in float32.

    Args:
        num_heads: The number of heads.
        key_dim: The dimensions of each head's space of queries and keys.
        manifold: A `Poincare` or a `Hyperboloid`, or a `LearnedCurvature` of one.
        value_dim: The dimensions of each head's space of values; `key_dim` by default.
        dropout: The chance that, in training, a head hides a key from a query.
        use_bias: Whether the four maps have biases.
        kernel_initializer: As in `keras.layers.Dense`.
        kernel_regularizer: As in `keras.layers.Dense`.

    Examples:
        >>> attention = HyperbolicAttention(2, 4, Poincare())
        >>> tuple(attention(ops.zeros((3, 10, 8)), use_causal_mask=True).shape)
        (3, 10, 8)
    """

    def __init__(
        self,
        num_heads: int,
        key_dim: int,
        manifold: ManifoldArgument,
        *,
        value_dim: int | None = None,
        dropout: float = 0.0,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        kernel_regularizer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(manifold, **kwargs)
        if not isinstance(self.manifold, Poincare | Hyperboloid):
            raise TypeError(
                "HyperbolicAttention: `manifold` must be a Poincare or a Hyperboloid, as a "
                f"midpoint needs a negative curvature to be unique; got {self.manifold!r}."
            )
        self.num_heads = checked_size("num_heads", num_heads)
        self.key_dim = checked_size("key_dim", key_dim)
        self.value_dim = self.key_dim if value_dim is None else checked_size("value_dim", value_dim)
        self.dropout, self.use_bias = checked_dropout(dropout), bool(use_bias)
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        if self.dropout:
            self._drop = keras.layers.Dropout(self.dropout, dtype=self.dtype_policy)

    def __call__(self, query: Any, value: Any = None, key: Any = None, **kwargs: Any) -> Any:
        """Apply the layer. `call` lists the other arguments, which go by keyword."""
        if kwargs.get("mask") is not None:
            if any(x is not None and x is not query for x in (value, key)):
                raise ValueError(
                    f"HyperbolicAttention {self.name!r}: `mask` is for self-attention. Say which "
                    "steps it means, with `query_mask` or `value_mask`."
                )
            value = key = None
        for name, x in {"value": value, "key": key}.items():
            if x is not None:
                kwargs[name] = self._full_precision_input(x)
        return super().__call__(query, **kwargs)

    def build(
        self,
        query_shape: InputShape,
        value_shape: InputShape | None = None,
        key_shape: InputShape | None = None,
    ) -> None:
        """Add a kernel and a bias for each of `query`, `key`, `value` and `output`."""
        value_shape = query_shape if value_shape is None else value_shape
        key_shape = value_shape if key_shape is None else key_shape
        query, key, value = (
            self._dimensions(shape, ("batch", "steps"))
            for shape in (query_shape, key_shape, value_shape)
        )
        self.input_spec = None  # It would hold only the query to its shape. `call` checks all.
        keys, values = self.num_heads * self.key_dim, self.num_heads * self.value_dim
        self.query_kernel, self.query_bias = self._add_map("query", query, keys)
        self.key_kernel, self.key_bias = self._add_map("key", key, keys)
        self.value_kernel, self.value_bias = self._add_map("value", value, values)
        self.output_kernel, self.output_bias = self._add_map("output", values, query)

    def call(
        self,
        query: Tensor,
        value: Tensor | None = None,
        key: Tensor | None = None,
        mask: Tensor | None = None,
        query_mask: Tensor | None = None,
        value_mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool = False,
        use_causal_mask: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Points of the query's shape.

        Args:
            query: Points, `[batch, ..., T, coordinates]`.
            value: Points, `[batch, ..., S, coordinates]`; `query` by default.
            key: Points, `[batch, ..., S, coordinates]`; `value` by default.
            mask: In self-attention, the steps that count.
            query_mask: The steps of `query` that count. Keras fills in these masks.
            value_mask: The steps of `value` that count.
            key_mask: The steps of `key` that count.
            attention_mask: True where a query may see a key. It broadcasts to `[batch, ..., T, S]`,
                or with one more axis to `[batch, ..., num_heads, T, S]`.
            return_attention_scores: Whether to return the weights too, in that last shape.
            training: Whether to apply the dropout.
            use_causal_mask: Whether to hide later steps from each query.
        """
        query_mask = self._steps_kept(query, [mask, query_mask])
        key_masks = [value_mask, key_mask, query_mask if value is None else None]
        value = query if value is None else value
        key = value if key is None else key
        self._require_fitting(query, key, value)
        key_mask = self._steps_kept(value, key_masks)

        # Both models compute in the ball, whose features are half those of the hyperboloid.
        ball, unit = self.manifold, 1.0
        if not isinstance(ball, Poincare):
            ball, unit = Poincare(self.manifold.curvature), 0.5

        def heads(x: Tensor, keep: Tensor | None, kernel: Variable, bias: Variable) -> Tensor:
            features = unit * self._map(self._log0(self._kept_points(x, keep)), kernel, bias)
            shape = (*ops.shape(x)[:-1], self.num_heads, kernel.shape[1] // self.num_heads)
            return ball.exp0(ops.swapaxes(ops.reshape(features, shape), -3, -2))

        queries = heads(query, query_mask, self.query_kernel, self.query_bias)
        keys = heads(key, key_mask, self.key_kernel, self.key_bias)
        values = heads(value, key_mask, self.value_kernel, self.value_bias)
        scores = ball.pairwise_dist2(queries, keys) / constant(-2 * math.sqrt(self.key_dim), keys)
        visible = self._visible(scores, query_mask, key_mask, attention_mask, use_causal_mask)
        weights = kept = _softmax(scores, visible)
        if self.dropout and training:
            # A midpoint ignores the weights' sum, but those left after a softmax may underflow.
            is_kept = self._drop(ops.ones_like(scores), training=True) > 0
            kept = _softmax(scores, _all_of([visible, is_kept]))
        joined = ops.reshape(
            ops.swapaxes(ball.log0_of_midpoints(kept, values), -3, -2) / unit,
            (*ops.shape(query)[:-1], self.num_heads * self.value_dim),
        )
        outputs = self._exp0(self._map(joined, self.output_kernel, self.output_bias))
        return (outputs, weights) if return_attention_scores else outputs

    def compute_output_shape(self, query_shape: InputShape) -> Shape:
        """The query's shape."""
        return tuple(query_shape)

    def compute_output_spec(self, query: Any, value: Any = None, **options: Any) -> Any:
        """The symbolic result of `call`."""
        *batch, steps, _ = query.shape
        outputs = keras.KerasTensor(query.shape, self.compute_dtype)
        if not options.get("return_attention_scores"):
            return outputs
        shape = (*batch, self.num_heads, steps, (query if value is None else value).shape[-2])
        return outputs, keras.KerasTensor(shape, self.compute_dtype)

    def _add_map(self, name: str, inputs: int, outputs: int) -> tuple[Variable, Variable | None]:
        # An initializer draws the same kernel each time. Its clone has a new seed, if none was set.
        initializer = self.kernel_initializer
        if isinstance(initializer, keras.Initializer):
            initializer = initializer.clone()
        kernel = self.add_weight(
            name=f"{name}_kernel",
            shape=(inputs, outputs),
            initializer=initializer,
            regularizer=self.kernel_regularizer,
        )
        if not self.use_bias:
            return kernel, None
        return kernel, self.add_weight(name=f"{name}_bias", shape=(outputs,), initializer="zeros")

    def _map(self, features: Tensor, kernel: Variable, bias: Variable | None) -> Tensor:
        product = matmul(features, self._floats(kernel))
        return product if bias is None else product + self._floats(bias)

    def _require_fitting(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        shapes = [shape_of(x) for x in (query, key, value)]
        kernels = self.query_kernel, self.key_kernel, self.value_kernel
        q, k, v = (kernel.shape[0] + self.manifold.time_coordinates for kernel in kernels)
        *batch, steps, _ = shapes[2]
        wanted = [(*batch, None, q), (*batch, steps, k), (*batch, steps, v)]
        if not batch or not all(map(_agree, shapes, wanted)):
            self._refuse(
                tuple(shapes),
                f"(batch, ..., T, {q}) as the query, (batch, ..., S, {k}) as the key and "
                f"(batch, ..., S, {v}) as the value",
            )

    def _steps_kept(self, x: Tensor, masks: list[Tensor | None]) -> Tensor | None:
        """The steps of `x` that all of `masks` keep; None if there is no mask."""
        given, steps = [ops.cast(m, "bool") for m in masks if m is not None], shape_of(x)[:-1]
        for shape in map(shape_of, given):
            if not _broadcasts(shape, steps[: len(shape)]):
                raise ValueError(
                    f"HyperbolicAttention {self.name!r}: a mask of steps must have the shape "
                    f"{steps}; got {shape}. A table of queries and keys is an `attention_mask`."
                )
        return _all_of(full_mask(mask, x, 1) for mask in given)

    def _visible(
        self,
        scores: Tensor,
        query_mask: Tensor | None,
        key_mask: Tensor | None,
        attention_mask: Tensor | None,
        is_causal: bool,
    ) -> Tensor | None:
        """Which of `scores`, `[..., heads, T, S]`, count; None if all do."""
        masks = []
        if query_mask is not None:
            masks.append(query_mask[..., None, :, None])
        if key_mask is not None:
            masks.append(key_mask[..., None, None, :])
        if is_causal:
            queries, keys = map(ops.arange, ops.shape(scores)[-2:])
            masks.append(queries[:, None] >= keys)
        if attention_mask is not None:
            mask = ops.cast(attention_mask, "bool")
            given, full = shape_of(mask), shape_of(scores)
            mask = mask[..., None, :, :] if 2 <= len(given) < len(full) else mask
            if len(given) < 2 or not _broadcasts(shape_of(mask), full[-len(mask.shape) :]):
                raise ValueError(
                    f"HyperbolicAttention {self.name!r}: `attention_mask` must broadcast to "
                    f"{(*full[:-3], *full[-2:])}, or with the heads to {full}; got {given}."
                )
            masks.append(mask)
        return _all_of(masks)


def _agree(shape: Shape, other: Shape) -> bool:
    """Whether two shapes are the same, as far as they are known."""
    return len(shape) == len(other) and all(
        a == b or a is None or b is None for a, b in zip(shape, other, strict=True)
    )


def _broadcasts(shape: Shape, target: Shape) -> bool:
    """`_agree`, where a size of 1 in `shape` fits any."""
    return _agree(tuple(None if size == 1 else size for size in shape), target)


def _all_of(masks: Any) -> Tensor | None:
    given = [mask for mask in masks if mask is not None]
    return functools.reduce(operator.and_, given) if given else None


def _softmax(scores: Tensor, visible: Tensor | None) -> Tensor:
    """Weights that are 0 where `visible` is false, and sum to 1 in each row that has others."""
    lowest = float(np.finfo(dtype_of(scores)).min) / 2
    if visible is not None:
        scores = ops.where(visible, scores, constant(lowest, scores))
    # `ops.softmax` warns of a single key.
    top = ops.max(ops.stop_gradient(scores), -1, keepdims=True, initial=-math.inf)
    weights = ops.exp(scores - top)
    weights = weights / total(weights)
    return weights if visible is None else weights * ops.cast(visible, dtype_of(scores))
