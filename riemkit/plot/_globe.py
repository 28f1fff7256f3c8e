"""Artists on the unit sphere in 3D axes, which are faint on its far side.

mplot3d hides nothing behind a surface. These project themselves each time that they are drawn, so
the far side stays right when the view is turned.
"""

from typing import Any

import numpy as np
from matplotlib.artist import allow_rasterization
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Circle
from matplotlib.text import Annotation
from numpy.typing import NDArray

from riemkit.plot._arguments import Floats

FAINT = 0.25
FAINT_TEXT = 0.45


def follow_the_view(artist: Any, places: Floats) -> None:
    """Move a plain artist to places on the sphere, by changing its class as mplot3d does."""
    kinds = {PathCollection: Dots, Line2D: Line, LineCollection: Curves, Annotation: Label}
    artist.__class__, artist.places = kinds[type(artist)], places


def _project(ax: Any, places: Floats) -> tuple[Floats, NDArray[np.bool_]]:
    """Where places are in the plane of the axes, and whether they face the viewer."""
    matrix = ax.get_proj()
    seen = places @ matrix[:, :3].T + matrix[:, 3]
    depths = seen[..., 2] / seen[..., 3] - matrix[2, 3] / matrix[3, 3]
    return seen[..., :2] / seen[..., 3:], depths <= 1e-12


class _TwoSided:
    """Draws itself twice: the far side faintly, and then the near side."""

    places: Floats | None = None  # A legend makes a copy that has none.

    def do_3d_projection(self) -> float:
        """mplot3d asks each collection for a depth to sort by."""
        return 0.0

    @allow_rasterization
    def draw(self: Any, renderer: Any) -> None:
        draw = super().draw  # type: ignore[misc]
        if self.places is None:
            draw(renderer)
            return
        flat, is_near = _project(self.axes, self.places)
        alpha = self.get_alpha()
        faint = FAINT * (1 if alpha is None else alpha)
        for is_shown, opacity in (self._far_side(is_near), faint), (is_near, alpha):
            self._move(np.where(is_shown[..., None], flat, np.nan))
            self.set_alpha(opacity)
            draw(renderer)
        self._move(flat)
        self.stale = False

    def _far_side(self, is_near: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """It takes in the first near place of a curve, to leave no gap at the outline."""
        is_far = ~is_near
        is_far[..., 1:] |= ~is_near[..., :-1]
        is_far[..., :-1] |= ~is_near[..., 1:]
        return is_far


class Dots(_TwoSided, PathCollection):
    def _move(self, flat: Floats) -> None:
        self.set_offsets(flat)

    def _far_side(self, is_near: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return ~is_near


class Line(_TwoSided, Line2D):
    def _move(self, flat: Floats) -> None:
        self.set_data(flat.T)


class Curves(_TwoSided, LineCollection):
    def _move(self, flat: Floats) -> None:
        self.set_segments(list(flat))


class Label(Annotation):
    places: Floats

    def draw(self, renderer: Any) -> None:
        alpha = self.get_alpha()
        if not self._move():
            self.set_alpha(FAINT_TEXT * (1 if alpha is None else alpha))
        super().draw(renderer)
        self.set_alpha(alpha)
        self.stale = False

    def get_tightbbox(self, renderer: Any = None) -> Any:
        self._move()
        return super().get_tightbbox(renderer)

    def _move(self) -> bool:
        flat, is_near = _project(self.axes, self.places)
        self.xy = tuple(flat)
        return bool(is_near)


class Outline(Circle):
    def do_3d_projection(self) -> float:
        """In any view, the squared lengths of the three unit axes sum to 2 radii squared."""
        centre = _project(self.axes, np.zeros(3))[0]
        poles = _project(self.axes, np.eye(3))[0] - centre
        self.set_center(tuple(centre))
        self.set_radius(float(np.sqrt(np.square(poles).sum() / 2)))
        return 0.0
