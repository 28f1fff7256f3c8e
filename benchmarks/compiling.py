"""The CPU seconds of the first step, which compiles, and of later ones, on 100 small variables."""

import argparse
import itertools
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from choices import add_choices, chosen_cases, rerun_on
from steps import compiled_step, wait_for

from riemkit import OnManifold, assign_to_manifold
from riemkit.manifolds import Grassmannian, Manifold, Poincare, Sphere, Stiefel
from riemkit.optimizers import RiemannianAdam

Step = Callable[[], object]
COUNT, WARM_STEPS = 100, 20
FRAME = (Stiefel(), (16, 4))


def loop(*kinds: tuple[Manifold, tuple[int, ...]], traced: bool = False, **options: Any) -> Step:
    """`apply` on variables of these manifolds and shapes in turn, called eagerly or in a trace."""
    rng, variables, grads = np.random.default_rng(0), [], []
    for manifold, shape in itertools.islice(itertools.cycle(kinds), COUNT):
        variables.append(keras.Variable(rng.standard_normal(shape, np.float32) / 8))
        assign_to_manifold(variables[-1], manifold)
        grads.append(keras.ops.array(rng.standard_normal(shape, np.float32)))
    optimizer = RiemannianAdam(**options)
    compiled = compiled_step(optimizer, variables, lambda _, grads: grads)

    def step() -> None:
        optimizer.build(variables)
        compiled(grads) if traced else optimizer.apply(grads, variables)
        wait_for(variables[-1])

    return step


def fit(optimizer: Any, manifold: Manifold | None = None) -> Step:
    """One batch of `fit` on Dense layers with plain biases, and kernels on `manifold`."""
    constraint = manifold and OnManifold(manifold)
    layers = [keras.layers.Dense(8, "tanh", kernel_constraint=constraint) for _ in range(COUNT)]
    model = keras.Sequential([keras.Input((8,)), *layers])
    model.compile(optimizer, "mse")
    x = np.random.default_rng(0).standard_normal((32, 8), np.float32)
    return lambda: model.train_on_batch(x, x)


CASES: dict[str, Callable[[], Step]] = {
    "Stiefel 16x4": lambda: loop(FRAME),
    "Stiefel 16x4, traced": lambda: loop(FRAME, traced=True),
    "Stiefel 16x4, stabilize": lambda: loop(FRAME, stabilize=10),
    "Stiefel 16x4, clipnorm": lambda: loop(FRAME, clipnorm=1.0),
    "Stiefel 16x4, use_ema": lambda: loop(FRAME, use_ema=True),
    "Stiefel, 4 shapes": lambda: loop(*((Stiefel(), (n, 4)) for n in (8, 12, 16, 20))),
    "4 manifolds": lambda: loop(
        *((m(), (16, 4)) for m in (Stiefel, Grassmannian, Sphere, Poincare))
    ),
    "Dense layers, Stiefel": lambda: fit(RiemannianAdam(), Stiefel()),
    "Dense layers, Keras's Adam": lambda: fit(keras.optimizers.Adam()),
}


def measure(name: str) -> None:
    times = [time.process_time()]
    step = CASES[name]()
    for steps in (0, 1, WARM_STEPS):
        for _ in range(steps):
            step()
        times.append(time.process_time())
    making, first, later = np.diff(times)
    print(f"{name:30}{making:10.2f}{first:14.2f}{1e3 * later / WARM_STEPS:14.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_choices(parser)
    parser.add_argument("--alone", metavar="NAME", help="run this one case, on KERAS_BACKEND")
    arguments = parser.parse_args()
    if arguments.alone:
        return measure(arguments.alone)
    for backend in arguments.backend or ("tensorflow", "jax"):
        print(f"\n{backend:30}{'making, s':>10}{'first step, s':>14}{'a step, ms':>14}", flush=True)
        for name in chosen_cases(parser, arguments.case, CASES):
            rerun_on(backend, "--alone", name)  # A new process has nothing traced or compiled.


if __name__ == "__main__":
    main()
