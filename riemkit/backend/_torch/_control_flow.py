"""Branches and loops that depend on a tensor's value, also under `torch.vmap` and on meta tensors.

Under `vmap` they work as JAX's do: a branch or a round runs if any member of the batch needs it,
and each member keeps only what its own condition asks for. A meta tensor has no value, and only
shapes matter, so the first branch runs, or one round.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import torch

from riemkit.backend._types import Tensor


def is_vmapped(x: Tensor) -> bool:
    """Whether `torch.vmap` hides an axis of `x`."""
    return torch.func.debug_unwrap(x).ndim != x.ndim


def is_legacy_batched(x: Tensor) -> bool:
    """Whether `x` is under the vmap of `torch.autograd.functional`, which no public call tells."""
    return torch._C._functorch.is_legacy_batchedtensor(x)


class _WholeBatch(torch.autograd.Function):
    """Integers or booleans with the axes that each `vmap` hides, so that Python can read them."""

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(*_: Any) -> None:
        pass

    @staticmethod
    def vmap(_info: Any, _axes: Any, x: Tensor) -> tuple[Tensor, None]:
        return _WholeBatch.apply(x), None


@torch.compiler.disable
def distinct_values(x: Tensor) -> set[int]:
    """The value of an integer or boolean, or all those that it has under `vmap`."""
    if x.is_meta:
        return {1}
    return set(_WholeBatch.apply(x).flatten().tolist()) if is_vmapped(x) else {x.item()}


def cond(condition: Tensor | bool, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """The result of `if_true` where `condition` holds, else that of `if_false`."""
    values = distinct_values(condition) if isinstance(condition, torch.Tensor) else {condition}
    if len(values) > 1:
        return _select(condition, if_true(), if_false())
    return if_true() if any(values) else if_false()


@torch.compiler.disable
def while_loop(condition: Callable[..., Tensor], body: Callable[..., Any], state: Any) -> Any:
    """Repeat `state = body(*state)` while `condition(*state)` holds."""
    while any(values := distinct_values(goes_on := condition(*state))):
        state = body(*state) if all(values) else _select(goes_on, body(*state), state)
        if goes_on.is_meta:
            break
    return state


def _select(condition: Tensor, chosen: Any, other: Any) -> Any:
    return keras.tree.map_structure(functools.partial(torch.where, condition), chosen, other)
