"""The operations that each backend supplies."""

import abc
import contextlib
import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import keras
import numpy as np

from riemkit.backend._calls import Calls
from riemkit.backend._ops import ops
from riemkit.backend._replicas import Replicas
from riemkit.backend._shortcuts import Shortcuts
from riemkit.backend._tables import Tables
from riemkit.backend._tracing import Retracer, Trace
from riemkit.backend._types import F, Function, Rule, Tensor, Variable
from riemkit.backend.dtypes import constant, dtype_of
from riemkit.backend.keras_internals import assign_unchecked, set_constraint


class Backend(Tables, Shortcuts):
    """A method has a body here where at least two backends share it."""

    replicas = Replicas()
    calls: Calls

    # Precision and derivatives

    @abc.abstractmethod
    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """`a @ b` at the dtype's full precision, also under autocast or a default of TF32."""

    def unnarrowed(self, function: Function) -> Function:
        """`function` of float tensors, which `torch.autocast` does not run in 16 bits."""
        return function

    def result_dtype(self, dtype: str, like: Tensor) -> str:
        """The type of a result for arguments of `dtype`: the same, but no 16 bits in autocast."""
        return dtype

    def subtract_product(self, c: Tensor, a: Tensor, b: Tensor, factor: float = 1.0) -> Tensor:
        """`c − factor · a @ b`."""
        return c - self.matmul(a, b if factor == 1 else factor * b)

    def lerp(self, a: Tensor, b: Tensor, weight: Tensor) -> Tensor:
        """`a + (b − a) · weight`."""
        return a + (b - a) * weight

    def transpose(self, a: Tensor) -> Tensor:
        """The transpose of each matrix."""
        return ops.swapaxes(a, -1, -2)

    def with_derivative(
        self, function: Function, *rules: Rule | Function | None, linear: bool = False
    ) -> Function:
        """`y = function(*args)`, differentiated by `rules` and never through its own operations.

        A higher derivative differentiates the rule. It is therefore right if the rule is written in
        differentiable operations of `y` and `args`. A rule that holds something constant instead
        must pass its result through `refuse_derivative`.

        Args:
            function: From tensors to one tensor, which has the shape of the first. It may loop.
            *rules: The partial derivative in each argument, as a pair of functions of
                `(change, y, *args)`: the Jacobian times `change`, and its transpose times `change`.
                One function serves as both where the Jacobian is symmetric. An argument whose
                rule is None, or missing, has the partial derivative 0. Rules are linear in
                `change`, which they may pass to a loop only within a `linear` function.
            linear: Whether `function` is a symmetric linear map of its first argument, and so is
                its own rule there. `rules` then start at the second argument.
        """

        def itself(change: Tensor, _y: Tensor, _first: Tensor, *others: Tensor) -> Tensor:
            return differentiable(change, *others)

        given = (itself, *rules) if linear else rules
        pairs = {i: r if isinstance(r, tuple) else (r, r) for i, r in enumerate(given) if r}
        differentiable = self._with_rules(function, pairs, linear)
        return differentiable

    @abc.abstractmethod
    def _with_rules(self, function: Function, rules: dict[int, Rule], linear: bool) -> Function:
        """`with_derivative`, given the rules by the position of their argument."""

    @abc.abstractmethod
    def refuse_derivative(self, result: Tensor, x: Tensor, message: str) -> Tensor:
        """`result`, of a rule that holds `x` constant, made to raise if differentiated in `x`.

        The error is `NotImplementedError(message)`. Derivatives in anything else pass through.
        """

    def gradient(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """The gradient of a scalar `function` at `x`. It also works while a rule is running."""
        return keras.ops.grad(function)(x)

    @abc.abstractmethod
    def value_and_gradient(
        self, function: Callable[[Tensor], Tensor], x: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """A user's `function(x)`, and the gradient of its sum, or None if it has none in `x`."""

    def hessian_product(self, function: Callable[[Tensor], Tensor], x: Tensor, u: Tensor) -> Tensor:
        """The Hessian of the sum of a user's `function` at `x`, times `u`."""
        return second_derivative(self.value_and_gradient, function, x, u)

    @abc.abstractmethod
    def vjp(self, function: Function, *xs: Tensor) -> tuple[Tensor, Callable[..., Any]]:
        """`function(*xs)`, and `pullback(cotangent, *i)`: the cotangent of each `xs[i]`, or zeros.

        The pullback may be called many times, and another `vjp` may differentiate it.
        """

    def vmap(self, function: Callable[[Tensor], Tensor], stack: Tensor) -> Tensor:
        """`function` of each member of a stack, stacked. It is vectorised where that compiles."""
        return ops.stack([function(member) for member in ops.unstack(stack)])

    def repeat(
        self, body: Callable[[Any, Tensor], Tensor], value: Tensor, count: Tensor, limit: int
    ) -> Tensor:
        """Run `value = body(i, value)` for `i < count`, differentiably. `count <= limit`.

        A backend may go on up to `limit`, so `body` must change nothing from `count` on.
        """
        for i in range(int(count)):
            value = body(i, value)
        return value

    # Elementwise functions, which a backend may write out for a runtime that lacks them

    def asinh(self, x: Tensor) -> Tensor:
        """The inverse hyperbolic sine."""
        return ops.arcsinh(x)

    def sinh(self, x: Tensor) -> Tensor:
        """The hyperbolic sine."""
        return ops.sinh(x)

    def clear_low_bits(self, integers: Tensor, count: int) -> Tensor:
        """`integers` with their lowest `count` bits set to 0."""
        return ops.bitwise_and(integers, constant(-(1 << count), integers))

    # Complex numbers. Those of `keras.ops` narrow complex128.

    @abc.abstractmethod
    def complex(self, real: Tensor, imaginary: Tensor) -> Tensor:
        """The complex tensor with these float32 or float64 parts."""

    def complex_parts(self, z: Tensor) -> list[Tensor]:
        """The real and the imaginary part of a complex tensor."""
        return [z.real, z.imag]

    # New tensors, on the device of `like`, and by default of its dtype

    def full(self, shape: Any, value: float, like: Tensor, dtype: str | None = None) -> Tensor:
        """A tensor of this shape that holds `value` everywhere."""
        return ops.full(shape, value, dtype or dtype_of(like))

    def eye(self, rows: int, columns: int, like: Tensor) -> Tensor:
        """A matrix with ones on its diagonal."""
        return ops.eye(rows, columns, dtype=dtype_of(like))

    def arange(self, size: Any, like: Tensor) -> Tensor:
        """The int32 numbers from 0 to `size − 1`."""
        return ops.arange(size, dtype="int32")

    def generic(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        """Numbers in (−1, 1) that have no pattern, and are the same in every call."""
        numbers = keras.random.uniform(shape, -1.0, 1.0, dtype="float32", seed=0)
        return ops.cast(numbers, dtype_of(like))

    def noise(self, shape: Any, seed: Any, like: Tensor | None = None) -> Tensor:
        """Standard normal float32 numbers, for a seed as `keras.random` takes it."""
        return keras.random.normal(shape, dtype="float32", seed=seed)

    # Factorisations

    has_rough_eigh = False  # Whether `ops.eigh` may stop short of the dtype's precision.

    def factorize(self, function: Callable[..., Any], *matrices: Tensor) -> Any:
        """`function(*matrices)`, for a LAPACK routine of batches of matrices, such as `ops.inv`."""
        return function(*matrices)

    @abc.abstractmethod
    def cholesky(self, a: Tensor) -> Tensor:
        """The lower factor, with NaN for a matrix that has none, where `ops.cholesky` raises."""

    def invert_lower(self, lower: Tensor) -> Tensor:
        """The inverse of a lower triangular matrix."""
        eye = self.eye(lower.shape[-1], lower.shape[-1], lower) + ops.zeros_like(lower)
        return self.factorize(functools.partial(ops.solve_triangular, lower=True), lower, eye)

    def is_positive_definite(self, a: Tensor) -> Tensor:
        """One boolean for each finite, well scaled symmetric matrix, with its axes kept."""
        return self.cholesky(a)[..., -1:, -1:] > 0

    def orthogonal_det(self, q: Tensor) -> Tensor:
        """The determinant of each finite, nearly orthogonal matrix. It has no derivative."""
        return self.factorize(ops.det, q)

    # Compiling

    compiles = False  # Whether `compile_*` trace their function, or merely call it.
    keeps_compiled_code = False  # Whether that code stays in memory once its function is gone.

    def no_autograph(self, function: F) -> F:
        """Keep the backend from rewriting the source of `function` and of what it calls."""
        return function

    def jit(self, function: F) -> F:
        """Compile `function` whole and once, where an eager call would compile it in pieces."""
        return function

    def nondifferentiable(self, function: F) -> F:
        """`function` without a derivative, so that it may loop, and traced once for many calls.

        Its arguments and results are batches of matrices, all with the same batch axes.
        """
        jitted = self.jit(function)

        @functools.wraps(function)
        def constant(*matrices: Tensor) -> Any:
            return jitted(*map(ops.stop_gradient, matrices))

        return cast(F, constant)

    def fusion_barrier(self, a: Tensor) -> Tensor:
        """`a`, computed once and kept in memory, where a compiler would fuse it with its uses."""
        return a

    def unstack(self, stacks: list[Tensor]) -> list[list[Tensor]]:
        """The parts of each of `stacks` along the first axis, which they have in common."""
        return [ops.unstack(stack) for stack in stacks]

    def release_memory(self) -> None:
        """Give the system back what compiling has freed, which can be hundreds of megabytes."""
        with contextlib.suppress(AttributeError, OSError, TypeError):  # Only glibc has it.
            ctypes.CDLL(None).malloc_trim(0)

    def outside_trace(self) -> contextlib.AbstractContextManager[Any]:
        """A context whose work happens once and now, even while a function is being traced."""
        return contextlib.nullcontext()

    def keeping_dtype(self, dtype: str) -> contextlib.AbstractContextManager[Any]:
        """A context in which the backend's functions do not narrow a NumPy array of this dtype."""
        return contextlib.nullcontext()

    def constant_folding(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which operations on constants give values, even during a trace."""
        return self.outside_trace()

    @abc.abstractmethod
    def is_concrete(self, tensor: Tensor) -> bool:
        """Whether Python can read `tensor` now, as it cannot while a function is being traced."""

    def is_cheap_to_read(self, tensor: Tensor) -> bool:
        """Whether `tensor` is concrete, and a check that runs in every call may wait for it."""
        return self.is_concrete(tensor)

    def is_tracing_python(self) -> bool:
        """Whether a compiler is reading the Python code that runs now, and cannot follow caches."""
        return False

    def shared_dtype(self, values: Sequence[Any]) -> str | None:
        """A quick test for tensors that need no conversion: their float32 or float64, or None."""
        return None

    @abc.abstractmethod
    def compile_pure(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Compile `step(state, *args) -> state`, leaving the given state intact."""

    @abc.abstractmethod
    def compile_constant(self, function: F) -> F:
        """Compile a pure `function` that nobody differentiates, for arguments of one shape."""

    def compile_for_numpy(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`compile_constant` for `function(data, *arrays)`, with the least overhead for a call.

        `data` is a pytree of tensors. The arrays are NumPy's, and so are the results, which may be
        read-only. Their shapes may change between calls.
        """
        compiled = self.compile_constant(function)

        def call(data: Any, *arrays: Any) -> Any:
            like = keras.tree.flatten(data)[0]
            results = compiled(data, *(self.from_numpy(array, like) for array in arrays))
            return keras.tree.map_structure(lambda tensor: self.to_numpy(tensor)[()], results)

        return call

    def trace(self, function: Callable[..., Any], *args: Tensor) -> Trace:
        """`function`, for arguments like `args`, as a graph and the data that it reads now.

        The function that the trace rebuilds can only be called within `compile_constant`.
        """
        raise NotImplementedError("This backend compiles nothing.")

    def retracer(self, memory: dict[str, Any]) -> Retracer:
        """For one call and trace of a function. `memory` is kept for that function alone."""
        return Retracer()

    def trace_differentiable(self, function: Callable[..., Any], *args: Tensor) -> Trace:
        """A `trace` whose function may be differentiated, unless it `has_custom_derivative`."""
        raise NotImplementedError("This backend compiles nothing.")

    def trace_derivatives(
        self, function: Callable[[Tensor], Tensor], x: Tensor, with_hessian: bool
    ) -> Trace:
        """A `trace` that rebuilds a pair: `value_and_gradient` and `hessian_product` of `function`.

        The second may be None without `with_hessian`, or if it cannot be traced.
        """
        raise NotImplementedError("This backend compiles nothing.")

    def compile_in_place(self, step: Callable[..., Any], variables: Any) -> Callable[..., None]:
        """Compile `step` to a function of `*args` that overwrites the pytree `variables`."""

        def update(*args: Any) -> None:
            before = keras.tree.map_structure(self.read, variables)
            after = step(before, *args)
            flat = map(keras.tree.flatten, (variables, before, after))
            for variable, old, new in zip(*flat, strict=True):
                if new is not old:
                    assign_unchecked(variable, new)

        return update

    def cond(self, condition: Tensor, function: Callable[[Any], Any], state: Any) -> Any:
        """`function(state)` if `condition` holds, else `state` without a copy."""
        return ops.cond(condition, lambda: function(state), lambda: state)

    def cond_in_place(self, condition: Tensor, function: Callable[[Any], Any], state: Any) -> Any:
        """`cond` for a `state` of large tables, which `function` alone reads."""
        return self.cond(condition, function, state)

    def compile_filling(self, fill: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Compile `fill(put_chunk, *args)`, which makes a table and fills it, for a single call."""
        return self.compile_constant(functools.partial(fill, self.put_chunk))

    def row_dot(self, a: Tensor, b: Tensor) -> Tensor:
        """The dot product of each row, with its axis kept. No derivative."""
        # XLA's sums are slow if fused with their consumers.
        return self.fusion_barrier(ops.sum(a * b, axis=-1, keepdims=True))

    # Random numbers

    @abc.abstractmethod
    def random_normal(self, like: Tensor, seed: int | Tensor, *stream: int | Tensor) -> Tensor:
        """Standard normal numbers in the shape and dtype of `like`, as a pure function.

        `seed` and `stream` are integers in `range(2**31)`, and may be traced. A change of any one
        gives independent numbers.
        """

    # Variables

    def is_variable(self, candidate: object) -> bool:
        """Whether a Keras optimizer can train `candidate`."""
        return isinstance(candidate, keras.Variable)

    def is_parameter(self, candidate: object) -> bool:
        """Whether a `torch.optim.Optimizer` can train `candidate`, and Keras runs on PyTorch."""
        return False

    def aliases(self, variable: Variable) -> list[Variable]:
        """The objects by which a user can name `variable`, itself first."""
        return [variable]

    def constraint(self, variable: Variable) -> Any:
        """The constraint of `variable` itself, whatever its other `aliases` have."""
        return variable.constraint

    def set_constraint(self, variable: Variable, constraint: Any) -> None:
        """Give `variable` the constraint under each of its `aliases`, without any check."""
        set_constraint(variable, constraint)

    def has_value(self, variable: Variable) -> bool:
        """Whether `variable` can be read outside the trace that is under way, if any."""
        return True

    def read(self, value: Any) -> Tensor:
        """The tensor that a variable holds; any other tensor as it is."""
        return value.value if isinstance(value, keras.Variable) else value

    def read_weight(self, layer: keras.Layer, weight: keras.Variable) -> Tensor:
        """`read` for a weight of `layer` that may be needed while no layer is being called."""
        return self.read(weight)

    def to_numpy(self, tensor: Tensor) -> Any:
        """The values of `tensor`, in an array that may share its memory."""
        return ops.convert_to_numpy(tensor)

    def view_as_numpy(self, tensor: Tensor) -> Any:
        """`to_numpy` for a large table that is only read: on a CPU it makes no copy."""
        return np.asarray(tensor)

    @abc.abstractmethod
    def from_numpy(self, array: Any, like: Tensor | None = None) -> Tensor:
        """A tensor of the array's own dtype, on the device of `like`. It may share its memory."""

    @abc.abstractmethod
    def is_on_cpu(self, like: Tensor | None) -> bool:
        """Whether work on a tensor such as `like` is done by the CPU."""

    def host_arrays(self, *tensors: Tensor) -> list[Any] | None:
        """`to_numpy` of each, or None unless a result may be computed from their values alone."""
        return list(map(self.to_numpy, tensors)) if all(map(self._is_host_data, tensors)) else None

    @abc.abstractmethod
    def _is_host_data(self, x: Tensor) -> bool:
        """Whether `x` is on one CPU, and nothing is differentiating, batching or tracing it."""

    # PyTorch's modules and optimizers

    def extend_layers(
        self, is_ours: Callable[[keras.Layer], bool], prepare: Callable[[keras.Layer], bool]
    ) -> None:
        """Make the layers for which `is_ours` holds behave as a `torch.nn.Module` should.

        `prepare` gets each that joins a module. It builds what needs no input, and returns whether
        there are weights left to build.
        """
        return None

    def watch_steps(self, before: Callable[..., None], after: Callable[..., None]) -> None:
        """Have these called around each step of a `torch.optim.Optimizer` with tagged parameters.

        They get the optimizer and a list of those parameters.
        """
        return None


def second_derivative(
    value_and_gradient: Callable[..., Any], function: Function, x: Tensor, u: Tensor
) -> Tensor:
    """A Hessian product by two reverse passes, which a custom gradient allows too."""
    product = value_and_gradient(lambda y: value_and_gradient(function, y)[1] * u, x)[1]
    return ops.zeros_like(x) if product is None else product
