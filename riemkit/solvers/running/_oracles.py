"""Make a problem's oracle on NumPy arrays, with as much compiled as its functions allow."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from riemkit._config import is_builtin_class
from riemkit.backend import native
from riemkit.solvers._loop import State
from riemkit.solvers._objective import Oracle, Point, make_oracle, make_value_oracle
from riemkit.solvers._problem import Problem
from riemkit.solvers.methods._method import Method
from riemkit.solvers.optimality._wrong_hessian import has_right_hessian, nearby_point
from riemkit.solvers.running._cache import Novelty, cached, is_cached
from riemkit.solvers.running._compile import CompiledCost, CompiledLoop, oracle_binder
from riemkit.solvers.running._numpy_space import NumPySpace, on_numpy
from riemkit.solvers.running._preconditioner import check_preconditioner, positive_preconditioner
from riemkit.solvers.running._traced_space import trace_operations, trace_parameters

# How many times as long an evaluation takes where TensorFlow or JAX runs the geometry uncompiled.
_UNCOMPILED_WEIGHT = 20
_UNKNOWNS_OF_A_UNIT = 2**13  # For so many, NumPy takes about as long as the rest of a small trial.
_EVER_NEW = (
    "Each of the last costs had a graph of its own, and TensorFlow never frees compiled code. A "
    "cost is compiled when its graph is seen again."
)


class Oracles:
    """The functions of one problem: for the loop in Python, and on request as a compiled loop.

    Making them checks all that the user has given, by a call of each function at the start.

    Attributes:
        numpy: The oracle on NumPy arrays.
        problem: The problem as the method uses it.
        start: The start, with its cost and gradient.
        compile_failure: Why a cost of tensors could not be compiled, if so.
        evaluations: How many trials and Hessian products `numpy` has made.
        earlier_work: The `work` of earlier runs of the method on a cost with this graph.
    """

    def __init__(self, problem: Problem, method: Method) -> None:
        self.problem, self._method, self.evaluations = problem, method, 0
        self._cost: CompiledCost | None = None
        self.compile_failure: str | None = None
        x = self._prepare_space()
        if not method.uses_gradient:
            self.problem = problem = problem.without_gradient(x)
        oracle = self._prepare_cost(x)
        self.start = oracle.point(x)
        _require_finite_start(self.start)
        oracle = oracle._replace(hessian=self._checked_hessian(oracle))
        if problem.preconditioner is not None:
            function = positive_preconditioner(self._space, problem.numpy_preconditioner)
            oracle = oracle._replace(precondition=function)
            check_preconditioner(oracle, self.start)
        hessian = oracle.hessian and self._counted(oracle.hessian)
        self.numpy = oracle._replace(evaluate=self._counted(oracle.evaluate), hessian=hessian)
        self._kind = method, *(type(factor.manifold) for factor in self._space.factors)
        self.earlier_work = self._cost.work[self._kind] if self._cost and self.can_compile else 0

    @property
    def work(self) -> int:
        """The evaluations so far, weighted by how slow the geometry and the size make them."""
        sizes = 1 + self.start.x.size // _UNKNOWNS_OF_A_UNIT
        return sizes * self.evaluations * (1 if self._space.is_in_numpy else _UNCOMPILED_WEIGHT)

    @property
    def can_compile(self) -> bool:
        """Whether the whole loop can run on tensors. A user's method may branch in Python."""
        problem = self.problem
        calls_numpy = problem.is_in_numpy or problem.hessp or problem.preconditioner
        is_traced = self._cost is not None and self._cost_trace.key is not None
        is_pure = is_builtin_class(type(self._method)) and self._method.uses_gradient
        return is_pure and not calls_numpy and (is_traced or not native.compiles)

    def count_work(self) -> None:
        """Add the work of this run to that which later runs will see."""
        if self.can_compile and self._cost:
            self._cost.work[self._kind] += self.work

    def compiled_loop(self, state: State) -> tuple[CompiledLoop, Any] | None:
        """The whole loop and its data, or None if it cannot be compiled."""
        problem, method, space = self.problem, self._method, self.problem.unknowns.space
        is_exact = self.numpy.hessian is not None
        if not native.compiles:
            hessian = problem.hessian_product if is_exact else None
            oracle = make_oracle(space, problem.value_and_gradient, hessian)
            return CompiledLoop(method, lambda _: oracle, space.batch), space.like
        if space.is_builtin:
            trace = trace_parameters(space)
        else:
            x = native.from_numpy(state.point.x)
            try:
                trace = trace_operations(space, x, method.transported_count, is_exact)
            except Exception:  # A user's manifold may branch in Python.
                return None
        data = trace.arrays, self._cost_trace.arrays

        def build() -> CompiledLoop | None:
            assert self._cost is not None
            bind = oracle_binder(trace.detach(), self._cost.bind, is_exact)
            loop = CompiledLoop(method, bind, space.batch)
            try:
                loop(data, state, 0, 0, False)  # XLA compiles on the first call.
            except Exception:
                return None
            native.release_memory()  # Before the cost needs its own.
            return loop

        key = None if trace.key is None else (method, is_exact, trace.key, self._cost_trace.key)
        loop = cached(key, build)
        return None if loop is None else (loop, data)

    def _prepare_space(self) -> Any:
        """Make the space on NumPy arrays, and return the vector of the start."""
        unknowns = self.problem.unknowns
        unknowns.require_concrete()
        self._space = NumPySpace(unknowns.space)
        if self.problem.start is not None:
            return self.problem.start
        x, is_on_manifold = self._space.join(*map(native.to_numpy, unknowns.parts))
        if not is_on_manifold:
            unknowns.require_on_manifold()
        return x

    def _prepare_cost(self, x: Any) -> Oracle:
        problem, space = self.problem, self._space
        if not self._method.uses_gradient:
            return make_value_oracle(space, problem.numpy_value)
        if problem.is_in_numpy:
            return make_oracle(space, problem.numpy_value_and_gradient)
        tensor = native.from_numpy(x, space.like)
        if native.compiles:
            problem.check(tensor)
            if isinstance(compiled := self._compile_cost(x, tensor), Oracle):
                return compiled
            self.compile_failure = compiled
        problem.check_derivative(tensor)  # It raises if the cost cannot run this way either.
        derivatives = problem.value_and_gradient, problem.hessian_product
        return make_oracle(space, *(on_numpy(f, space.like) for f in derivatives))

    def _compile_cost(self, x: Any, tensor: Any) -> Oracle | str:
        """The oracle of the compiled cost, or why there is none."""
        with_hessian = self._method.uses_hessian and self.problem.hessp is None
        try:
            self._cost_trace = trace = self.problem.trace(tensor, with_hessian)
        except Exception as error:
            return first_line(error)
        key, novelty = trace.key and ("cost", trace.key), cached((x.shape, x.dtype), Novelty)
        if native.keeps_compiled_code and not novelty.admits(trace.key, is_cached(key)):
            return _EVER_NEW
        cost = cached(key, lambda: CompiledCost(trace.detach()))
        functions = cost.value_and_gradient, cost.hessian_product
        first, second = (functools.partial(function, trace.arrays) for function in functions)
        if cost.failure is None and not cost.is_tried:
            try:
                first(x)  # XLA compiles on the first call.
            except Exception as error:
                cost.failure = first_line(error)
            cost.is_tried = True
        self._cost = None if cost.failure else cost
        return cost.failure or make_oracle(self._space, first, second)

    def _checked_hessian(self, oracle: Oracle) -> Callable[..., Any] | None:
        """The exact Hessian products, or None if differences of gradients must do."""
        problem, start = self.problem, self.start
        if problem.hessp is not None:
            product = problem.numpy_hessp(start.x, oracle.space.generic_tangent(start.x))
            if not np.isfinite(product).all(axis=-1).any() and product.size:
                raise ValueError("`hessp` is not finite at the start `x0`.")
            return make_oracle(oracle.space, problem.numpy_value, problem.numpy_hessp).hessian
        if not (self._method.uses_hessian and oracle.hessian):
            return None
        if self._cost is not None and not self._cost.has_hessian:
            return None
        near = nearby_point(oracle, start)
        try:
            return oracle.hessian if has_right_hessian(oracle, start, near, 1 / 8) else None
        except Exception:  # Each backend has errors of its own for a missing derivative.
            if self._cost is not None:
                self._cost.has_hessian = False
            return None

    def _counted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*arrays: Any) -> Any:
            self.evaluations += 1
            return function(*arrays)

        return counted


def _require_finite_start(start: Point) -> None:
    """Raise if no problem is finite at its start. While one is, the others fail alone."""
    if (count := np.size(start.cost)) and not start.is_finite().any():
        cost = np.ravel(start.cost)[0]
        subject = "The gradient of the cost" if np.isfinite(cost) else "The cost"
        place = "the start `x0`" + " of any problem" * (count > 1)
        raise ValueError(f"{subject} is not finite at {place}; the cost is {cost}.")


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {''.join(str(error).strip().splitlines()[:1])}"
