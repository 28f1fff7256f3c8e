"""What `keras.ops` leaves out, for the backend that Keras runs on. Private to riemkit."""

import importlib
from typing import Any

import keras

from riemkit.backend._interface import Backend
from riemkit.backend._numpy import _native as _numpy_native
from riemkit.backend._numpy._switch import in_numpy, switch_native
from riemkit.backend._ops import namespace, ops
from riemkit.backend._tracing import Binder, Trace
from riemkit.backend._types import Function, SparseRows, Tensor, Variable

_name = keras.backend.backend()
_MODULES = {"tensorflow": "_tensorflow._native", "jax": "_jax", "torch": "_torch._native"}
if _name not in _MODULES:
    raise ImportError(
        f"riemkit needs KERAS_BACKEND to be 'tensorflow', 'jax' or 'torch'; got {_name!r}."
    )


def require_backend(name: str, module: str) -> None:
    """Raise ImportError unless Keras runs on the backend that the front end `module` needs."""
    if name != _name:
        raise ImportError(
            f"{module} needs KERAS_BACKEND={name} to be set before riemkit or Keras is imported, "
            f"as by os.environ['KERAS_BACKEND'] = '{name}'; Keras runs on {_name}."
        )


def require_torch_for(value: Any) -> None:
    """Raise ImportError if `value` is a torch tensor, and Keras runs on another backend."""
    if _name != "torch" and type(getattr(value, "dtype", None)).__module__ == "torch":
        require_backend("torch", "Using riemkit on torch tensors")


Native = importlib.import_module(f"riemkit.backend.{_MODULES[_name]}").Native
native: Backend = Native() if _name == "torch" else switch_native(Native(), _numpy_native.Native())

__all__ = [
    "Binder",
    "Function",
    "Native",
    "SparseRows",
    "Tensor",
    "Trace",
    "Variable",
    "in_numpy",
    "namespace",
    "native",
    "ops",
    "require_backend",
    "require_torch_for",
]
