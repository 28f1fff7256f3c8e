"""The artists of a picture. This module imports matplotlib, so a call imports it late."""

from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.patches import Circle
from matplotlib.patheffects import withStroke
from matplotlib.text import Annotation

from riemkit.plot import _globe
from riemkit.plot._arguments import Floats
from riemkit.plot._surfaces import Surface, on_globe

_MARGIN = 1.06
_TINT = (0.5, 0.5, 0.5, 0.05)  # Clear enough for any background, and for what the user has drawn.


class Canvas:
    """Makes plain artists, which on a sphere then follow the view."""

    def __init__(self, ax: Any, surface: Surface) -> None:
        self.ax, self.surface = ax, surface

    def dots(self, places: Floats, style: dict[str, Any]) -> None:
        self._place(Axes.scatter(self.ax, places[:, 0], places[:, 1], **style), places)

    def line(self, places: Floats, style: dict[str, Any]) -> None:
        self._place(Axes.plot(self.ax, places[:, 0], places[:, 1], **style)[0], places)

    def curves(self, places: Floats, style: dict[str, Any]) -> None:
        curves = LineCollection(list(places[..., :2]), **style)
        self._place(self.ax.add_collection(curves, autolim=self.surface.radius == np.inf), places)

    def labels(self, places: Floats, texts: dict[int, str], *, is_above: bool) -> None:
        halo = [withStroke(linewidth=2.5, foreground=self.ax.get_facecolor())]
        for index, text in texts.items():
            label = Annotation(
                text,
                tuple(places[index, :2]),
                (0, 5 if is_above else 0),
                textcoords="offset points",
                ha="center",
                va="bottom" if is_above else "center",
                fontsize=rcParams["font.size"] * (1 if is_above else 0.85),
                path_effects=halo,
                clip_on=False,
                zorder=4,
            )
            self._place(self.ax.add_artist(label), places[index])

    def backdrop(self) -> None:
        """Draw the outline and frame it, unless an earlier call has: the user may have zoomed."""
        ax, radius = self.ax, self.surface.radius
        if radius == np.inf:  # The plane has no outline, and the data sets the frame.
            ax.set_aspect("equal")
            ax.autoscale_view()
            return
        name = f"riemkit-outline-{radius:.6g}"
        outlines = [p for p in ax.patches if (p.get_gid() or "").startswith("riemkit-outline")]
        if any(outline.get_gid() == name for outline in outlines):
            return
        style: dict[str, Any] = {"facecolor": _TINT, "edgecolor": "0.45", "gid": name, "zorder": 1}
        reach = _MARGIN * max([radius, *(outline.radius for outline in outlines)])
        ax.set(xlim=(-reach, reach), ylim=(-reach, reach))
        ax.set_axis_off()
        if self.surface.dim == 2:
            ax.add_patch(Circle((0, 0), radius, fill=self.surface.is_disc, **style))
            ax.set_aspect("equal")
            return
        ax.set_zlim(-reach, reach)
        ax.set_proj_type("ortho")
        ax.set_box_aspect((1, 1, 1), zoom=1.65)
        ax.computed_zorder = False
        ax.add_artist(_globe.Outline((0, 0), radius, **style))
        self.curves(_graticule(), {"color": "0.5", "alpha": 0.3, "linewidth": 0.5, "zorder": 1})

    def _place(self, artist: Any, places: Floats) -> None:
        if self.surface.dim == 3:
            _globe.follow_the_view(artist, places)


def _graticule() -> Floats:
    """Meridians and parallels, 30 degrees apart."""
    turn, marks = np.linspace(0, 2 * np.pi, 121), np.radians(np.arange(0, 180, 30))[:, None]
    meridians = np.broadcast_arrays(turn, marks)
    parallels = np.broadcast_arrays(marks[1:], turn)
    return on_globe(*np.concatenate([meridians, parallels], axis=1))
