"""Keep a constraint and riemkit's marks on a `torch.nn.Parameter`, and on what replaces it.

They are attributes, which PyTorch pickles. It drops them when it copies a parameter, or makes a new
one in its place, and has no hook for either. So three of its methods are wrapped.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from riemkit.backend import require_backend
from riemkit.backend.keras_internals import marks_of


class Tag:
    """The constraint of a parameter. Pickles name this class, and so import riemkit."""

    def __init__(self, constraint: Any) -> None:
        require_backend("torch", "A torch parameter on a manifold")
        self.constraint = constraint

    def __reduce__(self) -> tuple[Any, ...]:
        return Tag, (self.constraint,)


def extend_torch() -> None:
    """Install the wrappers."""
    parameter: Any = torch.nn.Parameter
    module: Any = torch.nn.Module
    parameter.__deepcopy__ = _copying_marks(parameter.__deepcopy__)
    module._apply = _keeping_marks(module._apply)  # `to`, `double`, `to_empty` and their like.
    module._load_from_state_dict = _keeping_marks(module._load_from_state_dict)


def watch_steps(before: Callable[..., None], after: Callable[..., None]) -> None:
    """As `Backend.watch_steps`."""

    def hook(action: Callable[..., None], optimizer: torch.optim.Optimizer, *_: Any) -> None:
        groups = optimizer.param_groups
        if tagged := [p for g in groups for p in g["params"] if hasattr(p, "_riemkit_tag")]:
            action(optimizer, tagged)

    register_optimizer_step_pre_hook(functools.partial(hook, torch.compiler.disable(before)))
    register_optimizer_step_post_hook(functools.partial(hook, torch.compiler.disable(after)))


def _copying_marks(deepcopy: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(deepcopy)
    def wrapper(parameter: torch.nn.Parameter, memo: dict[int, Any]) -> Any:
        copy = deepcopy(parameter, memo)
        vars(copy).update(marks_of(parameter))
        return copy

    return wrapper


def _keeping_marks(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        before = {name: marks_of(p) for name, p in module._parameters.items() if p is not None}
        result = method(module, *args, **kwargs)
        for name, marks in before.items():
            if marks and (parameter := module._parameters.get(name)) is not None:
                vars(parameter).update(marks)
        return result

    return wrapper
