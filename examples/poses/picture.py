"""Draw a pose graph before and after it is solved."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from poses.graph import Floats, Mask, PoseGraph


def draw(
    graph: PoseGraph, panels: Mapping[str, Floats], is_kept: Mask, title: str, path: Path
) -> None:
    """Save a panel for each set of poses, under its caption."""
    figure = Figure(figsize=(6.5 * len(panels), 7), dpi=120, layout="constrained")
    projection = {"projection": "3d"} if graph.dim == 3 else {}
    row = figure.subplots(1, len(panels), subplot_kw=projection, squeeze=False)[0]
    for axes, (caption, poses) in zip(row, panels.items(), strict=True):
        _show(axes, graph, poses[:, :-1, -1], is_kept)
        axes.set_title(caption)
    legend = figure.legend(handles=row[0].lines, loc="outside lower center", ncols=4, frameon=False)
    for line in legend.get_lines():
        line.set(linewidth=2, alpha=1)
    figure.suptitle(title, fontsize=14, parse_math=False)
    with matplotlib.rc_context({"agg.path.chunksize": 10_000}):  # Agg refuses a huge path.
        figure.savefig(path)


def _show(axes: Any, graph: PoseGraph, positions: Floats, is_kept: Mask) -> None:
    is_step = np.abs(graph.edges[:, 1] - graph.edges[:, 0]) == 1
    width = np.clip(40 / np.sqrt(len(positions)), 0.25, 1.5)
    for label, chosen, colour, alpha in [
        ("rejected closures", ~is_kept, "tab:red", 0.3),
        ("loop closures", is_kept & ~is_step, "tab:orange", 0.6),
        ("trajectory", is_kept & is_step, "tab:blue", 1.0),
    ]:
        if chosen.any():
            # One line, broken by NaNs, is drawn far sooner than a collection of many.
            segments = np.insert(positions[graph.edges[chosen]], 2, np.nan, axis=1)
            line = segments.reshape(-1, graph.dim).T
            axes.plot(*line, color=colour, alpha=alpha, linewidth=width, label=label)
    axes.plot(*positions[graph.is_anchor].T, "o", color="black", markersize=4, label="held fixed")
    axes.set(**{f"{name}label": name for name in "xyz"[: graph.dim]})
    if graph.dim == 3:
        axes.set_box_aspect(None, zoom=0.9)  # The layout leaves no room for the label of z.
    axes.set_aspect("equal", adjustable="datalim")
