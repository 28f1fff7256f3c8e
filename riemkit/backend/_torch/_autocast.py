"""Matrix products and factorisations that neither `torch.autocast` nor TF32 narrows.

Of the operations that riemkit uses autocast narrows only products, but also those of a backward
pass that runs within it, as the backward passes of `torch.func.grad` and of compiled code do.
TF32 can only be turned off for the whole process, and does not touch float64.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from riemkit.backend._types import Tensor


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for batches of matrices, with its derivatives, in the dtype of the arguments."""
    if _is_tf32(a):
        return (a.double() @ b.double()).float()
    if not is_on(a):
        return a @ b
    if torch.compiler.is_compiling() or (is_plain(a) and is_plain(b)):
        return _Product.apply(a, b)
    return _in_float64(torch.matmul, a, b)


def unnarrowed(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` of float tensors, whose derivatives are PyTorch's own, at full precision."""

    def run(*args: Tensor, **options: Any) -> Any:
        if _is_tf32(args[0]):
            return _computed_in(torch.float64, functools.partial(function, **options), *args)
        if not is_on(args[0]):
            return function(*args, **options)
        bound = functools.partial(function, **options)
        if not torch.compiler.is_compiling() and all(map(is_plain, args)):
            return _Recomputed.apply(bound, *args)
        return _in_float64(bound, *args)

    return run


def _in_float64(function: Callable[..., Any], *args: Tensor) -> Any:
    """Autocast leaves float64 alone, whatever differentiates it. Apple's GPUs do not have it."""
    is_widened = torch.is_grad_enabled() and args[0].device.type != "mps"
    return _computed_in(torch.float64 if is_widened else args[0].dtype, function, *args)


def _computed_in(wide: torch.dtype, function: Callable[..., Any], *args: Tensor) -> Any:
    dtype = args[0].dtype
    with torch.autocast(args[0].device.type, enabled=False):
        result = function(*[x.to(wide) for x in args])
    return result.to(dtype) if torch.is_tensor(result) else tuple(x.to(dtype) for x in result)


def is_plain(x: Tensor) -> bool:
    """Whether `x` is outside `torch.func` and forward mode, which the classes below lack."""
    return torch.func.debug_unwrap(x) is x and forward_ad.unpack_dual(x).tangent is None


def is_on(x: Tensor) -> bool:
    """Whether autocast is on for the device of `x`."""
    device = "cpu" if x.is_cpu else x.device.type
    # PyTorch 2.11 cannot compile `is_autocast_available`.
    is_available = device in ("cpu", "cuda") or torch.amp.is_autocast_available(device)
    return is_available and torch.is_autocast_enabled(device)


def _is_tf32(x: Tensor) -> bool:
    """Whether a product would round `x` to TF32, as after `set_float32_matmul_precision`."""
    return x.is_cuda and x.dtype == torch.float32 and _allows_tf32()


@torch.compiler.assume_constant_result  # PyTorch compiles anew when the setting changes.
def _allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


class _Product(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor) -> Tensor:
        with torch.autocast(a.device.type, enabled=False):
            return a @ b

    @staticmethod
    def setup_context(ctx: Any, args: tuple[Tensor, Tensor], _result: Tensor) -> None:
        ctx.save_for_backward(*args)

    @staticmethod
    def backward(ctx: Any, change: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (a, b), (needs_a, needs_b) = ctx.saved_tensors, ctx.needs_input_grad
        in_a = matmul(change, b.transpose(-1, -2)).sum_to_size(a.shape) if needs_a else None
        if b.ndim == 2:  # One product, and not a matrix for each member of the batch.
            a, change = a.flatten(0, -2), change.flatten(0, -2)
        return in_a, matmul(a.transpose(-1, -2), change).sum_to_size(b.shape) if needs_b else None


class _Recomputed(torch.autograd.Function):
    """Runs a function with autocast off, and once more in the backward pass."""

    generate_vmap_rule = True

    @staticmethod
    def forward(function: Callable[..., Any], *args: Tensor) -> Any:
        with torch.autocast(args[0].device.type, enabled=False):
            result = function(*args)
        return result if torch.is_tensor(result) else tuple(result)

    @staticmethod
    def setup_context(ctx: Any, args: tuple[Any, ...], _result: Any) -> None:
        ctx.function = args[0]
        ctx.save_for_backward(*args[1:])

    @staticmethod
    def backward(ctx: Any, *changes: Tensor) -> tuple[Tensor | None, ...]:
        function, count = ctx.function, len(ctx.needs_input_grad) - 1

        def as_tuple(*args: Tensor) -> tuple[Tensor, ...]:
            result = function(*args)
            return (result,) if torch.is_tensor(result) else tuple(result)

        def pullback(*both: Tensor) -> Any:
            return torch.func.vjp(as_tuple, *both[:count])[1](both[count:])

        return None, *unnarrowed(pullback)(*ctx.saved_tensors, *changes)
