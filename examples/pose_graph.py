"""Solve the pose graph in a g2o file, or a generated one, and draw it before and after."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from command_line import staged
from poses.chordal import chordal_start
from poses.g2o import read_g2o, write_g2o
from poses.generated import manhattan, with_false_closures
from poses.graph import Floats, Mask, PoseGraph, PoseGraphError
from poses.robust import is_odometry, robust_start

LOSSES = ["linear", "cauchy", "huber", "soft_l1"]
POOR_FIT = 50  # A cost for each loop. Noise as the information states it gives 3 to 6.


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("file", type=Path, nargs="?", metavar="FILE", help="a g2o file, in 2D or 3D (generated)")
    add("--out", type=Path, default=Path("out"), metavar="DIR", help="where to write (out)")
    add("--loss", choices=LOSSES, default="linear", help="cauchy if closures may be false (linear)")
    add("--scale", type=positive, help="the residual at which a robust loss sets in (estimated)")
    arguments = parser.parse_args(argv)
    if arguments.scale and arguments.loss == "linear":
        parser.error("--scale needs a robust --loss, such as cauchy")
    return arguments


def positive(text: str) -> float:
    if not 1e-50 < float(text) < 1e50:
        raise argparse.ArgumentTypeError(f"must be a positive, finite number; got {text}")
    return float(text)


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def listed(graph: PoseGraph, chosen: Mask) -> str:
    """The number of the chosen edges, and the ids of the first few."""
    pairs = [f"{i}-{j}" for i, j in graph.ids[graph.edges[chosen]].tolist()]
    return f"{len(pairs):,}" + f" ({', '.join(pairs[:5])}{', ...' * (len(pairs) > 5)})" * any(pairs)


def load(arguments: argparse.Namespace) -> PoseGraph:
    if arguments.file:
        return read_g2o(arguments.file)
    graph, _ = manhattan(1000)
    return graph if arguments.loss == "linear" else with_false_closures(graph, 0.1)


def begin(graph: PoseGraph, arguments: argparse.Namespace) -> tuple[Floats, Mask, float]:
    """The start, the edges to solve with, and the scale of the loss."""
    if arguments.loss == "linear":
        return chordal_start(graph), np.ones(len(graph.edges), bool), 1.0
    start, is_kept, estimate, rival = robust_start(graph)
    if len(graph.edges) and not is_odometry(graph).any():
        warn("the ids are not in the order of travel, so true and false closures may be confused")
    scale = arguments.scale or estimate
    rejected = listed(graph, ~is_kept)
    print(f"{arguments.loss} loss at scale {scale:.3g}; rejected closures: {rejected}")
    if rival:
        warn(
            f"the map is ambiguous: one that differs by {rival.distance:.0%} of its radius fits "
            f"about as well; closures in doubt: {listed(graph, rival.is_disputed)}"
        )
    return start, is_kept, scale


def minimise(graph: PoseGraph, start: Floats, loss: str, scale: float) -> Floats:
    if not graph.loops:  # The start satisfies every edge.
        return start
    # Imported late: Keras takes seconds to load, which `--help` and a bad file need not wait for.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    import keras
    from poses.solve import solution, solve

    keras.config.set_x64_mode("explicit_x64")
    result = solve(graph, start, loss, scale)
    if result.converged:
        print(f"converged in {result.iterations} iterations")
    else:
        warn(f"not converged after {result.iterations} iterations: {result.message}")
    poses = solution(result)
    if graph.cost(poses) > POOR_FIT * graph.loops:
        remedy = "try --loss cauchy" if loss == "linear" else "too many closures may be false"
        warn(f"the edges disagree far more than their information allows; {remedy}")
    return poses


def run(arguments: argparse.Namespace) -> None:
    graph, name = load(arguments), arguments.file.stem if arguments.file else "generated"
    outputs = [f"{name}-solved.g2o", f"{name}-solved.png"]
    for path in [arguments.out / output for output in outputs]:
        if arguments.file and os.path.realpath(path) == os.path.realpath(arguments.file):
            raise PoseGraphError(f"{path} is the input. Choose another --out")
    size = f"{len(graph.ids):,} poses in {graph.dim}D, {len(graph.edges):,} edges"
    size += f", {graph.pieces.max() + 1:,} pieces" * bool(graph.pieces.max())

    with staged(arguments.out) as folder:
        print(size, flush=True)
        start, is_kept, scale = begin(graph, arguments)
        kept = graph.with_edges(is_kept)
        stages = {"as given": graph.given} if graph.has_vertex.all() else {}
        stages["at the start"] = start
        stages["at the end"] = solved = minimise(kept, start, arguments.loss, scale)
        for stage, poses in stages.items():
            rest = f" ({kept.cost(poses):.7g} without the rejected)" * (not is_kept.all())
            print(f"chordal cost {stage}: {graph.cost(poses):.7g}{rest}", flush=True)
        write_g2o(folder / outputs[0], graph, solved)

        from poses.picture import draw

        first = next(iter(stages))
        cost = "cost" if is_kept.all() else "cost of the kept edges"
        panels = {
            f"Before ({first}): {cost} {kept.cost(stages[first]):.7g}": stages[first],
            f"After: {cost} {kept.cost(solved):.7g}": solved,
        }
        draw(graph, panels, is_kept, f"{name}: {size}", folder / outputs[1])


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    try:
        run(arguments)
    except PoseGraphError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: cannot write to --out {arguments.out}: {error.strerror}")


if __name__ == "__main__":
    main()
