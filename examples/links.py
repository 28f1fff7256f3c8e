"""Predict the missing links of a graph, with a hyperbolic graph network."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from command_line import integer, staged
from graphs.files import read_features, read_pairs
from graphs.graph import Floats, Graph, GraphError, Pairs, generated, roc_auc


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--edges", type=Path, metavar="CSV", help="two node ids a row (a generated graph)")
    add("--features", type=Path, metavar="NPY", help="row i holds the features of node i")
    add("--pairs", type=Path, metavar="CSV", help="pairs to score; without them, a test is run")
    add("--out", type=Path, default=Path("out"), metavar="DIR", help="where scores.npy goes (out)")
    add("--epochs", type=integer(1), default=60, help="the most epochs, of 20 steps each (60)")
    add("--seed", type=integer(0), default=0, help="seed of the weights and the samples (0)")
    arguments = parser.parse_args(argv)
    if any(given := [arguments.edges, arguments.features, arguments.pairs]) and not all(given[:2]):
        parser.error("a graph of your own needs both --edges and --features")
    return arguments


def score(graph: Graph, pairs: Pairs, arguments: argparse.Namespace, flat: bool = False) -> Floats:
    # Imported late: Keras takes seconds to load, which `--help` and a bad file need not wait for.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    from graphs.network import predict
    from keras import ops

    from riemkit.layers import LearnedCurvature
    from riemkit.manifolds import Poincare, Stereographic

    print("Euclidean network" if flat else "hyperbolic network", flush=True)
    space = Stereographic(0.0) if flat else LearnedCurvature(Poincare())
    scores = predict(graph, pairs, space, epochs=arguments.epochs, seed=arguments.seed)
    if isinstance(space, LearnedCurvature):
        print(f"  learned curvature {ops.convert_to_numpy(space.curvature):.3f}")
    return scores


def compare(graph: Graph, arguments: argparse.Namespace, rng: np.random.Generator) -> None:
    """Hide a tenth of the edges, and see how well each network tells them from other pairs."""
    rest, hidden = graph.hide(0.1, rng)
    pairs = np.vstack([hidden, graph.absent_pairs(len(hidden), rng)])
    curved, flat = (roc_auc(*np.split(score(rest, pairs, arguments, f), 2)) for f in (False, True))
    print(f"ROC AUC on {len(hidden):,} hidden edges: hyperbolic {curved:.4f}, Euclidean {flat:.4f}")


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    rng = np.random.default_rng([arguments.seed, 1])
    try:
        if arguments.edges:
            features = read_features(arguments.features)
            graph = Graph.of(features, read_pairs(arguments.edges, len(features)))
        else:
            graph = generated(rng)
        pairs = arguments.pairs and read_pairs(arguments.pairs, len(graph.features))
    except GraphError as error:
        sys.exit(f"error: {error}")
    print(f"{len(graph.features):,} nodes, {len(graph.edges):,} edges", flush=True)
    if pairs is None:
        compare(graph, arguments, rng)
        return
    with staged(arguments.out) as folder:
        np.save(folder / "scores.npy", score(graph, pairs, arguments))


if __name__ == "__main__":
    main()
