"""`Calls` on JAX."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from riemkit.backend._calls import NO_HIGHER_DERIVATIVE, Calls, Pullback
from riemkit.backend._types import Tensor
from riemkit.backend._xla import fusing


class JaxCalls(Calls):
    def compile(self, function: Callable[..., Sequence[Tensor]]) -> Callable[..., Sequence[Tensor]]:
        compiled = jax.jit(fusing()(function))

        def jvp(tensors: tuple[Tensor, ...], _changes: Any) -> Any:
            results = constant(*tensors)
            zeros = jax.tree.map(lambda r: SymbolicZero(jax.typeof(r).to_tangent_aval()), results)
            return results, zeros

        constant = jax.custom_jvp(lambda *tensors: compiled(*tensors))
        constant.defjvp(jvp, symbolic_zeros=True)
        return lambda *xs: constant(*xs) if any(map(self.is_tracked, xs)) else compiled(*xs)

    def gradients(self, function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
        with fusing(False):
            value, pull_back = jax.vjp(function, *tensors)
            # As in `value_and_gradient`, for the transposes of `real` and `imag`.
            with jax.enable_x64(jax.config.jax_enable_x64 or value.dtype == jnp.float64):
                return list(pull_back(jnp.ones_like(value)))

    def with_pullback(self, value: Tensor, inputs: Sequence[Tensor], pullback: Pullback) -> Tensor:
        def forward(value: Any, *inputs: Any) -> Any:
            # As the keys of a dict, the positions stay Python values.
            wanted = dict.fromkeys(i for i, each in enumerate(inputs) if each.perturbed)
            value, *inputs = _last_derivative([each.value for each in (value, *inputs)])
            return value, (wanted, inputs)

        def backward(saved: Any, change: Any) -> Any:
            wanted, inputs = saved
            if wanted and not isinstance(change, SymbolicZero):
                found = pullback(tuple(wanted), *_last_derivative([change]), *inputs)
                wanted = dict(zip(wanted, found, strict=True))
            return None, *map(wanted.get, range(len(inputs)))

        attached = jax.custom_vjp(lambda value, *_: value)
        attached.defvjp(forward, backward, symbolic_zeros=True)
        return attached(value, *inputs)

    def is_tracked(self, tensor: Tensor) -> bool:
        return isinstance(tensor, jax.core.Tracer)

    def captures(self, function: Callable[..., Tensor], *tensors: Tensor) -> list[Tensor]:
        # JAX keeps the trace of each function object, so it gets a new one.
        return list(jax.make_jaxpr(lambda *xs: function(*xs))(*tensors).consts)


@jax.custom_jvp
def _last_derivative(tensors: list[Tensor]) -> list[Tensor]:
    return tensors


@_last_derivative.defjvp
def _refuse(*_: Any) -> Any:
    raise NotImplementedError(NO_HIGHER_DERIVATIVE)
