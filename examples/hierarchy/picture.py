"""Draw an embedded hierarchy in the disc."""

import re
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from matplotlib.transforms import Bbox
from numpy.typing import ArrayLike
from scipy.cluster.hierarchy import leaves_list, linkage

from hierarchy.graph import Floats, Hierarchy, Ids
from hierarchy.layout import on_circle, unit
from riemkit import plot
from riemkit.manifolds import Poincare

DISC = Poincare()
MOST_NODES = 1500  # Ordering the directions takes cubic time.
MOST_LABELS = 70
OUTERMOST = 0.96
COLOURS = [colormaps["tab10"](i) for i in (0, 1, 2, 3, 4, 5, 6, 8, 9)]
# Where a name may stand: its offset from the dot, in points, and the side that faces the dot.
SIDES = [
    ((0, 4), "center", "bottom"),
    ((0, -4), "center", "top"),
    ((6, 0), "left", "top"),
    ((-6, 0), "right", "top"),
    ((0, 18), "center", "bottom"),
]
GREY = (0.45, 0.45, 0.45, 1.0)


def draw(hierarchy: Hierarchy, points: ArrayLike, title: str, path: Path) -> None:
    """Save the picture of `show`, with a title and a caption."""
    figure = Figure(figsize=(11, 11.6), dpi=130)
    FigureCanvasAgg(figure)
    show(figure.add_axes((0.02, 0.05, 0.96, 0.9)), hierarchy, points)
    figure.suptitle(title, fontsize=14, parse_math=False)
    figure.text(0.5, 0.015, _caption(*np.shape(points)), ha="center", fontsize=9.5, color="0.3")
    figure.savefig(path)


def show(axes: Axes, hierarchy: Hierarchy, points: ArrayLike) -> None:
    """Draw the nodes with the largest subtrees, their links and their names."""
    points = np.asarray(points, np.float64)
    sizes, colours = hierarchy.descendant_counts, branch_colours(hierarchy)
    # An ancestor is larger than its descendants, so each node that is shown has its parents too.
    shown = np.argsort(-sizes, kind="stable")[:MOST_NODES]
    links = hierarchy.links[np.isin(hierarchy.links[:, 0], shown)]
    places = np.zeros((len(points), 2))
    places[shown] = flatten(points[shown])

    widths = 0.5 + 0.25 * np.log1p(sizes[links[:, 0]])
    plot.edges(DISC, places, links, ax=axes, color=colours[links[:, 0]], lw=widths, alpha=0.45)
    areas = 5 + 200 / np.sqrt(len(shown)) + 3 * np.sqrt(np.minimum(sizes[shown], 1000))
    plot.points(DISC, places[shown], ax=axes, s=areas, color=colours[shown], lw=0)
    axes.apply_aspect()  # Names are measured where they will be drawn.
    _label(axes, hierarchy, shown, places)


def flatten(points: Floats) -> Floats:
    """Places in the unit disc for points of a unit ball.

    Nearly all points are too close to the rim to tell apart, so hyperbolic distances from the
    centre are shrunk by one factor. Above two dimensions no plane keeps branches apart; there the
    directions are clustered, and spread evenly round the circle in the order of the clusters.
    """
    depths = np.arctanh(np.linalg.norm(points, axis=1))
    radii = np.tanh(depths * np.arctanh(OUTERMOST) / max(depths.max(), 1e-12))
    if points.shape[1] == 2:
        angles = np.arctan2(points[:, 1], points[:, 0])
    else:
        order = leaves_list(linkage(unit(points), "average", optimal_ordering=True))
        angles = 2 * np.pi * np.argsort(order) / len(points)
    return radii[:, None] * on_circle(angles)


def branch_colours(hierarchy: Hierarchy) -> Floats:
    """A colour for each of the largest separate subtrees, of at most 2/5 of the nodes."""
    sizes, (nodes, ancestors) = hierarchy.descendant_counts, hierarchy.pairs.T
    colours = np.tile(GREY, (len(sizes), 1))
    taken, palette = np.zeros(len(sizes), bool), list(COLOURS)
    for top in np.argsort(-sizes, kind="stable"):
        if not palette or not sizes[top]:
            break
        if not taken[top] and sizes[top] <= 0.4 * len(sizes):
            branch = np.append(nodes[ancestors == top], top)
            colours[branch], taken[branch] = palette.pop(0), True
    return colours


def _label(axes: Axes, hierarchy: Hierarchy, largest_first: Ids, places: Floats) -> None:
    """Name nodes in turn where that covers no other name, trying hardest for the first few."""
    boxes: list[Bbox] = []
    sizes = hierarchy.descendant_counts
    for node in largest_first[: 5 * MOST_LABELS]:
        name = re.sub(r"\.n\.\d+$", "", hierarchy.names[node]).replace("_", " ")
        for offset, horizontal, vertical in SIDES if len(boxes) < 15 else SIDES[:2]:
            text = axes.annotate(
                name if len(name) <= 28 else f"{name[:27]}…",
                tuple(places[node]),
                offset,
                textcoords="offset points",
                ha=horizontal,
                va=vertical,
                fontsize=9 + 5 * np.sqrt(sizes[node] / sizes.max()),
                path_effects=[withStroke(linewidth=3, foreground="white")],
                parse_math=False,
                zorder=4,
            )
            box = text.get_window_extent().padded(4)
            if not box.count_overlaps(boxes):
                boxes.append(box)
                if offset[1] > 10:  # Too far from its dot to go without a pointer.
                    line = {"arrowstyle": "-", "lw": 0.7, "shrinkA": 0}
                    axes.annotate("", text.xy, offset, textcoords="offset points", arrowprops=line)
                break
            text.remove()
        if len(boxes) == MOST_LABELS:
            return


def _caption(nodes: int, dim: int) -> str:
    angle = "as learned" if dim == 2 else f"neighbours in {dim} dimensions side by side"
    part = f" The {MOST_NODES:,} nodes with the largest subtrees are shown."
    return (
        f"Radius: learned distance from the centre, scaled down. Angle: {angle}.\n"
        "Lines join children to parents; colours mark the largest branches."
        + (part if nodes > MOST_NODES else "")
    )
