"""How the time and the memory of `least_squares` grow with a pose graph, up to 100,000 poses.

Beside each solve stands the sparse Cholesky factorisation alone, of a matrix with the pattern of
the normal equations: its first call, which also orders the matrix, a later one, and its memory.
The last two columns stay level if nothing grows faster than the factorisation does. Memory is the
most that the calls add to the process, which for a solve includes compiling.
"""

import argparse
import time
from typing import Any

import keras
import numpy as np
import scipy.sparse
from choices import parse_cases
from poses.chordal import chordal_start
from poses.generated import manhattan, torus
from poses.graph import PoseGraph
from poses.solve import solve
from timing import Contestant, Step

from riemkit.solvers import Result
from riemkit.solvers.lsq.problem._cholesky import make_cholesky

GRAPHS = {"manhattan": manhattan, "torus": torus}
HEADING = f"""\
{"":26}{"solve":^36}{"factorisation":^27}{"ratio":^18}
{"poses":>8}{"edges":>9}{"start s":>9}{"first s":>9}{"warm s":>9}{"steps":>9}{"peak MB":>9}\
{"first s":>9}{"again s":>9}{"peak MB":>9}{"time":>9}{"memory":>9}"""


def normal_pattern(graph: PoseGraph) -> Any:
    """The upper triangle of a positive definite matrix with a block for each pose and each edge."""
    size, freedoms = len(graph.ids), graph.information.shape[-1]
    links = scipy.sparse.coo_array((np.ones(len(graph.edges)), tuple(graph.edges.T)), (size, size))
    links = links + links.T
    dominant = scipy.sparse.diags_array(1 + links.sum(axis=0)) - links
    return scipy.sparse.triu(scipy.sparse.kron(dominant, 1 + np.eye(freedoms)), format="csr")


def measured(name: str, step: Step) -> Contestant:
    contestant = Contestant(name, lambda: step, lambda: True)
    contestant.warm_up()
    return contestant


def factorisation(graph: PoseGraph) -> Contestant:
    matrix = normal_pattern(graph)
    cholesky = make_cholesky(matrix.indptr, matrix.indices)
    return measured("factorisation", lambda: cholesky.factorize(matrix.data))


def report(graph: PoseGraph) -> None:
    began = time.perf_counter()
    start = chordal_start(graph)
    start_seconds = time.perf_counter() - began
    results: list[Result] = []
    whole = measured("solve", lambda: results.append(solve(graph, start)))
    alone = factorisation(graph)
    steps, warm, again = results[-1].iterations, min(whole.seconds[1:]), min(alone.seconds[1:])
    # The least that a solve can take is one ordering, and a factorisation for each step.
    least = alone.seconds[0] + (steps - 1) * again
    print(
        f"{len(graph.ids):8,}{len(graph.edges):9,}{start_seconds:9.2f}"
        f"{whole.seconds[0]:9.2f}{warm:9.2f}{steps:9}{whole.peak / 1e6:9.0f}"
        f"{alone.seconds[0]:9.3f}{again:9.3f}{alone.peak / 1e6:9.0f}"
        f"{warm / least:9.1f}{whole.peak / max(alone.peak, 1):9.1f}"
        f"{'  NOT CONVERGED' * (not results[-1].converged)}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--poses", type=int, nargs="+", default=[3000, 10_000, 30_000, 100_000], metavar="N")
    arguments, names = parse_cases(parser, GRAPHS)
    keras.config.set_x64_mode("explicit_x64")
    for name in names:
        small, _ = GRAPHS[name](200)
        solve(small, chordal_start(small))  # What is loaded once belongs to no size.
        print(f"\n{name} on {keras.backend.backend()}\n{HEADING}")
        for size in arguments.poses:
            report(GRAPHS[name](size)[0])


if __name__ == "__main__":
    main()
