"""Pose graphs by `least_squares`, beside GTSAM's Levenberg–Marquardt.

Both have their default options, start from the same chordal relaxation, and hold the same poses.
riemkit minimises the chordal cost. GTSAM minimises what its users do: the `BetweenFactor`s of its
own reader, with the file's information. So its chordal cost is somewhat higher, and is no fault.
A timed call makes the residuals or the optimizer, and solves. It reads no file and finds no start.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gtsam
import keras
import numpy as np
from choices import add_choices, chosen_cases, ran_on_each_backend
from poses.chordal import chordal_start
from poses.g2o import read_g2o, write_g2o
from poses.generated import grid, manhattan, torus
from poses.graph import Floats, PoseGraph, PoseGraphError
from poses.solve import between, solution, solve

from riemkit.manifolds import SpecialEuclidean
from riemkit.solvers.lsq.problem import _cholesky

GENERATED: dict[str, Callable[[], PoseGraph]] = {
    "manhattan-3500": lambda: manhattan(3500)[0],
    "manhattan-10000": lambda: manhattan(10_000)[0],
    "torus-5000": lambda: torus(5000)[0],
    "grid-1728": lambda: grid(12)[0],
    "grid-8000": lambda: grid(20)[0],
}
# The global minima of graphs that come with SE-Sync (Rosen, Carlone, Bandeira and Leonard, 2019),
# by name and number of edges.
MINIMA = {
    ("MIT", 827): 61.1541,
    ("intel", 2512): 52.3482,
    ("smallGrid3D", 297): 1025.398,
    ("parking-garage", 6275): 1.262524,
    ("sphere2500", 4949): 1687.006,
}
ACCURACY = 1e-4
MOST_MEAN, MOST_EACH, AIM = 1.5, 3.0, 0.5  # Of riemkit's warm time over GTSAM's.
PAUSE = 0.25  # Seconds before a turn: the previous library's threads spin on for a while.


def logarithm(a: Any, b: Any, measured: Any, root_weights: Any) -> Any:
    """The twist from where an edge puts a pose to the pose, with about the chordal weights."""
    se, d = SpecialEuclidean(), a.shape[-1] - 1
    twist = se.group_log(se.compose(se.inverse(se.compose(a, measured)), b))
    turn, shift = twist[:, :-d] * root_weights[:, :1], twist[:, -d:] * root_weights[:, -1:]
    return keras.ops.concatenate([2**0.5 * turn, shift], axis=1)


def gtsam_problem(graph: PoseGraph, start: Floats) -> tuple[Any, Any]:
    """GTSAM's factors and first values. As in its examples, a tight prior holds each anchor."""
    with tempfile.TemporaryDirectory() as folder:
        write_g2o(path := Path(folder) / "start.g2o", graph, start)
        factors, values = gtsam.readG2o(str(path), graph.dim == 3)
    if factors.size() != len(graph.edges):
        raise SystemExit(f"GTSAM has read {factors.size()} of {len(graph.edges)} edges.")
    tight = gtsam.noiseModel.Isotropic.Variance(graph.information.shape[-1], 1e-6)
    prior = gtsam.PriorFactorPose3 if graph.dim == 3 else gtsam.PriorFactorPose2
    for key in graph.ids[graph.is_anchor].tolist():
        factors.add(prior(key, gtsam_pose(graph, values, key), tight))
    return factors, values


def gtsam_pose(graph: PoseGraph, values: Any, key: int) -> Any:
    return values.atPose3(key) if graph.dim == 3 else values.atPose2(key)


def compare(name: str, graph: PoseGraph, residual: Callable[..., Any], rounds: int) -> float:
    """Print the times and results of both, and return the ratio of their warm times."""
    start = chordal_start(graph)
    factors, values = gtsam_problem(graph, start)

    def with_gtsam() -> tuple[Any, int]:
        optimizer = gtsam.LevenbergMarquardtOptimizer(factors, values)
        return optimizer.optimize(), optimizer.iterations()

    own_seconds: list[float] = []
    peer_seconds: list[float] = []
    for _ in range(1 + rounds):
        result = timed(lambda: solve(graph, start, residual=residual), own_seconds)
        found, iterations = timed(with_gtsam, peer_seconds)

    cost = graph.cost(solution(result))
    peer_poses = np.array([gtsam_pose(graph, found, key).matrix() for key in graph.ids.tolist()])
    own, peer = statistics.median(own_seconds[1:]), statistics.median(peer_seconds[1:])
    print(f"\n{name}: {len(graph.ids):,} poses in {graph.dim}D, {len(graph.edges):,} edges")
    for library, first, warm, steps, end in [
        ("riemkit", own_seconds[0], own, result.iterations, cost),
        ("GTSAM", peer_seconds[0], peer, iterations, graph.cost(peer_poses)),
    ]:
        print(f"  {library:28}{first:9.3f}{warm:9.3f}{steps:12}{end:15.7g}")
    remarks = f"{own / peer:.2f} of GTSAM's time: {verdict(own / peer, MOST_EACH)}"
    if residual is between and (least := MINIMA.get((name, len(graph.edges)))):
        error = abs(cost / least - 1)
        remarks += f"; {error:.0e} from the global minimum: {verdict(error, ACCURACY)}"
    print(f"  {remarks}" + "; NOT CONVERGED" * (not result.converged), flush=True)
    return own / peer


def timed(call: Callable[[], Any], seconds: list[float]) -> Any:
    time.sleep(PAUSE)
    began = time.perf_counter()
    value = call()
    seconds.append(time.perf_counter() - began)
    return value


def verdict(value: float, most: float) -> str:
    return f"{'met' if value <= most else 'MISSED'} {most:g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, nargs="?", help="a folder of .g2o files (generated graphs)")
    add("--rounds", type=int, default=3, help="warm solves of each, whose median counts (3)")
    add("--qdldl", action="store_true", help="factorise as on a machine that is not x86-64")
    add("--logarithms", action="store_true", help="use `group_log` residuals, as GTSAM does")
    add("--here", action="store_true", help="run on KERAS_BACKEND alone")
    add_choices(parser)
    arguments = parser.parse_args()
    files = {path.stem: path for path in arguments.folder.glob("*.g2o")} if arguments.folder else {}
    if arguments.folder and not files:
        parser.error(f"{arguments.folder} is not a folder with .g2o files")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    names = chosen_cases(parser, arguments.case, sorted(files) or GENERATED)
    if ran_on_each_backend(arguments):
        return
    keras.config.set_x64_mode("explicit_x64")
    _cholesky.HAS_PARDISO &= not arguments.qdldl
    residual = logarithm if arguments.logarithms else between
    setting = f"{keras.backend.backend()}, {os.cpu_count()} cores"
    print(f"\n{setting:30}{'first s':>9}{'warm s':>9}{'iterations':>12}{'chordal cost':>15}")
    ratios = []
    for name in names:
        try:
            graph = read_g2o(files[name]) if files else GENERATED[name]()
            ratios.append(compare(name, graph, residual, arguments.rounds))
        except PoseGraphError as error:
            print(f"\n{name} is left out: {error}")
    if ratios:
        mean = statistics.geometric_mean(ratios)
        aim = f"{'met' if mean <= AIM else 'short of'} the aim of {AIM:g}"
        print(f"\ngeometric mean of {len(ratios)}: {mean:.2f}: {verdict(mean, MOST_MEAN)}, {aim}")


if __name__ == "__main__":
    main()
