"""Memory and traffic of an Adam step on a table across four devices, read from XLA's programs."""

import math
import os
import re
from typing import Any

os.environ |= {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}

import jax
import keras
import numpy as np

from riemkit import SparseRows
from riemkit.layers import ManifoldEmbedding
from riemkit.manifolds import Poincare
from riemkit.optimizers import RiemannianAdam

ROWS, WIDTH, BATCH = 400_000, 64, 1024
COLLECTIVE = r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)\("


def exchanged(program: str) -> int:
    """The number of floats in the results of a program's collective operations."""
    shapes = re.findall(r"f32\[([\d,]+)]", " ".join(re.findall(COLLECTIVE, program)))
    return sum(math.prod(map(int, shape.split(","))) for shape in shapes)


def compiled_step(mesh: Any, *, sparse: bool, stabilize: int | None) -> Any:
    """One step on the squares of a batch's rows, with a dense gradient as in `fit`, or sparse."""
    layer, optimizer = (
        ManifoldEmbedding(ROWS, WIDTH, Poincare()),
        RiemannianAdam(stabilize=stabilize),
    )
    layer.build()
    optimizer.build(layer.weights)

    def lookup(table: Any, ids: Any) -> Any:
        return layer.stateless_call([table], [], ids)[0]

    def step(table: Any, state: Any, ids: Any) -> Any:
        if sparse:
            grad = SparseRows(ids, 2 * lookup(table, ids))
        else:
            grad = jax.grad(lambda table: (lookup(table, ids) ** 2).sum())(table)
        return optimizer.stateless_apply(state, [grad], [table])

    by_batch = keras.distribution.TensorLayout(["batch"], mesh)
    ids = keras.distribution.distribute_tensor(np.arange(BATCH, dtype="int32"), by_batch)
    values = layer.embeddings.value, [variable.value for variable in optimizer.variables]
    return jax.jit(step, donate_argnums=(0, 1)).lower(*values, ids).compile()


def main() -> None:
    print("| batch x rows | gradient | stabilize | working memory, shards | exchanged, batches |")
    print("| --- | --- | --- | --- | --- |")
    for shape, sparse, stabilize in [
        ((4, 1), False, None),
        ((2, 2), False, None),
        ((1, 4), False, None),
        ((1, 4), False, 100),
        ((1, 4), True, None),
        ((1, 4), True, 100),
    ]:
        mesh = keras.distribution.DeviceMesh(shape, ["batch", "rows"])
        layouts = keras.distribution.LayoutMap(mesh)
        layouts[".*embeddings"] = ("rows", None)
        with keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope():
            program = compiled_step(mesh, sparse=sparse, stabilize=stabilize)
        memory = program.memory_analysis().temp_size_in_bytes / (4 * ROWS * WIDTH / shape[1])
        traffic = exchanged(program.as_text()) / (BATCH * WIDTH)
        kind = "sparse" if sparse else "dense"
        print(f"| {shape[0]} x {shape[1]} | {kind} | {stabilize} | {memory:.2f} | {traffic:.1f} |")


if __name__ == "__main__":
    main()
