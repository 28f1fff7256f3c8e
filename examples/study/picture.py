"""The picture of a study: what each network has learned, and how fast."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray

from study.comparison import Result
from study.data import Data

COLOURS = colormaps["tab10"]


def draw(
    figure: Figure,
    results: Sequence[Result],
    data: Data,
    show: Callable[[Axes, Result, Data], None],
) -> None:
    figure.set_layout_engine("constrained")
    *panels, last = figure.subplots(1, len(results) + 1)
    for axes, result in zip(panels, results, strict=True):
        show(axes, result, data)
        axes.set_title(f"{result.name}: {result.score} on the test split")
    dots, names = panels[0].get_legend_handles_labels()
    if dots:
        options = {"ncols": len(names), "markerscale": 2.5, "frameon": False}
        figure.legend(dots, names, loc="outside lower center", **options)
    _curves(last, results)


def _curves(axes: Axes, results: Sequence[Result]) -> None:
    for result, colour in zip(results, ("crimson", "dimgray"), strict=True):
        for seed, run in enumerate(result.runs):
            epochs, label = np.arange(len(run.curve)) + 1, None if seed else result.name
            axes.plot(epochs, run.curve, ".-", color=colour, lw=1, ms=3, alpha=0.8, label=label)
    axes.set(title="Validation accuracy of each seed", xlabel="epoch")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")


def features(model: keras.Model, x: NDArray[np.float32]) -> NDArray[Any]:
    """What the last layer of a model receives."""
    body = keras.Model(model.inputs[0], model.layers[-1].input)
    return body.predict(x, batch_size=1000, verbose=0)


def scatter(axes: Axes, points: NDArray[Any], data: Data, size: float) -> None:
    """A dot for each sample of the test split, in the colour of its class."""
    axes.scatter(points[:, 0], points[:, 1], s=size, color=COLOURS(data.test.y), linewidths=0)
    for label, name in enumerate(data.classes):
        axes.scatter([], [], s=12, color=COLOURS(label), label=name)
