"""Graph convolution in hyperbolic space."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from riemkit.backend import Tensor, native
from riemkit.backend.dtypes import dtype_of
from riemkit.layers._arguments import checked_dropout
from riemkit.layers._ids import as_integers, require_ids, visible_ids
from riemkit.layers._manifold_layer import ManifoldArgument
from riemkit.layers._masks import full_mask
from riemkit.layers._precision import unrounded
from riemkit.layers.hyperbolic._dense import HyperbolicDense
from riemkit.manifolds.protocol import Shape, shape_of
from riemkit.numerics._refusal import poison

_WANTED = "(points, edges): (..., nodes, coordinates), and (edges, 2) or (..., edges, 2)"


@keras.saving.register_keras_serializable(package="riemkit")
class HyperbolicGraphConv(HyperbolicDense):
    """Transform each node's point, and average it with its neighbours'.

    With `h = (kernelᵀ ⊗ x) ⊕ bias`, node `i` becomes `exp0(activation(mean(log0(hⱼ))))`, where the
    mean is over `i` and its neighbours `j`. This is the layer of Chami et al., "Hyperbolic graph
    convolutional neural networks" (2019), with equal weights and aggregation at the origin.

    Call it on `(points, edges)`. `points` is `[nodes, coordinates]`, and `edges` is `[m, 2]`, with
    the ids of two nodes in each row. Time and memory follow `nodes + m`. An edge counts as often as
    it is listed, and one from a node to itself not at all. A masked node is no one's neighbour.

    Leading axes of `points` are a batch of graphs, which share `edges` unless that has the same
    leading axes. The row `(−1, −1)` is padding. Any other id that is no node's raises an error, or
    in compiled code makes its graph's output NaN.

    Args:
        units: The dimensions of the output's space.
        manifold: A `Poincare`, `Hyperboloid` or `Stereographic`, or a `LearnedCurvature`.
        activation: A Keras activation, or its name.
        directed: Whether the row `(i, j)` only makes `i` a neighbour of `j`, as in PyTorch
            Geometric. By default it joins both ways, so list an undirected edge once.
        dropout: The share of the features `log0(x)` that is dropped in training.
        use_bias: Whether to add the bias.
        kernel_initializer: As in `keras.layers.Dense`.
        bias_initializer: Its values are projected on the manifold.
        kernel_regularizer: As in `keras.layers.Dense`.
        kernel_constraint: As in `keras.layers.Dense`.

    Examples:
        >>> from riemkit.manifolds import Poincare
        >>> edges = ops.array([[0, 1], [1, 2]])
        >>> tuple(HyperbolicGraphConv(3, Poincare())((ops.zeros((4, 8)), edges)).shape)
        (4, 3)
    """

    def __init__(
        self,
        units: int,
        manifold: ManifoldArgument,
        activation: Any = None,
        *,
        directed: bool = False,
        dropout: float = 0.0,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        kernel_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            units,
            manifold,
            activation,
            use_bias=use_bias,
            kernel_initializer=kernel_initializer,
            bias_initializer=bias_initializer,
            kernel_regularizer=kernel_regularizer,
            kernel_constraint=kernel_constraint,
            **kwargs,
        )
        self.directed, self.dropout = bool(directed), checked_dropout(dropout)
        if self.dropout:
            self._drop = keras.layers.Dropout(self.dropout, dtype=self.dtype_policy)

    def __call__(self, inputs: Any, edges: Any = None, **kwargs: Any) -> Any:
        """Apply the layer to the pair `(points, edges)`, or to the two as separate arguments."""
        if edges is not None:
            inputs = inputs, edges
        if not (isinstance(inputs, list | tuple) and len(inputs) == 2):
            raise ValueError(f"HyperbolicGraphConv {self.name!r} must be given {_WANTED}.")
        points, edges = inputs
        if isinstance(edges, list | tuple):
            edges = np.array(edges)
        if shape_of(edges) == (0,):
            edges = np.zeros((0, 2), "int32")
        points, edges = self._full_precision_input(points), unrounded(edges)
        self._require_graphs([shape_of(points), shape_of(edges)])
        if (seen := visible_ids(edges)) and (nodes := shape_of(points)[-2]) is not None:
            is_padding = np.all(seen.values == -1, axis=-1, keepdims=True)
            require_ids(seen, nodes, is_padding, self, "edges", "or a row must be (-1, -1)")
        return super().__call__([points, edges], **kwargs)

    def build(self, input_shape: Sequence[Any]) -> None:
        """Add `kernel`, `[d, units]` for a space of `d` dimensions, and `bias` if `use_bias`."""
        self._require_graphs(input_shape)
        super().build(input_shape[0])
        self.input_spec = [self.input_spec, keras.InputSpec(min_ndim=2)]

    def call(self, inputs: Sequence[Tensor], mask: Any = None, training: bool = False) -> Tensor:
        """The new points of the nodes. `mask` has a boolean for each node."""
        points, edges = inputs
        keep = full_mask(_node_mask(mask), points, 1)
        features = self._log0(self._kept_points(points, keep))
        if self.dropout:
            features = self._drop(features, training=training)
        messages = self._log0(self._affine(features))
        means = _neighbourhood_means(messages, as_integers(edges), keep, self.directed)
        return self._exp0(self.activation(means))

    def compute_output_shape(self, input_shape: Sequence[Any]) -> Shape:
        """`[..., nodes, units]` in the ball, and `[..., nodes, units + 1]` on the hyperboloid."""
        return super().compute_output_shape(input_shape[0])

    def compute_mask(self, inputs: Sequence[Tensor], mask: Any = None) -> Tensor | None:
        """The mask of the nodes."""
        return _node_mask(mask)

    def _require_graphs(self, shapes: Any) -> None:
        if len(shapes) != 2 or any(isinstance(shape, int | None) for shape in shapes):
            self._refuse(shapes, _WANTED)
        points, edges = map(tuple, shapes)
        if len(points) < 2 or len(edges) not in (2, len(points)) or edges[-1] != 2:
            self._refuse((points, edges), f"{_WANTED}, the transpose of an `edge_index`")
        if any(len({a, b} - {None}) > 1 for a, b in zip(points[:-2], edges[:-2], strict=False)):
            self._refuse((points, edges), f"{_WANTED}, with the same leading axes")


def _node_mask(mask: Any) -> Tensor | None:
    """Keras gives a mask for each input, and a user one for the nodes."""
    return mask[0] if isinstance(mask, list | tuple) else mask


def _neighbourhood_means(
    rows: Tensor, edges: Tensor, keep: Tensor | None, directed: bool
) -> Tensor:
    """For `rows`, `[..., nodes, d]`, the mean of each with those of its neighbours that count."""
    *batch, nodes, width = ops.shape(rows)
    graphs, count = math.prod(batch), ops.shape(edges)[-2]
    edges = ops.reshape(ops.broadcast_to(edges, (*batch, count, 2)), (graphs, count, 2))
    ids = native.row_ids(edges, nodes)
    is_edge = ops.all(ids < nodes, axis=-1)
    is_wrong = ~is_edge
    if not dtype_of(edges).startswith("uint"):
        is_wrong &= ops.any(ops.not_equal(edges, -1), axis=-1)

    # The batch becomes one graph.
    ids = ids + nodes * ops.arange(graphs, dtype="int32")[:, None, None]
    first, second = (ops.reshape(ops.where(is_edge, ids[..., i], 0), (-1,)) for i in (0, 1))
    flat = ops.reshape(rows, (graphs * nodes, width))
    sums = weighted = ops.concatenate([flat, ops.ones_like(flat[:, :1])], axis=-1)
    for sources, targets in [(first, second), (second, first)][: 1 if directed else 2]:
        counts = ops.not_equal(sources, targets)
        if keep is not None:
            counts &= ops.take(ops.reshape(keep, (-1,)), sources, axis=0)
        received = ops.take(weighted, sources, axis=0)
        sums = sums + native.sum_rows(received, ops.where(counts, targets, -1), graphs * nodes)
    means = ops.reshape(sums[:, :-1] / sums[:, -1:], (graphs, nodes, width))
    return ops.reshape(poison(ops.any(is_wrong, axis=-1), means), ops.shape(rows))
