"""How the time and memory of building a table, and of an Adam step, grow. It needs 23 GB."""

import argparse
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import keras
import numpy as np
from contestants import BATCH, Problem, with_riemkit
from timing import heading, race

from riemkit.layers import ManifoldEmbedding
from riemkit.manifolds import Hyperboloid, Poincare, Sphere
from riemkit.optimizers import RiemannianAdam

WIDTH = 64
ROUNDS = 30


def compare(subject: str, sizes: list[int], batch: int | None) -> None:
    problems = [Problem(Poincare(), (rows, WIDTH), batch) for rows in sizes]
    seconds = race(subject, ROUNDS, *(with_riemkit(p, f"{p.shape[0]:,} rows") for p in problems))
    print(f"  {sizes[-1] // sizes[0]} times the rows cost {seconds[-1] / seconds[0]:.2f} times")


def in_fit(rows: int, jit_compile: bool) -> None:
    """Steps between two stabilisations, on a backend whose embeddings have sparse gradients."""
    points = ManifoldEmbedding(rows, WIDTH, Poincare(), embeddings_initializer="zeros")
    model = keras.Sequential([keras.Input((), dtype="int32"), points, keras.layers.Dense(1)])
    model.compile(RiemannianAdam(stabilize=1000), "mse", jit_compile=jit_compile)
    ids, moments = np.random.default_rng(0).integers(rows, size=200 * BATCH, dtype=np.int32), []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: moments.append(time.perf_counter())
    )
    model.fit(ids, np.ones(len(ids)), batch_size=BATCH, shuffle=False, verbose=0, callbacks=[clock])
    steps = 1e3 * np.diff(moments)
    state = sum(np.prod(variable.shape) for variable in model.optimizer.variables) / (rows * WIDTH)
    print(
        f"  {f'{rows:,} rows':30}{statistics.median(steps):10.2f}   slowest {steps.max():.1f}; "
        f"the state is {state:.2f} tables",
        flush=True,
    )


def megabytes(field: str) -> float:
    """An entry of Linux's account of this process, such as its peak memory, `VmHWM`."""
    lines = Path("/proc/self/status").read_text(encoding="utf-8").splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def building(rows: int, manifold: Any, initializer: str | None) -> None:
    """The peak memory and CPU time of building a table: Keras's own if `manifold` is None."""
    if manifold is None:
        layer = keras.layers.Embedding(rows, WIDTH, initializer)
    else:
        layer = ManifoldEmbedding(rows, WIDTH, manifold, embeddings_initializer=initializer)
    keras.ops.ones(1)  # Starts the backend.
    before, start = megabytes("VmRSS"), time.process_time()
    layer.build()
    keras.ops.convert_to_numpy(layer.embeddings.value[-1])  # Waits for JAX.
    seconds, tables = (
        time.process_time() - start,
        (megabytes("VmHWM") - before) * 1e6 / (4 * rows * WIDTH),
    )
    name = "keras.layers.Embedding" if manifold is None else type(manifold).__name__
    print(
        f"  {name:24}{initializer or 'default':10}{tables:6.2f} tables{seconds:7.2f} s", flush=True
    )


def apart(function: Callable[..., None], *args: Any) -> None:
    """Run in a process of its own, as compiled functions hold on to their tables."""
    sys.stdout.flush()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000, help="of the largest table")
    parser.add_argument("--building", action="store_true", help="measure only that")
    arguments = parser.parse_args()
    largest = max(arguments.rows, 100_000)
    sizes = [largest // 100, largest // 10, largest]
    heading()
    if sys.platform == "linux":
        print(f"\nBuilding {sizes[1]:,} rows: peak memory and CPU time")
        apart(building, sizes[1], None, "uniform")
        for manifold in (Sphere(), Poincare(), Hyperboloid()):
            for initializer in (None, "uniform"):
                apart(building, sizes[1], manifold, initializer)
    if arguments.building:
        return
    apart(compare, "Dense", [largest // 100, largest // 30, largest // 10], None)
    apart(compare, f"Sparse, {BATCH:,} rows", sizes, BATCH)
    for jit_compile in {"tensorflow": [False, True], "torch": [False]}.get(
        keras.backend.backend(), []
    ):
        print(f"\nfit on batches of {BATCH:,} ids, jit_compile={jit_compile}")
        for rows in sizes:
            apart(in_fit, rows, jit_compile)


if __name__ == "__main__":
    main()
