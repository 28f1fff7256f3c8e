"""The array operations that formulas are written in: `keras.ops`, or its twin for PyTorch."""

import importlib
from typing import Any

import keras
import numpy as np

IS_TORCH = keras.backend.backend() == "torch"

ops: Any = importlib.import_module("riemkit.backend._torch.ops") if IS_TORCH else keras.ops


def namespace(array: Any) -> Any:
    """NumPy for one of its arrays or scalars, and else `ops`, for code that serves both."""
    return np if isinstance(array, (np.ndarray, np.generic)) else ops
