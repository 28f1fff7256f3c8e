"""`Calls` on PyTorch."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from riemkit.backend._calls import NO_HIGHER_DERIVATIVE, Calls, Pullback
from riemkit.backend._torch import _autocast
from riemkit.backend._torch._control_flow import is_legacy_batched
from riemkit.backend._types import F, Tensor


class TorchCalls(Calls):
    def in_python(self, function: F) -> F:
        return torch.compiler.disable(_without_checkpoint()(function))

    def compile(self, function: Callable[..., Sequence[Tensor]]) -> Callable[..., Sequence[Tensor]]:
        return lambda *tensors: _Plain.apply(function, *(tensor.detach() for tensor in tensors))

    def gradients(self, function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
        is_nested = torch.is_grad_enabled()
        with torch.enable_grad():
            xs = [
                x.view_as(x) if is_nested and x.requires_grad else x.detach().requires_grad_()
                for x in tensors
            ]
            if not (value := function(*xs).sum()).requires_grad:
                return list(map(torch.zeros_like, tensors))
            options = {"create_graph": is_nested, "retain_graph": True, "materialize_grads": True}
            return list(torch.autograd.grad(value, xs, **options))

    def with_pullback(self, value: Tensor, inputs: Sequence[Tensor], pullback: Pullback) -> Tensor:
        return _Attached.apply(pullback, value, *inputs)

    def is_tracked(self, tensor: Tensor) -> bool:
        return (tensor.requires_grad and torch.is_grad_enabled()) or not _autocast.is_plain(tensor)

    def captures(self, function: Callable[..., Tensor], *tensors: Tensor) -> list[Tensor]:
        if not torch.is_grad_enabled():
            return []
        value = function(*(tensor.detach() for tensor in tensors))
        has_derivative = value.requires_grad or (
            torch.func.debug_unwrap(value) is value
            and forward_ad.unpack_dual(value).tangent is not None
        )
        return [value] if has_derivative else []


@contextlib.contextmanager
def _without_checkpoint() -> Iterator[None]:
    """Keep saved tensors, each of which `torch.utils.checkpoint` would compute again."""
    with contextlib.ExitStack() as stack:
        # Only where there are hooks already, as `torch.func` refuses any.
        if torch._C._autograd._top_saved_tensors_default_hooks(False) is not None:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda x: x))
        yield


def _refuse(*_: Any) -> Any:
    raise NotImplementedError(NO_HIGHER_DERIVATIVE)


class _Plain(torch.autograd.Function):
    """Runs a function on ordinary tensors, outside `torch.func`, autocast and inference mode."""

    backward = jvp = staticmethod(_refuse)

    @staticmethod
    def forward(function: Callable[..., Sequence[Tensor]], *tensors: Tensor) -> Any:
        device = tensors[0].device.type
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(device, enabled=False):
            return tuple(
                function(*(x.clone() if x.is_inference() else x.detach() for x in tensors))
            )

    @staticmethod
    def setup_context(*_: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], function: Any, *tensors: Tensor) -> Any:
        def member(i: int) -> Any:
            pairs = zip(tensors, axes[1:], strict=True)
            return _Plain.apply(function, *(x if a is None else x.select(a, i) for x, a in pairs))

        results = tuple(map(torch.stack, zip(*map(member, range(info.batch_size)), strict=True)))
        return results, (0,) * len(results)


class _Attached(torch.autograd.Function):
    generate_vmap_rule = True
    jvp = staticmethod(_refuse)

    @staticmethod
    def forward(_pullback: Pullback, value: Tensor, *_inputs: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, args: tuple[Any, ...], _result: Tensor) -> None:
        ctx.pullback = args[0]
        ctx.save_for_backward(*args[2:])

    @staticmethod
    def backward(ctx: Any, change: Tensor) -> tuple[Tensor | None, ...]:
        if is_legacy_batched(change):
            raise NotImplementedError(
                "A Solver has no derivative under `vectorize=True` or `is_grads_batched=True`. "
                "Drop that, or use torch.func.jacrev."
            )
        wanted = tuple(i for i, is_needed in enumerate(ctx.needs_input_grad[2:]) if is_needed)
        inputs = ctx.saved_tensors
        found = _Plain.apply(lambda *xs: ctx.pullback(wanted, *xs), change, *inputs)
        gradients = dict(zip(wanted, found, strict=True))
        return None, None, *map(gradients.get, range(len(inputs)))
