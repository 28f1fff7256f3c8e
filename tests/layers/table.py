"""Every geometric layer, with its formula and its input. A row here puts it under shared tests."""

import dataclasses
import functools
from collections.abc import Callable

import keras
import numpy as np

import riemkit
from riemkit import layers
from riemkit.manifolds import Euclidean
from tests.budget import share
from tests.layers import formulas
from tests.oracles import BY_NAME, Geometry
from tests.support import array, tensor

FLAT, SPHERE, SPD = (BY_NAME[name] for name in ("Euclidean0", "Sphere", "SPDAffineInvariant"))
BALL, SHEET = BY_NAME["Poincare-5.0"], BY_NAME["Hyperboloid-5.0"]
SPACES = {BALL: formulas.Ball(5.0), SHEET: formulas.Sheet(5.0)}
SPACES |= {SPHERE: formulas.Globe(), SPD: formulas.Cone()}


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    make: Callable  # Takes the keyword arguments of any layer.
    formula: Callable  # Of one sample and the trainable weights.
    geometry: Geometry = FLAT  # Of the input.
    axes: tuple = ()  # Between the batch and a point.
    takes_batch: bool = False  # Whether the formula wants all samples at once.

    def __repr__(self):
        return self.name

    @property
    def shape(self):
        return (*self.axes, *self.geometry.shape)

    def inputs(self, rng, count=4):
        points = self.geometry.points(rng, count * int(np.prod(self.axes)))
        if self.geometry is SPHERE:  # In one hemisphere, where there is only one mean.
            points[:, 0] = np.abs(points[:, 0])
        return points.reshape(count, *self.shape) / (10 if self.geometry is FLAT else 1)

    def expected(self, x, *weights):
        if self.takes_batch:
            return self.formula(x, *weights)
        return np.array([self.formula(sample, *weights) for sample in x])

    def built(self, rng, dtype):
        """The layer, with weights that are far from where they start."""
        layer = self.make(dtype=dtype)
        layer.build((None, *self.shape))
        for weight in layer.trainable_weights:
            value = rng.uniform(-0.4, 0.4, weight.shape)
            manifold = riemkit.get_manifold(weight)
            if manifold in (g.manifold for g in SPACES):
                (geometry,) = (g for g in SPACES if g.manifold == manifold)
                point = weight.shape[-manifold.ndims :]
                value = geometry.points(rng, value.size // np.prod(point), point)
            elif manifold != Euclidean():
                value = array(manifold.projx(value))
            weight.assign(tensor(value.reshape(weight.shape), dtype))
        return layer


def case(layer, arguments, formula, geometry=FLAT, axes=(), takes_batch=False, **options):
    words = [layer.__name__, type(geometry.manifold).__name__, *map(str, axes), *options]
    make = functools.partial(layer, *arguments, **options)
    return Case("-".join(words), make, formula, geometry, axes, takes_batch)


def hyperbolic(geometry):
    manifold, space = geometry.manifold, SPACES[geometry]
    dense = functools.partial(formulas.hyperbolic_dense, space)
    return [
        dataclasses.replace(
            case(layers.ExpMap0, [manifold], space.exp0, axes=(3,)), name=f"ExpMap0-{geometry!r}"
        ),
        case(layers.LogMap0, [manifold], space.log0, geometry),
        case(layers.HyperbolicDense, [3, manifold, "tanh"], dense, geometry),
        case(
            layers.HyperbolicMLR,
            [3, manifold],
            functools.partial(formulas.hyperbolic_mlr, space),
            geometry,
        ),
    ]


def attention(geometry):
    formula = functools.partial(formulas.attention, SPACES[geometry])
    return case(
        layers.HyperbolicAttention, [2, 3, geometry.manifold], formula, geometry, (3,), value_dim=2
    )


def convolution(geometry):
    formula = functools.partial(formulas.hyperbolic_convolution, SPACES[geometry])
    arguments = [3, (2, 3), geometry.manifold, "tanh"]
    return case(layers.HyperbolicConv2D, arguments, formula, geometry, (3, 4))


def pooling(geometry):
    mean = functools.partial(formulas.mean, SPACES[geometry])
    return case(layers.FrechetPooling, [geometry.manifold], mean, geometry, (3,))


def batch_norm(geometry, **options):
    formula = functools.partial(formulas.batch_norm, SPACES[geometry])
    return case(
        layers.ManifoldBatchNorm, [geometry.manifold], formula, geometry, (), True, **options
    )


def prototypes(geometry, **options):
    def logits(x, points):
        distances = np.array([SPACES[geometry].dist(x, point) for point in points])
        return -(distances ** (1 + options.get("squared", 0))) / options.get("temperature", 1)

    return case(layers.ManifoldPrototypes, [3, geometry.manifold], logits, geometry, **options)


def recurrent(activation, function):
    def make(dtype=None, **options):
        cell = layers.OrthogonalRNNCell(4, activation, dtype=dtype)
        return keras.layers.RNN(cell, dtype=dtype, **options)

    formula = functools.partial(formulas.recurrence, activation=function)
    return Case(f"OrthogonalRNNCell-{activation}", make, formula, axes=(5, 2))


def dense(x, kernel, bias):
    return np.tanh(x @ kernel + bias)


# These take no single array of points, and have test files of their own.
ELSEWHERE = {"HyperbolicGraphConv", "LearnedCurvature", "ManifoldEmbedding"}
ONE_OF_EACH = [
    *hyperbolic(BALL),
    pooling(SPHERE),
    batch_norm(BALL, scale=True),
    prototypes(SHEET),
    case(layers.SPDBatchNorm, [], formulas.spd_batch_norm, SPD, takes_batch=True),
    case(layers.Covariance, [0.2], lambda x: formulas.covariance(x, 0.2), axes=(6, 3)),
    case(layers.BiMap, [2], lambda x, w: w.T @ x @ w, SPD),
    case(layers.ReEig, [1.0], lambda x: formulas.re_eig(x, 1.0), SPD),
    case(layers.LogEig, [], formulas.log_eig, SPD),
    case(layers.OrthogonalDense, [3, "tanh"], dense, axes=(2,)),
    case(layers.OrthogonalConv2D, [3, (2, 3)], formulas.convolution, axes=(4, 5, 2)),
    recurrent("modrelu", formulas.modrelu),
    attention(SHEET),
    convolution(BALL),
]
CASES = [
    *ONE_OF_EACH,
    *hyperbolic(SHEET),
    attention(BALL),
    convolution(SHEET),
    *map(pooling, (BALL, SHEET, SPD)),
    *(batch_norm(geometry) for geometry in (BALL, SHEET, SPHERE)),
    prototypes(BALL, squared=True),
    prototypes(SPHERE, temperature=0.1),
    prototypes(SPD),
    case(
        layers.ManifoldPrototypes,
        [3, Euclidean()],
        lambda x, points: -np.linalg.norm(x - points, axis=-1),
        axes=(4,),
    ),
    case(layers.SPDBatchNorm, [], formulas.spd_batch_norm, SPD, takes_batch=True, scale=True),
    case(
        layers.Covariance,
        [0],
        lambda x: formulas.covariance(x, 0, False),
        axes=(2, 3),
        center=False,
    ),
    case(layers.OrthogonalDense, [3, "tanh"], dense, axes=(2, 5)),
    case(layers.OrthogonalConv2D, [7, 2], formulas.convolution, axes=(3, 3, 1)),
    recurrent("tanh", lambda z, bias: np.tanh(z + bias)),
]
FOR_THIS_BACKEND = share(CASES, ONE_OF_EACH)
