"""Complete a large matrix of rank 10 from a sample of its entries, beside Pymanopt, in float64.

riemkit gets the plain cost and its default options. Pymanopt's conjugate gradients get a sparse
gradient that is written by hand, and stop at the first iteration that is as accurate. The default
tolerance goes well beyond the target, so both are also timed to the target alone. Most of
Pymanopt's time goes to its vector transport, which forms a matrix of the full size.
"""

import argparse
import contextlib
import resource
import sys
import time
from typing import Any, NamedTuple

import keras
import numpy as np
import scipy.sparse
from choices import BACKENDS, ran_on_each_backend
from keras import ops

import riemkit
from riemkit.manifolds import FixedRank

RANK, PER_ROW, UNSEEN = 10, 100, 100_000
ERROR, GIGABYTES, ITERATION_RATIO = 1e-6, 2, 1.1  # The targets.
CHUNK = 4096  # NumPy gathers this many rows at a time, which then stay in the cache.


class Entries(NamedTuple):
    rows: Any
    columns: Any
    values: Any

    def residuals(self, left: Any, right: Any) -> Any:
        """The errors of `left rightᵀ` at these entries."""
        result = -self.values
        for start in range(0, len(result), CHUNK):
            part = slice(start, start + CHUNK)
            a, b = left.take(self.rows[part], 0), right.take(self.columns[part], 0)
            result[part] += np.einsum("ij,ij->i", a, b)
        return result

    def error(self, left: Any, right: Any) -> float:
        return float(np.linalg.norm(self.residuals(left, right)) / np.linalg.norm(self.values))


class Problem(NamedTuple):
    """The entries that are given, others to test on, and the factors of a random start."""

    seen: Entries
    unseen: Entries
    left: Any
    right: Any


class Outcome(NamedTuple):
    iterations: int
    error: float  # Relative, on the unseen entries.
    seconds: float


def make_problem(size: int) -> Problem:
    rng, count = np.random.default_rng(0), PER_ROW * size
    true_left, true_right, left, right = rng.standard_normal((4, size, RANK))
    places = np.unique(rng.integers(size * size, size=2 * (count + UNSEEN)))
    seen, unseen = np.split(rng.permutation(places)[: count + UNSEEN], [count])

    def entries(places: Any) -> Entries:
        rows, columns = np.divmod(np.sort(places), size)
        zeros = Entries(rows.astype("int32"), columns.astype("int32"), np.zeros(len(places)))
        return zeros._replace(values=zeros.residuals(true_left, true_right))

    return Problem(entries(seen), entries(unseen), left, right)


def with_riemkit(problem: Problem, balance: Any, tol: float | None = None) -> Outcome:
    """Solve from the factors `(L M, R M⁻ᵀ)`, where `M` is `balance`."""
    manifold, began = FixedRank(len(problem.left)), time.perf_counter()
    rows, columns, values = (ops.convert_to_tensor(a, a.dtype.name) for a in problem.seen)

    def cost(x: Any) -> Any:
        left, right = manifold.split(x)
        found = ops.sum(ops.take(left, rows, axis=0) * ops.take(right, columns, axis=0), axis=-1)
        return ops.sum(ops.square(found - values)) / 2

    x0 = manifold.join(problem.left @ balance, problem.right @ np.linalg.inv(balance).T)
    result = riemkit.minimize(cost, x0, manifold, tol=tol)
    seconds = time.perf_counter() - began
    if not result.converged:
        raise SystemExit(result.message)
    factors = map(ops.convert_to_numpy, manifold.split(result.x))
    return Outcome(result.iterations, problem.unseen.error(*factors), seconds)


def with_pymanopt(problem: Problem, goal: float) -> list[Outcome]:
    """The outcome at each iteration, up to the error `goal`. Measuring that is not timed."""
    import pymanopt  # It imports PyTorch and JAX, which must not count in the peak memory.

    seen, size = problem.seen, len(problem.left)
    manifold = pymanopt.manifolds.FixedRankEmbedded(size, size, RANK)
    starts = np.searchsorted(seen.rows, np.arange(size + 1)).astype("int32")
    last: dict[str, Any] = {}
    outcomes: list[Outcome] = []
    began = time.perf_counter()

    def residuals(u: Any, s: Any, vt: Any) -> Any:
        """Kept, as the cost and the gradient are asked for at the same point."""
        if last.get("u") is not u:
            last.update(u=u, residuals=seen.residuals(u * s, np.ascontiguousarray(vt.T)))
        return last["residuals"]

    @pymanopt.function.numpy(manifold)
    def cost(u: Any, s: Any, vt: Any) -> Any:
        return np.sum(np.square(residuals(u, s, vt))) / 2

    @pymanopt.function.numpy(manifold)
    def gradient(u: Any, s: Any, vt: Any) -> Any:
        nonlocal began
        paused = time.perf_counter()
        error = problem.unseen.error(u * s, np.ascontiguousarray(vt.T))
        outcomes.append(Outcome(len(outcomes), error, paused - began))
        began += time.perf_counter() - paused
        if error <= goal:
            raise StopIteration
        matrix = scipy.sparse.csr_array((residuals(u, s, vt), seen.columns, starts), (size, size))
        by_v, by_u = matrix @ vt.T, matrix.T @ u
        return by_v * s, np.sum(u * by_v, axis=0), (by_u * s).T

    (p, a), (q, b) = np.linalg.qr(problem.left), np.linalg.qr(problem.right)
    u, s, vt = np.linalg.svd(a @ b.T)
    solver = pymanopt.optimizers.ConjugateGradient(
        min_gradient_norm=0, min_step_size=0, verbosity=0
    )
    with contextlib.suppress(StopIteration):
        posed = pymanopt.Problem(manifold, cost, euclidean_gradient=gradient)
        solver.run(posed, initial_point=(p @ u, s, vt @ q.T))
    return outcomes


def balances() -> dict[str, Any]:
    """The matrices `M` of each start. The second call compiles the loop."""
    turns = np.linalg.qr(np.random.default_rng(1).standard_normal((2, RANK, RANK)))[0]
    return {
        "first call": np.eye(RANK),
        "second call": np.eye(RANK),
        "warm": np.eye(RANK),
        "M = 1e3": 1e3 * np.eye(RANK),
        "M = 1e-6": 1e-6 * np.eye(RANK),
        "M of condition 1e3": turns[0] * np.geomspace(1, 1e3, RANK) @ turns[1],
    }


def report(name: str, outcome: Outcome) -> Outcome:
    iterations, error, seconds = outcome
    missed = "  MISSED: error" * (not error <= ERROR)
    print(f"  {name:32}{iterations:10}{error:14.1e}{seconds:10.1f}{missed}", flush=True)
    return outcome


def peak_gigabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024  # Linux counts in kilobytes.
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def compare(size: int) -> None:
    problem, title = make_problem(size), f"{keras.backend.backend()}, {size} x {size}"
    print(f"\n{title:34}{'iterations':>10}{'unseen error':>14}{'seconds':>10}")
    ours, peaks = [], []
    for name, balance in balances().items():
        ours.append(report(f"riemkit, {name}", with_riemkit(problem, balance)))
        peaks.append(peak_gigabytes())
    # The gradient is about the error times the share of entries that are seen.
    tol = ERROR / 4 * np.sqrt(PER_ROW / size) * np.linalg.norm(problem.seen.values)
    short = report("riemkit, to the target", with_riemkit(problem, np.eye(RANK), tol))
    peak = peak_gigabytes()

    first, _, warm, *_ = ours
    theirs = with_pymanopt(problem, warm.error)
    equal = report("Pymanopt, to riemkit's error", theirs[-1])
    enough = next((outcome for outcome in theirs if outcome.error <= ERROR), equal)
    report("Pymanopt, to the target", enough)
    counts = [outcome.iterations for outcome in ours]
    misses = {
        "speed": equal.seconds < warm.seconds or enough.seconds < short.seconds,
        "memory": peak > GIGABYTES,
        "balance": max(counts) > ITERATION_RATIO * min(counts),
    }
    print(
        f"  speed {equal.seconds / warm.seconds:.1f}; {equal.seconds / first.seconds:.1f} on the "
        f"first call; {enough.seconds / short.seconds:.1f} to the target. Peak {peak:.2f} GB for "
        f"the whole process over all seven solves, and {peaks[0]:.2f} in the first."
        f"{''.join(f'  MISSED: {name}' for name in misses if misses[name])}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--size", type=int, default=10_000, help=f"rows and columns; {PER_ROW} entries a row")
    add("--backend", choices=BACKENDS, action="append", help="only this backend; may be repeated")
    add("--here", action="store_true", help="run on KERAS_BACKEND alone")
    arguments = parser.parse_args()
    if ran_on_each_backend(arguments):
        return
    keras.config.set_x64_mode("explicit_x64")
    compare(arguments.size)


if __name__ == "__main__":
    main()
