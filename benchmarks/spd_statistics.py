"""Time eager means and tables of distances of covariance matrices, beside plain NumPy."""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from choices import parse_cases

from riemkit import frechet_mean, manifolds

MOST = 2  # Times NumPy's time.
TOLERANCE, MAX_ITERATIONS = 1e-10, 100  # Of NumPy's fixed-point iterations.
Array = Any


def funcm(a: Array, function: Callable[[Array], Array]) -> Array:
    values, basis = np.linalg.eigh(a)
    return (basis * function(values)[..., None, :]) @ basis.mT


def inverse_root(a: Array) -> Array:
    return funcm(a, lambda t: t**-0.5)


def tolerance(xs: Array) -> float:
    return max(TOLERANCE, 100 * float(np.finfo(xs.dtype).eps))


def karcher_mean(xs: Array) -> Array:
    mean = xs.mean(axis=0)
    for _ in range(MAX_ITERATIONS):
        root, whitener = funcm(mean, np.sqrt), inverse_root(mean)
        step = funcm(whitener @ xs @ whitener, np.log).mean(axis=0)
        mean = root @ funcm(step, np.exp) @ root
        if np.linalg.norm(step) < tolerance(xs):
            break
    return mean


def affine_invariant_table(xs: Array, ys: Array) -> Array:
    whiteners = np.linalg.inv(np.linalg.cholesky(xs))
    spectra = [np.linalg.eigvalsh(w @ ys @ w.T) for w in whiteners]
    return np.linalg.norm(np.log(spectra), axis=-1)


def barycentre(xs: Array) -> Array:
    mean = xs.mean(axis=0)
    for _ in range(MAX_ITERATIONS):
        root, whitener = funcm(mean, np.sqrt), inverse_root(mean)
        factor = whitener @ funcm(root @ xs @ root, np.sqrt).mean(axis=0)
        mean = factor @ factor.T
        if np.linalg.norm(factor - root) < tolerance(xs) * np.linalg.norm(root):
            break
    return mean


def bures_table(xs: Array, ys: Array) -> Array:
    spectra = [np.linalg.eigvalsh(f.T @ ys @ f) for f in np.linalg.cholesky(xs)]
    traces = np.linalg.trace(xs)[:, None] + np.linalg.trace(ys)
    return np.sqrt(np.maximum(traces - 2 * np.sqrt(spectra).sum(axis=-1), 0))


def log_cholesky(xs: Array) -> Array:
    lower, places = np.linalg.cholesky(xs), np.arange(xs.shape[-1])
    lower[:, places, places] = np.log(lower[:, places, places])
    return lower


def log_cholesky_mean(xs: Array) -> Array:
    lower = log_cholesky(xs).mean(axis=0)
    np.fill_diagonal(lower, np.exp(lower.diagonal()))
    return lower @ lower.T


def logm(xs: Array) -> Array:
    return funcm(xs, np.log)


def flat_table(chart: Callable[[Array], Array], xs: Array, ys: Array) -> Array:
    rows = chart(xs)
    columns = rows if ys is xs else chart(ys)
    return np.stack([np.linalg.norm(columns - row, axis=(1, 2)) for row in rows])


AFFINE = manifolds.SPDAffineInvariant(), karcher_mean, affine_invariant_table
BURES = manifolds.SPDBuresWasserstein(), barycentre, bures_table
LOG_EUCLIDEAN = (
    manifolds.SPDLogEuclidean(),
    lambda xs: funcm(logm(xs).mean(axis=0), np.exp),
    functools.partial(flat_table, logm),
)
LOG_CHOLESKY = (
    manifolds.SPDLogCholesky(),
    log_cholesky_mean,
    functools.partial(flat_table, log_cholesky),
)


class Case(NamedTuple):
    """Covariances about one of this `condition`, whose log-eigenvalues differ by ± `spread`."""

    geometry: tuple[Any, ...] = AFFINE
    matrices: int = 144
    rows: int = 144  # Of a table.
    size: int = 22
    condition: float = 1e4
    spread: float = 1.5
    dtype: str = "float64"
    as_tensors: bool = False

    def two_sets(self) -> Array:
        rng, n = np.random.default_rng(0), self.size
        mixing = np.linalg.qr(rng.normal(size=(n, n)))[0] * np.geomspace(1, self.condition**0.5, n)
        noise = rng.normal(size=(2, self.matrices, n, n)) * self.spread / np.sqrt(8 * n)
        sets = 1e-12 * mixing @ funcm(noise + noise.mT, np.exp) @ mixing.T  # In volts squared.
        return ((sets + sets.mT) / 2).astype(self.dtype)


CASES = {
    "affine-invariant": Case(),
    "affine-invariant, as tensors": Case(as_tensors=True),
    "affine-invariant, condition 1e6": Case(condition=1e6),
    "affine-invariant, clustered": Case(spread=0.02),
    "affine-invariant, widely spread": Case(condition=1e2, spread=4),
    "affine-invariant, float32": Case(condition=1e2, dtype="float32"),
    "affine-invariant, 8x8": Case(size=8),
    "affine-invariant, 64x64": Case(size=64, rows=24),
    "affine-invariant, 1,000 matrices": Case(matrices=1000, rows=24),
    "log-Euclidean": Case(LOG_EUCLIDEAN),
    "log-Euclidean, clustered": Case(LOG_EUCLIDEAN, spread=0.02),
    "log-Cholesky": Case(LOG_CHOLESKY),
    "Bures-Wasserstein": Case(BURES),
    "Bures-Wasserstein, clustered": Case(BURES, spread=0.02),
}


def compare(
    clock: Callable[[], float],
    rounds: int,
    name: str,
    ours: Callable[[], Any],
    plain: Callable[[], Array],
) -> None:
    """The two take turns, and the least time of each counts."""
    seconds, results = np.zeros((1 + rounds, 2)), [np.empty(0)] * 2
    for turn, side in np.ndindex(seconds.shape):
        began = clock()
        results[side] = np.asarray((ours, plain)[side]())
        seconds[turn, side] = clock() - began
    found, expected = results
    # NumPy's Bures-Wasserstein distance of equal points is the root of a rounding.
    gap = np.abs(found - expected)[found != 0].max() / np.abs(expected).max()
    if not gap < (1e-8 if found.dtype == "float64" else 1e-4):
        raise SystemExit(f"{name}: the results differ by {gap:.0e}.")
    first, (own, peer) = 1e3 * seconds[0, 0], 1e3 * seconds[1:].min(axis=0)
    verdict = f"  MISSED {MOST}" * bool(own > MOST * peer)
    print(f"  {name:28}{first:10.1f}{own:10.1f}{peer:10.1f}{own / peer:8.2f}{verdict}", flush=True)


def run(case: Case, race: Callable[..., None]) -> None:
    manifold, mean, table = case.geometry
    xs, ys = case.two_sets()
    few = xs[: case.rows]
    convert = keras.ops.convert_to_tensor if case.as_tensors else np.asarray
    a, b, c = map(convert, (xs, few, ys))
    rows, distances = len(few), manifold.pairwise_dist
    race("frechet_mean", lambda: frechet_mean(manifold, a), lambda: mean(xs))
    race(f"one set, {rows} x {rows}", lambda: distances(b, b), lambda: table(few, few))
    race(f"two sets, {rows} x {len(ys)}", lambda: distances(b, c), lambda: table(few, ys))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="timed calls after the first")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    arguments, names = parse_cases(parser, CASES)
    keras.config.set_x64_mode("explicit_x64")
    print(f"\n{keras.backend.backend():30}{'first ms':>10}{'ms':>10}{'NumPy':>10}{'ratio':>8}")
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    for name in names:
        print(name)
        run(CASES[name], functools.partial(compare, clock, max(arguments.rounds, 1)))


if __name__ == "__main__":
    main()
