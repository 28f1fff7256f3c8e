"""Maps between Euclidean features and points, by `exp` and `log` at a manifold's origin.

The features of a point are one vector, of the manifold's dimension. In hyperbolic space they are
the spatial part of the tangent, and elsewhere its orthonormal coordinates. Those of a `Product` or
`Reshaped` are its factors', one after another, and do not depend on the factors' weights.
"""

from riemkit.backend import Tensor, native
from riemkit.manifolds._manifold import Manifold
from riemkit.manifolds._product import Product
from riemkit.manifolds._reshaped import Reshaped
from riemkit.manifolds.hyperbolic._base import Hyperbolic
from riemkit.numerics._batches import ravel, unravel


def fixed_shape(manifold: Manifold) -> tuple[int, ...] | None:
    """The shape of a point of a `Product` or `Reshaped`. Other manifolds take many sizes."""
    if isinstance(manifold, Product):
        return (manifold._size,)
    return manifold.shape if isinstance(manifold, Reshaped) else None


def require_geodesics(manifold: Manifold, caller: str) -> None:
    """Raise a `NotImplementedError` that names a factor without `exp` or `log`, if there is one."""
    if isinstance(manifold, (Product, Reshaped)):
        for part in manifold._parts:
            require_geodesics(part.manifold, caller)
    elif missing := [name for name in ("exp", "log") if not manifold.implements(name)]:
        raise NotImplementedError(
            f"{caller} needs geodesics on every factor, and {manifold!r} has no algorithm for "
            f"{' or '.join(missing)}. Map that factor by its `projx`, and use `split` and `join`."
        )


@native.no_autograph
def from_features(manifold: Manifold, features: Tensor, shape: tuple[int, ...] = ()) -> Tensor:
    """The points that have the features `[..., dim]`.

    Their `shape` is needed only where it is not fixed, and the space is not hyperbolic.
    """
    manifold, shape = manifold.unchecked(), fixed_shape(manifold) or shape
    if isinstance(manifold, Hyperbolic):
        return manifold.exp0(manifold.from_spatial(features))
    if isinstance(manifold, (Product, Reshaped)):
        pieces = unravel(features, manifold._coordinate_shapes(shape))
        parts = zip(manifold._parts, pieces, manifold._part_shapes(shape), strict=True)
        return manifold._join_point(
            [from_features(p.manifold, piece, own[p.copy_axes :]) for p, piece, own in parts]
        )
    origin = manifold.origin_like(native.full(shape, 0, features))
    return manifold.exp(origin, manifold.from_coordinates(origin, features))


@native.no_autograph
def to_features(manifold: Manifold, x: Tensor) -> Tensor:
    """The inverse of `from_features`."""
    manifold, shape = manifold.unchecked(), manifold._point_shape(x)
    if isinstance(manifold, Hyperbolic):
        return manifold.to_spatial(manifold.log0(x))
    if isinstance(manifold, (Product, Reshaped)):
        parts = zip(manifold._parts, manifold._split(x), strict=True)
        pieces = [to_features(part.manifold, piece) for part, piece in parts]
        return ravel(pieces, manifold._coordinate_shapes(shape))
    origin = manifold.origin_like(native.full(shape, 0, x))
    return manifold.to_coordinates(origin, manifold.log(origin, x))
