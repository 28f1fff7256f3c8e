"""The array operations that formulas are written in: `keras.ops`, or one of its twins."""

import importlib
from typing import Any

import keras
import numpy as np

from riemkit.backend._numpy import ops as numpy_ops
from riemkit.backend._numpy._switch import switch

IS_TORCH = keras.backend.backend() == "torch"

ops: Any = (
    importlib.import_module("riemkit.backend._torch.ops")
    if IS_TORCH
    else switch(keras.ops, numpy_ops)
)


def namespace(array: Any) -> Any:
    """NumPy for one of its arrays or scalars, and else `ops`, for code that serves both."""
    return np if isinstance(array, (np.ndarray, np.generic)) else ops
