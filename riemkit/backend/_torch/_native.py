"""The PyTorch backend: steps run eagerly, as `torch.compile` needs a C++ compiler at run time."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
import torch
from torch.autograd import forward_ad

from riemkit.backend._interface import Backend
from riemkit.backend._interrupts import uninterrupted
from riemkit.backend._replicas import Replicas, is_distributed
from riemkit.backend._torch import _autocast, ops
from riemkit.backend._torch._control_flow import distinct_values, is_vmapped
from riemkit.backend._torch._modules import extend_layers
from riemkit.backend._torch._parameters import Tag, extend_torch, watch_steps
from riemkit.backend._torch._sparse import SparseLookup, sparse_lookups, wants_sparse
from riemkit.backend._types import F, Function, Rule, SparseRows, Tensor, Variable
from riemkit.backend.keras_internals import backing, is_inferring_shapes

_CHUNK = 2**19  # Larger than XLA's, as each chunk costs up to a hundred Python calls.


class _Unsharded(Replicas):
    def building(self, counter: Variable, variables: Iterable[tuple[str, Variable]]) -> Any:
        if is_distributed(keras.distribution.ModelParallel):
            raise NotImplementedError(
                "On PyTorch a Riemannian step writes rows in place by their number, which needs "
                "the whole variable on one device. Use ModelParallel with KERAS_BACKEND=jax."
            )
        return super().building(counter, variables)

    def assign(self, variable: Variable, value: Tensor) -> None:
        if isinstance(variable, torch.Tensor):
            variable.detach().copy_(value.detach())
        else:
            super().assign(variable, value)


class Native(Backend):
    replicas = _Unsharded()

    def __init__(self) -> None:
        extend_torch()

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return _autocast.matmul(a, b)

    def result_dtype(self, dtype: str, like: Tensor) -> str:
        return "float32" if "16" in dtype and _autocast.is_on(like) else dtype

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

    def repeat(
        self, body: Callable[[Any, Tensor], Tensor], value: Tensor, count: Tensor, limit: int
    ) -> Tensor:
        return ops.fori_loop(0, max(distinct_values(count), default=0), body, value)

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
        return _cholesky(a)

    def is_concrete(self, tensor: Tensor) -> bool:
        if torch.compiler.is_compiling() or tensor.is_meta or is_inferring_shapes():
            return False
        return not is_vmapped(tensor)

    def is_cheap_to_read(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and self.is_concrete(tensor)  # A read would stall an accelerator.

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

    def extend_layers(
        self, is_ours: Callable[[keras.Layer], bool], prepare: Callable[[keras.Layer], bool]
    ) -> None:
        extend_layers(is_ours, prepare)

    def watch_steps(self, before: Callable[..., None], after: Callable[..., None]) -> None:
        watch_steps(before, after)

    def is_dense(self, value: Any, shape: tuple[int, ...], dtype: str) -> bool:
        return False  # It may be on another device, and converting costs little beside a step.

    def as_rows(self, gradient: Any) -> SparseRows | None:
        if not isinstance(gradient, torch.Tensor) or gradient.layout == torch.strided:
            return None
        if not (gradient.is_sparse and gradient.sparse_dim() == 1):
            gradient = gradient.to_dense().to_sparse(1)
        gradient = gradient.coalesce()
        return SparseRows(gradient.indices()[0], gradient.values())

    def for_keras_optimizer(self, gradient: Any) -> Any:
        return gradient.to_dense() if isinstance(gradient, torch.Tensor) else gradient

    def row_ids(self, ids: Tensor, count: int) -> Tensor:
        ids = ids.long()
        return torch.where((ids >= 0) & (ids < count), ids, count).int()

    def distinct_rows(self, ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return torch.unique(ids, return_inverse=True)

    def sum_rows(self, rows: Tensor, positions: Tensor, size: Any) -> Tensor:
        # Keras's segment_sum goes through float32 here, and fails on an empty batch.
        sums = rows.new_zeros((size + 1, *rows.shape[1:]))
        return sums.index_add_(0, positions + 1, rows)[1:]

    def sparse_lookups(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if torch.compiler.is_compiling() else sparse_lookups()

    def take_rows(self, table: Tensor | Variable, ids: Tensor) -> Tensor:
        is_lookup = isinstance(table, keras.Variable) and self.is_concrete(ids)
        if is_lookup and wants_sparse(table.value):
            return SparseLookup.apply(table.value, ids.long())
        return super().take_rows(self.read(table), ids)

    def put_rows(self, table: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
        inside = ids < len(table)
        return table.index_copy_(0, ids[inside].long(), rows[inside])

    def chunk_size(self) -> int | None:
        return _CHUNK if keras.ops.zeros(()).is_cpu else None

    def put_chunk(self, table: Tensor, start: Tensor, rows: Tensor) -> Tensor:
        table[start : start + len(rows)] = rows
        return table

    def map_rows(self, function: Callable[..., Any], *tables: Any, out: Tensor = None) -> Any:
        flat = keras.tree.flatten(tables)
        size = max(1, _CHUNK // max(table[0].numel() for table in flat if table is not None))

        def chunk(start: int) -> Any:
            rows = [None if table is None else table[start : start + size] for table in flat]
            return function(*keras.tree.pack_sequence_as(tables, rows))

        results = map(chunk, range(0, max(len(t) for t in flat if t is not None), size))
        if out is None:
            return keras.tree.map_structure(lambda *parts: torch.cat(parts), *results)
        for rows, result in zip(out.split(size), results, strict=True):
            rows.copy_(result)
        return out

    def squared_norm_gap(self, x: Tensor, bound: float) -> Tensor:
        return (bound - x.double().square().sum(-1, keepdim=True)).to(x.dtype)

    def padded_length(self, length: Any) -> Any:
        return length


@_autocast.unnarrowed
def _cholesky(a: Tensor) -> Tensor:
    factor, failed = torch.linalg.cholesky_ex(a)
    return torch.where(failed[..., None, None] > 0, torch.nan, factor)


def _keras_noise(shape: Sequence[int], seed: int, device: torch.device) -> torch.Tensor:
    with keras.device(str(device)):
        return keras.random.normal(shape, dtype="float32", seed=seed)


# The compiler cannot trace a `torch.Generator`, but it can call an operator that uses one.
_seeded_noise = torch.library.custom_op("riemkit::seeded_noise", _keras_noise, mutates_args=())
_seeded_noise.register_fake(
    lambda shape, _seed, device: torch.empty(shape, dtype=torch.float32, device=device)
)


def _require_recordable(change: Tensor) -> None:
    """Autograd does not record a custom function under the vmap of `torch.autograd.functional`.

    No public call tells that vmap's tensors from others.
    """
    is_recording = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    if is_recording and torch._C._functorch.is_legacy_batchedtensor(change):
        raise NotImplementedError(
            "PyTorch would lose riemkit's second derivatives under `create_graph=True` together "
            "with `vectorize=True` or `is_grads_batched=True`. Drop that, or use torch.func.jacrev."
        )


@functools.cache
def _refusing(backend: Native, message: str) -> Function:
    def refuse(*_: Tensor) -> Tensor:
        raise NotImplementedError(message)

    return backend.with_derivative(lambda one, _x: one, None, refuse)
