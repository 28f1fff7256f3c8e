"""Time one whole Adam step on a Poincaré table, beside geoopt, and check the targets.

Every contestant gets the same float32 table and gradient, and the process's threads. They are
warmed up and then take turns, so that a slow spell of the machine falls on all of them.
"""

import argparse
from collections.abc import Callable

import geoopt
import keras
import numpy as np
import torch
from timing import BATCH, MOST_GROWTH, WIDTH, Contestant, heading, noise, race

import riemkit
from riemkit.manifolds import Poincare
from riemkit.optimizers import RiemannianAdam

LEAST_SPEEDUP = 4.0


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40, help="timed dense steps of each library")
    rounds = max(parser.parse_args().rounds, 2)
    heading("one Adam step")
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
