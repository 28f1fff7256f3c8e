"""Points, geodesics and paths on the disc and the sphere."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from riemkit.backend import Tensor
from riemkit.manifolds import Manifold
from riemkit.plot._arguments import Floats, Labels, as_pairs, as_texts
from riemkit.plot._axes import drawing, styled
from riemkit.plot._surfaces import STEPS, Surface, locate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from riemkit.plot._canvas import Canvas


def points(
    manifold: Manifold, x: Tensor, *, labels: Labels = None, ax: "Axes | None" = None, **style: Any
) -> "Axes":
    """Draw a dot for each point.

    The first call on some axes also draws the disc or the sphere, and frames it. On the sphere, the
    far side is faint from whichever side it is seen.

    Args:
        manifold: `Poincare` with 2 coordinates, or `Hyperboloid` with 3, both drawn in the Poincaré
            disc of their curvature; or `Sphere`, with 3 coordinates or with 2 for the circle; or
            `Stereographic` with 2, drawn in the disc, in the plane, or on the unit sphere with its
            origin at the top.
        x: One point or any batch of them: a tensor, variable, array or list. Points on the rim of
            the disc are allowed.
        labels: A text for each point, with `None` for none; or a dict of texts by index.
        ax: Where to draw: 3D axes for the sphere, and otherwise plain ones. By default, a new
            figure.
        **style: Options of `Axes.scatter`, such as `c`, `s` and `label`.

    Returns:
        The axes.

    Raises:
        TypeError: If the manifold cannot be drawn.
        ValueError: If a point has the wrong size or is off the manifold, or the labels or the axes
            do not fit. Nothing is drawn then.
        ImportError: If matplotlib is not installed.

    Examples:
        >>> from riemkit.manifolds import Poincare
        >>> ax = points(Poincare(), [[0.0, 0.0], [0.6, 0.3]], labels=["root", "leaf"])
        >>> [text.get_text() for text in ax.texts]
        ['root', 'leaf']
    """
    surface, places = locate(manifold, x, "x", ax)
    places = places.reshape(-1, surface.dim)
    texts = as_texts(labels, len(places), "points")
    with _canvas(surface, ax) as canvas:
        canvas.dots(places, {"s": 20, "zorder": 3} | style)
        canvas.labels(places, texts, is_above=True)
    return canvas.ax


def geodesics(
    manifold: Manifold,
    x: Tensor,
    y: Tensor,
    *,
    labels: Labels = None,
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """Draw the shortest curve from each `x` to its `y`.

    Opposite points of a sphere are joined by one of their half circles.

    Args:
        manifold: As for `points`.
        x: The starts.
        y: The ends. The two batches broadcast.
        labels: A text for the middle of each curve, or a dict of texts by index.
        ax: As for `points`.
        **style: Options of `LineCollection`, such as `color` and `linewidth`, each of which may
            have an entry for each curve.

    Returns:
        The axes.

    Examples:
        >>> from riemkit.manifolds import Sphere
        >>> ax = geodesics(Sphere(), [0, 0, 1], [[1, 0, 0], [0, 1, 0]], color="crimson")
        >>> ax.name
        '3d'
    """
    surface, starts = locate(manifold, x, "x", ax)
    other, ends = locate(manifold, y, "y", ax)
    batches = zip(reversed(starts.shape), reversed(ends.shape), strict=False)
    if other != surface or any(a != b and 1 not in (a, b) for a, b in batches):
        raise ValueError(
            f"{manifold!r}: `x` and `y` must be points of one size, in batches that broadcast; got "
            f"{starts.shape[:-1]} and {ends.shape[:-1]} points, in {surface.dim} and {other.dim} "
            "dimensions."
        )
    return _curves(surface, surface.arcs(*np.broadcast_arrays(starts, ends)), labels, ax, style)


def edges(
    manifold: Manifold,
    x: Tensor,
    pairs: Tensor,
    *,
    labels: Labels = None,
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """Draw the edges of a graph as geodesics. `points` draws its nodes.

    Args:
        manifold: As for `points`.
        x: `[nodes, coordinates]`: the nodes.
        pairs: `[edges, 2]`: the two ends of each edge, as indices into `x`.
        labels: A text for the middle of each edge, or a dict of texts by row of `pairs`.
        ax: As for `points`.
        **style: As for `geodesics`.

    Returns:
        The axes.

    Examples:
        >>> from riemkit.manifolds import Poincare
        >>> x = [[0.0, 0.2], [0.7, 0.3], [-0.5, 0.6]]
        >>> ax = edges(Poincare(), x, [(1, 0), (2, 0)], labels=["is a", "part of"])
        >>> ax = points(Poincare(), x, labels=["car", "taxi", "wheel"], ax=ax)
        >>> len(ax.texts)
        5
    """
    surface, places = locate(manifold, x, "x", ax)
    if places.ndim != 2:
        raise ValueError(f"`x` must have the shape [nodes, coordinates]; got {places.ndim} axes.")
    starts, ends = places[as_pairs(pairs, len(places)).T]
    return _curves(surface, surface.arcs(starts, ends), labels, ax, style)


def path(manifold: Manifold, x: Tensor, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
    """Draw a sequence of points, such as an optimizer's, with a geodesic from each to the next.

    Args:
        manifold: As for `points`.
        x: The points in order, along the first axis. Further batch axes hold several paths.
        ax: As for `points`.
        **style: Options of `Axes.plot`, such as `color` and `label`. Markers stand on the points;
            `marker=""` leaves them out.

    Returns:
        The axes.

    Examples:
        >>> from riemkit.manifolds import Sphere
        >>> ax = path(Sphere(), [[1.0, 0.0, 0.0], [0.6, 0.8, 0.0], [0.0, 0.6, 0.8]], label="SGD")
        >>> ax.get_legend_handles_labels()[1]
        ['SGD']
    """
    surface, places = locate(manifold, x, "x", ax)
    if places.ndim < 2:
        raise ValueError("`x` must be a sequence of points; got a single point.")
    # Each point heads a block of the line. That of the last one is empty, and parts two paths.
    blocks = np.full((*places.shape[:-1], STEPS, surface.dim), np.nan)
    blocks[:-1] = surface.arcs(places[:-1], places[1:])[..., :-1, :]
    blocks[..., 0, :] = places
    line = np.moveaxis(blocks, 0, -3).reshape(-1, surface.dim)
    with _canvas(surface, ax) as canvas:
        canvas.line(line, styled("line", style, marker=".", markevery=STEPS))
    return canvas.ax


def _curves(
    surface: Surface, arcs: Floats, labels: Labels, ax: "Axes | None", style: dict[str, Any]
) -> "Axes":
    arcs = arcs.reshape(-1, STEPS + 1, surface.dim)
    texts = as_texts(labels, len(arcs), "curves")
    with _canvas(surface, ax) as canvas:
        style = styled("curves", style, linewidth=1.2)
        if not style.keys() & {"color", "colors", "edgecolor", "array"}:
            style["color"] = "0.45"
        canvas.curves(arcs, style)
        canvas.labels(arcs[:, STEPS // 2], texts, is_above=False)
    return canvas.ax


@contextlib.contextmanager
def _canvas(surface: Surface, ax: "Axes | None") -> Iterator["Canvas"]:
    subject = "The disc" if surface.is_disc else {2: "The circle", 3: "The sphere"}[surface.dim]
    with drawing(ax, subject, dim=surface.dim, is_square=True) as axes:
        from riemkit.plot._canvas import Canvas

        canvas = Canvas(axes, surface)
        yield canvas
        canvas.backdrop()  # Last, so that a style which matplotlib refuses changes no setting.
