"""Embed WordNet's mammals, or a hierarchy of your own, in hyperbolic space."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from command_line import integer, staged
from hierarchy.edge_file import read_edges
from hierarchy.graph import Hierarchy, HierarchyError
from hierarchy.wordnet_files import read_wordnet

MAMMALS = Path(__file__).parent / "data" / "mammals.tsv"
MODELS = {"poincare": "Poincare", "hyperboloid": "Hyperboloid"}


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("out"), metavar="DIR", help="where to write (out)")
    add("--manifold", choices=MODELS, default="poincare", help="the model of space (poincare)")
    add("--dim", type=integer(2), default=5, help="dimensions of the space (5)")
    add("--epochs", type=integer(1), default=200, help="passes over the nodes (200)")
    add(
        "--start",
        choices=["layout", "random"],
        default="layout",
        help="a rough layout of the hierarchy, or random points near the origin (layout)",
    )
    add("--seed", type=integer(0), default=0, help="seed of the start and the samples (0)")
    source = parser.add_mutually_exclusive_group().add_argument
    source("--wordnet", type=Path, metavar="DIR", help="an installed WordNet, with data.noun")
    source("--edges", type=Path, metavar="FILE", help="a CSV or TSV file of child, parent rows")
    add("--root", metavar="NAME", help="embed only this subtree (with --wordnet: mammal)")
    add(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether the first row of --edges names its columns (detected)",
    )
    order = parser.add_mutually_exclusive_group().add_argument
    order("--parent-first", action="store_const", const=True, help="--edges has parent, child rows")
    order(
        "--child-first",
        action="store_const",
        const=False,
        dest="parent_first",
        help="--edges has child, parent rows",
    )
    add("--encoding", type=encoding, help="the encoding of --edges, such as cp1250 (detected)")
    return parser.parse_args(argv)


def encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name} is not a text encoding") from None
    return name


def load(arguments: argparse.Namespace) -> Hierarchy:
    if arguments.wordnet:
        return read_wordnet(arguments.wordnet, arguments.root or "mammal")
    with warnings.catch_warnings(record=True) as doubts:
        options = arguments.header, arguments.parent_first, arguments.encoding or ""
        whole = read_edges(arguments.edges, *options) if arguments.edges else read_edges(MAMMALS)
    for doubt in doubts:
        print(f"warning: {arguments.edges}: {doubt.message}", file=sys.stderr)
    return whole.subtree(arguments.root) if arguments.root else whole


def embed(hierarchy: Hierarchy, arguments: argparse.Namespace, folder: Path) -> None:
    """Train, score, and write the three results to `folder`."""
    # Imported late: Keras takes seconds to load, which `--help` and a bad file need not wait for.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    from hierarchy.picture import draw
    from hierarchy.scores import score, to_ball
    from hierarchy.training import train

    from riemkit import manifolds

    space = getattr(manifolds, MODELS[arguments.manifold])()
    model = train(
        hierarchy,
        dim=arguments.dim,
        epochs=arguments.epochs,
        seed=arguments.seed,
        start=arguments.start,
        space=space,
    )
    points = model.get_layer("points").embeddings.numpy()
    model.save(folder / "model.keras")
    np.savez(folder / "embedding.npz", points=points, names=hierarchy.names, edges=hierarchy.pairs)
    if arguments.manifold == "hyperboloid":
        points = to_ball(points)
    rank, precision = score(points, hierarchy.pairs)
    result = f"mean rank {rank:.3f}, MAP {precision:.3f}"
    print(result, flush=True)
    title = f"{len(points):,} nodes in {arguments.dim} dimensions: {result}"
    draw(hierarchy, points, title, folder / "embedding.png")


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    try:
        hierarchy = load(arguments)
    except HierarchyError as error:
        sys.exit(f"error: {error}")
    with staged(arguments.out) as folder:
        print(f"{len(hierarchy.names):,} nodes, {len(hierarchy.pairs):,} pairs", flush=True)
        embed(hierarchy, arguments, folder)


if __name__ == "__main__":
    main()
