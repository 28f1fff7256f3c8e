"""Score the WordNet example's defaults on made-up hierarchies of unlike shapes."""

import argparse
import time
from collections.abc import Iterable

import numpy as np
from hierarchy.graph import Hierarchy, Link
from hierarchy.layout import rough_layout
from hierarchy.scores import score
from hierarchy.training import train

DIM, EPOCHS = 5, 200


def shapes(rng: np.random.Generator) -> dict[str, Iterable[tuple[int, int | np.int64]]]:
    """The (child, parent) links of each."""
    return {
        "300 stars": ((i, i % 300) for i in range(300, 6000)),
        "500 trees of ten": ((i, i - 1 - rng.integers(i % 10)) for i in range(5000) if i % 10),
        "two levels of 150": ((i, (i - 1) // 150) for i in range(1, 22651)),
        "binary": ((i, (i - 1) // 2) for i in range(1, 4095)),
        "random": ((i, rng.integers(i)) for i in range(1, 5000)),
        "deep": ((i, rng.integers(i * 4 // 5, i)) for i in range(1, 3000)),
        "400 trees of 25": ((i, i - 1 - rng.integers(i % 25)) for i in range(10000) if i % 25),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start", choices=["layout", "random"], default="layout")
    start = parser.parse_args().start
    print(f"{'':20}{'nodes':>7}{'depth':>7}{'MAP of layout':>14}{'MAP':>7}{'rank':>7}{'s':>6}")
    for name, links in shapes(np.random.default_rng(1)).items():
        hierarchy = Hierarchy.from_links(Link(str(child), str(parent)) for child, parent in links)
        _, before = score(rough_layout(hierarchy, DIM, np.random.default_rng(0)), hierarchy.pairs)
        began = time.perf_counter()
        model = train(hierarchy, dim=DIM, epochs=EPOCHS, seed=0, start=start, callbacks=[])
        seconds, depth = time.perf_counter() - began, np.bincount(hierarchy.pairs[:, 0]).max()
        rank, after = score(model.get_layer("points").embeddings.numpy(), hierarchy.pairs)
        sizes = f"{len(hierarchy.names):7}{depth:7}"
        print(f"{name:20}{sizes}{before:14.3f}{after:7.3f}{rank:7.2f}{seconds:6.0f}", flush=True)


if __name__ == "__main__":
    main()
