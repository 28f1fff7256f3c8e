"""Every public method of a geometry, as a function of named PyTorch tensors."""

import functools

import numpy as np
import torch
from scipy.spatial.transform import Rotation

import riemkit
from tests.support import device

# The arguments of each method: points `x` and `y`, tangents `u` and `v` at `x`, a number `t`, a
# matrix `m`, coordinates `c`, stacks of points `xs` and `ys`, weights `w` and rows of them `ws`;
# for groups, a vector `a`, a quaternion `q` and a 3 x 3 rotation `r`.
ARGUMENTS = {
    "projx": "rough",
    "proju": "x rough",
    "egrad2rgrad": "x rough",
    "inner": "x u v",
    "norm": "x u",
    "retr": "x u",
    "transp": "x y v",
    "retr_transp": "x u v",
    "exp": "x u",
    "log": "x y",
    "ptransp": "x y v",
    "geodesic": "x u t",
    "pairmean": "x y",
    "dist": "x y",
    "dist2": "x y",
    "pairwise_dist": "xs ys",
    "tangent_basis": "x",
    "to_coordinates": "x u",
    "from_coordinates": "x c",
    "check_point_on_manifold": "x",
    "check_vector_on_tangent": "x u",
    "exp0": "u",
    "log0": "y",
    "ptransp0": "y v",
    "mobius_add": "x y",
    "mobius_matvec": "m x",
    "mobius_scalar_mul": "t x",
    "pairwise_dist2": "xs ys",
    "log0_of_midpoints": "ws xs",
    "to_hyperboloid": "x",
    "to_poincare": "x",
    "to_sphere": "x",
    "compose": "x y",
    "inverse": "x",
    "hat": "c",
    "vee": "u",
    "group_exp": "c",
    "group_log": "x",
    "adjoint": "x",
    "apply": "x a",
    "from_quaternion": "q",
    "to_quaternion": "r",
    "split": "x",
    "to_matrix": "x",
    "frechet_mean": "xs w",
}
NEEDS = {"geodesic": "exp"} | dict.fromkeys(
    ["pairmean", "dist", "dist2", "pairwise_dist", "frechet_mean"], "log"
)


def methods(geometry):
    """The names of the methods that a geometry has."""
    own = [n for n in ARGUMENTS if n == "frechet_mean" or hasattr(geometry.manifold, n)]
    lacks = {"hat", "vee"} if geometry.shape == (5, 5) else set()
    if getattr(geometry.manifold, "curvature", -1) >= 0:
        lacks.add("to_hyperboloid")
    if getattr(geometry.manifold, "curvature", -1) <= 0:
        lacks.add("to_sphere")
    return [n for n in own if geometry.has(NEEDS.get(n, n)) and n not in lacks]


def method(manifold, name):
    """The method, with one tensor as its result."""
    if name == "frechet_mean":
        return lambda xs, w: riemkit.frechet_mean(manifold, xs, w, axis=w.ndim - 1)
    if name == "retr_transp":
        return lambda *args: torch.add(*manifold.retr_transp(*args))
    if name == "split":
        return lambda x: manifold.join(manifold.split(x))
    return getattr(manifold, name)


@functools.cache
def _arrays(geometry, count):
    rng = np.random.default_rng(0)
    x = geometry.points(rng, count)
    y, z = geometry.others(rng, x), geometry.others(rng, x)
    y[0] = x[0]  # So that loops end at different times, and branches differ.
    # From a step that needs no iteration to one that needs many.
    u = geometry.tangents(rng, x, np.geomspace(1e-3, 0.7, count) * geometry.unit)
    dim = geometry.manifold.dim(geometry.shape)
    is_motion = isinstance(geometry.manifold, riemkit.manifolds.SpecialEuclidean)
    scales = np.geomspace(1e-4, 0.5, count).reshape(-1, *[1] * (x.ndim - 1))
    return {
        "x": x,
        "y": y,
        "u": u,
        "v": geometry.tangents(rng, x),
        "rough": x + scales * rng.standard_normal(x.shape),
        "t": rng.uniform(0.2, 0.9, count),
        "m": rng.standard_normal((count, 3, dim)) / 4,
        "c": rng.standard_normal((count, dim)),
        "xs": np.stack([x, y, z], 1),
        "ys": np.stack([z, y], 1),
        "w": rng.uniform(1, 2, (count, 3)) * [8, 1, 1],
        "a": rng.standard_normal((count, x.shape[-1] - is_motion)),
        "q": rng.standard_normal((count, 4)),
        "r": Rotation.random(count, rng).as_matrix(),
        "ws": rng.uniform(0, 1, (count, 2, 3)),
    }


def arguments(geometry, name, dtype=torch.float32, count=2):
    """New tensors for a method, with one batch axis."""
    arrays = _arrays(geometry, count)
    return [
        torch.tensor(arrays[key], dtype=dtype, device=device()) for key in ARGUMENTS[name].split()
    ]


def with_gradients(function, args):
    """The result of `function`, and the gradient in each argument of a sum of its entries."""
    args = [x.detach().requires_grad_() for x in args]
    result = function(*args)
    if not result.requires_grad:
        return [result]
    gradients = torch.autograd.grad(result.sin().sum(), args, materialize_grads=True)
    return [result.detach(), *gradients]
