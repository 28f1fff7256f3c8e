"""Time `nearest` beside a brute-force search in geoopt, and check its answers in float64."""

import argparse
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from choices import parse_cases
from timing import reset_peak, resident

from riemkit import manifolds, nearest

LEAST = 3  # Times as fast as geoopt.
K = 10
CHUNKS = (2**17, 2**19, 2**21)  # Coordinates in all pairs of a chunk. geoopt gets its best.
PEER_WORK = 2e7  # Coordinates in all pairs. Beyond it geoopt is timed on the first queries alone.
CHECKED = 2  # Queries.
Array = Any


class Case(NamedTuple):
    rows: int
    size: int
    queries: int
    is_ball: bool = True
    spread: float | None = None  # That of one cluster at the rim; else at all depths, all around.

    def points(self) -> Array:
        rng = np.random.default_rng(0)
        x = rng.standard_normal((self.rows, self.size), "float32")
        x = x if self.spread is None else x[0] + self.spread * x
        depths = rng.uniform(0, 10, (self.rows, 1)) if self.spread is None else 11.0
        lengths = np.tanh(depths / 2) if self.is_ball else np.sinh(depths)
        x *= (lengths / np.linalg.norm(x, axis=-1, keepdims=True)).astype("float32")
        return x if self.is_ball else np.hstack([np.cosh(depths).astype("float32"), x])

    def true_distances(self, query: Array, points: Array) -> Array:
        """By the textbook's formula, for which float64 suffices at these depths."""
        x, y = query.astype("float64"), points.astype("float64")
        if not self.is_ball:
            x, y = (z[..., 1:] / (1 + np.sqrt(1 + squares(z[..., 1:])))[..., None] for z in (x, y))
        return 2 * np.arcsinh(np.sqrt(squares(x - y) / ((1 - squares(x)) * (1 - squares(y)))))


CASES = {
    "ball, 1,000,000 x 10, 1 query": Case(1_000_000, 10, 1),
    "ball, 1,000,000 x 10, 10 queries": Case(1_000_000, 10, 10),
    "ball, 1,000,000 x 10, 1,000 queries": Case(1_000_000, 10, 1000),
    "ball, 1,000,000 x 2, 100 queries": Case(1_000_000, 2, 100),
    "ball, 100,000 x 128, 1 query": Case(100_000, 128, 1),
    "ball, 100,000 x 128, 1,000 queries": Case(100_000, 128, 1000),
    "ball, 1,000 x 10, 20,000 queries": Case(1000, 10, 20_000),
    "rim cluster, 1,000,000 x 10, 100 queries": Case(1_000_000, 10, 100, spread=1e-4),
    "hyperboloid, 1,000,000 x 11, 1 query": Case(1_000_000, 10, 1, is_ball=False),
    "hyperboloid, 1,000,000 x 11, 100 queries": Case(1_000_000, 10, 100, is_ball=False),
}


def squares(x: Array) -> Array:
    return np.einsum("...i,...i", x, x)


def brute_force(case: Case, queries: Array, points: Array, chunk: int) -> Array:
    """geoopt's `dist` on chunks that fit the cache, and PyTorch's `topk`. Returns the indices."""
    import geoopt
    import torch

    space = geoopt.PoincareBall() if case.is_ball else geoopt.Lorentz()
    per_chunk = min(len(points), chunk // case.size)
    parts = torch.from_numpy(points).split(per_chunk)
    found = []
    with torch.no_grad():
        for block in torch.from_numpy(queries).split(max(1, chunk // (per_chunk * case.size))):
            table = torch.cat([space.dist(block[:, None], part[None]) for part in parts], dim=1)
            found.append(table.topk(K, largest=False).indices)
    return torch.cat(found).numpy()


def timed(clock: Callable[[], float], call: Callable[..., Any], *args: Any) -> float:
    began = clock()
    call(*args)
    return clock() - began


def run(name: str, case: Case, clock: Callable[[], float], rounds: int) -> None:
    points = case.points()
    queries = points[np.random.default_rng(1).integers(case.rows, size=case.queries)]
    manifold = manifolds.Poincare() if case.is_ball else manifolds.Hyperboloid()
    arguments = manifold, keras.ops.convert_to_tensor(queries), keras.Variable(points), K
    before = reset_peak()
    distances, indices = map(keras.ops.convert_to_numpy, nearest(*arguments))
    peak = resident("VmHWM") - before
    own = min(timed(clock, nearest, *arguments) for _ in range(rounds))

    def first(work: float) -> Array:
        return queries[: max(1, int(work / points.size))]

    trial, some = first(PEER_WORK / 10), first(PEER_WORK)
    theirs = brute_force(case, queries[:CHECKED], points, CHUNKS[1])
    chunk = min(CHUNKS, key=lambda size: timed(clock, brute_force, case, trial, points, size))
    peer = min(timed(clock, brute_force, case, some, points, chunk) for _ in range(rounds))
    peer *= len(queries) / len(some)

    right = []
    for query, found, lengths, other in zip(queries, indices, distances, theirs, strict=False):
        true = case.true_distances(query, points)
        best = np.argsort(true, stable=True)[:K]
        if not (np.array_equal(found, best) and np.allclose(lengths, true[best], 1e-6, 0)):
            raise SystemExit(f"{name}: found {found}, but the nearest are {best}.")
        right.append(np.isin(other, best).mean())
    print(
        f"  {name:42}{1e3 * own:9.1f}{1e3 * peer:10.0f}{peer / own:8.1f}{peak / 1e6:9.0f}"
        f"{np.mean(right):15.0%}" + f"  MISSED {LEAST}" * (peer < LEAST * own),
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="timed calls after the first")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    arguments, names = parse_cases(parser, CASES)
    columns = f"{'ms':>9}{'geoopt':>10}{'ratio':>8}{'peak MB':>9}{'geoopt right':>15}"
    print(f"\n{keras.backend.backend():44}{columns}")
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    for name in names:
        run(name, CASES[name], clock, max(arguments.rounds, 1))


if __name__ == "__main__":
    main()
