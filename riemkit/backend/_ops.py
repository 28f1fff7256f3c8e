"""The array operations that formulas are written in: `keras.ops`, or its twin for PyTorch."""

import importlib
from typing import Any

import keras

IS_TORCH = keras.backend.backend() == "torch"

ops: Any = importlib.import_module("riemkit.backend._torch.ops") if IS_TORCH else keras.ops
