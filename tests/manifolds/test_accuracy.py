"""Errors against mpmath at the hard places stay within what the rounding of a point explains."""

import numpy as np
import pytest

from tests.accuracy import CONDITION, DEPTH, PLACES, worst_errors
from tests.budget import dtypes, share
from tests.support import eps

_dtype = dtypes(tensorflow="float32", jax="float32")


def allowed(place, measure, dtype):
    if "condition" in place.name:
        return 3 * CONDITION[dtype] * eps(dtype) * (30 if measure == "exp" else 1)
    if "radii" in place.name and measure != "dist":
        return 3 * np.cosh(DEPTH[dtype]) * eps(dtype)
    return 30 * eps(dtype)


# The rest are measured again by the tests of their geometry.
@pytest.mark.parametrize("place", share(PLACES, [p for p in PLACES if "(" in p.name]), ids=repr)
def test_worst_errors(place, dtype):
    for measure, error in worst_errors(place, dtype, count=2).items():
        assert error <= allowed(place, measure, dtype), measure
