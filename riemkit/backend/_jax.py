"""The JAX backend: steps are compiled by `jax.jit`, and reuse the memory of what they replace."""

import contextlib
import functools
import math
import operator
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.custom_derivatives import SymbolicZero

from riemkit.backend import _jax_tracing
from riemkit.backend._interrupts import uninterrupted
from riemkit.backend._jax_calls import JaxCalls
from riemkit.backend._types import F, Function, Rule, SparseRows, Tensor, Variable
from riemkit.backend._xla import Xla, fusing
from riemkit.backend.keras_internals import assign_unchecked

_UNSPLIT = 2**13  # Matrices times n³. jaxlib splits a batch from an estimated 200,000 flops.
# Donation keeps an eager step from copying its table, but deletes the old array, which the user may
# hold. So a variable is donated only from this size on, and only an array that a step has made.
_DONATED_SIZE = 2**20
# By the id of such a variable, the array that the last step gave it.
_step_results: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class Native(Xla):
    calls = JaxCalls()
    _trace = staticmethod(_jax_tracing.trace)

    def _library_matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return jnp.matmul(a, b, precision="highest")

    def _with_rules(self, function: Function, rules: dict[int, Rule], linear: bool) -> Function:
        function = jax.jit(function)

        def jvp(args: tuple[Tensor, ...], changes: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
            y = custom(*args)
            terms = [
                forward(changes[i], y, *args)
                for i, (forward, _) in rules.items()
                if not isinstance(changes[i], SymbolicZero)
            ]
            zero = SymbolicZero(jax.typeof(y).to_tangent_aval())
            return y, functools.reduce(operator.add, terms) if terms else zero

        custom = jax.custom_jvp(function)
        custom.defjvp(jvp, symbolic_zeros=True)

        # A rule applies a linear function to a tangent. There JAX would inline a `custom_jvp`, lose
        # its rules, and fail to transpose its loops. It keeps a linear solve whole, so `L b` is
        # posed as one: [[−L, I], [I, 0]] (b, L b) = (0, b). The matrix is only ever differentiated.
        def as_linear_solve(b: Tensor, *others: Tensor) -> Tensor:
            if len(rules) == 1:
                return solve(lambda z: z, b, lambda _, r: function(r, *others))

            # The terms times 0 tie the two halves together: JAX's rules for the solve fail if only
            # one of them has a tangent.
            def matrix(z: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
                image = custom(z[0], *others)
                return z[1] - image, z[0] + 0 * image

            z = solve(matrix, (0 * b, b), lambda _, r: (r[1], r[0] + function(r[1], *others)))
            return z[1] + 0 * z[0]

        solve = functools.partial(jax.lax.custom_linear_solve, symmetric=True)
        return jax.jit(as_linear_solve if linear else custom)

    def refuse_derivative(self, result: Tensor, x: Tensor, message: str) -> Tensor:
        return _refusing(self, message)(result, x)

    def value_and_gradient(
        self, function: Callable[[Tensor], Tensor], x: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        # JAX gives zeros where no derivative arrives, but it does not ask for one on the way.
        arrivals = []

        def arrive(_: None, change: Tensor) -> tuple[Tensor]:
            arrivals.append(True)
            return (change,)

        watched = jax.custom_vjp(lambda x: x)
        watched.defvjp(lambda x: (x, None), arrive)
        with fusing(False):
            value, pull_back = jax.vjp(lambda x: function(watched(x)), x)
            # The transposes of `real` and `imag` make a zero that only this mode keeps in 64 bits.
            with self.keeping_dtype(x.dtype.name):
                (gradient,) = pull_back(jnp.ones_like(value))
        return value, gradient if arrivals else None

    def vjp(self, function: Function, *xs: Tensor) -> tuple[Tensor, Callable[..., Any]]:
        def pullback(cotangent: Tensor, *places: int) -> Sequence[Tensor]:
            with fusing(False), self.keeping_dtype(value.dtype.name):  # As above.
                found = pull_back(cotangent)
            return [found[i] for i in places]

        with fusing(False):
            value, pull_back = jax.vjp(function, *xs)
        return value, pullback

    def vmap(self, function: Callable[[Tensor], Tensor], stack: Tensor) -> Tensor:
        return jax.vmap(function)(stack)

    def repeat(
        self, body: Callable[[Any, Tensor], Tensor], value: Tensor, count: Tensor, limit: int
    ) -> Tensor:
        def once(i: Tensor, value: Tensor) -> Tensor:
            return jax.lax.cond(i < count, lambda: body(i, value), lambda: value)

        # Only a loop of fixed length has a reverse derivative.
        return jax.lax.fori_loop(0, limit, once, value)

    def complex(self, real: Tensor, imaginary: Tensor) -> Tensor:
        return jax.lax.complex(real, imaginary)

    def complex_parts(self, z: Tensor) -> list[Tensor]:
        if z.dtype == jnp.complex64:
            return super().complex_parts(z)
        # In Keras's x64 mode `real` and `imag` have no gradient in 64 bits, but a cast has.
        with warnings.catch_warnings(action="ignore", category=np.exceptions.ComplexWarning):
            return [jax.lax.convert_element_type(part, "float64") for part in (z, -1j * z)]

    def factorize(self, function: Callable[..., Any], *matrices: Tensor) -> Any:
        # jaxlib 0.10 splits a costly batch among XLA's threads, and waits for them in one of those
        # threads. So as many such calls at once as there are cores never end.
        sizes = [size for a in matrices for size in a.shape]
        is_traced = any(isinstance(a, jax.core.Tracer) for a in matrices)
        if not (is_traced and all(type(n) is int for n in sizes) and self._compiles_for_cpu()):
            return function(*matrices)
        batch = jnp.broadcast_shapes(*(a.shape[:-2] for a in matrices))
        chunk = max(1, _UNSPLIT // max(1, *(n for a in matrices for n in a.shape[-2:])) ** 3)
        if math.prod(batch) <= chunk:
            return function(*matrices)
        whole = (jnp.broadcast_to(a, (*batch, *a.shape[-2:])) for a in matrices)
        flat = [a.reshape(math.prod(batch), *a.shape[-2:]) for a in whole]
        results = jax.lax.map(lambda each: function(*each), flat, batch_size=chunk)
        return jax.tree.map(lambda result: result.reshape(*batch, *result.shape[1:]), results)

    def cholesky(self, a: Tensor) -> Tensor:
        return self.factorize(jnp.linalg.cholesky, a)

    def jit(self, function: F) -> F:
        return jax.jit(fusing(False)(function))  # Its one trace may be differentiated later.

    def nondifferentiable(self, function: F) -> F:
        return super().nondifferentiable(fusing()(function))

    def keeping_dtype(self, dtype: str) -> contextlib.AbstractContextManager[Any]:
        return jax.enable_x64(jax.config.jax_enable_x64 or dtype == "float64")

    def constant_folding(self) -> contextlib.AbstractContextManager[Any]:
        return jax.ensure_compile_time_eval()

    def is_concrete(self, tensor: Tensor) -> bool:
        return not isinstance(tensor, jax.core.Tracer)

    def _is_host_data(self, x: Tensor) -> bool:
        is_array = isinstance(x, jax.Array) and self.is_concrete(x)
        return is_array and [device.platform for device in x.devices()] == ["cpu"]

    def compile_pure(self, step: Callable[..., Any]) -> Callable[..., Any]:
        return jax.jit(fusing()(step))

    def compile_constant(self, function: F) -> F:
        return jax.jit(fusing()(function))

    def compile_for_numpy(self, function: Callable[..., Any]) -> Callable[..., Any]:
        # `jax.jit` narrows a NumPy float64 outside JAX's own x64 mode, and converting it first
        # takes longer than the rest of the call. So the call is in that mode, and the trace is not.
        def in_given_mode(is_x64: bool, *args: Any) -> Any:
            with jax.enable_x64(is_x64), fusing():
                return function(*args)

        compiled = jax.jit(in_given_mode, static_argnums=0)

        def call(*args: Any) -> Any:
            is_x64 = jax.config.jax_enable_x64
            with jax.enable_x64():
                return jax.tree.map(lambda a: np.asarray(a)[()], compiled(is_x64, *args))

        return call

    def from_numpy(self, array: Any, like: Tensor | None = None) -> Tensor:
        with jax.enable_x64():
            return jax.device_put(array)

    def is_on_cpu(self, like: Tensor | None) -> bool:
        return jax.default_backend() == "cpu"

    def compile_in_place(self, step: Callable[..., Any], variables: Any) -> Callable[..., None]:
        flat, structure = jax.tree.flatten(variables, self.is_variable)  # Under NNX, a pytree.
        is_large = [math.prod(variable.shape) >= _DONATED_SIZE for variable in flat]

        def flat_step(donated: list[Any], kept: list[Any], *args: Any) -> list[Tensor]:
            values = [b if a is None else a for a, b in zip(donated, kept, strict=True)]
            return jax.tree.leaves(step(structure.unflatten(values), *args))

        compiled = jax.jit(fusing()(flat_step), donate_argnums=0)

        @uninterrupted()  # Until they are assigned, the variables hold deleted arrays.
        def update(*args: Any) -> None:
            pairs = list(zip(flat, is_large, strict=True))
            donated = [_donatable(variable) if large else None for variable, large in pairs]
            kept = [None if large else variable.value for variable, large in pairs]
            for (variable, large), value in zip(pairs, compiled(donated, kept, *args), strict=True):
                assign_unchecked(variable, value)
                if large:
                    _step_results[id(variable)] = variable.value

        return update

    def random_normal(self, like: Tensor, seed: int | Tensor, *stream: int | Tensor) -> Tensor:
        key = functools.reduce(jax.random.fold_in, stream, jax.random.key(seed))
        # Keras's float64 mode does not reach JAX's generator.
        return jax.random.normal(key, like.shape, "float32").astype(like.dtype)

    def is_dense(self, value: Any, shape: tuple[int, ...], dtype: str) -> bool:
        return isinstance(value, jax.Array) and value.dtype == dtype and value.shape == shape

    def as_rows(self, gradient: Any) -> SparseRows | None:
        return None

    def row_ids(self, ids: Tensor, count: int) -> Tensor:
        if ids.dtype.itemsize < 4:
            ids = ids.astype("int32")
        return jnp.where((ids >= 0) & (ids < count), ids, count).astype("int32")

    def distinct_rows(self, ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
        if len(ids) >= count:
            return jnp.arange(count, dtype="int32"), ids
        return jnp.unique(ids, return_inverse=True, size=len(ids), fill_value=count)

    def put_rows(self, table: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
        return table.at[ids].set(rows, mode="drop")

    def squared_norm_gap(self, x: Tensor, bound: float) -> Tensor:
        with jax.enable_x64():
            length2 = jnp.sum(jnp.square(x.astype("float64")), axis=-1, keepdims=True)
            return (bound - self.fusion_barrier(length2)).astype(x.dtype)

    def from_row_dots(self, function: Callable[..., Any], *tables: Tensor) -> list[Tensor] | None:
        with jax.enable_x64():
            return super().from_row_dots(function, *tables)

    def _parts(self, stack: Tensor, indices: list[Tensor]) -> list[Tensor]:
        part = functools.partial(jax.lax.dynamic_index_in_dim, allow_negative_indices=False)
        return [part(stack, index, keepdims=False) for index in indices]

    def _quotient(self, a: Tensor, b: Tensor) -> Tensor:
        return jax.lax.div(a, b)

    def _sum_together(self, terms: list[Tensor]) -> Sequence[Tensor]:
        return _sums(terms)

    def _as_type(self, a: Tensor, dtype: Any) -> Tensor:
        return a.astype(dtype)

    def _compiles_for_cpu(self) -> bool:
        is_sharded = keras.distribution.distribution() or jax.sharding.get_abstract_mesh().size > 1
        return self.is_on_cpu(None) and not is_sharded


@jax.custom_jvp
def _sums(terms: list[Tensor]) -> list[Tensor]:
    zeros = [terms[0].dtype.type(0)] * len(terms)
    add = functools.partial(jax.tree.map, operator.add)
    return jax.lax.reduce(terms, zeros, add, [terms[0].ndim - 1])


@_sums.defjvp  # JAX's own rule fails if any of the terms is constant.
def _sums_jvp(args: tuple[list[Tensor]], changes: tuple[list[Tensor]]) -> tuple[Any, Any]:
    with jax.enable_x64():
        return _sums(*args), [jnp.sum(change, axis=-1) for change in changes[0]]


def _donatable(variable: Variable) -> Tensor:
    """The variable's array if a step has made it, and otherwise a copy."""
    value = variable.value
    return value if _step_results.get(id(variable)) is value else jnp.copy(value)


@functools.cache
def _refusing(backend: Native, message: str) -> Function:
    def refuse(*_: Tensor) -> Tensor:
        raise NotImplementedError(message)

    # As a linear function it is dropped with a tangent that nobody uses, and then does not raise.
    return backend.with_derivative(lambda result, _x: result, refuse, linear=True)
