"""The public functions of symmetric matrices, against SciPy."""

import itertools

import keras
import numpy as np
import pytest
import scipy.linalg
from keras import ops

from riemkit.numerics import sym_expm, sym_funcm, sym_logm, sym_sqrtm
from tests.budget import slow_except
from tests.manifolds.spd.test_spd import with_spectra
from tests.support import (
    BACKEND,
    array,
    assert_close,
    compiled,
    dtype_of,
    eps,
    gradient,
    tensor,
    variable,
)

FUNCTIONS = {
    "logm": (sym_logm, scipy.linalg.logm),
    "expm": (sym_expm, lambda a: np.linalg.matrix_power(scipy.linalg.expm(a / 4), 4)),
    "sqrtm": (sym_sqrtm, scipy.linalg.sqrtm),
    "sine": (lambda x: sym_funcm(x, ops.sin, ops.cos), scipy.linalg.sinm),
}
QUICK = [*((name, False) for name in FUNCTIONS), ("logm", True)]
SPECTRA = [
    [1, 1, 1],
    [2, 2, 0.5],
    [0.1, 1, 3],
    *([1, 1 + 10.0**-k, 2] for k in (1, 2, 3, 5, 7, 10)),
]


@pytest.mark.filterwarnings("ignore:logm result may be inaccurate")
@pytest.mark.parametrize(
    ("name", "is_compiled"), slow_except(list(itertools.product(FUNCTIONS, [False, True])), QUICK)
)
def test_values_and_derivatives_at_repeated_eigenvalues(name, is_compiled, dtype):
    (function, reference), x = FUNCTIONS[name], np.array([np.eye(3), *with_spectra(SPECTRA)])
    w = with_spectra([[1, -1, 0.5]] * len(x), seed=1)
    # The corner of f([[x, w], [0, x]]) is the derivative along w, which is its own adjoint.
    blocks = np.array(
        [reference(np.block([[a, b], [0 * a, a]])) for a, b in zip(x, w, strict=True)]
    )

    def both(x, w):
        return function(x), ops.grad(lambda x: ops.sum(function(x) * w))(x)

    x, w, size = tensor(x, dtype), tensor(w, dtype), np.abs(blocks).max()
    value, grad = (compiled(both) if is_compiled else both)(x, w)
    assert_close(value, blocks[:, :3, :3], 30 * eps(dtype) * size)
    # From values and first derivatives alone, a divided difference has two thirds of the digits.
    tolerance = 3 * eps(dtype) ** (2 / 3) if name == "sine" else 100 * eps(dtype) * size
    assert_close(grad, blocks[:, :3, 3:], tolerance)
    assert_close(ops.jvp(function, (x,), (w,))[1], blocks[:, :3, 3:], tolerance)


def test_a_function_with_a_kink_and_a_parameter(dtype):
    x, w = np.diag([-1, -1, 0.5, 4]).astype(dtype), np.ones((4, 4))

    def rectified(x, floor):
        return sym_funcm(x, lambda t: ops.maximum(t, floor), lambda t: ops.cast(t > floor, dtype))

    x_grad, floor_grad = gradient(rectified, x, np.array(0, dtype))
    w[:2, :2], w[:2, 2:] = 0, [1 / 3, 4 / 5]
    assert_close(x_grad, np.triu(w) + np.triu(w, 1).T, 4 * eps(dtype))
    assert_close(floor_grad, 2, 4 * eps(dtype))


def test_a_formula_that_cancels_near_zero(dtype):
    x = np.diag([1e-20, 3e-20]).astype(dtype)
    [grad] = gradient(lambda x: sym_funcm(x, lambda t: ops.exp(t) - 1, ops.exp), x)
    assert_close(grad, 1, 4 * eps(dtype))


def test_equal_slopes_across_a_bend_in_small_units(dtype):
    x = np.diag([-1e-8, 1e-8]).astype(dtype)
    [grad] = gradient(lambda x: sym_funcm(x, lambda t: t * t * t, lambda t: 3 * t * t), x)
    assert_close(grad, [[3e-16, 1e-16], [1e-16, 3e-16]], rtol=8 * eps(dtype))


def test_the_gradient_in_a_power_of_a_singular_matrix(dtype):
    def root(x, p):
        return sym_funcm(x, lambda t: t**p, lambda t: p * t ** (p - 1))

    x_grad, p_grad = gradient(root, np.diag([0, 4]).astype(dtype), np.array(0.5, dtype))
    assert_close(x_grad, [[0, 0.5], [0.5, 0.25]], 4 * eps(dtype))
    assert_close(p_grad, 2 * np.log(4), 8 * eps(dtype))


def test_singular_matrices_have_a_root_and_indefinite_ones_do_not(dtype):
    x = with_spectra([[0, 0, 4], [0, 0, 0], [-1, 1, 1]]).astype(dtype)
    root = array(sym_sqrtm(x[:2]))
    assert_close(root @ root, x[:2], 30 * eps(dtype))
    assert np.isfinite(gradient(sym_sqrtm, x[:2])[0]).all()
    for scale in np.array([1, 1e-26, 1e26], dtype):
        with pytest.raises(ValueError, match=r"sym_sqrtm: `x\[2\]` is not positive semidefinite"):
            sym_sqrtm(scale * x)
        for matrix in (x[1], x[2], np.diag([1, 0]).astype(dtype)):
            with pytest.raises(ValueError, match="sym_logm: `x` is not positive definite"):
                sym_logm(scale * matrix)


@pytest.mark.parametrize("function", [sym_logm, sym_sqrtm])
def test_traced_code_gives_nan_for_an_indefinite_matrix(function):
    x = tensor([np.diag([1, -1]), np.diag([-1, -1]), np.diag([1, 4])], "float32")
    if BACKEND == "torch":
        result = array(ops.vectorized_map(function, x))
    else:
        result = array(compiled(function)(x))
    assert np.isnan(result[:2]).all()
    assert_close(result[2], array(function(x[2])), 1e-6)


def test_kinds_of_input():
    for x in (
        [[4, 0], [0, 9]],
        variable(np.diag([4, 9]), dtype="float32"),
        np.float32([[4, 1], [-1, 9]]),
    ):
        assert dtype_of(sym_sqrtm(x)) == "float32"
        assert_close(sym_sqrtm(x), np.diag([2, 3]), 1e-6)
    assert dtype_of(sym_expm(ops.eye(2, dtype="float16"))) == "float16"
    assert tuple(sym_logm(np.ones((0, 2, 2))).shape) == (0, 2, 2)
    assert_close(sym_logm(np.float32([[[np.e]], [[np.nan]]]))[0], 1, 1e-6)
    with pytest.raises(ValueError, match=r"sym_logm: `x` has shape \(2, 3\), but needs square"):
        sym_logm(np.ones((2, 3)))
    with pytest.raises(TypeError, match="`df` must be a function"):
        sym_funcm(np.eye(2), ops.exp, None)


def test_symbolic_tensors_make_a_model_that_saves(tmp_path):
    inputs = keras.Input((2, 2))
    keras.Model(inputs, sym_sqrtm(inputs)).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(model(np.float32([[[5, 4], [4, 5]]])), [[[2, 1], [1, 2]]], 1e-6)
    with pytest.raises(TypeError, match=r"sym_funcm.*in a layer"):
        sym_funcm(inputs, ops.exp, ops.exp)
