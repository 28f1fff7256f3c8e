"""Each geometry once more, by other formulas, in NumPy, SciPy and mpmath.

An oracle's methods take and return one float64 point or tangent; `exp` and `exact_dist` also take
arrays of mpmath numbers. Adding a row to `GEOMETRIES` puts a manifold under the whole contract,
the optimizers and the embedding layer.
"""

from riemkit import manifolds
from tests.budget import share
from tests.oracles import (
    complex_matrices,
    complex_vectors,
    composite,
    correlation,
    low_rank,
    other_frames,
    siegel,
    spd,
    stereographic,
)
from tests.oracles.elementary import DoublyStochastic, Flat, Positive, Simplex, Sphere
from tests.oracles.frames import Frames, Grassmannian, Rotations, Stiefel
from tests.oracles.geometry import Geometry
from tests.oracles.hyperbolic import Hyperboloid, Poincare

__all__ = ["Frames", "Geometry", "spd"]


FRAMES, SQUARES = ((7, 3), (3, 3), (4, 1)), ((3, 3), (1, 1))
CURVATURES = (-1.0, -5.0, -1e-6)
BASIC = [
    Geometry(manifolds.Euclidean(), Flat(), ((),), unit=10),
    Geometry(manifolds.Euclidean(2), Flat(), ((2, 3),), unit=10),
    Geometry(manifolds.Sphere(), Sphere(), ((5,), (2,))),
    *(
        Geometry(manifolds.Stiefel(*options), Stiefel(*options), FRAMES)
        for options in [("euclidean", "polar"), ("canonical", "qr"), ("canonical", "cayley")]
    ),
    Geometry(manifolds.Grassmannian(), Grassmannian(), ((7, 3), (3, 2), (4, 1))),
    *(
        Geometry(manifolds.Poincare(k), Poincare(k), ((5,), (1,)), unit=(-k) ** -0.5)
        for k in CURVATURES
    ),
    *(
        Geometry(manifolds.Hyperboloid(k), Hyperboloid(k), ((5,), (2,)), unit=(-k) ** -0.5)
        for k in CURVATURES
    ),
    Geometry(manifolds.SpecialOrthogonal(), Rotations(), ((5, 5), (3, 3), (2, 2))),
    Geometry(manifolds.SpecialEuclidean(2.5), composite.RigidMotions(2.5), ((4, 4), (2, 2))),
    Geometry(manifolds.SPDAffineInvariant(), spd.AffineInvariant(), SQUARES),
    Geometry(manifolds.SPDLogEuclidean(), spd.LogEuclidean(), SQUARES),
    Geometry(manifolds.SPDLogCholesky(), spd.LogCholesky(), SQUARES),
    Geometry(manifolds.SPDBuresWasserstein(), spd.BuresWasserstein(), SQUARES),
    Geometry(manifolds.Cholesky(), composite.Cholesky(), SQUARES),
    Geometry(manifolds.Positive(), Positive(), ((),)),
    Geometry(manifolds.Simplex(), Simplex(), ((5,), (2,))),
    Geometry(
        manifolds.DoublyStochastic(),
        DoublyStochastic(),
        ((3, 3), (2, 2)),
        lacks=("exp", "log", "ptransp"),
    ),
    Geometry(
        manifolds.Product(
            (manifolds.Sphere(), (2, 3)),
            (manifolds.Positive(), 2),
            (manifolds.Euclidean(2), (1, 2)),
            weights=(1, 1, 2.5),
        ),
        composite.Product(
            [(Sphere(), (3,))] * 2 + [(Positive(), ())] * 2 + [(composite.Weighted(2.5), (1, 2))]
        ),
        ((10,),),
    ),
    Geometry(
        manifolds.Reshaped(manifolds.Cholesky(), (2, 1, 2), transpose=True),
        composite.Transposed(composite.Cholesky()),
        ((2, 1, 2),),
    ),
]
# These are mostly made of the formulas above. TensorFlow and JAX compile and check each of them in
# tests/manifolds/test_compiled.py, and cannot afford the other shared tests.
FURTHER = [
    *complex_vectors.ROWS,
    *other_frames.ROWS,
    *correlation.ROWS,
    *siegel.ROWS,
    *complex_matrices.ROWS,
    *stereographic.ROWS,
    *low_rank.ROWS,
]
GEOMETRIES = share(BASIC + FURTHER, BASIC)
BY_NAME = {repr(geometry): geometry for geometry in BASIC + FURTHER}
# A curvature changes only the constants in what is compiled.
DISTINCT_CODE = [
    g for g in GEOMETRIES if g in FURTHER or getattr(g.manifold, "curvature", -5.0) == -5.0
]
FOR_THIS_BACKEND = share(GEOMETRIES, DISTINCT_CODE)
# For what the engine does alike on every manifold: points of 0, 1 and 2 axes, and of factors.
ONE_OF_EACH = [
    BY_NAME[name]
    for name in ("Euclidean0", "Sphere", "Stiefeleuclidean-polar", "Poincare-5.0", "Product")
]


def having(method):
    """The geometries with this operation. A retraction makes no difference to it."""
    twin = share("cayley", "canonical")
    return [g for g in FOR_THIS_BACKEND if g.has(method) and twin not in repr(g)]
