"""Split a function into its jaxpr and its data, which are its constants and float literals."""

import enum
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from riemkit.backend._tracing import Binder, Trace, digest, pack_arrays
from riemkit.backend._types import Tensor

# Without their derivative rules, which are Python functions, these are plain calls.
_CUSTOM_CALLS = core.primitives.custom_jvp_call_p, core.primitives.custom_vjp_call_p


def trace(function: Callable[..., Any], *args: Tensor) -> Trace:
    """See `Backend.trace`."""
    # JAX keeps the trace of each function object, so it gets a new one.
    closed, shapes = jax.make_jaxpr(lambda *xs: function(*xs), return_shape=True)(*args)
    jaxpr, values = _hoist(closed)
    arrays, unpack = pack_arrays(values, lambda value: jnp.asarray(value, value.dtype))
    describer, results = _Describer(), jax.tree.structure(shapes)
    key = describer.jaxpr(jaxpr), results, tuple(isinstance(v, np.ndarray) for v in values)

    def detach() -> Binder:
        call = core.jaxpr_as_fun(core.ClosedJaxpr(_detached_equations(jaxpr), ()))

        def bind(arrays: list[Tensor]) -> Callable[..., Any]:
            data = unpack(arrays)
            return lambda *xs: results.unflatten(call(*data, *xs))

        return bind

    return Trace(None if describer.is_opaque else key, arrays, detach, describer.has_custom_call)


def _hoist(closed: core.ClosedJaxpr) -> tuple[core.Jaxpr, list[Any]]:
    """A jaxpr that takes the data of `closed` as its first arguments, and that data."""
    variables = list(closed.jaxpr.constvars)
    values = [_as_array(c, v.aval) for c, v in zip(closed.consts, variables, strict=True)]

    def hoisted(atom: Any) -> Any:
        is_literal = isinstance(atom, core.Literal)
        if not is_literal or not (atom.aval.shape or jnp.issubdtype(atom.aval.dtype, jnp.inexact)):
            return atom
        variables.append(core.Var(atom.aval))
        values.append(_as_array(atom.val, atom.aval))
        return variables[-1]

    # A known exponent lets XLA replace a power with products or a root.
    equations = [
        e if e.primitive is jax.lax.pow_p else e.replace(invars=list(map(hoisted, e.invars)))
        for e in closed.jaxpr.eqns
    ]
    inputs = [*variables, *closed.jaxpr.invars]
    return closed.jaxpr.replace(constvars=[], invars=inputs, eqns=equations), values


def _as_array(value: Any, aval: Any) -> Any:
    return value if isinstance(value, jax.Array | jax.Ref) else np.asarray(value, aval.dtype)


class _Describer:
    """Turns a jaxpr into a hashable value. The constants of inner jaxprs count by their values."""

    is_opaque = False  # Whether it met something whose behaviour a value cannot stand for.
    has_custom_call = False

    def jaxpr(self, jaxpr: core.Jaxpr) -> Hashable:
        numbers: dict[core.Var, int] = {}

        def atoms(listed: list[Any]) -> Hashable:
            return tuple(
                (self.value(_as_array(a.val, a.aval)), a.aval)
                if isinstance(a, core.Literal)
                else (numbers.setdefault(a, len(numbers)), a.aval)
                for a in listed
            )

        described: list[Hashable] = [atoms(jaxpr.constvars), atoms(jaxpr.invars)]
        for equation in jaxpr.eqns:
            self.has_custom_call |= equation.primitive in _CUSTOM_CALLS
            primitive, params = _without_rules(equation)
            options = tuple((name, self.value(value)) for name, value in params.items())
            inputs, outputs = atoms(equation.invars), atoms(equation.outvars)
            described.append((primitive, options, equation.ctx, inputs, outputs))
        return *described, atoms(jaxpr.outvars)

    def value(self, value: Any) -> Hashable:
        if isinstance(value, core.ClosedJaxpr):
            pairs = zip(value.consts, value.jaxpr.constvars, strict=True)
            return self.jaxpr(value.jaxpr), *(self.value(_as_array(c, v.aval)) for c, v in pairs)
        if isinstance(value, core.Jaxpr):
            return self.jaxpr(value)
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return value.dtype, self.value(jax.random.key_data(value))
        if isinstance(value, np.ndarray | jax.Array):
            return value.dtype, value.shape, digest(np.asarray(value).tobytes())
        is_generator = hasattr(value, "random_bits")  # A constant tuple of JAX's own functions.
        if isinstance(value, tuple | list) and not is_generator:
            return type(value), *map(self.value, value)
        if isinstance(value, float | complex):
            return repr(value)  # 0.0 equals −0.0.
        # JAX's own caches rely on the equality of any other parameter. But a Python function may
        # read other data the next time, and so may a mutable array.
        is_code = callable(value) or hasattr(value, "call_wrapped") or isinstance(value, jax.Ref)
        is_value = isinstance(value, type | enum.Enum | jax.sharding.Mesh)
        self.is_opaque |= (is_code and not is_value) or not isinstance(value, Hashable)
        return value


def _without_rules(equation: core.JaxprEqn) -> tuple[core.Primitive, dict[str, Any]]:
    if equation.primitive in _CUSTOM_CALLS:
        return core.primitives.closed_call_p, {"call_jaxpr": equation.params["call_jaxpr"]}
    return equation.primitive, equation.params


def _detached(value: Any) -> Any:
    """A jaxpr, or a parameter in one, with copies of its constants and no derivative rules."""
    if isinstance(value, core.ClosedJaxpr):
        pairs = zip(value.consts, value.jaxpr.constvars, strict=True)
        arrays = [_as_array(constant, variable.aval) for constant, variable in pairs]
        with jax.ensure_compile_time_eval():
            copies = [a if isinstance(a, jax.Ref) else jnp.array(a, a.dtype) for a in arrays]
        # From JAX 0.11 on the two classes are one, and `value.jaxpr` is `value`.
        return core.ClosedJaxpr(_detached_equations(value.jaxpr), copies)
    if isinstance(value, core.Jaxpr):
        return _detached_equations(value)
    return tuple(map(_detached, value)) if type(value) is tuple else value


def _detached_equations(jaxpr: core.Jaxpr) -> core.Jaxpr:
    equations = []
    for equation in jaxpr.eqns:
        primitive, params = _without_rules(equation)
        params = {name: _detached(param) for name, param in params.items()}
        equations.append(equation.replace(primitive=primitive, params=params))
    return jaxpr.replace(eqns=equations)
