"""Time the WordNet example's recipe to a MAP of 0.9 on the mammals, in riemkit and in geoopt.

Both start from the same points, and get the same batches, loss and rates. The score is taken after
each epoch, with the clock stopped.
"""

import argparse
import statistics
import time
from typing import Any

import geoopt
import keras
import numpy as np
import torch
from hierarchy import recipe
from hierarchy.edge_file import read_edges
from hierarchy.graph import Hierarchy
from hierarchy.layout import rough_layout
from hierarchy.scores import score
from hierarchy.training import train
from wordnet import MAMMALS

DIM, EPOCHS = 5, 200
GOALS = (0.9, 0.98)


class Record:
    """The training time and the MAP at the end of each epoch."""

    def __init__(self, hierarchy: Hierarchy) -> None:
        self.pairs = hierarchy.pairs
        self.epochs: list[tuple[float, float]] = []
        self.began = time.perf_counter()

    def add(self, points: Any) -> bool:
        """Whether the last goal has been reached."""
        stopped = time.perf_counter()
        self.epochs.append((stopped - self.began, score(points, self.pairs).mean_average_precision))
        self.began += time.perf_counter() - stopped
        return self.epochs[-1][1] >= GOALS[-1]

    def reached(self, goal: float) -> tuple[float, float]:
        """The seconds and epochs that it took."""
        hits = ((s, i) for i, (s, precision) in enumerate(self.epochs, 1) if precision >= goal)
        return next(hits, (np.inf, np.inf))


def with_riemkit(hierarchy: Hierarchy, seed: int) -> Record:
    record = Record(hierarchy)

    class Scoring(keras.callbacks.Callback):
        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            self.model.stop_training = record.add(self.model.get_layer("points").embeddings.numpy())

    train(hierarchy, dim=DIM, epochs=EPOCHS, seed=seed, callbacks=[Scoring()])
    return record


def with_geoopt(hierarchy: Hierarchy, seed: int, dtype: torch.dtype) -> Record:
    record, rng, ball = Record(hierarchy), np.random.default_rng(seed), geoopt.PoincareBall()
    start = torch.tensor(rough_layout(hierarchy, DIM, rng), dtype=dtype)
    table = geoopt.ManifoldParameter(start, manifold=ball.to(dtype))
    optimizer = geoopt.optim.RiemannianAdam([table], recipe.RATE, eps=1e-7)
    steps, batches = recipe.epoch_shape(hierarchy)[0], recipe.batches(hierarchy, rng)
    end = recipe.LAST_RATE / recipe.RATE
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, end, steps * EPOCHS)
    for step in range(1, steps * EPOCHS + 1):
        ids, counts = map(torch.from_numpy, next(batches))
        points = torch.nn.functional.embedding(ids, table)
        nearness = -recipe.SHARPNESS * ball.dist(points[:, :1], points[:, 1:])
        others = torch.where(counts, nearness[:, recipe.ANCESTORS :], -1e4)
        odds = nearness[:, : recipe.ANCESTORS] - others.logsumexp(1, keepdim=True)
        optimizer.zero_grad()
        torch.nn.functional.softplus(-odds).mean().backward()
        optimizer.step()
        schedule.step()
        if step % steps == 0 and record.add(table.detach().numpy()):
            break
    return record


def report(name: str, records: list[Record]) -> None:
    line = f"{name:20}first epoch {statistics.median(r.epochs[0][0] for r in records):4.1f} s"
    for goal in GOALS:
        seconds, epochs = np.median([record.reached(goal) for record in records], axis=0)
        result = f"{seconds:.1f} s, {epochs:g} epochs" if np.isfinite(seconds) else "never"
        line += f"   MAP {goal}: {result:19}"
    best = statistics.median(max(precision for _, precision in r.epochs) for r in records)
    print(f"{line}best {best:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="runs to take the median of")
    hierarchy, runs = read_edges(MAMMALS), []
    for seed in range(max(parser.parse_args().seeds, 1)):
        peers = (with_geoopt(hierarchy, seed, dtype) for dtype in (torch.float32, torch.float64))
        runs.append([with_riemkit(hierarchy, seed), *peers])
    for i, name in enumerate(["riemkit, float32", "geoopt, float32", "geoopt, float64"]):
        report(name, [run[i] for run in runs])


if __name__ == "__main__":
    main()
