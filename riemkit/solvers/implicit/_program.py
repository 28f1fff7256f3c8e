"""A `Solver` for arguments of one form: its compiled run, and the derivatives of the result."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.keras_internals import substituting
from riemkit.numerics._batches import ravel
from riemkit.numerics._refusal import raise_if_any
from riemkit.solvers import _termination
from riemkit.solvers._control import select
from riemkit.solvers._descent import descend
from riemkit.solvers._objective import Oracle, make_oracle
from riemkit.solvers._problem import Function, Problem, require_gradient
from riemkit.solvers._space import Space
from riemkit.solvers._termination import Status
from riemkit.solvers._unknowns import Unknowns
from riemkit.solvers.implicit import _guards
from riemkit.solvers.implicit._adjoint import Refusal, adjoint, first_refusal
from riemkit.solvers.implicit._arguments import Form
from riemkit.solvers.implicit._solution import Solution
from riemkit.solvers.methods._method import Method
from riemkit.solvers.optimality._certificate import PRECISIONS
from riemkit.solvers.running._numpy_space import NumPySpace, on_numpy
from riemkit.solvers.running._run import rounded_down

_REASONS: dict[int, str] = {
    Refusal.NOT_CONVERGED: (
        "the run has not converged; see its `message`. To leave such problems out, mask the loss "
        "by `converged`."
    ),
    Refusal.FLAT: (
        "the cost is flat in a direction in which the loss is not. Either the minimum is not "
        "isolated, and the loss must be the same at all the minima, or the problem is too "
        "ill-conditioned: then rescale the unknowns, or use float64."
    ),
    Refusal.REPRESENTATIVE: (
        "the loss depends on which of the arrays that stand for a point it gets. Use a quantity "
        "that all of them share, such as x xᵀ for a subspace, or `to_matrix` for factors."
    ),
    Refusal.SECOND_DERIVATIVE: (
        "the second derivatives of `cost` do not agree with its gradient. Look for a custom "
        "gradient or a stop_gradient in it."
    ),
}


class Outcome(NamedTuple):
    """The results of a run, with no derivative. Each number has the shape of the batch."""

    solution: Solution  # Its point is one vector.
    unit: Tensor  # That of a small coordinate.
    is_stationary: Tensor  # Whether it has converged, or stalled with a small gradient.
    starts_off: Tensor  # One boolean: whether a finite start is off its manifold.


class _OpenBatch(Space):
    """A space for a number of problems that a trace does not know: the first size of `like`."""

    def full(self, value: float, dtype: str | None = None) -> Tensor:
        return native.full((ops.shape(self.like)[0], 1), value, self.like, dtype or self.dtype)

    def zeros(self, count: int, like: Tensor) -> Tensor:
        return native.full((count, *ops.shape(like)), 0, like)


class Program:
    """Its functions take `data`: the tensors of `args`, and then the values of `variables`.

    Attributes:
        variables: The Keras variables that the cost reads.
    """

    def __init__(
        self,
        cost: Function,
        unknowns: Unknowns,
        form: Form,
        tensors: Sequence[Tensor],
        options: tuple[Method, float | None, int],
    ) -> None:
        self._cost, self._form, self._options = cost, form, options
        self._unknowns = copy.copy(unknowns)
        self._unknowns.parts = [unknowns.space.like] * len(unknowns.parts)  # Not a trace's tensors.
        self.variables: list[keras.Variable] = []
        # Once uncompiled, so that a mistake has a plain traceback, and a model builds its weights.
        with substituting([]) as read:
            self.problem(tensors).value(vector_of(unknowns))
        self.variables = list(read.values())
        self._compiled_run = native.calls.compile(self._run)
        self._pullbacks: dict[Any, Callable[..., Sequence[Tensor]]] = {}

    def run(self, *tensors: Tensor) -> Outcome:
        """Minimise, given the arrays of the start and then the data."""
        *fields, unit, is_stationary, starts_off = self._compiled_run(*tensors)
        return Outcome(Solution(*fields), unit, is_stationary, starts_off)

    def value(self, x: Tensor, *data: Tensor) -> Tensor:
        """The cost of each problem."""
        return self._cost_of(data)(x)

    def differentiable(self, outcome: Outcome, data: Sequence[Tensor]) -> Solution:
        """The solution, with the derivatives of its point and its cost in `data`."""
        found = outcome.solution
        inputs = [*data, found.x, outcome.unit, found.status, outcome.is_stationary]
        x, cost = (
            native.calls.with_pullback(value, inputs, functools.partial(self._pull_back, rule))
            for value, rule in [(found.x, self._through_x), (found.cost, self._through_cost)]
        )
        return found._replace(x=x, cost=cost)

    def problem(self, data: Sequence[Tensor]) -> Problem:
        """The problem with the `args` that begin `data`."""
        return Problem(self._cost, self._unknowns, self._form.fill(iter(data)))

    def _cost_of(self, data: Sequence[Tensor]) -> Callable[[Tensor], Tensor]:
        value, first = self.problem(data).value, len(data) - len(self.variables)
        pairs = list(zip(self.variables, data[first:], strict=True))
        return substituting(pairs)(value) if pairs else value

    def _space(self, like: Tensor) -> Space:
        space = self._unknowns.space
        is_open = space.batch == (-1,)
        return _OpenBatch(space.factors, space.batch, space.dtype, like) if is_open else space

    def _oracle(self, space: Space, data: Sequence[Tensor], with_hessian: bool) -> Oracle:
        """On NumPy arrays where that is quicker than on tensors."""
        cost = self._cost_of(data)
        functions: list[Function] = [
            lambda x: require_gradient(*native.value_and_gradient(cost, x))
        ]
        if with_hessian:
            functions.append(functools.partial(native.hessian_product, cost))
        if native.compiles or not native.is_on_cpu(space.like):
            return make_oracle(space, *functions)
        return make_oracle(self._numpy_space, *(on_numpy(f, space.like) for f in functions))

    @functools.cached_property
    def _numpy_space(self) -> Space:
        return NumPySpace(self._unknowns.space)

    def _run(self, *tensors: Tensor) -> list[Tensor]:
        count, (method, tol, max_iterations) = len(self._unknowns.parts), self._options
        space = self._space(tensors[0])
        x, is_on = space.join(*tensors[:count])[0], _contains(space, tensors[:count])
        starts_off = ops.any(~is_on & ops.isfinite(space.length(x)))
        oracle = self._oracle(space, tensors[count:], with_hessian=False)
        inner = oracle.space

        def solve(x: Tensor) -> tuple[Tensor, ...]:
            bound = inner.full(float(rounded_down(tol, space.dtype)))
            state = descend(method, oracle, x, bound, max_iterations)
            best, scale, status = state.best, state.scale, state.status
            own = _termination.own_unit(inner, best.x, state.least_size)
            unit = _termination.felt_unit(inner, best.x, own, scale)
            converged = inner.xp.equal(status, int(Status.CONVERGED))
            small = PRECISIONS[space.dtype].accuracy / 4 * scale.curvature * scale.size
            has_stalled = inner.xp.equal(status, int(Status.STALLED)) & (best.grad_norm <= small)
            numbers = [best.cost, best.grad_norm, state.progress.iterations, converged, scale.tol]
            numbers += status, unit, converged | has_stalled
            return best.x, *(n[:, 0] if space.batch else n for n in numbers)

        return [*_call(inner, solve, select(is_on, x, x + math.nan)), starts_off]

    def _pull_back(self, rule: Function, wanted: tuple[int, ...], *tensors: Tensor) -> list[Tensor]:
        """The gradients by `rule`. Where it refuses, they are NaN, or in eager code it raises."""
        if (key := (rule.__name__, wanted)) not in self._pullbacks:
            self._pullbacks[key] = native.calls.compile(
                functools.partial(self._apply, rule, wanted)
            )
        refusal, *gradients = self._pullbacks[key](*tensors)

        def message(index: tuple[int, ...]) -> str:
            place = f" for problem {index[0]}" if index else ""
            reason = _REASONS[int(native.to_numpy(refusal)[index])]
            return f"The result of a Solver has no derivative{place}: {reason}"

        raise_if_any(refusal > 0, message)
        return gradients

    def _apply(
        self, rule: Function, wanted: tuple[int, ...], change: Tensor, *inputs: Tensor
    ) -> list[Tensor]:
        """The `Refusal` of each problem, and the gradient in each wanted member of the data."""
        *data, x, unit, status, is_stationary = inputs
        space = self._space(x)
        if space.batch:
            unit, status, is_stationary = unit[:, None], status[:, None], is_stationary[:, None]
        has_failed = ops.equal(status, int(Status.NOT_FINITE_AT_START))
        has_failed = has_failed | ops.equal(status, int(Status.NOT_FINITE_DOWNHILL))
        x, *data = _guards.with_stand_ins(space, self.value, has_failed, [x, *data])

        def cost(x: Tensor, *varied: Tensor) -> Tensor:
            given = dict(zip(wanted, varied, strict=True))
            return self.value(x, *(given.get(i, tensor) for i, tensor in enumerate(data)))

        varied = [data[i] for i in wanted]
        at = _Minimum(space, x, unit, status, is_stationary, data, cost, varied)
        refusal, terms = rule(at, change)
        refusal = refusal[:, 0] if space.batch else refusal
        poison = ops.where(refusal > 0, math.nan, 0.0)

        def total(*varied: Tensor) -> Tensor:
            return terms(*varied) + ops.cast(poison, space.dtype) * cost(x, *varied)

        is_asked = ~ops.all(ops.equal(change, 0))
        gradients = native.calls.gradients(total, varied)
        return [refusal, *(ops.where(is_asked, g, ops.zeros_like(g)) for g in gradients)]

    def _through_cost(self, at: "_Minimum", change: Tensor) -> tuple[Tensor, Function]:
        """By the envelope theorem, the minimum may be held where it is."""
        is_asked = ~ops.equal(change[:, None] if at.space.batch else change, 0)
        refusal = first_refusal(at.space, (is_asked & ~at.is_stationary, Refusal.NOT_CONVERGED))
        return refusal, lambda *varied: change * at.cost(at.x, *varied)

    def _through_x(self, at: "_Minimum", change: Tensor) -> tuple[Tensor, Function]:
        """By the implicit function theorem."""
        space, oracle = at.space, self._oracle(at.space, at.data, with_hessian=True)
        is_asked = ~ops.all(ops.equal(change, 0), axis=-1, keepdims=bool(space.batch))
        is_stalled = ops.equal(at.status, int(Status.STALLED))
        has_ended = is_stalled | ops.equal(at.status, int(Status.CONVERGED))
        # A cotangent that is not finite is not refused, but passed on, as loss scaling expects.
        is_finite = ops.isfinite(space.length(change))
        active, cotangent = is_asked & has_ended & is_finite, select(is_finite, change, 0 * at.x)
        solve = functools.partial(adjoint, oracle)
        found = _call(oracle.space, solve, at.x, cotangent, at.unit, active, is_stalled)
        is_arbitrary = _guards.depends_on_representative(space, at.x, cotangent)
        is_wrong = _guards.has_wrong_second_derivative(space, at.cost, found, at.varied)
        refusal = first_refusal(
            space,
            (is_asked & ~has_ended, Refusal.NOT_CONVERGED),
            (active & is_arbitrary, Refusal.REPRESENTATIVE),
            (is_wrong, Refusal.SECOND_DERIVATIVE),
        )
        u = select(is_finite, -found.z, found.z + math.nan)

        def terms(*varied: Tensor) -> Tensor:
            return ops.sum(_guards.slope(at.cost, u, found.x, *varied), axis=-1)

        return ops.where(refusal > 0, refusal, found.refusal), terms


class _Minimum(NamedTuple):
    """What a derivative rule gets."""

    space: Space
    x: Tensor
    unit: Tensor
    status: Tensor
    is_stationary: Tensor
    data: list[Tensor]
    cost: Function  # Of x and `varied`.
    varied: list[Tensor]  # The members of the data whose gradients are wanted.


def _contains(space: Space, parts: Sequence[Tensor]) -> Tensor:
    """Whether each problem's point is on its manifold."""
    found = space.full(True, "bool")
    for factor, part in zip(space.factors, parts, strict=True):
        each = factor.contains(part)
        each = ops.all(each, axis=tuple(range(len(space.batch), len(each.shape))))
        found = found & (each[:, None] if space.batch else each)
    return found


def _call(space: Space, function: Function, *tensors: Tensor) -> Any:
    """Call a function of the arrays of `space` with tensors."""
    if space.xp is not np:
        return function(*tensors)
    with np.errstate(all="ignore"):
        results = function(*(native.to_numpy(tensor)[()] for tensor in tensors))
    return keras.tree.map_structure(lambda a: native.from_numpy(np.array(a), tensors[0]), results)


def vector_of(unknowns: Unknowns) -> Tensor:
    """The start as it was given, as one vector."""
    space = unknowns.space
    return ravel(unknowns.parts, [factor.shape[len(space.batch) :] for factor in space.factors])
