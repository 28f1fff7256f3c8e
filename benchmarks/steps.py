"""Take an optimizer's step and wait for it, in the way that each backend's users would."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import keras

from riemkit.optimizers import RiemannianOptimizer


def compiled_step(
    optimizer: Any,
    variables: Sequence[Any],
    gradients: Callable[[Sequence[Any], Any], Sequence[Any]],
    *,
    jit_compile: bool = False,
) -> Callable[[Any], None]:
    """A step on `gradients(variables, data)`, as a loop of each backend would write it."""

    def stateful(data: Any) -> None:
        optimizer.apply(gradients(variables, data), variables)

    def pure(values: list[Any], state: list[Any], data: Any) -> Any:
        return optimizer.stateless_apply(state, gradients(values, data), values)

    backend = importlib.import_module(keras.backend.backend())
    if backend.__name__ == "tensorflow":
        return backend.function(stateful, jit_compile=jit_compile)
    if backend.__name__ == "torch":
        return (
            stateful if isinstance(optimizer, RiemannianOptimizer) else backend.no_grad()(stateful)
        )
    donating = backend.jit(pure, donate_argnums=(0, 1))

    def stateless(data: Any) -> None:
        groups = (variables, optimizer.variables)
        values, state = donating(*([v.value for v in group] for group in groups), data)
        for variable, value in zip([*variables, *optimizer.variables], values + state, strict=True):
            variable.assign(value)

    return stateless


def wait_for(variable: Any) -> None:
    """Return once `variable` has its value, on a backend that runs ahead."""
    if keras.backend.backend() == "jax":
        variable.value.block_until_ready()
    elif keras.backend.backend() == "torch":
        wait_for_torch()
    elif device() == "cuda":
        importlib.import_module("tensorflow").test.experimental.sync_devices()


def wait_for_torch() -> None:
    """Return once PyTorch has done all that it was asked to."""
    if device() == "cuda":
        importlib.import_module("torch").cuda.synchronize()


@functools.cache
def device() -> str:
    """PyTorch's name for the device that Keras uses, so that a peer can use it too."""
    if keras.backend.backend() == "torch":
        return keras.ops.zeros(()).device.type
    return "cpu" if keras.distribution.list_devices()[0].startswith("cpu") else "cuda"
