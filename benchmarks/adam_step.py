"""Time one whole Adam step on a Poincaré table, beside geoopt, and check the targets.

Every contestant gets the same float32 table and gradient, and the process's threads. They are
warmed up and then take turns, so that a slow spell of the machine falls on all of them.
"""

import argparse
import dataclasses
import os
import statistics
import time
from collections.abc import Callable

import geoopt
import keras
import numpy as np
import torch
from numpy.typing import NDArray

import riemkit
from riemkit.manifolds import Poincare
from riemkit.optimizers import RiemannianAdam

WIDTH = 64
BATCH = 4096
WARM_UP = 3
LEAST_SPEEDUP = 4.0
MOST_GROWTH = 1.5

Array = NDArray[np.float32]


@dataclasses.dataclass
class Contestant:
    """`prepare` makes a gradient, untimed, and returns the timed step."""

    name: str
    start: Array
    prepare: Callable[[], Callable[[], object]]
    table: Callable[[], Array]
    seconds: list[float] = dataclasses.field(default_factory=list)

    def run(self) -> None:
        step = self.prepare()
        began = time.perf_counter()
        step()
        self.seconds.append(time.perf_counter() - began)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds[WARM_UP:])

    def report(self) -> str:
        low, _, high = (1e3 * t for t in statistics.quantiles(self.seconds[WARM_UP:]))
        first = self.seconds[0]
        return f"{self.name:44}{1e3 * self.median:8.1f}   {low:6.1f} to {high:<6.1f}{first:8.2f}"

    def verify(self) -> None:
        table = self.table()
        if np.array_equal(table, self.start) or not (np.linalg.norm(table, axis=1) < 1).all():
            raise SystemExit(f"{self.name}: the points did not move, or left the ball.")


def noise(rows: int, seed: int, size: float = 1) -> Array:
    return np.random.default_rng(seed).normal(0, size, (rows, WIDTH)).astype(np.float32)


def with_riemkit(rows: int, batch: int | None = None) -> Contestant:
    start = noise(rows, seed=0, size=1 / 16)
    table = keras.Variable(start.copy())
    riemkit.assign_to_manifold(table, Poincare())
    optimizer = RiemannianAdam()
    values = keras.ops.convert_to_tensor(noise(batch or rows, seed=1))
    rng = np.random.default_rng(2)

    def prepare() -> Callable[[], object]:
        grad = values
        if batch:
            ids = keras.ops.convert_to_tensor(rng.integers(rows, size=batch, dtype=np.int32))
            grad = riemkit.SparseRows(ids, values)

        def step() -> object:
            optimizer.apply([grad], [table])
            return optimizer.iterations.numpy()  # Waits for a backend that runs ahead.

        return step

    kind = f"{batch:,} rows of" if batch else "dense"
    return Contestant(f"riemkit, {kind} {rows:,} x {WIDTH}", start, prepare, table.numpy)


def with_geoopt(rows: int) -> Contestant:
    start = noise(rows, seed=0, size=1 / 16)
    table = geoopt.ManifoldParameter(torch.tensor(start), manifold=geoopt.PoincareBall())
    optimizer = geoopt.optim.RiemannianAdam([table])
    values = torch.tensor(noise(rows, seed=1))

    def prepare() -> Callable[[], object]:
        table.grad = values.clone()  # geoopt writes to its gradient.
        return optimizer.step

    name = f"geoopt {geoopt.__version__}, dense {rows:,} x {WIDTH}"
    return Contestant(name, start, prepare, lambda: table.detach().numpy())


def race(rounds: int, *contestants: Contestant) -> float:
    """The first contestant's median time over the second's."""
    for _ in range(WARM_UP + rounds):
        for contestant in contestants:
            contestant.run()
    for contestant in contestants:
        contestant.verify()
        print(contestant.report(), flush=True)
    return contestants[0].median / contestants[1].median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40, help="timed dense steps of each library")
    rounds = max(parser.parse_args().rounds, 2)
    print(f"Keras {keras.version()} on {keras.backend.backend()}, {os.cpu_count()} cores\n")
    print(f"{'one Adam step':44}{'median ms':>9}   {'quartiles':15}{'first, s':>8}")
    speedup = race(rounds, with_geoopt(100_000), with_riemkit(100_000))
    growth = race(5 * rounds, with_riemkit(1_000_000, BATCH), with_riemkit(100_000, BATCH))
    verdict = {True: "met", False: "MISSED"}
    print(
        f"\nDense: {speedup:.1f} times as fast as geoopt "
        f"(target: at least {LEAST_SPEEDUP:g}, {verdict[speedup >= LEAST_SPEEDUP]})\n"
        f"Sparse: {growth:.2f} times the cost on 10 times the rows "
        f"(target: at most {MOST_GROWTH:g}, {verdict[growth <= MOST_GROWTH]})"
    )


if __name__ == "__main__":
    main()
