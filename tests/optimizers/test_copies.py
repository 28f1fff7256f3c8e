"""An optimizer that is pickled alone gives its state only to variables on the same manifolds."""

import pickle

import keras
import numpy as np
import pytest

from riemkit.manifolds import Euclidean, Poincare, Sphere
from riemkit.optimizers import RiemannianSGD
from tests.support import assert_close, variable


def users_manifold():
    class Local(Sphere):
        pass

    return Local()


def with_state(manifold):
    optimizer = RiemannianSGD(momentum=0.5)
    optimizer.build([variable([0.6, 0.0], manifold, "float32")])
    optimizer.variables[0].assign(3)
    optimizer.variables[-1].assign(np.float32([0, 1]))
    return optimizer


def assert_restores_only_on(pickled, manifold):
    same = pickle.loads(pickled)
    same.build([variable([0.6, 0.0], manifold, "float32")])
    assert int(same.iterations) == 3
    assert_close(same.variables[-1].value, [0, 1])
    for other in (Poincare(-2.0), Euclidean(1)):
        copy = pickle.loads(pickle.dumps(pickle.loads(pickled)))
        with pytest.warns(UserWarning, match=rf"is on {type(other).__name__}.* starts afresh"):
            copy.build([variable([0.6, 0.0], other, "float32")])
        assert int(copy.iterations) == 0
        assert_close(copy.variables[-1].value, 0)


@pytest.mark.parametrize("manifold", [Poincare(), None, users_manifold()], ids=repr)
def test_state_is_not_applied_on_another_manifold(manifold):
    assert_restores_only_on(pickle.dumps(with_state(manifold)), manifold)


def test_state_is_not_applied_to_a_plain_variable():
    copy = pickle.loads(pickle.dumps(with_state(Poincare())))
    with pytest.warns(UserWarning, match="is on no manifold. It starts afresh"):
        copy.build([variable([0.6, 0.0], dtype="float32")])


def test_in_the_format_of_release_0_1():
    function, (cls, config), (shapes, values, _) = with_state(Poincare()).__reduce__()
    manifold = keras.saving.serialize_keras_object(Poincare())
    tags = [{"index": 0, "name": "w", "shape": [2], "manifold": manifold}]
    config["manifolds"] = {"names": ["w"], "tags": tags}

    class Old:
        def __reduce__(self):
            return function, (cls, config), (shapes, values)

    assert_restores_only_on(pickle.dumps(Old()), Poincare())
