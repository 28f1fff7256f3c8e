"""Time `minimize` beside Pymanopt, from the same start to the same gradient norm, in float64.

`minimize` runs its loop in Python at first, and compiles it whole once a cost has had enough work.
So it has three times: the first call in a process, the next calls, and the warm ones after that.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
from choices import BACKENDS, add_choices, chosen_cases, rerun_on
from pymanopt.optimizers.optimizer import Optimizer
from solver_problems import Problem, configure

MOST_ITERATIONS = 5000
# `minimize` compiles its loop after so many evaluations, and an iteration makes at least one.
ENOUGH_ITERATIONS = 1500
LEAST_COMPILE_SECONDS = 0.5
COLUMNS = (
    f"{'':32}{'iterations':>16}{'first call, ms':>18}{'next ms':>9}{'compiles':>15}"
    f"{'warm ms':>18}{'speed':>8}\n"
    f"{'':32}{'riemkit':>8}{'peer':>8}{'riemkit':>9}{'peer':>9}{'':9}{'in call':>9}{'s':>6}"
    f"{'riemkit':>9}{'peer':>9}"
)


class Case(NamedTuple):
    """A problem, a method of each library, and the targets.

    Attributes:
        peer: Makes Pymanopt's optimizer from the options that stop it.
        least_speed: How many times as fast as Pymanopt a warm call should be.
        iteration_ratio: How many times Pymanopt's iterations it may take.
    """

    problem: Problem
    method: Any
    peer: Callable[..., Optimizer]
    least_speed: float = 0
    iteration_ratio: float = np.inf


class Call(NamedTuple):
    """One timed solve. The first three have an entry for each problem of a batch."""

    iterations: Any
    costs: Any
    converged: Any
    seconds: float
    cpu_seconds: float


Solve: TypeAlias = Callable[[Case], tuple[Any, Any, Any]]


def with_riemkit(case: Case) -> tuple[Any, Any, Any]:
    found = case.problem.minimize(case.method, MOST_ITERATIONS)
    return found.iterations, found.cost, found.converged


def with_pymanopt(case: Case) -> tuple[Any, Any, Any]:
    tol = case.problem.tol
    solver = case.peer(
        min_gradient_norm=tol, max_iterations=MOST_ITERATIONS, min_step_size=0, verbosity=0
    )
    with np.errstate(all="ignore"):
        runs = [solver.run(peer, initial_point=start) for peer, start in case.problem.peers]
    rows = [(run.iterations, run.cost, run.gradient_norm <= tol) for run in runs]
    iterations, costs, converged = map(np.array, zip(*rows, strict=True))
    return iterations, costs, converged


def timed(solve: Solve, case: Case) -> Call:
    began, cpu_began = time.perf_counter(), time.process_time()
    outcome = solve(case)
    return Call(*outcome, time.perf_counter() - began, time.process_time() - cpu_began)


def compiling_call(calls: list[Call]) -> int | None:
    """The index of the call after the first that has compiled the loop, as its time shows."""
    if not (times := [call.cpu_seconds for call in calls[1:]]):
        return None
    stands_out = max(times) > 1.5 * min(times) + LEAST_COMPILE_SECONDS
    return 1 + times.index(max(times)) if stands_out else None


def repeat_until_compiled(case: Case, calls: list[Call]) -> None:
    """Add calls until one has compiled the loop, or an earlier one must have."""
    while compiling_call(calls) is None:
        if sum(np.sum(call.iterations) for call in calls[:-1]) >= ENOUGH_ITERATIONS:
            return
        calls.append(timed(with_riemkit, case))


def compare(name: str, case: Case, rounds: int) -> None:
    """Print a row. The two take turns, but Pymanopt's loop over a batch is timed only once."""
    problem = case.problem
    calls, peer_calls = [timed(with_riemkit, case)], [timed(with_pymanopt, case)]
    gc.freeze()  # Else a collection of the backend's objects could pass for a compilation.
    can_compile = keras.backend.backend() != "torch" and "grad" not in problem.options
    if can_compile:
        repeat_until_compiled(case, calls)
    for _ in range(rounds):
        if not problem.is_batched:
            peer_calls.append(timed(with_pymanopt, case))
        calls.append(timed(with_riemkit, case))

    if not all(np.all(call.converged) and problem.is_least(call.costs) for call in calls):
        raise SystemExit(f"{name}: riemkit has not found the known minimum.")
    ours, theirs = calls[0], peer_calls[0]
    warm, peer_warm = _median_ms(calls[-rounds:]), _median_ms(peer_calls[-rounds:])
    steps, peer_steps = np.mean(ours.iterations), np.mean(theirs.iterations)
    before = compiled = "-"
    if can_compile and (index := compiling_call(calls)):
        before = f"{_median_ms(calls[1:index]):.1f}" if index > 1 else "-"
        compiled = f"{index + 1}{calls[index].seconds:6.1f}"
    stalls = np.sum(~theirs.converged)
    notes = {
        "MISSED: iterations": steps > case.iteration_ratio * peer_steps,
        "MISSED: speed": peer_warm < case.least_speed * warm,
        f"Pymanopt ends above the tolerance in {stalls} of {len(problem.peers)}": stalls,
        "PYMANOPT HAS ANOTHER COST": not problem.is_least(theirs.costs),
    }
    print(
        f"{name:32}{steps:8.4g}{peer_steps:8.4g}{1e3 * ours.seconds:9.0f}"
        f"{1e3 * theirs.seconds:9.1f}{before:>9}{compiled:>15}{warm:9.1f}{peer_warm:9.1f}"
        f"{peer_warm / warm:8.2f}",
        *(note for note, applies in notes.items() if applies),
        sep="  ",
        flush=True,
    )


def main(description: str | None, cases: Mapping[str, Callable[[], Case]]) -> None:
    """Run each chosen case in a process of its own, so that its first call shares nothing."""
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--rounds", type=int, default=5, help="the number of warm solves")
    add_choices(parser)
    add("--here", choices=cases, metavar="NAME", help="run this case on KERAS_BACKEND alone")
    arguments = parser.parse_args()
    if arguments.here:
        configure()
        compare(arguments.here, cases[arguments.here](), max(arguments.rounds, 1))
        return
    names = chosen_cases(parser, arguments.case, cases)
    for backend in arguments.backend or BACKENDS[:2]:  # PyTorch compiles nothing.
        print(f"\n{backend}, with Pymanopt as the peer\n{COLUMNS}", flush=True)
        for name in names:
            rerun_on(backend, "--here", name)


def _median_ms(calls: list[Call]) -> float:
    return 1e3 * statistics.median(call.seconds for call in calls)
