"""Draw on the Poincaré disc and the sphere, and draw what a solver did, with matplotlib.

matplotlib is the `plot` extra, and is imported by the first call. Each function draws on `ax`, or
in a new figure, and returns the axes. None shows the figure.
"""

from riemkit.plot._geometry import edges, geodesics, path, points
from riemkit.plot._history import history

__all__ = ["edges", "geodesics", "history", "path", "points"]
