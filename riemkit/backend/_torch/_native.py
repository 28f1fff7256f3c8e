"""The PyTorch backend: steps run eagerly, as `torch.compile` needs a C++ compiler at run time."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import torch
from torch.autograd import forward_ad

from riemkit.backend._interrupts import uninterrupted
from riemkit.backend._torch import _autocast, ops
from riemkit.backend._torch._calls import TorchCalls
from riemkit.backend._torch._control_flow import distinct_values, is_legacy_batched, is_vmapped
from riemkit.backend._torch._kernels import (
    Kernels,
    batch_last_cholesky,
    batch_last_invert_lower,
    batch_last_matmul,
    is_batch_last,
)
from riemkit.backend._torch._modules import extend_layers, swapped_weight
from riemkit.backend._torch._parameters import Tag, extend_torch, watch_steps
from riemkit.backend._torch._processes import Processes
from riemkit.backend._torch._sparse import SparseLookup, sparse_lookups, wants_sparse
from riemkit.backend._types import F, Function, Rule, Tensor, Variable
from riemkit.backend.keras_internals import backing, is_inferring_shapes


class Native(Kernels):
    replicas = Processes()
    calls = TorchCalls()

    def __init__(self) -> None:
        extend_torch()

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        if a.ndim == b.ndim and (is_batch_last(a) or is_batch_last(b)) and a.shape[-1]:
            return batch_last_matmul(a, b)
        return _autocast.matmul(a, b)

    def unnarrowed(self, function: Function) -> Function:
        return _autocast.unnarrowed(function)

    def result_dtype(self, dtype: str, like: Tensor) -> str:
        return "float32" if "16" in dtype and _autocast.is_on(like) else dtype

    def subtract_product(self, c: Tensor, a: Tensor, b: Tensor, factor: float = 1.0) -> Tensor:
        is_alike = c.ndim == a.ndim == b.ndim <= 3 and c.shape[:-2] == a.shape[:-2] == b.shape[:-2]
        if not is_alike or is_batch_last(a) or (torch.is_grad_enabled() and _autocast.is_on(a)):
            return super().subtract_product(c, a, b, factor)
        fused = _autocast.unnarrowed(torch.addmm if c.ndim == 2 else torch.baddbmm)
        return fused(c, a, b, alpha=-factor)

    def lerp(self, a: Tensor, b: Tensor, weight: Tensor) -> Tensor:
        return torch.lerp(a, b, weight)

    def transpose(self, a: Tensor) -> Tensor:
        # `torch.autograd.functional` cannot vectorise the `swapaxes` that Keras calls.
        return a.transpose(-1, -2) if isinstance(a, torch.Tensor) else super().transpose(a)

    def _with_rules(self, function: Function, rules: dict[int, Rule], linear: bool) -> Function:
        class Differentiable(torch.autograd.Function):
            @staticmethod
            def forward(*args: Tensor) -> Tensor:
                if args[0].is_meta:  # Keras infers shapes with tensors that have no values.
                    return torch.empty_like(args[0])
                y = function(*args)
                return y.clone() if any(y is x for x in args) else y

            @staticmethod
            def setup_context(ctx: Any, args: tuple[Tensor, ...], y: Tensor) -> None:
                ctx.set_materialize_grads(False)
                ctx.save_for_backward(y, *args)
                ctx.save_for_forward(y, *args)

            @staticmethod
            def backward(ctx: Any, change: Tensor | None) -> tuple[Tensor | None, ...]:
                return tuple(
                    rules[i][1](change, *ctx.saved_tensors)
                    if is_needed and i in rules and change is not None
                    else None
                    for i, is_needed in enumerate(ctx.needs_input_grad)
                )

            @staticmethod
            def jvp(ctx: Any, *changes: Tensor | None) -> Tensor:
                # PyTorch turns forward mode off here, which would make a nested derivative 0.
                with forward_ad._set_fwd_grad_enabled(True):
                    saved = [forward_ad.unpack_dual(x).primal for x in ctx.saved_tensors]
                    given = [i for i in rules if changes[i] is not None]
                    terms = (rules[i][0](changes[i], *saved) for i in given)
                    return sum(terms, torch.zeros_like(saved[0]))

            @staticmethod
            def vmap(info: Any, axes: tuple[int | None, ...], *args: Tensor) -> tuple[Tensor, int]:
                # Not PyTorch's generated rule, under which `unpack_dual` fails.
                mapped = {i: (torch.vmap(a), torch.vmap(b)) for i, (a, b) in rules.items()}
                batches = (
                    x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
                    for x, axis in zip(args, axes, strict=True)
                )
                return self._with_rules(torch.vmap(function), mapped, linear)(*batches), 0

        def differentiable(*args: Tensor) -> Tensor:
            if all(
                map(self.is_constant, args)
            ):  # `apply` would cost as much as 20 small operations.
                y = function(*args)
                return y.clone() if any(y is x for x in args) else y
            _require_recordable(args[0])
            y = Differentiable.apply(*args)
            # The rules keep `y`, and the caller may change its result in place.
            return y.clone() if y.requires_grad else y

        return differentiable

    def refuse_derivative(self, result: Tensor, x: Tensor, message: str) -> Tensor:
        # A factor of its own, as a backward pass runs the rules of all of a function's arguments.
        return result * _refusing(self, message)(x.new_ones(()), x)

    def gradient(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return torch.func.grad(function)(x)  # Unlike `ops.grad`, it runs within `torch.func`.

    @torch.enable_grad()
    def value_and_gradient(
        self, function: Callable[[Tensor], Tensor], x: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        x = x.detach().requires_grad_()
        value = function(x)
        if not value.requires_grad:
            return value, None
        # The graph is kept, as `function` may hold a tensor that was computed from a variable.
        (gradient,) = torch.autograd.grad(value.sum(), x, allow_unused=True, retain_graph=True)
        return value.detach(), gradient

    @torch.enable_grad()
    def hessian_product(self, function: Callable[[Tensor], Tensor], x: Tensor, u: Tensor) -> Tensor:
        x = x.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        if not gradient.requires_grad:
            return torch.zeros_like(x)
        return torch.autograd.grad(gradient, x, u, retain_graph=True, materialize_grads=True)[0]

    def vjp(self, function: Function, *xs: Tensor) -> tuple[Tensor, Callable[..., Any]]:
        def pullback(cotangent: Tensor, *places: int) -> Sequence[Tensor]:
            wanted = [xs[i] for i in places]
            if not value.requires_grad:
                return list(map(torch.zeros_like, wanted))
            options = {"create_graph": cotangent.requires_grad, "materialize_grads": True}
            return torch.autograd.grad(value, wanted, cotangent, retain_graph=True, **options)

        with torch.inference_mode(False), torch.enable_grad():
            xs = tuple((x.clone() if x.is_inference() else x.detach()).requires_grad_() for x in xs)
            value = function(*xs)
        return value.detach(), pullback

    def repeat(
        self, body: Callable[[Any, Tensor], Tensor], value: Tensor, count: Tensor, limit: int
    ) -> Tensor:
        return ops.fori_loop(0, max(distinct_values(count), default=0), body, value)

    def complex(self, real: Tensor, imaginary: Tensor) -> Tensor:
        return torch.complex(real, imaginary)

    def full(self, shape: Any, value: float, like: Tensor, dtype: str | None = None) -> Tensor:
        kind = like.dtype if dtype is None else ops.DTYPES[dtype]
        return torch.full(shape, value, dtype=kind, device=like.device)

    def eye(self, rows: int, columns: int, like: Tensor) -> Tensor:
        return torch.eye(rows, columns, dtype=like.dtype, device=like.device)

    def arange(self, size: Any, like: Tensor) -> Tensor:
        return torch.arange(size, dtype=torch.int32, device=like.device)

    def generic(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        # `torch.vmap` refuses PyTorch's random numbers.
        return ops.constant(np.random.default_rng(0).uniform(-1, 1, shape), like)

    def noise(self, shape: Any, seed: Any, like: Tensor | None = None) -> Tensor:
        device = ops.default_device() if like is None else like.device
        if seed is None:  # `torch.manual_seed` then decides.
            return torch.randn(shape, dtype=torch.float32, device=device)
        if isinstance(seed, int) and torch.compiler.is_compiling():
            return _seeded_noise(shape, seed, device)
        return _keras_noise(shape, seed, device)

    def cholesky(self, a: Tensor) -> Tensor:
        if is_batch_last(a):
            return batch_last_cholesky(a)
        return _autocast.unnarrowed(self._cholesky)(a)

    def invert_lower(self, lower: Tensor) -> Tensor:
        if is_batch_last(lower):
            return batch_last_invert_lower(lower)
        return super().invert_lower(lower)

    def _cholesky(self, a: Tensor) -> Tensor:
        factor, failed = torch.linalg.cholesky_ex(a)
        if self.is_known(failed == 0):
            return factor
        return torch.where(failed[..., None, None] > 0, torch.nan, factor)

    def constant_folding(self) -> contextlib.AbstractContextManager[Any]:
        if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
            return contextlib.nullcontext()
        return torch.inference_mode(False)  # Or its values could not be kept for later training.

    def is_concrete(self, tensor: Tensor) -> bool:
        if torch.compiler.is_compiling() or tensor.is_meta or is_inferring_shapes():
            return False
        return not is_vmapped(tensor)

    def is_cheap_to_read(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and self.is_concrete(tensor)  # A read would stall an accelerator.

    def is_constant(self, x: Tensor) -> bool:
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or x.is_meta or x.requires_grad:
            return False
        return _autocast.is_plain(x) and not is_legacy_batched(x)

    def _is_host_data(self, x: Tensor) -> bool:
        return self.can_branch_on(x) and self.is_constant(x) and self.is_concrete(x)

    def is_tracing_python(self) -> bool:
        return torch.compiler.is_compiling()

    def shared_dtype(self, values: Sequence[Any]) -> str | None:
        for value in values:
            if not isinstance(value, torch.Tensor) or value.dtype != values[0].dtype:
                return None
        dtype = values[0].dtype
        return (
            "float32" if dtype == torch.float32 else "float64" if dtype == torch.float64 else None
        )

    def compile_pure(self, step: Callable[..., Any]) -> Callable[..., Any]:
        @torch.no_grad()
        def update(state: Any, *args: Any) -> Any:
            return step(keras.tree.map_structure(torch.clone, state), *args)

        return update

    def compile_constant(self, function: F) -> F:
        return torch.no_grad()(function)

    def compile_in_place(self, step: Callable[..., Any], variables: Any) -> Callable[..., None]:
        update = uninterrupted()(super().compile_in_place(step, variables))
        return torch.compiler.disable(torch.no_grad()(update))

    def random_normal(self, like: Tensor, seed: int | Tensor, *stream: int | Tensor) -> Tensor:
        mixed = np.random.SeedSequence([int(word) for word in (seed, *stream)])
        generator = torch.Generator(like.device).manual_seed(int(mixed.generate_state(1, "u8")[0]))
        return torch.randn(like.shape, generator=generator, dtype=like.dtype, device=like.device)

    def is_parameter(self, candidate: object) -> bool:
        return isinstance(candidate, torch.nn.Parameter) or (
            isinstance(candidate, torch.Tensor) and candidate.is_leaf and candidate.requires_grad
        )

    def aliases(self, variable: Variable) -> list[Variable]:
        inner = backing(variable)
        return [variable] if inner is None or inner is variable else [variable, inner]

    def constraint(self, variable: Variable) -> Any:
        if isinstance(variable, keras.Variable):
            return variable.constraint
        tag = getattr(variable, "_riemkit_tag", None)
        return None if tag is None else tag.constraint

    def set_constraint(self, variable: Variable, constraint: Any) -> None:
        if isinstance(variable, keras.Variable):
            super().set_constraint(variable, constraint)
        if (parameter := backing(variable)) is not None:
            parameter._riemkit_tag = None if constraint is None else Tag(constraint)

    def has_value(self, variable: Variable) -> bool:
        return not backing(variable).is_meta

    def read_weight(self, layer: keras.Layer, weight: keras.Variable) -> Tensor:
        swapped = swapped_weight(layer, weight)
        return self.read(weight) if swapped is None else swapped

    def to_numpy(self, tensor: Tensor) -> Any:
        # Keras's conversion gives a DeprecationWarning on each call.
        try:
            return tensor.numpy(force=True)
        except (RuntimeError, TypeError):  # Within `torch.func.grad`, or for bfloat16.
            return np.array(tensor.tolist())

    view_as_numpy = to_numpy

    def from_numpy(self, array: Any, like: Tensor | None = None) -> Tensor:
        device = ops.default_device() if like is None else like.device
        return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(device)

    def is_on_cpu(self, like: Tensor | None) -> bool:
        return (ops.default_device() if like is None else like.device).type == "cpu"

    def extend_layers(
        self, is_ours: Callable[[keras.Layer], bool], prepare: Callable[[keras.Layer], bool]
    ) -> None:
        extend_layers(is_ours, prepare)

    def watch_steps(self, before: Callable[..., None], after: Callable[..., None]) -> None:
        watch_steps(before, after)

    def is_dense(self, value: Any, shape: tuple[int, ...], dtype: str) -> bool:
        return False  # It may be on another device, and converting costs little beside a step.

    def for_keras_optimizer(self, gradient: Any) -> Any:
        return gradient.to_dense() if isinstance(gradient, torch.Tensor) else gradient

    def sparse_lookups(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if torch.compiler.is_compiling() else sparse_lookups()

    def take_rows(self, table: Tensor | Variable, ids: Tensor) -> Tensor:
        is_lookup = isinstance(table, keras.Variable) and self.is_concrete(ids)
        if is_lookup and wants_sparse(table.value):
            return SparseLookup.apply(table.value, ids.long())
        return super().take_rows(self.read(table), ids)


def _keras_noise(shape: Sequence[int], seed: int, device: torch.device) -> torch.Tensor:
    with keras.device(str(device)):
        return keras.random.normal(shape, dtype="float32", seed=seed)


# The compiler cannot trace a `torch.Generator`, but it can call an operator that uses one.
_seeded_noise = torch.library.custom_op("riemkit::seeded_noise", _keras_noise, mutates_args=())
_seeded_noise.register_fake(
    lambda shape, _seed, device: torch.empty(shape, dtype=torch.float32, device=device)
)


def _require_recordable(change: Tensor) -> None:
    """Autograd does not record a custom function under the vmap of `torch.autograd.functional`."""
    is_recording = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    if is_recording and is_legacy_batched(change):
        raise NotImplementedError(
            "PyTorch would lose riemkit's second derivatives under `create_graph=True` together "
            "with `vectorize=True` or `is_grads_batched=True`. Drop that, or use torch.func.jacrev."
        )


@functools.cache
def _refusing(backend: Native, message: str) -> Function:
    def refuse(*_: Tensor) -> Tensor:
        raise NotImplementedError(message)

    return backend.with_derivative(lambda one, _x: one, None, refuse)
