"""What `minimize` costs before it is warm: its first call, and new data of the same shape.

Each measurement has a new process, whose imports are not timed.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pymanopt
from choices import BACKENDS, add_choices, chosen_cases
from solver_problems import configure, digits_pca, quadratic, rayleigh_quotients

import riemkit
from riemkit.manifolds import Sphere

ROOT = Path(__file__).resolve().parents[1]
DATA_SETS, SIZE, TOL = 20, 12, 1e-6
FIRST_CALL_RATIO, CLOSURE_SECONDS = 0.4, 0.15  # The targets.
FIRST_CALL = "first call"

Solve = Callable[[Any, Any], Any]  # From a start and a matrix to the least cost.


def quotient(x: Any, a: Any) -> Any:
    return keras.ops.sum(x * keras.ops.matmul(a, x))


def through_closure(x0: Any, matrix: Any) -> Any:
    a = keras.ops.convert_to_tensor(matrix, "float64")
    return riemkit.minimize(lambda x: quotient(x, a), x0, Sphere(), tol=TOL).cost


def through_args(x0: Any, matrix: Any) -> Any:
    return riemkit.minimize(quotient, x0, Sphere(), tol=TOL, args=(matrix,)).cost


@functools.cache
def _solver() -> Any:
    """Made on first use, as the checkout of `--against` may have no `Solver`."""
    return riemkit.Solver(quotient, Sphere(), tol=TOL)


def through_solver(x0: Any, matrix: Any) -> Any:
    return _solver()(x0, matrix).cost


def with_pymanopt(x0: Any, matrix: Any) -> Any:
    solver = pymanopt.optimizers.ConjugateGradient(min_gradient_norm=TOL, verbosity=0)
    return solver.run(quadratic(pymanopt.manifolds.Sphere(SIZE), matrix), initial_point=x0).cost


WAYS: dict[str, Solve] = {
    "a new closure each": through_closure,
    "args": through_args,
    "a Solver": through_solver,
    "Pymanopt": with_pymanopt,
}


def time_first_call() -> list[float]:
    """The seconds of the default method on the digits PCA: by the clock, and of CPU time."""
    problem = digits_pca(np.random.default_rng(0))
    began, cpu_began = time.perf_counter(), time.process_time()
    found = problem.minimize("lbfgs")
    seconds = [time.perf_counter() - began, time.process_time() - cpu_began]
    if not (found.converged and problem.is_least(found.cost)):
        raise SystemExit("The PCA has not reached its minimum.")
    return seconds


def time_data_sets(solve: Solve) -> list[float]:
    """The seconds of each Rayleigh quotient."""
    seconds, rng = [], np.random.default_rng(0)
    for matrix, x0, least in zip(*rayleigh_quotients(rng, DATA_SETS, SIZE), strict=True):
        began = time.perf_counter()
        cost = float(solve(x0, matrix))
        seconds.append(time.perf_counter() - began)
        if not np.isclose(cost, least, rtol=1e-9, atol=0):
            raise SystemExit("A Rayleigh quotient has not reached its minimum.")
    return seconds


def in_new_process(name: str, backend: str, checkout: Path = ROOT) -> list[float]:
    """The seconds of a measurement, with the riemkit of this checkout."""
    environment = os.environ | {"KERAS_BACKEND": backend, "PYTHONPATH": str(checkout)}
    command = [sys.executable, __file__, "--here", name]
    run = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(run.stdout.splitlines()[-1])


def report_first_call(backend: str, other: Path | None, rounds: int) -> None:
    """The checkouts take turns."""
    checkouts = [ROOT] if other is None else [ROOT, other]
    times = [[in_new_process(FIRST_CALL, backend, c) for c in checkouts] for _ in range(rounds)]
    medians = np.median(times, axis=0)
    print(f"  {'the digits PCA, Gr(64, 10)':32}{'first s':>9}{'CPU s':>10}")
    for name, (seconds, cpu) in zip(["this checkout", "the other"], medians, strict=False):
        print(f"    {name:30}{seconds:9.2f}{cpu:10.2f}", flush=True)
    if other is not None:
        ratio, cpu = medians[0] / medians[1]
        verdict = "  MISSED" if ratio > FIRST_CALL_RATIO else ""
        print(f"    {'their ratio':30}{ratio:9.2f}{cpu:10.2f}{verdict}", flush=True)


def report_data_sets(backend: str, ways: list[str]) -> None:
    title = f"{DATA_SETS} Rayleigh quotients of {SIZE}x{SIZE}"
    print(f"  {title:32}{'total s':>9}{'first ms':>10}{'median of the rest':>20}{'slowest':>9}")
    for way in ways:
        first, *rest = in_new_process(way, backend)
        median = statistics.median(rest)
        is_slow = WAYS[way] is through_closure and median > CLOSURE_SECONDS
        print(
            f"    {way:30}{first + sum(rest):9.2f}{1e3 * first:10.1f}{1e3 * median:20.1f}"
            f"{1e3 * max(rest):9.1f}{'  MISSED' * is_slow}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, cases = parser.add_argument, [FIRST_CALL, *WAYS]
    add("--against", type=Path, metavar="FOLDER", help="another checkout, for the first call")
    add("--rounds", type=int, default=3, help="the number of first calls")
    add_choices(parser)
    add("--here", choices=cases, help="print the seconds of this case on KERAS_BACKEND")
    arguments = parser.parse_args()
    if name := arguments.here:
        configure()
        print(json.dumps(time_first_call() if name == FIRST_CALL else time_data_sets(WAYS[name])))
        return
    if arguments.against and not (arguments.against / "riemkit" / "__init__.py").is_file():
        parser.error(f"--against must be a checkout of riemkit; got {arguments.against}")
    names = chosen_cases(parser, arguments.case, cases)
    for backend in arguments.backend or BACKENDS:
        print(f"\n{backend}", flush=True)
        if FIRST_CALL in names:
            report_first_call(backend, arguments.against, max(arguments.rounds, 1))
        if ways := [name for name in names if name in WAYS]:
            report_data_sets(backend, ways)


if __name__ == "__main__":
    main()
