"""Where points and geodesics lie in the picture.

This is NumPy in float64, apart from the manifolds' own formulas: a picture needs even steps on the
page and not in the metric, and curves that reach the rim, which is infinitely far away.
"""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from riemkit.manifolds import Hyperboloid, Manifold, Poincare, Sphere, Stereographic
from riemkit.plot._arguments import Floats, as_floats

STEPS = 48  # Straight pieces of a drawn geodesic.
_TIMES = np.linspace(0, 1, STEPS + 1)
_SLACK = 0.01  # How far off its surface a point may be, relatively. It allows for bfloat16.
_RIM_SLACK = 1e-6


@dataclasses.dataclass(frozen=True)
class Surface:
    """A disc, a circle or a sphere, centred on the origin of axes with `dim` dimensions.

    A disc of infinite radius is the plane.
    """

    dim: int
    radius: float = 1.0
    is_disc: bool = False

    def arcs(self, starts: Floats, ends: Floats) -> Floats:
        """`[..., STEPS + 1, dim]`: the geodesics between two batches of places of one shape."""
        if self.radius == np.inf:
            return starts[..., None, :] + _TIMES[:, None] * (ends - starts)[..., None, :]
        if self.is_disc:
            return self.radius * _disc_arcs(starts / self.radius, ends / self.radius)
        return _great_arcs(starts, ends)


def locate(manifold: Manifold, value: Any, name: str, ax: Any) -> tuple[Surface, Floats]:
    """The surface that shows `manifold`, and the places of the points `value` on it."""
    if isinstance(manifold, Sphere):
        # No points have no size, so the axes decide between the sphere and the circle.
        sizes = (2, 3) if getattr(ax, "name", None) == "rectilinear" else (3, 2)
        x = _coordinates(manifold, value, name, sizes)
        norms = np.linalg.norm(x, axis=-1, keepdims=True)
        _require(manifold, x, name, np.abs(norms[..., 0] - 1) <= _SLACK)
        return Surface(x.shape[-1]), x / norms
    if isinstance(manifold, Stereographic) and (curvature := _curvature(manifold)) >= 0:
        if not curvature:
            return Surface(2, np.inf, is_disc=True), _coordinates(manifold, value, name, (2,))
        x = _coordinates(manifold, value, name, (2,)) * curvature**0.5
        down, around = (
            2 * np.arctan(np.hypot(x[..., 0], x[..., 1])),
            np.arctan2(x[..., 1], x[..., 0]),
        )
        return Surface(3), on_globe(down, around)
    if isinstance(manifold, Poincare | Stereographic):
        x, radius = _coordinates(manifold, value, name, (2,)), _radius(manifold)
        _require(manifold, x, name, np.hypot(x[..., 0], x[..., 1]) <= radius * (1 + _RIM_SLACK))
        return Surface(2, radius, is_disc=True), x
    if isinstance(manifold, Hyperboloid):
        x, radius = _coordinates(manifold, value, name, (3,)), _radius(manifold)
        time = np.hypot(radius, np.hypot(x[..., 1], x[..., 2]))
        _require(manifold, x, name, np.abs(x[..., 0] - time) <= _SLACK * time)
        return Surface(2, radius, is_disc=True), x[..., 1:] / (1 + time[..., None] / radius)
    given = repr(manifold) if isinstance(manifold, Manifold | type) else type(manifold).__name__
    raise TypeError(
        f"`manifold` must be a Poincare(), Hyperboloid(), Stereographic() or Sphere(); got {given}."
    )


def on_globe(down: Floats, around: Floats) -> Floats:
    """The places on the unit sphere at these angles from its top and about its axis."""
    across = np.sin(down)
    return np.stack([across * np.cos(around), across * np.sin(around), np.cos(down)], axis=-1)


def _coordinates(manifold: Manifold, value: Any, name: str, sizes: tuple[int, ...]) -> Floats:
    x = as_floats(value, name)
    if x.shape == (0,):
        return x.reshape(0, sizes[0])
    if not x.ndim or x.shape[-1] not in sizes:
        raise ValueError(
            f"{manifold!r}: `{name}` has shape {x.shape}, but only points of "
            f"{' or '.join(map(str, sorted(sizes)))} coordinates can be drawn."
        )
    _require(manifold, x, name, np.isfinite(x).all(axis=-1), "is not finite.")
    return x


def _require(
    manifold: Manifold,
    x: Floats,
    name: str,
    is_sound: NDArray[np.bool_] | np.bool_,
    fault: str = "is off the manifold. `projx` gives a nearby point that is on it.",
) -> None:
    if not is_sound.all():
        first = np.unravel_index(np.argmin(is_sound), is_sound.shape)
        index = "".join(f"[{i}]" for i in first)
        raise ValueError(f"{manifold!r}: `{name}{index}` = {x[first]} {fault}")


def _curvature(manifold: Stereographic) -> float:
    curvature = as_floats(manifold.curvature, "curvature")
    if curvature.size != 1 or not np.isfinite(curvature.item()):
        raise ValueError(f"A picture has one finite curvature; got {curvature}.")
    return float(curvature.item())


def _radius(manifold: Poincare | Hyperboloid | Stereographic) -> float:
    curvature = as_floats(manifold.curvature, "curvature")
    if curvature.size != 1 or not -np.inf < curvature.item() < 0:
        raise ValueError(f"A disc has one negative curvature; got {curvature}.")
    return float((-curvature.item()) ** -0.5)


def _disc_arcs(starts: Floats, ends: Floats) -> Floats:
    """In the unit disc, the geodesic from a to b is a circular arc at arg(1 − āb) to its chord."""
    a, b = (z[..., :1] + 1j * z[..., 1:] for z in (starts, ends))
    angle = np.angle(1 - a.conj() * b).clip(-np.pi / 2, np.pi / 2)
    chords = _TIMES * np.sinc(_TIMES * angle / np.pi) / np.sinc(angle / np.pi)
    arcs = a + (b - a) * chords * np.exp(1j * angle * (_TIMES - 1))
    return np.stack([arcs.real, arcs.imag], axis=-1)


def _great_arcs(starts: Floats, ends: Floats) -> Floats:
    """Opposite points are joined by way of the axis that is most nearly at right angles."""
    cos = np.vecdot(starts, ends)[..., None]
    across = ends - cos * starts
    sin = np.linalg.norm(across, axis=-1, keepdims=True)
    axis = np.eye(starts.shape[-1])[np.abs(starts).argmin(axis=-1)]
    across = np.where(sin > 1e-12, across, axis)
    across -= np.vecdot(starts, across)[..., None] * starts
    across /= np.linalg.norm(across, axis=-1, keepdims=True)
    angles = (np.arctan2(sin, cos) * _TIMES)[..., None]
    return np.cos(angles) * starts[..., None, :] + np.sin(angles) * across[..., None, :]
