"""Minimise the chordal cost with `riemkit.least_squares`."""

from collections.abc import Callable

import keras
import numpy as np

import riemkit
from poses.graph import Floats, PoseGraph
from riemkit.backend import Tensor
from riemkit.manifolds import SpecialEuclidean
from riemkit.solvers import Residuals, Result


def between(a: Tensor, b: Tensor, measured: Tensor, root_weights: Tensor) -> Tensor:
    """The entries of `[Rⱼ − Rᵢ R̃ | tⱼ − tᵢ − Rᵢ t̃]`, with each column weighted."""
    error = (b - a @ measured)[:, :-1] * root_weights[:, None]
    return keras.ops.reshape(error, (-1, error.shape[1] * error.shape[2]))


def solve(
    graph: PoseGraph,
    start: Floats,
    loss: str = "linear",
    scale: float = 1.0,
    residual: Callable[..., Tensor] = between,
) -> Result:
    """Move all poses but the anchors."""
    edges = Residuals(
        residual,
        [("poses", graph.edges[:, 0]), ("poses", graph.edges[:, 1])],
        args=(graph.measured, np.sqrt(graph.weights)),
        loss=loss,
        scale=scale,
    )
    anchors = np.flatnonzero(graph.is_anchor)
    return riemkit.least_squares(
        [edges], {"poses": start}, {"poses": SpecialEuclidean()}, fixed={"poses": anchors}
    )


def solution(result: Result) -> Floats:
    return keras.ops.convert_to_numpy(result.x["poses"])
