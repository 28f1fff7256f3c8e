"""Time a loop with `SparseRows` for each optimizer, on a table and on one ten times larger.

A step looks up pairs of rows, differentiates their distance on the ball, and updates them.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops
from timing import BATCH, MOST_GROWTH, Contestant, heading, noise, race

import riemkit
from riemkit import optimizers
from riemkit.manifolds import Poincare

ROUNDS = 40
FAMILIES = ("SGD", "Adam", "Adagrad", "Adadelta", "RMSprop", "NovoGrad", "LARS")


def gradient(table: Any, ids: Any) -> riemkit.SparseRows:
    def loss(pairs: Any) -> Any:
        return ops.sum(Poincare().dist2(pairs[:, 0], pairs[:, 1]))

    return riemkit.SparseRows(ids, ops.grad(loss)(ops.take(table, ids, axis=0)))


def stateful_step(optimizer: Any, table: Any) -> Callable[[Any], None]:
    def step(ids: Any) -> None:
        optimizer.apply([gradient(table, ids)], [table])

    if keras.backend.backend() == "torch":
        return step
    return importlib.import_module("tensorflow").function(step)


def jax_step(optimizer: Any, table: Any) -> Callable[[Any], None]:
    @functools.partial(importlib.import_module("jax").jit, donate_argnums=(0, 1))
    def pure(tables: list[Any], state: list[Any], ids: Any) -> Any:
        return optimizer.stateless_apply(state, [gradient(tables[0], ids)], tables)

    def step(ids: Any) -> None:
        tables, state = pure([table.value], [v.value for v in optimizer.variables], ids)
        for variable, value in zip([table, *optimizer.variables], tables + state, strict=True):
            variable.assign(value)

    return step


def contestant(family: str, rows: int) -> Contestant:
    start = noise(rows, seed=0, size=1 / 16)
    table = keras.Variable(start.copy())
    riemkit.assign_to_manifold(table, Poincare())
    optimizer = getattr(optimizers, f"Riemannian{family}")()
    optimizer.build([table])
    step = (jax_step if keras.backend.backend() == "jax" else stateful_step)(optimizer, table)
    rng = np.random.default_rng(1)

    def prepare() -> Callable[[], object]:
        ids = ops.convert_to_tensor(rng.integers(rows, size=(BATCH // 2, 2), dtype=np.int32))

        def timed() -> object:
            step(ids)
            return optimizer.iterations.numpy()  # Waits for a backend that runs ahead.

        return timed

    return Contestant(f"{family}, {BATCH:,} rows of {rows:,}", start, prepare, table.numpy)


def main() -> None:
    heading("one step of a sparse loop")
    growth = {f: race(ROUNDS, contestant(f, 1_000_000), contestant(f, 100_000)) for f in FAMILIES}
    print(f"\nCost on 10 times the rows (target: at most {MOST_GROWTH:g}):")
    for family, ratio in growth.items():
        print(f"  {family:10}{ratio:.2f}{'' if ratio <= MOST_GROWTH else '  MISSED'}")


if __name__ == "__main__":
    main()
