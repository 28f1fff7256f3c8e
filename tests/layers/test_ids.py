"""An id that names no row is refused, however it reaches a table."""

import contextlib

import keras
import numpy as np
import pytest

from riemkit.layers import ManifoldEmbedding
from riemkit.manifolds import Euclidean, Sphere
from riemkit.optimizers import RiemannianAdam
from tests.budget import slow_to_compile
from tests.support import BACKEND, array, assert_refused, assert_same, only_on, tensor

WRAPS = 2**32 + 1


class Lookup(keras.Model):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def call(self, ids):
        return self.table(ids)


MODELS = {
    "int32": lambda table: keras.Sequential([keras.Input((), dtype="int32"), table]),
    "int64": lambda table: keras.Model(ids := keras.Input((), dtype="int64"), table(ids)),
    "no input": lambda table: keras.Sequential([table]),
    "subclassed": Lookup,
}


def is_refused(function, *args, **kwargs):
    try:
        return np.isnan(array(function(*args, **kwargs))).any()
    except ValueError as error:
        return "ManifoldEmbedding" in str(error)


@pytest.mark.parametrize(
    ("bad", "dtype"),
    [(5, "int32"), (-2, "int32"), (255, "uint8"), *((x, "float32") for x in (1.5, WRAPS, np.nan))],
)
def test_a_tensor_of_bad_ids(bad, dtype):
    table = ManifoldEmbedding(5, 3, Sphere())
    assert_same(table(tensor([4, 0], dtype)), table.embeddings.numpy()[[4, 0]])
    assert_refused(table, tensor([0, bad], dtype), match=r"`inputs\[1\]`.*from 0 to 4")


@pytest.mark.parametrize(
    ("bad", "dtype"),
    [(WRAPS, "int64"), (2**32 - 1, "int64"), (WRAPS, "uint64"), (2**64 - 1, "uint64")],
)
def test_an_array_of_ids_that_would_wrap(bad, dtype):
    with pytest.raises(ValueError, match=f"is {bad}, but an id"):
        ManifoldEmbedding(5, 3, Sphere())(np.array([0, bad], dtype))


def test_ids_that_their_float_type_may_have_rounded():
    ids = keras.ops.cast(tensor([257.0], "float32"), "bfloat16")
    assert_refused(ManifoldEmbedding(300, 2), ids, match="Pass integers")


@pytest.mark.parametrize("style", MODELS)
def test_a_model_does_not_turn_a_bad_id_into_a_good_one(style):
    model = MODELS[style](ManifoldEmbedding(5, 3, Sphere()))
    assert_same(model.predict(np.array([4, 1]), verbose=0), model.get_weights()[0][[4, 1]])
    for bad in (5, WRAPS, 1.5):
        ids = np.array([0, bad])
        assert is_refused(model, ids)
        assert is_refused(model.predict, ids, verbose=0)
        assert is_refused(model.predict_on_batch, x=ids)
        assert is_refused(model.predict, ((ids,) for _ in range(2)), steps=2, verbose=0)


@pytest.mark.parametrize("make", [lambda table: keras.Sequential([table]), Lookup])
def test_a_mixed_policy_does_not_round_float_ids(make):
    model = make(ManifoldEmbedding(300, 2))
    model.dtype_policy = "mixed_bfloat16"
    assert_same(model(np.array([257], "float32")), model.get_weights()[0][[257]])


@only_on("tensorflow")
def test_a_dataset_of_ids_that_would_wrap():
    import tensorflow as tf

    model = MODELS["int32"](ManifoldEmbedding(5, 3, Sphere()))
    rows = model.predict(tf.data.Dataset.from_tensors(np.array([1, WRAPS, -1])), verbose=0)
    assert_same(rows, np.array([model.get_weights()[0][1], [np.nan] * 3, [0] * 3], "float32"))


@only_on("tensorflow", "torch")
def test_long_numbers_that_keras_leaves_whole_may_be_made_into_ids():
    class Hashed(Lookup):
        def call(self, ids):
            return self.table(ids % 5)

    model = Hashed(ManifoldEmbedding(5, 3))
    assert_same(model(tensor([WRAPS], "int64")), model.get_weights()[0][[WRAPS % 5]])


def test_a_model_without_a_table_is_left_alone():
    model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Identity()])
    assert array(model(np.array([1.5]))).tolist() == [1]


@slow_to_compile
@pytest.mark.parametrize("manifold", [Sphere(), Euclidean()], ids=repr)
@pytest.mark.parametrize("bad", [5, WRAPS])
def test_a_bad_id_damages_no_row(manifold, bad):
    """The loss couples the rows, so that NaN reaches the gradient of the good ones."""
    model = MODELS["int32"](ManifoldEmbedding(5, 3, manifold))
    model.compile(RiemannianAdam(0.1), lambda _, rows: keras.ops.sum(rows) ** 2)
    before, raises = model.get_weights()[0], bad == WRAPS or BACKEND == "torch"
    with pytest.raises(ValueError, match=str(bad)) if raises else contextlib.nullcontext():
        history = model.fit(np.array([2, bad]), np.zeros(2), verbose=0).history
        assert np.isnan(history["loss"]).all()
    assert_same(model.get_weights()[0], before)
