"""Time one whole Adam step beside geoopt's and plain Adam's, and check the targets."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

from choices import BACKENDS, add_choices, chosen_cases, rerun_on
from contestants import BATCH, Problem, with_geoopt, with_plain_adam, with_riemkit
from timing import heading, race

from riemkit import manifolds


class Case(NamedTuple):
    """`peer` is geoopt's fastest matching manifold; `least` and `aim` are speeds against it."""

    manifold: str
    shape: tuple[int, ...]
    peer: str
    least: float
    aim: float
    batch: int | None = None
    variables: int = 1


CASES = {
    "Poincaré 100,000x64": Case("Poincare", (100_000, 64), "PoincareBall", 5, 15),
    "Sphere 100,000x64": Case("Sphere", (100_000, 64), "Sphere", 5, 12),
    "Hyperboloid 100,000x64": Case("Hyperboloid", (100_000, 64), "Lorentz", 5, 12),
    "Stiefel 1024x128": Case("Stiefel", (1024, 128), "EuclideanStiefel", 1.2, 3),
    "Grassmannian 1024x128": Case("Grassmannian", (1024, 128), "EuclideanStiefel", 1.2, 3),
    "4,096 Stiefel 16x4": Case("Stiefel", (4096, 16, 4), "EuclideanStiefel", 1.2, 10),
    "512 SPD 16x16": Case("SPDAffineInvariant", (512, 16, 16), "SymmetricPositiveDefinite", 2, 4),
    "4,096 rows of 1,000,000x64": Case("Poincare", (10**6, 64), "PoincareBall", 1.5, 5, BATCH),
    "200 variables, Stiefel 16x4": Case("Stiefel", (16, 4), "EuclideanStiefel", 1, 1, None, 200),
}


def measure(name: str, rounds: int) -> list[float]:
    """The seconds of riemkit, geoopt and plain Adam."""
    case = CASES[name]
    problem = Problem(getattr(manifolds, case.manifold)(), case.shape, case.batch, case.variables)
    contestants = with_riemkit(problem), with_geoopt(problem, case.peer), with_plain_adam(problem)
    return race(name, rounds, *contestants)


def measure_on(backend: str) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "seconds.json"
        rerun_on(backend, "--json", str(results))
        return json.loads(results.read_text())


def summarize(results: dict[str, dict[str, list[float]]]) -> None:
    print("\nTimes as fast as geoopt (and times the cost of plain Adam). Targets: TensorFlow's.\n")
    print(f"{'':30}{''.join(f'{backend:>16}' for backend in results)}  least  aim")
    for name in next(iter(results.values())):
        case, times = CASES[name], {backend: results[backend][name] for backend in results}
        cells = (f"{peer / own:.1f} ({own / floor:.1f})" for own, peer, floor in times.values())
        line = f"{name:30}{''.join(f'{cell:>16}' for cell in cells)}{case.least:7g}{case.aim:5g}"
        if "tensorflow" in times:
            speed = times["tensorflow"][1] / times["tensorflow"][0]
            line += "  MISSED" if speed < case.least else "  short of the aim" * (speed < case.aim)
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rounds", type=int, default=30, help="timed steps of each contestant")
    add_choices(parser)
    add("--json", type=Path, help="run on KERAS_BACKEND alone, and write the seconds to this file")
    arguments = parser.parse_args()
    names = chosen_cases(parser, arguments.case, CASES)
    if arguments.json:
        heading()
        seconds = {name: measure(name, max(arguments.rounds, 2)) for name in names}
        arguments.json.write_text(json.dumps(seconds))
    else:
        summarize({backend: measure_on(backend) for backend in arguments.backend or BACKENDS})


if __name__ == "__main__":
    main()
