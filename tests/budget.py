"""What each backend can afford to test.

The mathematics is written once, and PyTorch, which compiles nothing, runs every case of it. Each
new shape and dtype costs TensorFlow a trace and JAX a compilation of every operation, so those two
take a share. Eager calls cost TensorFlow less, and compiled loops cost JAX less, so a case that
needs only one of the two goes to that one. `EVERYTHING=1` gives them all of it. Of what a backend
runs, `make test` leaves the tests that are marked `slow` to `make test-slow`.
"""

import os

import pytest

from tests.support import BACKEND

EVERYTHING = BACKEND == "torch" or bool(os.environ.get("EVERYTHING"))


def share(whole, part):
    return whole if EVERYTHING else part


def jax_share(whole, part):
    """Where TensorFlow can afford the whole, and only JAX cannot."""
    return share(whole, part) if BACKEND == "jax" else whole


def tensorflow_share(whole, part):
    """Where JAX can afford the whole, and only TensorFlow cannot."""
    return share(whole, part) if BACKEND == "tensorflow" else whole


beyond_share, beyond_jax_share, beyond_tensorflow_share = (
    pytest.mark.skipif(choose(False, True), reason="run it with EVERYTHING=1")
    for choose in (share, jax_share, tensorflow_share)
)
# For what takes seconds to trace and compile, and so is quick on PyTorch.
slow_to_compile = pytest.mark.slow if BACKEND != "torch" else pytest.mark.skipif(False, reason="")


def slow_except(cases, quick):
    """`cases` as parameters, of which all but those in `quick` are slow to compile."""
    rows = [(case if isinstance(case, tuple) else (case,), case in quick) for case in cases]
    return [pytest.param(*row, marks=() if is_quick else slow_to_compile) for row, is_quick in rows]


def all_slow(cases):
    """`cases` as parameters that are all slow to compile."""
    return slow_except(cases, [])


def dtypes(**shares):
    """A module's own `dtype` fixture, with one dtype for each backend that is named."""
    both = ["float32", "float64"]
    params = share(both, [shares[BACKEND]] if BACKEND in shares else both)
    return pytest.fixture(params=params, scope="module", name="dtype")(
        lambda request: request.param
    )
