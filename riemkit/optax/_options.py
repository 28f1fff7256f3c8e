"""The ranges of the options, which `optax.inject_hyperparams` may turn into traced arrays."""

from typing import Any

import jax
import jax.numpy as jnp

from riemkit.backend import native
from riemkit.updates import is_in, require_in

_RANGES = {
    **dict.fromkeys(["b1", "b2"], "[0, 1)"),
    **dict.fromkeys(["decay", "momentum", "rho"], "[0, 1]"),
    **dict.fromkeys(["eps", "eps_root", "learning_rate", "weight_decay"], "[0, inf)"),
    **dict.fromkeys(["initial_accumulator_value", "initial_scale"], "[0, inf)"),
    **dict.fromkeys(["max_step_norm", "trust_coefficient"], "(0, inf)"),
    "stabilize": "[1, inf)",
}
_OPTIONAL = ("max_step_norm", "momentum", "stabilize")


def checked(**options: Any) -> list[Any]:
    """The values of the options. One that is out of range raises, or is NaN if it is traced."""
    return [_checked(name, value) for name, value in options.items()]


def _checked(name: str, value: Any) -> Any:
    if (value is None and name in _OPTIONAL) or (callable(value) and name == "weight_decay"):
        return value
    interval = _RANGES[name]
    if native.is_concrete(value) or value.shape:
        number = require_in(interval, name, value)
        if name == "stabilize" and not number.is_integer():
            raise ValueError(f"`stabilize` must be an integer from 1 up, or None; got {value!r}.")
        # An array stays one: it may change, and must give the same state when it is traced.
        return value if isinstance(value, jax.Array) else number
    return jnp.where(is_in(interval, value), value, jnp.nan)
