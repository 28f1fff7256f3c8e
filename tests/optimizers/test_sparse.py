"""Sparse gradients touch their rows, as dense ones would, and nothing else."""

import numpy as np
import pytest

from riemkit import SparseRows
from riemkit.manifolds import Grassmannian, Poincare, Sphere
from riemkit.optimizers import RiemannianAdam, RiemannianSGD
from tests import oracles
from tests.optimizers.table import each_class, every_optimizer, slots_of
from tests.oracles import ONE_OF_EACH
from tests.support import BACKEND, assert_close, assert_same, only_on, sparse, tensor, variable

BALL = oracles.BY_NAME["Poincare-1.0"]


def densify(ids, values, rows):
    dense = np.zeros((rows, *values.shape[1:]), values.dtype)
    np.add.at(dense, ids, values)
    return dense


def ball_table(rows=10, dtype="float32"):
    return variable(BALL.points(np.random.default_rng(0), rows, (3,)), Poincare(), dtype)


def everything(variables, optimizer):
    return [v.numpy() for v in variables] + slots_of(optimizer)


@every_optimizer
def test_touched_rows_equal_dense_and_the_rest_keep_their_bits(case):
    rng, ids, rows = np.random.default_rng(0), [1, 4, 1, 99, 0], 100
    starts = [(g.points(rng, rows), g.manifold) for g in ONE_OF_EACH] + [(np.ones((rows, 2)), None)]
    warm = [rng.standard_normal(x.shape).astype("float32") for x, _ in starts]
    values = [rng.standard_normal((len(ids), *x.shape[1:])).astype("float32") for x, _ in starts]
    results = []
    for form in (sparse, lambda ids, values: densify(ids, values, rows)):
        variables, optimizer = [variable(*start, "float32") for start in starts], case.make()
        optimizer.apply(warm, variables)  # Every row has momentum from here on.
        before = everything(variables, optimizer)
        optimizer.apply([form(ids, v) for v in values], variables)
        results.append((before, everything(variables, optimizer)))
    (before, after), (_, dense) = results
    for old, new, expected in zip(before, after, dense, strict=True):
        assert_close(new[ids], expected[ids], 2e-6 * np.abs(expected).max())
        assert_same(np.delete(new, ids, axis=0), np.delete(old, ids, axis=0))


@each_class
@pytest.mark.parametrize("batch", [3, 64, 500], ids=["few ids", "no padding", "more ids than rows"])
def test_many_steps_equal_the_numpy_reference(case, batch):
    rng, w, optimizer = np.random.default_rng(1), ball_table(150, "float64"), case.make()
    first, history = w.numpy(), []
    for _ in range(5):
        ids, values = rng.integers(150, size=batch), rng.standard_normal((batch, 3)) / 4
        optimizer.apply([sparse(ids, values)], [w])
        history.append([row if row.any() else None for row in densify(ids, values, 150)])
    assert_close(w.value, case.reference(BALL.oracle, first, history), 1e-13)


@each_class
@pytest.mark.parametrize("rows", [10, 100])
@pytest.mark.parametrize(
    ("ids", "scales"),
    [([], []), ([2], [0]), ([2, 2], [1, -1]), ([-1, 100, 2**32 + 1, -100], [1, np.nan, 1, 1])],
    ids=["empty", "zero", "cancelling", "outside"],
)
def test_rows_that_count_as_untouched(case, rows, ids, scales):
    w, optimizer = ball_table(rows), case.make()
    optimizer.apply([np.ones((rows, 3))], [w])
    before, values = everything([w], optimizer), np.outer(scales, np.ones(3))
    for given in (ids, tensor(ids, "int64")):
        optimizer.apply([SparseRows(given, values)], [w])
    for old, new in zip(before, everything([w], optimizer), strict=True):
        assert_same(new, old)
    assert (int(optimizer.iterations), int(optimizer.skipped_points)) == (3, 0)


def test_a_bad_row_is_skipped_once():
    w, optimizer = ball_table(100), RiemannianAdam()
    before = w.numpy()
    optimizer.apply([sparse([1, 4, 1], np.outer([np.nan, 1, np.inf], np.ones(3)))], [w])
    assert np.flatnonzero((w.numpy() != before).any(axis=1)).tolist() == [4]
    assert int(optimizer.skipped_points) == 1


@pytest.mark.parametrize("option", ["clipnorm", "global_clipnorm"])
@pytest.mark.parametrize("manifold", [None, Poincare()], ids=str)
def test_clipping_sees_the_summed_rows(option, manifold):
    w = variable(np.zeros((100, 1)), manifold, "float32")
    grad = sparse([1, 4, 1, -1], np.array([[1], [4], [2], [50]], "float32"))
    RiemannianSGD(1.0, **{option: 1.0}).apply([grad], [w])
    metric = 4 if manifold else 1
    assert_close(w.value, densify([1, 4], -np.array([[0.6], [0.8]]) / metric, 100), 1e-7)


def test_accumulated_sparse_gradients_touch_only_their_rows():
    w, optimizer = ball_table(), RiemannianAdam(0.1, gradient_accumulation_steps=2)
    moved = []
    for row in (1, 2, 5, 5):
        before = w.numpy()
        optimizer.apply([sparse([row], np.ones((1, 3), "float32"))], [w])
        moved.append(np.flatnonzero((w.numpy() != before).any(axis=1)).tolist())
    assert moved == [[], [1, 2], [], [5]]


@each_class
@pytest.mark.parametrize(
    ("manifold", "shape"), [(Grassmannian(), (10, 3)), (Sphere(), (10,))], ids=str
)
def test_a_table_that_is_one_point_takes_a_dense_step(case, manifold, shape):
    rng = np.random.default_rng(0)
    first, values = rng.standard_normal(shape), rng.standard_normal((3, *shape[1:]))
    ends = []
    for grad in (sparse([1, 4, 1], values), densify([1, 4, 1], values, 10)):
        w = variable(first, manifold)
        case.make().apply([grad], [w])
        ends.append(w.numpy())
    assert_close(*ends, 1e-14)


@only_on("tensorflow", "torch")
def test_the_backends_own_sparse_gradients():
    ids, values = [1, 4, 1], np.arange(9, dtype="float32").reshape(3, 3)
    if BACKEND == "tensorflow":
        import tensorflow as tf

        grads = [
            tf.IndexedSlices(tensor(values), tensor(ids), size) for size in (None, tensor([10, 3]))
        ]
    else:
        import torch

        rows = torch.sparse_coo_tensor([ids], values, (10, 3), check_invariants=True)
        grads = [rows, rows.to_dense().to_sparse()]
    ends = []
    for grad in [densify(ids, values, 10), *grads]:
        w = ball_table()
        RiemannianAdam(0.1).apply([grad], [w])
        ends.append(w.numpy())
    assert_close(ends[1:], [ends[0]] * 2, 1e-7)


def test_ids_may_have_any_shape():
    w = variable(np.zeros((5, 1)), dtype="float32")
    RiemannianSGD(1.0).apply([SparseRows([[0, 1], [1, 3]], np.ones((2, 2, 1)))], [w])
    assert_close(w.numpy().ravel(), [-1, -2, 0, -1, 0])


@pytest.mark.parametrize(
    ("grad", "message"),
    [
        (SparseRows([1, 2], np.ones((3, 3))), r"must have shape \(2, 3\); got \(3, 3\)"),
        (SparseRows([1], np.ones((1, 4))), r"must have shape \(1, 3\); got \(1, 4\)"),
        (SparseRows([1.5], np.ones((1, 3))), "must be integers"),
    ],
)
def test_malformed_rows(grad, message):
    with pytest.raises(ValueError, match=message):
        RiemannianAdam().apply([grad], [ball_table()])
