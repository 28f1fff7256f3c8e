"""The problems of Pymanopt's twelve examples reach the optima that NumPy and SciPy give."""

import keras
import numpy as np
import pymanopt_problems as problems
import pytest

from riemkit import minimize
from tests.budget import all_slow, share, tensorflow_share
from tests.support import array, assert_close

EVERY_CASE = [
    (make, method) for make in problems.EXAMPLES.values() for method in ("its own", "the default")
]
COMPILED = [
    (make, "its own")
    for make in tensorflow_share(
        [problems.unit_columns, problems.pca, problems.correlation, problems.rotations],
        [problems.complex_subspace, problems.regression, problems.packing],
    )
]


@pytest.mark.parametrize(("make", "method"), share(EVERY_CASE, all_slow(COMPILED)))
def test_example_reaches_its_optimum(make, method):
    example = make(np.random.default_rng(0))
    options = {"method": example.method} if method == "its own" else {}
    result = minimize(example.cost, example.x0, example.manifold, args=example.args, **options)
    assert result.converged, result.message
    assert result.cost == pytest.approx(example.least, rel=1e-12, abs=1e-9)
    answer = example.answer(keras.tree.map_structure(array, result.x))
    assert_close(abs(answer - example.optimum), 0, atol=1e-6)


def test_a_correlation_matrix_without_a_certificate_is_refused():
    with pytest.raises(ValueError, match="No multipliers certify"):
        problems.correlation(np.random.default_rng(1))
