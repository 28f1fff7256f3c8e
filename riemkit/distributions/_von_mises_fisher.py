"""The von Mises–Fisher distribution on the sphere."""

import math
from typing import Any

import keras

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of
from riemkit.distributions._bessel import moments
from riemkit.distributions._distribution import Distribution, per_point
from riemkit.distributions._polar_angle import polar_angle
from riemkit.manifolds import Sphere
from riemkit.numerics._norms import dot, normalize

# The largest concentration. Derivatives pass through the inverse of its cube.
_LARGEST = {"float32": 1e12, "float64": 1e100}


class VonMisesFisher(Distribution):
    """Unit vectors with a density proportional to `exp(concentration · loc·x)`.

    Samples come from the inverse CDF of their angle to `loc`, with no rejection, so their gradients
    are unbiased in both parameters. Variables are read at each call.

    Args:
        loc: The mean directions, `[*batch, d]`: unit vectors of at least 2 coordinates.
        concentration: A number from 0, the uniform distribution, up to 1e12, or 1e100 in float64;
            or one for each direction, as `[*batch]` or `[*batch, 1]`. It broadcasts with the batch
            of `loc`.

    Raises:
        ValueError: If a point is off the sphere, a concentration is out of range, or the shapes
            do not fit. Compiled code gives NaN for the first two.

    Examples:
        >>> cap = VonMisesFisher([0.0, 0.0, 1.0], [1.0, 50.0])
        >>> tuple(cap.sample(5, seed=0).shape)
        (5, 2, 3)
        >>> [round(float(kl), 3) for kl in cap.kl_to_uniform()]
        [0.152, 3.605]
    """

    def __init__(self, loc: Any, concentration: Any) -> None:
        self.loc, self.concentration = loc, concentration
        self._read()

    @native.no_autograph
    def sample(self, n: int, seed: int | keras.random.SeedGenerator | None = None) -> Tensor:
        """`n` points from each distribution, as `[n, *batch, d]`, differentiable in the parameters.

        Args:
            n: The number of samples.
            seed: An integer, which gives the same points each time, or a `SeedGenerator`.
        """
        kappa, loc = self._read()
        size = loc.shape[-1]
        noise = self._noise(n, loc, size, seed)
        angle = polar_angle(noise[..., :1], kappa, size)
        direction = normalize(noise[..., 1:], default=constant((size - 1) ** -0.5, loc))
        # The basis jumps as `loc` moves, but uniform directions are the same in every basis.
        across = Sphere().unchecked().from_coordinates(loc, direction)
        return ops.cos(angle) * loc + ops.sin(angle) * across

    @native.no_autograph
    def log_prob(self, x: Any) -> Tensor:
        """The log density with respect to the sphere's area.

        Args:
            x: Unit vectors, `[..., d]`, whose batch broadcasts with the distribution's.
        """
        kappa, loc, x = self._read(x=x)
        size = loc.shape[-1]
        # κ (loc·x − 1) from the chord, which does not cancel near `loc`.
        exponent = -kappa * dot(x - loc, x - loc) / 2
        return (exponent - moments(kappa, size).log_m_less_kappa - _log_area(loc))[..., 0]

    @native.no_autograph
    def kl_to_uniform(self) -> Tensor:
        """The Kullback–Leibler divergence to the uniform distribution, as `[*batch]`."""
        return _kl_to_uniform(*self._read())

    @native.no_autograph
    def entropy(self) -> Tensor:
        """The entropy with respect to the sphere's area, as `[*batch]`."""
        kappa, loc = self._read()
        return _log_area(loc) - _kl_to_uniform(kappa, loc)

    @native.no_autograph
    def mean(self) -> Tensor:
        """The expected vector, `[*batch, d]`. It points along `loc`, and is shorter than 1."""
        kappa, loc = self._read()
        found = moments(kappa, loc.shape[-1])
        return ops.where(found.mean < 0.5, found.mean, 1 - found.one_less_mean) * loc

    @native.no_autograph
    def _read(self, **others: Any) -> list[Tensor]:
        """The concentration and `loc`, each with the whole batch, and then any other points."""
        given, sphere = {"loc": self.loc} | others, Sphere()
        (*tensors, kappa), dtype = self._convert(given, concentration=self.concentration)
        points = dict(zip(given, tensors, strict=True))
        # A vector runs along the batch, even if that has a single entry.
        kappa = kappa[:, None] if len(kappa.shape) == 1 else per_point(kappa, tensors[0])
        self._require_shapes(sphere, points, concentration=kappa)
        if tensors[0].shape[-1] < 2:
            raise ValueError(f"{self!r}: `loc` needs at least 2 coordinates on its last axis.")
        most = _LARGEST[dtype_of(kappa)]
        is_out = (kappa < 0) | (kappa > constant(most, kappa))
        kappa = self._in_range("concentration", kappa, is_out, f"from 0 to {most:g}")
        loc, *rest = (self._on_manifold(sphere, name, x, dtype) for name, x in points.items())
        # A product, so that the NaN of a refused `loc` reaches the results that ignore it.
        return [kappa + 0 * loc[..., :1], loc + ops.zeros_like(kappa), *rest]


def _kl_to_uniform(kappa: Tensor, loc: Tensor) -> Tensor:
    size = loc.shape[-1]
    found = moments(kappa, size)
    diffuse = kappa * found.mean - found.log_m
    concentrated = -kappa * found.one_less_mean - found.log_m_less_kappa
    return ops.where(kappa < size, diffuse, concentrated)[..., 0]


def _log_area(loc: Tensor) -> Tensor:
    """The logarithm of the area of the sphere that `loc` is on."""
    half = loc.shape[-1] / 2
    return constant(math.log(2) + half * math.log(math.pi) - math.lgamma(half), loc)
