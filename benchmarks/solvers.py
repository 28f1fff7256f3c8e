"""Solve problems beside Pymanopt, from the same starts to the same gradient norm, in float64."""

import argparse
import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from choices import BACKENDS, add_choices, chosen_cases, rerun_on
from pymanopt import optimizers
from solver_problems import PROBLEMS, Problem
from threadpoolctl import threadpool_limits

import riemkit
from riemkit.backend import native
from riemkit.solvers import _problem, _unknowns

# Pymanopt has no L-BFGS, so its conjugate gradients stand in.
PEERS = {
    "gradient-descent": optimizers.SteepestDescent,
    "cg": optimizers.ConjugateGradient,
    "lbfgs": optimizers.ConjugateGradient,
    "trust-region": optimizers.TrustRegions,
}
MOST_ITERATIONS = 5000
ITERATION_RATIO, PCA_SPEED, BATCH_SPEED = 1.5, 1, 20  # The targets.


class Outcome(NamedTuple):
    """Each has an entry for each problem."""

    iterations: Any
    costs: Any
    converged: Any


def with_riemkit(problem: Problem, method: str) -> Outcome:
    cost, x0, manifold, _, _, tol = problem
    found = riemkit.minimize(
        cost, x0, manifold, method, tol, MOST_ITERATIONS, batched=problem.is_batched
    )
    return Outcome(found.iterations, found.cost, found.converged)


def with_pymanopt(problem: Problem, method: str) -> Outcome:
    solver = PEERS[method](
        min_gradient_norm=problem.tol, max_iterations=MOST_ITERATIONS, min_step_size=0, verbosity=0
    )
    starts = problem.x0 if problem.is_batched else [problem.x0]
    pairs = zip(problem.peers, starts, strict=True)
    with np.errstate(all="ignore"):
        runs = [solver.run(peer, initial_point=start) for peer, start in pairs]
    rows = [(run.iterations, run.cost, run.gradient_norm <= problem.tol) for run in runs]
    return Outcome(*map(np.array, zip(*rows, strict=True)))


def timed(solve: Callable[[Problem, str], Outcome], *arguments: Any) -> tuple[float, Outcome]:
    began = time.perf_counter()
    outcome = solve(*arguments)
    return time.perf_counter() - began, outcome


def trace_seconds(problem: Problem, rounds: int) -> float:
    """What each warm call spends on its cost before it solves: one plain call, and the trace."""
    if not native.compiles:
        return 0.0
    unknowns = _unknowns.Unknowns(problem.x0, problem.manifold, "x0", problem.is_batched)
    posed, (x, _) = _problem.Problem(problem.cost, unknowns), unknowns.space.join(*unknowns.parts)
    times = timeit.repeat(
        lambda: (posed.check(x), posed.trace(x, False)), number=1, repeat=rounds + 1
    )
    return statistics.median(times[1:])


def compare(name: str, problem: Problem, method: str, rounds: int) -> None:
    """The two take turns. Pymanopt's loop over a batch is long enough to be timed once."""
    first, ours = timed(with_riemkit, problem, method)
    own_times, peer_times = [], []
    for turn in range(max(1, rounds // 10) if problem.is_batched else rounds):
        if turn == 0 or not problem.is_batched:
            seconds, theirs = timed(with_pymanopt, problem, method)
            peer_times.append(seconds)
        own_times.append(timed(with_riemkit, problem, method)[0])
    if not (np.all(ours.converged) and np.allclose(ours.costs, problem.least, 1e-9, 0)):
        raise SystemExit(f"{name}: {method} has not found the known minimum.")
    own, peer = statistics.median(own_times), statistics.median(peer_times)
    steps, peer_steps = np.mean(ours.iterations), np.mean(theirs.iterations)
    trace = trace_seconds(problem, rounds)
    least_speed = BATCH_SPEED if problem.is_batched else PCA_SPEED * ("PCA" in name)
    is_long = method in ("cg", "trust-region") and steps > ITERATION_RATIO * peer_steps
    is_slow = peer < least_speed * own
    print(
        f"  {method:18}{steps:8.1f}{peer_steps:10.1f}{1e3 * own:10.1f}{1e3 * trace:10.1f}"
        f"{1e3 * peer:10.1f}{peer / own:8.1f}{first - own:11.1f}{np.sum(~theirs.converged):13}"
        f"{'  MISSED: iterations' * bool(is_long)}{'  MISSED: speed' * is_slow}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rounds", type=int, default=50, help="timed solves; a tenth as many for a batch")
    add_choices(parser)
    add("--here", action="store_true", help="run on KERAS_BACKEND alone")
    arguments = parser.parse_args()
    names = chosen_cases(parser, arguments.case, PROBLEMS)
    if not arguments.here:
        for backend in arguments.backend or BACKENDS[:2]:  # PyTorch compiles nothing.
            rerun_on(backend, "--here")
        return
    keras.config.set_x64_mode("explicit_x64")
    threadpool_limits(1, "blas")  # Threads only slow NumPy down at these sizes.
    print(
        f"\n{keras.backend.backend():18}{'iterations':>10}{'Pymanopt':>10}{'warm ms':>10}"
        f"{'its trace':>10}{'Pymanopt':>10}{'speed':>8}{'compile s':>11}{'its failures':>13}"
    )
    for name in names:
        print(name)
        problem = PROBLEMS[name](np.random.default_rng(0))
        for method in PEERS:
            compare(name, problem, method, max(arguments.rounds, 1))


if __name__ == "__main__":
    main()
