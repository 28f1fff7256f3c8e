"""The axes that a call draws on. matplotlib is first imported here, and only when called."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def drawing(ax: Any, subject: str, *, dim: int = 2, is_square: bool = False) -> Iterator[Any]:
    """Yield the user's axes, or new ones. If the block raises, what it drew is removed."""
    try:
        from matplotlib.axes import Axes
    except ImportError as error:
        raise ImportError(
            "riemkit.plot needs matplotlib, which is the `plot` extra. Run "
            '`pip install ".[plot]"` in a clone of riemkit, or `pip install matplotlib`.'
        ) from error

    projection = "3d" if dim == 3 else "rectilinear"
    with contextlib.ExitStack() as undo:
        if ax is None:
            from matplotlib import pyplot

            figure = pyplot.figure(figsize=(5, 5) if is_square else None, layout="constrained")
            undo.callback(pyplot.close, figure)
            ax = figure.add_subplot(projection=projection)
        elif not isinstance(ax, Axes):
            raise TypeError(f"`ax` must be one matplotlib Axes; got {type(ax).__name__}.")
        elif ax.name != projection:
            call = 'add_subplot(projection="3d")' if dim == 3 else "add_subplot()"
            raise ValueError(
                f"{subject} needs axes from `figure.{call}`; `ax` has the projection {ax.name!r}."
            )
        undo.callback(_remove_all_but, ax, set(ax.get_children()))
        yield ax
        undo.pop_all()


def styled(kind: str, style: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """`style` over `defaults`, with short names such as `lw` spelled out for a kind of artist."""
    from matplotlib import cbook, collections, lines

    artist = {"line": lines.Line2D, "curves": collections.LineCollection}[kind]
    return defaults | cbook.normalize_kwargs(style, artist)


def _remove_all_but(ax: Any, kept: set[Any]) -> None:
    for artist in set(ax.get_children()) - kept:
        artist.remove()
