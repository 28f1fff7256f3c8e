"""The public functions of symmetric matrices: conversion and checks around `_spectral.py`."""

from collections.abc import Callable

import keras

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import (
    as_tensor,
    dtype_of,
    require_float,
    working_dtype,
)
from riemkit.numerics._refusal import Index, raise_if_any
from riemkit.numerics.linalg._eigen import Spectrum
from riemkit.numerics.linalg._funcm import funcm
from riemkit.numerics.linalg._spectral import eigenvalue_noise, expm, logm, sqrtm


def sym_logm(x: Tensor) -> Tensor:
    """The logarithm of positive definite matrices, `[..., n, n]`.

    It reads the symmetric part of `x` and has three derivatives.

    Raises:
        ValueError: If an eigenvalue is not positive. In compiled code that matrix gives NaN.

    Examples:
        >>> round(float(sym_logm([[1.0, 0.0], [0.0, 100.0]])[1, 1]), 4)
        4.6052
    """

    def checked(x: Spectrum) -> Tensor:
        _require_eigenvalues("sym_logm", "positive definite", x, x.values[..., :1] <= 0)
        return logm(x)

    return _of_matrices("sym_logm", checked, x)


def sym_expm(x: Tensor) -> Tensor:
    """The exponential of symmetric matrices, `[..., n, n]`.

    It reads the symmetric part of `x` and has first and second derivatives.

    Examples:
        >>> round(float(sym_expm([[0.0, 1.0], [1.0, 0.0]])[0, 0]), 4)
        1.5431
    """
    return _of_matrices("sym_expm", expm, x)


def sym_sqrtm(x: Tensor) -> Tensor:
    """The square root of positive semidefinite matrices, `[..., n, n]`.

    It reads the symmetric part of `x` and has derivatives of every order. That within a null
    space, which would be infinite, is 0.

    Raises:
        ValueError: If an eigenvalue is more negative than rounding explains. In compiled code that
            matrix gives NaN.

    Examples:
        >>> round(float(sym_sqrtm([[5.0, 4.0], [4.0, 5.0]])[0, 0]), 4)
        2.0
    """

    def checked(x: Spectrum) -> Tensor:
        is_negative = x.values[..., :1] < -eigenvalue_noise(x)
        _require_eigenvalues("sym_sqrtm", "positive semidefinite", x, is_negative)
        return sqrtm(x)

    return _of_matrices("sym_sqrtm", checked, x)


def _require_eigenvalues(name: str, kind: str, x: Spectrum, invalid: Tensor) -> None:
    """Raise for the first matrix that is `invalid`. In traced code the formulas give NaN for it."""

    def message(index: Index) -> str:
        batch = index[:-2]
        values = ops.convert_to_numpy(x.values)[batch][0]
        return (
            f"{name}: `x{list(batch) or ''}` is not {kind}: its eigenvalues range from "
            f"{values[0]:.3g} to {values[-1]:.3g}. Add a multiple of the identity to it, or raise "
            "its low eigenvalues with SPDAffineInvariant().projx."
        )

    raise_if_any(invalid, message)


def sym_funcm(x: Tensor, f: Callable[[Tensor], Tensor], df: Callable[[Tensor], Tensor]) -> Tensor:
    """The matrices with the eigenvectors of `x`, and `f` of its eigenvalues.

    The first and second derivatives are those of Daleckii and Krein, and so are right at repeated
    eigenvalues. A third one raises `NotImplementedError`.

    Args:
        x: Symmetric matrices, `[..., n, n]`.
        f: An elementwise function of the eigenvalues, `[..., n]`. Tensors that it closes over
            receive gradients.
        df: Its derivative, which the backend differentiates for a second one. Where it is not
            finite, it counts as 0.

    Examples:
        >>> cube = sym_funcm([[1.0, 1.0], [1.0, 1.0]], lambda t: t**3, lambda t: 3 * t**2)
        >>> round(float(cube[0, 1]), 4)
        4.0
    """
    for name, function in {"f": f, "df": df}.items():
        if not callable(function):
            raise TypeError(f"sym_funcm: `{name}` must be a function; got {function!r}.")

    return _of_matrices("sym_funcm", lambda x: funcm(x, f, df), x)


@keras.saving.register_keras_serializable(package="riemkit")
class MatrixFunction(keras.Operation):
    """What a function records when it is given a symbolic tensor."""

    def __init__(self, function: str, name: str | None = None) -> None:
        super().__init__(name=name)
        known = {f.__name__: f for f in (sym_logm, sym_expm, sym_sqrtm)}
        if function not in known:
            raise TypeError(f"{function} cannot be a node of a model. Make the call in a layer.")
        self.function = known[function]

    def call(self, x: Tensor) -> Tensor:
        return self.function(x)

    def get_config(self) -> dict[str, str]:
        return {"function": self.function.__name__, "name": self.name}


@native.no_autograph
def _of_matrices(name: str, function: Callable[[Spectrum], Tensor], x: Tensor) -> Tensor:
    if isinstance(x, keras.KerasTensor):
        return MatrixFunction(name)(x)
    if x is None:
        raise TypeError(f"{name}: `x` must be a tensor, array or list; got None.")
    first = keras.tree.flatten(x)[0] if isinstance(x, list | tuple) and x else x
    dtype = dtype_of(first) if hasattr(first, "dtype") else "int32"
    if "int" in dtype or dtype == "bool":
        dtype = keras.config.floatx()
    x = native.read(as_tensor(x, working_dtype(require_float(dtype, f"{name}: `x`"))))
    shape = tuple(x.shape)
    if len(shape) < 2 or shape[-1] != shape[-2] or not shape[-1]:
        raise ValueError(f"{name}: `x` has shape {shape}, but needs square matrices, [..., n, n].")
    return ops.cast(function(Spectrum.of(x)), native.result_dtype(dtype, x))
