"""Each layer's formula as its paper prints it, in NumPy and SciPy, for one float64 sample."""

import dataclasses

import numpy as np
import scipy.signal
import scipy.special
from numpy.linalg import inv, norm
from scipy.linalg import expm, fractional_matrix_power, logm, sqrtm


@dataclasses.dataclass
class Ball:
    """Ganea et al. (2018)."""

    c: float

    def factor(self, x):
        return 2 / (1 - self.c * x @ x)

    def add(self, x, y):
        xy, xx, yy = self.c * x @ y, self.c * x @ x, self.c * y @ y
        return ((1 + 2 * xy + yy) * x + (1 - xx) * y) / (1 + 2 * xy + xx * yy)

    def exp0(self, u):
        size = np.sqrt(self.c) * norm(u)
        return np.tanh(size) * u / (size or 1)

    def log0(self, y):
        size = np.sqrt(self.c) * norm(y)
        return np.arctanh(size) * y / (size or 1)

    def exp(self, x, u):
        return self.add(x, self.exp0(self.factor(x) * u / 2))

    def log(self, x, y):
        return 2 / self.factor(x) * self.log0(self.add(-x, y))

    def dist(self, x, y):
        return 2 * norm(self.log0(self.add(-x, y)))

    def carry(self, x, y, v):
        """By the definition of the gyration, on a vector shortened to fit in the ball."""
        unit = 2 * np.sqrt(self.c) * norm(v) or 1
        turned = self.add(-self.add(y, -x), self.add(y, self.add(-x, v / unit)))
        return self.factor(x) / self.factor(y) * turned * unit

    def logit(self, x, p, a):
        a, z, root = 2 / self.factor(p) * a, self.add(-p, x), np.sqrt(self.c)
        sinh = 2 * root * (z @ a) / ((1 - self.c * z @ z) * norm(a))
        return self.factor(p) * norm(a) / root * np.arcsinh(sinh)


@dataclasses.dataclass
class Sheet:
    """The hyperboloid, by Minkowski products."""

    c: float

    def product(self, x, y):
        return x[1:] @ y[1:] - x[0] * y[0]

    def origin(self, size):
        return np.eye(size)[0] / np.sqrt(self.c)

    def exp(self, x, u):
        angle = np.sqrt(self.c * max(self.product(u, u), 0))
        space = (np.cosh(angle) * x + np.sinh(angle) * u / (angle or 1))[1:]
        return np.append(np.sqrt(1 / self.c + space @ space), space)

    def dist(self, x, y):
        return np.arccosh(max(-self.c * self.product(x, y), 1)) / np.sqrt(self.c)

    def log(self, x, y):
        angle = np.sqrt(self.c) * self.dist(x, y)
        return (y - np.cosh(angle) * x) * angle / (np.sinh(angle) or 1)

    def carry(self, x, y, v):
        return v + self.product(y, v) / (1 / self.c - self.product(x, y)) * (x + y)

    def exp0(self, u):
        return self.exp(self.origin(len(u) + 1), np.append(0, u))

    def log0(self, y):
        return self.log(self.origin(len(y)), y)[1:]

    def add(self, x, y):
        origin = self.origin(len(x))
        return self.exp(x, self.carry(origin, x, self.log(origin, y)))

    def logit(self, x, p, a):
        normal, root = self.carry(self.origin(len(p)), p, np.append(0, a)), np.sqrt(self.c)
        return norm(a) / root * np.arcsinh(root * self.product(x, normal) / norm(a))


class Globe:
    def exp(self, x, u):
        y = np.cos(norm(u)) * x + np.sinc(norm(u) / np.pi) * u
        return y / norm(y)

    def dist(self, x, y):
        return np.arccos(min(x @ y, 1))

    def log(self, x, y):
        return (y - (x @ y) * x) / np.sinc(self.dist(x, y) / np.pi)

    def carry(self, x, y, v):
        return v - (y @ v) / (1 + x @ y) * (x + y)


class Cone:
    """Positive definite matrices with the affine-invariant metric."""

    def exp(self, x, u):
        return x @ expm(inv(x) @ u)

    def log(self, x, y):
        return x @ of_eigenvalues(inv(x) @ y, np.log)

    def dist(self, x, y):
        return norm(np.log(scipy.linalg.eigvalsh(y, x)))


def of_eigenvalues(x, function):
    values, vectors = np.linalg.eig(x)
    return (vectors * function(values.real) @ inv(vectors)).real


def mean(space, points):
    m = points[0]
    for _ in range(300):
        step = np.mean([space.log(m, x) for x in points], axis=0)
        m = space.exp(m, 0.8 * step)
        if norm(step) < 1e-14:
            break
    return m


def spread_factor(space, points, m, gamma):
    variance = np.mean([space.dist(m, x) ** 2 for x in points])
    return 1 if gamma is None else gamma / np.sqrt(variance + 1e-5)


def batch_norm(space, points, beta, gamma=None):
    m = mean(space, points)
    s = spread_factor(space, points, m, gamma)
    return np.array([space.exp(beta, s * space.carry(m, beta, space.log(m, x))) for x in points])


def spd_batch_norm(points, beta, gamma=None):
    m = mean(Cone(), points)
    s, down, up = spread_factor(Cone(), points, m, gamma), inv(sqrtm(m)), sqrtm(beta)
    return np.array([up @ fractional_matrix_power(down @ x @ down, s) @ up for x in points]).real


def hyperbolic_dense(space, x, kernel, bias):
    y = space.add(space.exp0(space.log0(x) @ kernel), bias)
    return space.exp0(np.tanh(space.log0(y)))


def hyperbolic_mlr(space, x, kernel, offsets):
    return [space.logit(x, p, a) for p, a in zip(offsets, kernel.T, strict=True)]


def covariance(x, shrinkage, center=True):
    s = np.cov(x.T) if center else x.T @ x / len(x)
    return (1 - shrinkage) * s + shrinkage * np.trace(s) / len(s) * np.eye(len(s))


def re_eig(x, epsilon):
    values, vectors = np.linalg.eigh(x)
    return vectors * np.maximum(values, epsilon) @ vectors.T


log_eig = logm


def convolution(x, kernel, bias):
    filters = np.moveaxis(kernel, -1, 0)
    return np.dstack([scipy.signal.correlate(x, f, "valid", "direct") for f in filters]) + bias


def recurrence(xs, kernel, recurrent, bias, activation):
    h = np.zeros(len(bias))
    for x in xs:
        h = activation(x @ kernel + h @ recurrent, bias)
    return h


def modrelu(z, bias):
    return np.sign(z) * np.maximum(np.abs(z) + bias, 0)


def each(function, points):
    return np.apply_along_axis(function, -1, points)


def graph_convolution(space, points, neighbours, kernel, bias):
    """Chami et al. (2019), with tanh. `neighbours[i]` lists those of node `i`."""
    moved = [space.log0(space.add(space.exp0(space.log0(x) @ kernel), bias)) for x in points]
    means = [np.mean([moved[j] for j in [i, *near]], axis=0) for i, near in enumerate(neighbours)]
    return each(space.exp0, np.tanh(means))


def hyperbolic_convolution(space, image, kernel, bias):
    """Shimizu et al. (2021): a dense layer on the joined points of each window."""
    windows = np.lib.stride_tricks.sliding_window_view(each(space.log0, image), kernel.shape[:3])
    joined = each(space.exp0, windows.reshape(*windows.shape[:2], -1))
    matrix = kernel.reshape(-1, kernel.shape[-1])
    return each(lambda x: hyperbolic_dense(space, x, matrix, bias), joined)


def einstein_midpoint(space, weights, points):
    """Gulcehre et al. (2019): the mean in the Klein model, weighted by the Lorentz factors."""
    c, is_ball = space.c, isinstance(space, Ball)
    klein = np.array(
        [2 * x / (1 + c * x @ x) if is_ball else x[1:] / x[0] / c**0.5 for x in points]
    )
    weights = weights / np.sqrt(1 - c * np.sum(klein**2, axis=1))
    m = weights @ klein / np.sum(weights)
    root = np.sqrt(1 - c * m @ m)
    return m / (1 + root) if is_ball else np.append(c**-0.5, m) / root


def attention(space, x, *weights, value=None, key=None, visible=None, heads=2):
    value = x if value is None else value
    queries, keys, values = (
        each(space.exp0, (each(space.log0, points) @ kernel + bias).reshape(len(points), heads, -1))
        for points, kernel, bias in zip(
            (x, value if key is None else key, value), weights[:6:2], weights[1:6:2], strict=True
        )
    )
    visible = np.ones((len(x), len(value))) if visible is None else visible
    joined = np.zeros((len(x), heads, len(weights[6]) // heads))
    for i, head in np.ndindex(len(x), heads):
        if visible[i].any():
            distances = np.array([space.dist(queries[i, head], k) for k in keys[:, head]])
            scores = -(distances**2) / (2 * np.sqrt(len(weights[1]) / heads))
            shares = scipy.special.softmax(np.where(visible[i], scores, -np.inf))
            joined[i, head] = space.log0(einstein_midpoint(space, shares, values[:, head]))
    return each(space.exp0, joined.reshape(len(x), -1) @ weights[6] + weights[7])
