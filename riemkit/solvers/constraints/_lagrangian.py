"""The augmented Lagrangian of Powell, Hestenes and Rockafellar, as a problem with no constraints.

For a constraint `c` with the multiplier `λ` and the penalty `ρ` it adds `t (ρ t / 2 − λ)` to the
cost, where the *residual* `t` is `c` for an equality and `min(c, λ / ρ)` for an inequality. Its
gradient is that of the Lagrangian for the multiplier `λ − ρ t`. The residual is 0 just where the
constraint holds and its multiplier is complementary (Birgin and Martínez, 2014).
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from riemkit.backend import Tensor, namespace, native
from riemkit.solvers._objective import Oracle
from riemkit.solvers._problem import Problem
from riemkit.solvers.constraints._constraint import Constraint
from riemkit.solvers.methods._gradient_descent import GradientDescent
from riemkit.solvers.running._oracles import Oracles


class Penalty(NamedTuple):
    """What the constraints add to the cost. Each array has an entry for each of their values.

    Its methods take `c`, the values, and work on tensors or on NumPy arrays.

    Attributes:
        weight: `√ρ`. Residuals and the other arrays are multiplied by it, so that none overflows.
        shift: `λ / ρ`.
        cap: The largest residual: `shift` for an inequality, and infinity for an equality.
        lowest, highest: The cost is infinite for a residual beyond these. They keep a run from
            where the cost falls faster than any penalty rises.
    """

    weight: Tensor
    shift: Tensor
    cap: Tensor
    lowest: Tensor
    highest: Tensor

    def residuals(self, c: Tensor) -> Tensor:
        weighted = self.weight * c
        return namespace(c).where(weighted > self.cap, self.cap, weighted)

    def value(self, c: Tensor) -> Tensor:
        xp, t = namespace(c), self.residuals(c)
        is_beyond = (t < self.lowest) | (t > self.highest)
        wall = xp.where(is_beyond, self.highest + math.inf, xp.zeros_like(t))
        return xp.sum(t * (t / 2 - self.shift) + wall, axis=-1)

    def multipliers(self, c: Tensor) -> Tensor:
        return self.weight * (self.shift - self.residuals(c))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lagrangian(Problem):
    """The cost of `original` plus a penalty for each constraint.

    It takes tensors if the cost and all the constraints do. Its penalties are then data of the
    trace, so that it compiles once for all of them.
    """

    original: Problem
    terms: Sequence[tuple[Constraint, Penalty]]
    tensor_terms: Sequence[tuple[Constraint, Penalty]]  # Those that take tensors, in tensors.

    @property
    def is_in_numpy(self) -> bool:
        return self.original.is_in_numpy or any(c.is_in_numpy for c, _ in self.terms)

    def without_gradient(self, x: Any) -> Problem:
        """Itself: its functions have been chosen for the method."""
        return self

    def value(self, x: Tensor) -> Tensor:
        total = self.original.value(x)
        for constraint, penalty in self.tensor_terms:
            total = total + penalty.value(constraint.values(x))
        return total

    def check(self, x: Tensor) -> None:
        """The constraints have been called already."""
        self.original.check(x)

    def numpy_value(self, x: Any) -> Any:
        total = self.original.numpy_value(x)
        for constraint, penalty in self.terms:
            total = total + penalty.value(constraint.numpy_values(x))
        return np.asarray(total, x.dtype)

    def numpy_value_and_gradient(self, x: Any) -> tuple[Any, Any]:
        if self.original.is_in_numpy:
            value, gradient = self.original.numpy_value_and_gradient(x)
        else:
            point = self._tensor_part.point(x)
            value, gradient = np.reshape(point.cost, x.shape[:-1]), point.egrad
        for constraint, penalty in self._numpy_terms():
            if np.isfinite(value).any():
                c = constraint.numpy_values(x)
                value = value + penalty.value(c)
                gradient = gradient - constraint.gradient(x, penalty.multipliers(c))
        return np.asarray(value, x.dtype), gradient.astype(x.dtype)

    def numpy_hessp(self, x: Any, u: Any) -> Any:
        """The user's `hessp`, plus a central difference of the gradient of each penalty."""
        product, x, u = self.original.numpy_hessp(x, u), x.astype("float64"), u.astype("float64")
        length = np.linalg.norm(u, axis=-1, keepdims=True)
        if not (moves := np.isfinite(length) & (length > 0)).any():
            return product
        # The gradient may itself be a difference, whose error is far more than rounding.
        factor = 2.0**-13 * np.maximum(abs(x).max(axis=-1, keepdims=True), 1) / length
        step = np.where(moves, factor * u, 0)
        for constraint, penalty in self.terms:
            # An inequality stays as active as it is at x, so that no kink is crossed.
            is_active = penalty.weight * constraint.numpy_values(x) < penalty.cap
            smooth = penalty._replace(weight=penalty.weight * is_active, cap=math.inf)
            ahead, behind = (
                constraint.gradient(y, smooth.multipliers(constraint.numpy_values(y)))
                for y in (x + step, x - step)
            )
            product = product - np.where(moves, (ahead - behind) / (2 * factor), 0)
        return product.astype(self.unknowns.space.dtype)

    def _numpy_terms(self) -> Iterator[tuple[Constraint, Penalty]]:
        return (term for term in self.terms if term[0].is_in_numpy)

    @functools.cached_property
    def _tensor_part(self) -> Oracle:
        """The cost and those constraints that take tensors, compiled, if others do not."""
        terms = [term for term in self.terms if not term[0].is_in_numpy]
        plain = dataclasses.replace(self.original, hessp=None, preconditioner=None)
        part = lagrangian(plain, terms) if terms else plain
        return Oracles(part, GradientDescent()).numpy


def lagrangian(problem: Problem, terms: Sequence[tuple[Constraint, Penalty]]) -> Lagrangian:
    """`problem` with these penalties. A cost of tensors needs no `hessp`, and so drops it."""

    def tensor(array: Any) -> Tensor:
        return native.from_numpy(array.astype(unknowns.space.dtype), unknowns.parts[0])

    unknowns = problem.unknowns
    return Lagrangian(
        problem.cost,
        problem.unknowns,
        problem.args,
        problem.grad,
        problem.hessp if problem.is_in_numpy else None,
        problem.preconditioner,
        start=problem.start,
        original=problem,
        terms=terms,
        tensor_terms=[(c, Penalty._make(map(tensor, p))) for c, p in terms if not c.is_in_numpy],
    )
