"""`Solver`: a minimisation as a pure function of its data, with a derivative."""

import collections
import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import keras
import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.keras_internals import is_inferring_shapes, substituting, unrounded
from riemkit.manifolds.protocol import shape_of
from riemkit.solvers._driver import require_limits
from riemkit.solvers._problem import Function, Problem, require_cost
from riemkit.solvers._unknowns import Unknowns
from riemkit.solvers.implicit._arguments import split
from riemkit.solvers.implicit._program import Outcome, Program, vector_of
from riemkit.solvers.implicit._solution import Solution
from riemkit.solvers.methods import as_method
from riemkit.solvers.methods._method import Method

_MOST_PROGRAMS = 32


@dataclasses.dataclass(frozen=True, eq=False)
class Solver:
    """The minimum of `cost(x, *args)` as a compiled, differentiable function of `args`.

    `solver(x0, *args)` returns a `Solution`. It can be called eagerly, in a layer, and in
    `tf.function` or `jax.jit`. Its `x` and `cost` have first derivatives in `args`, and in any
    Keras variable that `cost` reads, by the implicit function theorem: no iteration is stored.

    `args` are tensors, variables, arrays and floats, also in tuples, lists and dicts. Their floats
    take the precision of `x0`, and new values compile nothing. Anything else, a Python integer too,
    is a constant, and a new one compiles again. As under `jax.jit`, other data that `cost` closes
    over may be read only once.

    A derivative is refused for a problem that has not converged, unless its cotangent is 0, and for
    a loss that differs between minima that are not isolated. The backward pass then raises a
    `ValueError`, or in compiled code gives NaN.

    Args:
        cost: `cost(x, *args)`, a scalar, from tensors. The derivative of `x` needs its second
            derivatives.
        manifold: A geometry, or a tuple or dict of them that matches `x0`.
        method: As for `minimize`. One of your own must branch with `select`.
        tol: As for `minimize`.
        max_iterations: The most iterations for a problem.
        batched: Whether the first axis of `x0` holds independent problems. `cost` then returns a
            value for each.

    Examples:
        >>> from riemkit.manifolds import Sphere
        >>> nearest = Solver(lambda x, a: ops.sum((x - a) ** 2), Sphere())
        >>> height = lambda a: nearest([1.0, 0.0], a).x[1]
        >>> slopes = keras.ops.grad(height)(ops.convert_to_tensor([3.0, 4.0]))
        >>> [round(float(slope), 3) for slope in slopes]
        [-0.096, 0.072]
    """

    cost: Function
    manifold: Any
    method: str | Method = "lbfgs"
    tol: float | None = None
    max_iterations: int = 1000
    batched: bool = False

    def __post_init__(self) -> None:
        require_cost(self.cost)
        require_limits(self.tol, self.max_iterations)
        if not as_method(self.method).uses_gradient:
            raise ValueError(
                f"A Solver needs a method that uses the gradient; got {self.method!r}. Use "
                "`minimize` for a cost that has none."
            )

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle leaves out the compiled code."""
        return {name: value for name, value in vars(self).items() if name != "_programs"}

    @native.calls.in_python
    def __call__(self, x0: Any, *args: Any) -> Solution:
        """Minimise from `x0`, which has no derivative.

        Raises:
            ValueError: If `x0` is off the manifold or does not match it, the cost is not a scalar
                or does not depend on the point, or it closes over a tensor that is being traced or
                differentiated. A traced `x0` that is off the manifold gives NaN instead.
        """
        unknowns = Unknowns(x0, self.manifold, "x0", self.batched)
        tensors: list[Tensor] = []
        form = split(args, unknowns.space.dtype, unknowns.parts[0], tensors)
        if is_inferring_shapes():
            return _placeholder(Problem(self.cost, unknowns, form.fill(iter(tensors))))
        key = unknowns.signature, form, *((shape_of(t), t.dtype) for t in tensors)
        if is_new := (entry := self._programs.pop(key, None)) is None:
            options = as_method(self.method), self.tol, min(self.max_iterations, 2**24)
            entry = Program(self.cost, unknowns, form, tensors, options), []
        program, captured = entry
        data = [*tensors, *(native.read(unrounded(v)) for v in program.variables)]
        inputs = [*unknowns.parts, *data]
        # Compiled code has what the cost read at first, but a new trace may bring new tensors.
        if is_new or not native.compiles or not all(map(native.is_concrete, inputs)):
            _require_fixed_manifold(unknowns)
            captured = native.calls.captures(program.value, vector_of(unknowns), *data)
        _require_untracked(captured)
        outcome = program.run(*inputs)
        if not native.is_concrete(outcome.starts_off):
            self._check_constant_start(x0)
        elif outcome.starts_off:
            unknowns.require_on_manifold()
        elif is_new:
            _check_independence(program, unknowns, outcome, data)
        self._programs[key] = program, captured
        while len(self._programs) > _MOST_PROGRAMS:
            self._programs.popitem(last=False)

        is_tracked = any(map(native.calls.is_tracked, data))
        found = program.differentiable(outcome, data) if is_tracked else outcome.solution
        return found._replace(x=unknowns.unflatten(unknowns.space.split(found.x)))

    @functools.cached_property
    def _programs(self) -> collections.OrderedDict[Hashable, tuple[Program, list[Tensor]]]:
        """For each form of the arguments, the program and what its cost has captured."""
        return collections.OrderedDict()

    def _check_constant_start(self, x0: Any) -> None:
        """Within a trace, raise if `x0` has values all the same, and is off the manifold."""
        leaves = keras.tree.flatten(x0)
        if all(native.is_concrete(p) and not native.is_variable(p) for p in leaves if _is_held(p)):
            with native.constant_folding():
                unknowns = Unknowns(x0, self.manifold, "x0", self.batched)
                if np.isfinite(native.to_numpy(vector_of(unknowns))).all():
                    unknowns.require_on_manifold()


def _is_held(value: Any) -> bool:
    return ops.is_tensor(value) or native.is_variable(value)


def _placeholder(problem: Problem) -> Solution:
    """A solution of the right shapes. Calling the cost builds any layer in it."""
    unknowns = problem.unknowns
    with substituting([]):
        cost = problem.value(vector_of(unknowns))
    count = ops.cast(ops.zeros_like(cost), "int32")
    return Solution(unknowns.unflatten(unknowns.parts), cost, cost, count, count > 0, cost, count)


def _require_untracked(captured: Sequence[Tensor]) -> None:
    if any(map(native.calls.is_tracked, captured)):
        raise ValueError(
            "`cost` closes over a tensor or a trainable parameter that is being traced or "
            "differentiated, and a Solver would lose its derivative. Pass it in `args`."
        )


def _require_fixed_manifold(unknowns: Unknowns) -> None:
    """Raise if a geometry reads a variable or a tracked tensor, such as a learned curvature."""
    for factor, part in zip(unknowns.space.factors, unknowns.parts, strict=True):
        manifold = factor.manifold
        if manifold.has_tensor_parameters or not manifold.is_builtin:
            with substituting([]) as read:
                captured = native.calls.captures(lambda x, m=manifold: m.egrad2rgrad(x, x), part)
            if read or any(map(native.calls.is_tracked, captured)):
                raise ValueError(
                    f"{manifold!r} reads a variable or a tensor that is being traced or "
                    "differentiated. The manifold of a Solver must be constant."
                )


def _check_independence(
    program: Program, unknowns: Unknowns, outcome: Outcome, data: Sequence[Tensor]
) -> None:
    """Raise if the costs of a batch depend on each other's points."""
    if unknowns.space.batch > (1,) and all(map(native.is_concrete, [*unknowns.parts, *data])):
        start, end = map(native.to_numpy, (vector_of(unknowns), outcome.solution.x))
        program.problem(data).check_independence(start, end)
