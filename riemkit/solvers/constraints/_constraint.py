"""One of SciPy's constraint dicts: checks it, and makes it a function of one vector."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import as_tensor, dtype_of, first_tensor
from riemkit.solvers._problem import Problem
from riemkit.solvers._unknowns import Unknowns, as_array, require_concrete

_KEYS = "type", "fun", "jac", "args"
_FORM = 'a dict such as {"type": "ineq", "fun": f}, for f(x) >= 0'
# Central differences call a constraint twice for each unknown, in each evaluation of the cost.
_MOST_DIFFERENCES = 500
_DIFFERENCE = np.finfo("float64").eps ** (1 / 3)


def named_constraints(constraints: Any) -> dict[str, Any]:
    """The argument `constraints` as a dict of its members, under their names in errors."""
    if isinstance(constraints, list | tuple):
        return {f"constraints[{i}]": member for i, member in enumerate(constraints)}
    return {} if constraints is None else {"constraints": constraints}


class Constraint:
    """A function that must be 0, or not negative. Its values are flattened for each problem.

    Making it checks all that the user has given, by a call of each function at the start.

    Args:
        name: Its name in errors.
        given: The user's dict.
        problem: The problem that it belongs to.
        x: The vector of the start.
        needs_gradient: Whether the method uses gradients.

    Attributes:
        is_inequality: Whether it may be positive.
        is_in_numpy: Whether it takes NumPy arrays, rather than tensors.
        shape: That of its result, with the axis of a batch.
        size: The number of its values for one problem.
    """

    def __init__(
        self, name: str, given: Any, problem: Problem, x: Any, needs_gradient: bool
    ) -> None:
        _require_form(name, given)
        self._name, self._unknowns, self._jac = name, problem.unknowns, given.get("jac")
        self._batch, self.is_inequality = x.shape[:-1], given["type"].lower() == "ineq"
        args = given.get("args", ())
        self._own = Problem(
            given["fun"], self._unknowns, tuple(args) if type(args) is list else args
        )
        self.is_in_numpy = problem.is_in_numpy or self._jac is not None or not needs_gradient
        with _naming(name):
            if self.is_in_numpy and not (problem.is_in_numpy and needs_gradient):
                self.is_in_numpy = not self._prefers_tensors(x)
            start = self._first_result(x, needs_gradient)
        self.shape, self.size = start.shape, math.prod(start.shape[len(self._batch) :])
        if self.shape[: len(self._batch)] != self._batch:
            raise ValueError(
                f"With batched=True, `{name}` must return a first axis of {len(x)} problems; got "
                f"the shape {self.shape}."
            )
        self._require_finite(start, f"`{name}`")
        if needs_gradient:
            self._check_derivative(x)

    def values(self, x: Tensor) -> Tensor:
        """Its values, if it takes tensors."""
        result = as_tensor(self._tensor_result(x), self._unknowns.space.dtype, x)
        return ops.reshape(result, (*self._batch, self.size))

    def numpy_values(self, x: Any) -> Any:
        """Its values as a NumPy array of float64, whatever it takes."""
        if self.is_in_numpy:
            result = self._numpy_result(x)
        else:
            result = native.to_numpy(self.values(self._as_tensor(x)))
        return result.astype("float64").reshape(*self._batch, self.size)

    def gradient(self, x: Any, weights: Any) -> Any:
        """The Euclidean gradient of the weighted sum of its values, if it takes NumPy arrays."""
        if not weights.any():
            return np.zeros_like(x)
        if self._jac is None:
            return self._differences(x.astype("float64"), weights)
        result = self._jac(self._unknowns.to_arrays(x), *self._own.numpy_args)
        return self._unknowns.from_arrays(
            result, f'{self._name}["jac"]', lambda jac, shape: self._contract(jac, shape, weights)
        )

    def _as_tensor(self, x: Any) -> Tensor:
        return native.from_numpy(x.copy(), self._unknowns.parts[0])

    def _tensor_result(self, x: Tensor) -> Any:
        point = self._unknowns.unflatten(self._unknowns.space.split(x))
        return self._own.cost(point, *self._own.tensor_args)

    def _numpy_result(self, x: Any) -> Any:
        result = self._own.cost(self._unknowns.to_arrays(x), *self._own.numpy_args)
        return self._real(as_array(result, self._name))

    def _real(self, result: Any) -> Any:
        if "complex" in (dtype := dtype_of(result)):
            raise TypeError(
                f"`{self._name}` must return real numbers; got {dtype}. Constrain the real and the "
                "imaginary part each."
            )
        return result

    def _prefers_tensors(self, x: Any) -> bool:
        """Whether a function that might get NumPy arrays is written for tensors."""
        point, args = self._unknowns.to_arrays(x), self._own.numpy_args
        has_raised, result = _attempt(lambda: self._own.cost(point, *args))
        if not has_raised and first_tensor([result]) is None:
            return False
        return not _attempt(lambda: self._tensor_result(self._as_tensor(x)))[0]

    def _first_result(self, x: Any, needs_gradient: bool) -> Any:
        if self.is_in_numpy:
            return self._numpy_result(x)
        with self._refusing_numpy(x):
            result = self._tensor_result(tensor := self._as_tensor(x))
        if (inside := first_tensor([result])) is None:
            as_array(result, self._name)
            if needs_gradient:
                raise self._no_derivative()
        else:
            require_concrete(self._real(inside), f"Data that `{self._name}` reads")
            if "float" not in dtype_of(inside) and needs_gradient:
                raise TypeError(
                    f"`{self._name}` must return floats, such as `a - b` for a >= b; got "
                    f"{dtype_of(inside)}."
                )
        return native.to_numpy(as_tensor(result, self._unknowns.space.dtype, tensor))

    def _check_derivative(self, x: Any) -> None:
        if self._jac is not None:  # Beside a function of tensors it is not needed, but checked.
            with _naming(self._name):
                self._check_jac(x)
        if not self.is_in_numpy:
            with _naming(self._name), self._refusing_numpy(x):
                gradient = native.value_and_gradient(self.values, self._as_tensor(x))[1]
            if gradient is None:
                raise self._no_derivative()
            self._require_finite(native.to_numpy(gradient), f"The gradient of `{self._name}`")
        elif self._jac is None and x.shape[-1] > _MOST_DIFFERENCES:
            raise ValueError(
                f'`{self._name}` needs a "jac": differences are taken for at most '
                f"{_MOST_DIFFERENCES} unknowns, and there are {x.shape[-1]}."
            )
        elif self._jac is None:
            gradient = self.gradient(x, np.ones((*self._batch, self.size)))
            self._require_finite(gradient, f"The gradient of `{self._name}`")

    def _check_jac(self, x: Any) -> None:
        def gradient() -> Any:
            return self.gradient(x, np.ones((*self._batch, self.size)))

        if not self.is_in_numpy:
            point = self._unknowns.to_arrays(x)
            if _attempt(lambda: self._jac(point, *self._own.numpy_args))[0]:
                return  # It is written for tensors too.
        self._require_finite(gradient(), f'`{self._name}["jac"]`')

    def _contract(self, jac: Any, shape: tuple[int, ...], weights: Any) -> Any:
        """The weighted sum of the rows of the Jacobian in one array, whose shape is `shape`."""
        batch, point, name = self._batch, shape[len(self._batch) :], f'{self._name}["jac"]'
        if not hasattr(jac, "tocsr"):  # SciPy's sparse matrices stay sparse.
            jac = as_array(jac, name)
        wanted, matrix = (*self.shape, *point), (*batch, self.size, math.prod(point))
        if jac.shape not in (wanted, matrix) and (self.size != 1 or jac.shape != shape):
            raise ValueError(
                f"`{name}` must return the shape of the constraint and then that of the point, "
                f"{wanted}; got {jac.shape}."
            )
        jac = jac.reshape(matrix)
        return (weights[:, None] @ jac if batch else jac.T @ weights).reshape(shape)

    def _differences(self, x: Any, weights: Any) -> Any:
        """`gradient` by central differences in each coordinate, with SciPy's steps."""
        gradient, steps = np.empty_like(x), _DIFFERENCE * np.maximum(abs(x), 1)
        for i in range(x.shape[-1]):
            ahead, behind = x.copy(), x.copy()
            ahead[..., i] += steps[..., i]
            behind[..., i] -= steps[..., i]
            change = np.where(weights == 0, 0, self.numpy_values(ahead) - self.numpy_values(behind))
            gradient[..., i] = np.vecdot(weights, change) / (ahead[..., i] - behind[..., i])
        return gradient

    def _require_finite(self, array: Any, subject: str) -> None:
        """Raise if no problem is finite. While one is, the others fail alone."""
        rows = np.isfinite(array).all(axis=tuple(range(len(self._batch), array.ndim)))
        if rows.size and not rows.any():
            self._unknowns.require_on_manifold()
            raise ValueError(f"{subject} is not finite at the start `x0`.")

    @contextlib.contextmanager
    def _refusing_numpy(self, x: Any) -> Iterator[None]:
        """Explain an error from a function that fails on tensors, but not on NumPy arrays."""
        try:
            yield
        except Exception as error:
            point, args = self._unknowns.to_arrays(x), self._own.numpy_args
            has_raised, result = _attempt(lambda: self._own.cost(point, *args))
            if has_raised or first_tensor([result]) is not None:
                raise
            raise self._no_derivative() from error

    def _no_derivative(self) -> ValueError:
        return ValueError(
            f"`{self._name}` does not depend on x, or not through operations that have a "
            "derivative. Beside a cost of tensors, compute it from x with keras.ops or the "
            'backend\'s functions, or keep it in NumPy and give its Jacobian as "jac".'
        )


def start_vector(unknowns: Unknowns) -> Any:
    """The vector of the start in NumPy, before it is checked against the manifold."""
    unknowns.require_concrete()
    return unknowns.from_arrays(unknowns.unflatten(unknowns.parts), "x0")


def _require_form(name: str, given: Any) -> None:
    if not isinstance(given, Mapping):
        hint = " Write each bound of SciPy's object as such a dict." * hasattr(given, "lb")
        raise TypeError(f"`{name}` must be {_FORM}; got {type(given).__name__}.{hint}")
    if unknown := [key for key in given if key not in _KEYS]:
        raise ValueError(f"`{name}` has the unknown key {unknown[0]!r}; the keys are {_KEYS}.")
    if not isinstance(kind := given.get("type"), str) or kind.lower() not in ("eq", "ineq"):
        raise ValueError(f'`{name}` must have the "type" "eq" or "ineq"; got {kind!r}.')
    if "fun" not in given:
        raise ValueError(f'`{name}` has no "fun". It must be {_FORM}.')
    for key in ("fun", "jac"):
        if not callable(function := given.get(key)) and (key == "fun" or function is not None):
            raise TypeError(f'`{name}["{key}"]` must be a function; got {type(function).__name__}.')


def _attempt(call: Callable[[], Any]) -> tuple[bool, Any]:
    """Whether `call` raises, and its result if not."""
    try:
        return False, call()
    except Exception:
        return True, None


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    """Add the name of the constraint to an error that lacks it, such as the user's own."""
    try:
        yield
    except Exception as error:
        if name not in str(error):
            error.add_note(f"This was raised by `{name}`, at the start `x0`.")
        raise
