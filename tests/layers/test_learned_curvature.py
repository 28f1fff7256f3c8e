"""`LearnedCurvature`: its gradient, its sign, and that it stays one weight in every copy."""

import copy
import pickle

import keras
import numpy as np
import pytest
from keras import ops

import riemkit
from riemkit import layers
from riemkit.layers import LearnedCurvature
from riemkit.manifolds import Euclidean, Hyperboloid, Poincare, Sphere, Stereographic
from riemkit.optimizers import RiemannianAdam
from tests.budget import beyond_jax_share, beyond_share, share, slow_to_compile
from tests.layers import networks
from tests.support import BACKEND, array, assert_close, assert_same, gradient, tensor

EDGES = np.array([[0, 1], [1, 2]])
HEADS = {
    "dense": lambda space, **o: layers.HyperbolicDense(3, space, "tanh", **o),
    "mlr": lambda space, **o: layers.HyperbolicMLR(3, space, **o),
    "prototypes": lambda space, **o: layers.ManifoldPrototypes(3, space, **o),
    "pooling": layers.FrechetPooling,
    "norm": lambda space, **o: layers.ManifoldBatchNorm(space, scale=True, **o),
    "graph": lambda space, **o: layers.HyperbolicGraphConv(3, space, **o),
    "attention": lambda space, **o: layers.HyperbolicAttention(2, 2, space, **o),
}
PAIRS = [
    (model, curvature, head)
    for model, curvature in [(Poincare, -0.7), (Hyperboloid, -2.0), (Stereographic, 0.3)]
    for head in HEADS
    if (model, head) != (Stereographic, "attention")
]
POINTS = ("bias", "offsets", "prototypes", "beta", "moving_mean")


def applied(head, space, x):
    points = layers.ExpMap0(space, dtype="float64")(x)
    options = {"training": True} if isinstance(head, layers.ManifoldBatchNorm) else {}
    return head(
        (points, EDGES) if isinstance(head, layers.HyperbolicGraphConv) else points, **options
    )


@slow_to_compile
@pytest.mark.parametrize(("model", "curvature", "name"), share(PAIRS, [PAIRS[5], PAIRS[13]]))
def test_a_layer_and_its_slope_are_those_at_a_fixed_curvature(model, curvature, name):
    rng = np.random.default_rng(0)
    x = rng.uniform(-0.5, 0.5, (2, 3, 4))
    space = LearnedCurvature(model(curvature), dtype="float64")
    head, (weight,) = HEADS[name](space, dtype="float64"), space.weights
    applied(head, space, x)
    own = [w for w in head.weights if w is not weight]
    values = [rng.uniform(0.1, 0.4, w.shape) for w in own]
    for w, value in zip(own, values, strict=True):
        w.assign(value)
        assert riemkit.get_manifold(w) == Euclidean()

    def at_fixed(stored):
        fixed = model(stored if model is Stereographic else -np.exp(stored))
        twin = HEADS[name](fixed, dtype="float64")
        applied(twin, fixed, x)
        lift = layers.ExpMap0(fixed, dtype="float64")
        twin.set_weights(
            [
                array(lift(value[None]))[0] if w.name in POINTS else value
                for w, value in zip(own, values, strict=True)
            ]
        )
        return array(applied(twin, fixed, x)), twin

    def at_learned(stored):
        with keras.StatelessScope([(weight, stored)]):
            return applied(head, space, tensor(x))

    stored = weight.numpy()
    (slope,) = gradient(lambda w: ops.sin(at_learned(w)), stored)
    ahead, behind = (np.sum(np.sin(at_fixed(float(stored) + t)[0])) for t in (1e-5, -1e-5))
    assert_close(slope, (ahead - behind) / 2e-5, 1e-6, 1e-6)
    expected, twin = at_fixed(float(stored))
    assert_close(applied(head, space, x), expected, 1e-9)
    if name == "norm":
        points = layers.ExpMap0(space, dtype="float64")(x)
        assert_close(head(points), twin(points), 1e-9)


@pytest.mark.parametrize("model", [Poincare, Hyperboloid])
@pytest.mark.parametrize("stored", [-1e30, -3.0, 1e30])
@beyond_jax_share
def test_the_sign_is_kept_and_a_manifold_that_was_kept_follows(model, stored):
    space = LearnedCurvature(model(-2.0))
    kept, x = space.manifold, np.array([[0.5, 1.0], [1e6, 0.0], [0.0, 0.0]], "float32")
    assert isinstance(kept, model)
    assert_close(space.curvature, -2.0, rtol=1e-6)
    space.set_weights([np.array(stored)])
    curvature = -np.exp(np.clip(stored, np.log(1e-12), np.log(1e12)))
    assert_close(kept.curvature, curvature, rtol=1e-5)
    points, fixed = layers.ExpMap0(space)(x), model(float(array(space.curvature)))
    assert_close(kept.dist(points[0], points), fixed.dist(points[0], points), 1e-9, 1e-4)


def test_a_stereographic_curvature_crosses_zero():
    space = LearnedCurvature(Stereographic(-0.5))
    space.set_weights([np.array(1.0)])
    assert_close(space.manifold.dist([0.0], [1.0]), np.pi / 2, 1e-6)


def curvatures(model):
    return [weight for weight in model.trainable_weights if "curvature" in weight.name]


def from_file(model, path):
    model.save(path)
    return keras.saving.load_model(path)


COPIES = {
    "file": lambda model, folder: from_file(model, folder / "model.keras"),
    "clone": lambda model, _: keras.models.clone_model(model),
    "config": lambda model, _: type(model).from_config(model.get_config()),
    "json": lambda model, _: keras.models.model_from_json(model.to_json()),
    "pickle": lambda model, _: pickle.loads(pickle.dumps(model)),
    "deepcopy": lambda model, _: copy.deepcopy(model),
}


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_shares_what_the_original_does_and_no_more(how, tmp_path):
    first, second = (LearnedCurvature(Poincare(), name="same") for _ in range(2))
    inner = keras.Sequential([keras.Input((2,)), layers.ExpMap0(first)])
    middle = [layers.LogMap0(first.manifold), layers.ExpMap0(second), layers.LogMap0(second)]
    model = keras.Sequential([keras.Input((2,)), inner, *middle])
    twins = [COPIES[how](model, tmp_path) for _ in range(2)]
    for twin in twins:
        inner, *rest = twin.layers
        a, b, c, d = (layer.learned_curvature for layer in [*inner.layers, *rest])
        assert (a is b, b is c, c is d) == (True, False, True)
    assert len({id(w) for each in [model, *twins] for w in curvatures(each)}) == 6


@slow_to_compile
@pytest.mark.parametrize(
    ("start", "policy"),
    share(
        [(Poincare(-0.5), "mixed_bfloat16"), (Hyperboloid(), "float32")], [(Poincare(), "float32")]
    ),
    ids=repr,
)
def test_fit_trains_it_and_a_file_keeps_it(start, policy, tmp_path):
    rng = np.random.default_rng(0)
    x = [rng.standard_normal((4, 3, 3, 2)).astype("float32"), np.stack([EDGES] * 4)]
    keras.config.set_dtype_policy(policy)
    try:
        keras.utils.set_random_seed(0)
        model = networks.learned(start)
    finally:
        keras.config.set_dtype_policy("float32")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(RiemannianAdam(0.03), loss, jit_compile=BACKEND != "torch")
    batches = ((tuple(x), np.arange(12).reshape(4, 3) % 3) for _ in range(12))
    losses = model.fit(batches, epochs=12, steps_per_epoch=1, shuffle=False, verbose=0).history[
        "loss"
    ]
    assert losses[-1] < losses[0]
    loaded = from_file(model, tmp_path / "model.keras")
    ((ours,), (theirs,)) = curvatures(model), curvatures(loaded)
    assert abs(ours.numpy() - np.log(-start.curvature)) > 0.01
    assert int(loaded.optimizer.iterations) == 12
    assert_same(theirs.numpy(), ours.numpy())
    for theirs, ours in zip(loaded.get_weights(), model.get_weights(), strict=True):
        assert_same(theirs, ours)


@beyond_share
def test_initializers_give_the_points_that_they_do_at_a_fixed_curvature():
    start, x = Hyperboloid(-2.0), np.ones((1, 3), "float32")
    fixed, learned = (
        layers.ManifoldPrototypes(2, space, prototypes_initializer="ones")
        for space in (start, LearnedCurvature(start))
    )
    assert_close(learned(x / 2), fixed(x / 2), 1e-6)
    assert tuple(learned.prototypes.shape) == (2, 2)


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: LearnedCurvature(Sphere()), TypeError, "must be a Poincare"),
        (lambda: LearnedCurvature(Poincare(tensor(-1.0))), TypeError, "a number as its"),
        (lambda: LearnedCurvature(Poincare(-1e-20)), ValueError, "from -1e"),
        (
            lambda: layers.ManifoldEmbedding(3, 2, LearnedCurvature(Poincare())),
            TypeError,
            "ExpMap0",
        ),
        (
            lambda: LearnedCurvature(Poincare()).manifold.dist(keras.Input((2,)), [0.0, 0.0]),
            TypeError,
            "in a layer",
        ),
    ],
)
def test_a_wrong_use_names_its_cause(make, error, cause):
    with pytest.raises(error, match=cause):
        make()
