"""Whatever release 0.1 stored opens whole, and training goes on as it would have then.

`write.py` wrote the files in `0.1` with that release, and its own tests left those in `0.1/layers`
and `0.1/optimizers`. They are a promise to users: never write them again.
"""

import functools
import io
import json
import pickle
import pkgutil
import shutil
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest

import riemkit
from riemkit.manifolds import Euclidean, Poincare, Sphere, Stiefel
from riemkit.variable._tags import other_constraint
from tests.optimizers import resumable
from tests.optimizers.table import slots_of
from tests.stored import recipes
from tests.support import BACKEND, array, assert_close, assert_same, only_on, run_python, variable

STORED = Path(__file__).parent / "0.1"
PLAIN = Euclidean()
MANIFOLDS_OF = {
    "functional": [Poincare(-0.5), Stiefel(), PLAIN, Sphere(), PLAIN],
    "subclassed": [recipes.FixedSum(1.0), PLAIN, PLAIN, recipes.FixedSum(0.5), *[PLAIN] * 3],
    "sequential": [Sphere(), Sphere(), PLAIN, Euclidean(2), PLAIN],
}

# Keras and riemkit warn when they drop a part of what was stored.
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def read(name, archive="objects"):
    with zipfile.ZipFile(STORED / f"{archive}.zip") as file:
        return file.read(name)


def unpickled(name, archive="objects"):
    return pickle.loads(read(f"{name}.pickle", archive))


def configured(name):
    return keras.saving.deserialize_keras_object(json.loads(read(f"{name}.json")))


def expected(name, archive="objects"):
    return list(np.load(io.BytesIO(read(f"{name}.npz", archive))).values())


def assert_all_close(actual, wanted, atol=0.0):
    for a, b in zip(actual, wanted, strict=True):
        assert_close(a, b, atol)


def manifolds_of(model):
    return [riemkit.get_manifold(weight) for weight in model.weights]


each_format = pytest.mark.parametrize("load", [unpickled, configured])


def test_every_public_name_is_found_where_its_pickles_look_for_it():
    """If this fails after a move, add the old module to `riemkit/_pickles.py`."""
    lines = [line.split() for line in (STORED / "names.txt").read_text().splitlines()]
    for public, pickled in lines:
        assert pkgutil.resolve_name(pickled) is pkgutil.resolve_name(public), pickled
    assert unpickled("public") == {public: pkgutil.resolve_name(public) for public, _ in lines}


def test_the_one_private_name_in_its_pickles_is_found():
    """The pickle of an optimizer calls it with the optimizer's class and config."""
    rebuilt = pkgutil.resolve_name("riemkit.optimizers._snapshot:rebuilt")
    assert rebuilt(riemkit.optimizers.RiemannianSGD, {"learning_rate": 0.5}).learning_rate == 0.5


@pytest.mark.slow
def test_a_pickle_loads_in_a_process_that_has_not_imported_riemkit(tmp_path):
    path = tmp_path / "ball.pickle"
    path.write_bytes(read("manifolds/Poincare.pickle"))
    result = run_python(
        "-c", "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')))", path
    )
    assert result.stdout.strip() == repr(Poincare(-2.0)), result.stderr


def test_the_recipes_hold_every_manifold_optimizer_and_layer_of_the_release():
    lines = (STORED / "names.txt").read_text().splitlines()
    classes = {line.split(":")[1] for line in lines if line.split(":")[1][0].isupper()}
    covered = {*recipes.MANIFOLDS, *recipes.OPTIMIZERS, *recipes.LAYERS, *recipes.VALUES}
    own_tests = {"Hyperparameter", "LossScaleOptimizer", "Result"}
    assert classes - covered - own_tests == {"Context", "Manifold", "RiemannianOptimizer"}


@pytest.mark.parametrize("name", recipes.MANIFOLDS)
def test_a_manifold(name):
    stored, (manifold, shape) = unpickled(f"manifolds/{name}"), recipes.MANIFOLDS[name]
    for each in (stored, configured(f"manifolds/{name}")):
        assert (each, hash(each), repr(each)) == (manifold, hash(manifold), repr(manifold))
    x, y = expected(f"manifolds/{name}")
    assert_close(stored.retr(x, stored.proju(x, recipes.numbers(2, *shape, seed=1) / 8)), y, 1e-5)


def test_a_bound_method_and_curvatures_in_an_array_or_a_tensor():
    x, y = np.zeros((2, 1), "float32"), np.full((2, 1), 0.5, "float32")
    roots = np.sqrt([1.0, 2.0])
    distances = 2 * np.arctanh(roots / 2) / roots
    assert_close(unpickled("values/method")(x, y), distances[1], 1e-6)
    for ball in (unpickled("values/curvatures"), unpickled("curvature", BACKEND)):
        assert_close(ball.dist(x, y), distances, 1e-6)


@each_format
def test_a_constraint_and_an_initializer(load):
    constraint, initializer = load("values/OnManifold"), load("values/ManifoldInitializer")
    layer = keras.layers.Dense(2, kernel_constraint=constraint, kernel_initializer=initializer)
    layer.build((None, 3))
    assert riemkit.get_manifold(layer.kernel) == Stiefel("canonical", "qr")
    assert_same(layer.kernel, recipes.VALUES["ManifoldInitializer"]((3, 2)))
    riemkit.optimizers.RiemannianSGD().build(layer.weights)
    assert_close(layer.kernel.numpy().T @ layer.kernel.numpy(), np.eye(2), 1e-6)


@pytest.mark.parametrize("name", ["TangentSlot", "ScalarSlot", "Check", "SparseRows"])
def test_a_small_value(name):
    stored, value = unpickled(f"values/{name}"), recipes.VALUES[name]
    assert (type(stored), stored) == (type(value), value)


def test_a_hyperparameter():
    attributes = {"decay": unpickled("values/Hyperparameter")}
    optimizer = type("Own", (riemkit.optimizers.RiemannianOptimizer,), attributes)(0.1)
    optimizer.decay = 0.5
    with pytest.raises(ValueError, match="decay"):
        optimizer.decay = 1.0


def test_sparse_rows_of_tensors():
    rows = unpickled("SparseRows", BACKEND)
    assert type(rows) is riemkit.SparseRows
    assert_all_close(rows, [[1, 4], np.ones((2, 3))])


@pytest.mark.parametrize("name", ["single", "batched", "dict"])
def test_a_result(name):
    result = unpickled(f"results/{name}", BACKEND)
    assert type(result) is riemkit.solvers.Result
    assert isinstance(result.x, dict) == (name == "dict")
    assert_all_close(recipes.arrays_of(result), expected(f"results/{name}", BACKEND))
    assert result.message == json.loads(read(f"results/{name}.json", BACKEND))
    assert repr(result).startswith("Result(iteration ")


@pytest.mark.parametrize(
    ("name", "manifold", "value"),
    [
        ("projected", Sphere(), [0.6, 0.8]),
        ("unprojected", Sphere(), [3, 4]),
        ("integer", Sphere(), [3, 4]),
        ("constrained", Euclidean(1), [3, 4]),
    ],
)
def test_a_tagged_variable(name, manifold, value):
    stored = unpickled(f"variables/{name}", BACKEND)
    assert riemkit.get_manifold(stored) == manifold
    if stored.trainable:
        riemkit.optimizers.RiemannianSGD().build([stored])
    assert_close(stored.numpy(), value, 1e-7)
    assert (other_constraint(stored) is not None) == (name == "constrained")
    again = unpickled(f"variables/{name}", BACKEND)
    riemkit.assign_to_manifold(again, Euclidean())
    assert riemkit.get_manifold(again) == Euclidean()


@only_on("tensorflow")
def test_a_raw_variable_whose_pickle_has_only_its_value():
    assert_close(unpickled("variables/raw", BACKEND).numpy(), [0.6, 0.8], 1e-7)


def test_the_table_of_an_embedding_still_leaves_rows_without_a_gradient_alone():
    table = unpickled("variables/table", BACKEND)
    optimizer = riemkit.optimizers.RiemannianSGD(0.1, momentum=0.5)
    optimizer.apply([np.ones((3, 2))], [table])
    before = table.numpy().copy()
    optimizer.apply([np.eye(3, 2)], [table])
    assert riemkit.get_manifold(table) == Sphere()
    assert (table.numpy() != before).any(axis=1).tolist() == [True, True, False]


@each_format
@pytest.mark.parametrize("name", recipes.OPTIMIZERS)
def test_an_optimizer_that_was_not_built(name, load):
    stored, new = load(f"optimizers/{name}-unbuilt"), recipes.OPTIMIZERS[name]()
    assert type(stored) is type(new)
    assert stored.get_config() == new.get_config() | {"name": stored.name}


@pytest.mark.parametrize("name", recipes.OPTIMIZERS)
def test_a_built_optimizer_tags_its_variables_and_takes_the_next_step(name):
    values = expected(f"optimizers/{name}")
    variables = recipes.variables(tagged=False)
    configured(f"optimizers/{name}-built").build(variables)
    assert list(map(riemkit.get_manifold, variables)) == [Sphere(), PLAIN]

    variables = recipes.variables(tagged=False)
    for each, start in zip(variables, values, strict=False):
        each.assign(start)
    optimizer = unpickled(f"optimizers/{name}-built")
    assert_all_close(recipes.step(optimizer, variables, seed=2), values[2:], 1e-6)


@each_format
def test_a_loss_scaler(load):
    scaler = load("optimizers/LossScaleOptimizer")
    assert type(scaler) is riemkit.optimizers.LossScaleOptimizer
    assert (scaler.initial_scale, scaler.inner_optimizer.momentum) == (8, 0.8)


def test_an_optimizer_alone_that_took_one_step_of_a_half_with_the_gradient_3_4():
    optimizer = pickle.loads((STORED / "optimizers" / "momentum-sgd.pickle").read_bytes())
    w = variable([0.0, 0.0], dtype="float32")
    optimizer.apply([np.zeros(2)], [w])
    assert_close(w.value, -0.5 * np.array([3, 4]) * optimizer.momentum)
    assert (int(optimizer.iterations), optimizer.momentum) == (2, 0.25)


@pytest.mark.parametrize("name", recipes.LAYERS)
def test_a_layer(name):
    stored, twin = unpickled(f"layers/{name}"), configured(f"layers/{name}")
    make, x = recipes.LAYERS[name]
    assert type(stored) is type(twin) is type(make())
    assert twin.get_config() == stored.get_config()
    assert manifolds_of(twin) == manifolds_of(stored)
    assert_all_close([stored(x)], expected(f"layers/{name}"), 1e-5)


def with_stored_weights():
    model = recipes.functional()
    model.optimizer.build(model.trainable_variables)
    model.load_weights(STORED / "functional.weights.h5")
    return model


def saved(name):
    return functools.partial(keras.saving.load_model, STORED / f"{name}.keras")


@pytest.mark.slow
@pytest.mark.parametrize("name", recipes.MODELS)
def test_a_model_trains_on(name):
    model = saved(name)()
    assert manifolds_of(model) == MANIFOLDS_OF[name]
    assert_all_close(recipes.fit(model), expected(f"models/{name}"), 1e-5)


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("functional", with_stored_weights),
        ("subclassed", lambda: unpickled("models/subclassed")),
        ("sequential", lambda: unpickled("models/sequential")),
    ],
)
def test_stored_weights_and_pickled_models_have_the_state_of_the_keras_file(name, load):
    model, reference = load(), saved(name)()
    assert manifolds_of(model) == MANIFOLDS_OF[name]
    states = (map(array, m.variables + m.optimizer.variables) for m in (model, reference))
    assert_all_close(*states)


def test_a_model_that_is_saved_again_no_longer_needs_its_optimizer_for_its_tags(tmp_path):
    model = saved("subclassed")()
    assert "manifolds" not in model.optimizer.inner_optimizer.get_config()
    model.save(tmp_path / "again.keras")
    again = keras.saving.load_model(tmp_path / "again.keras", compile=False)
    assert manifolds_of(again) == MANIFOLDS_OF["subclassed"]


def test_the_config_of_a_compiled_model_keeps_its_tags():
    assert manifolds_of(configured("models/sequential")) == MANIFOLDS_OF["sequential"]


@only_on("tensorflow")
def test_a_checkpoint_of_raw_variables():
    run = recipes.checkpoint()
    status = run.read(str(STORED / "checkpoint"))
    values = recipes.step(run.optimizer, [run.point, run.plain], seed=2)
    status.assert_consumed()
    assert_all_close(values, expected("checkpoint"), 1e-6)


def test_a_model_with_every_kind_of_weight_trains_on():
    model = saved("optimizers/adam-0.1")()
    assert manifolds_of(model) == [manifold or PLAIN for manifold in resumable.MANIFOLDS]
    assert int(model.optimizer.iterations) == 2
    wanted = np.load(STORED / "optimizers" / "adam-0.1-next-epoch.npz").values()
    assert_all_close(resumable.fit(model).get_weights(), wanted, 1e-5)


@pytest.mark.slow
def test_the_models_of_all_seven_optimizers_train_on(tmp_path):
    """The new process has XLA's default flags, so this also checks the code that users get."""
    stored = sorted(STORED.glob("optimizers/with-options/*.keras"))
    assert len(stored) == 7
    copies = [shutil.copy(path, tmp_path) for path in stored]
    for actual, path in zip(resumable.in_new_process(copies), stored, strict=True):
        assert_all_close(actual, np.load(f"{path}.npz").values(), 1e-5)


@pytest.mark.slow
def test_a_model_that_took_one_step_of_adam_on_a_product_of_every_geometry():
    model = saved("optimizers/geometries")()
    wanted = np.load(STORED / "optimizers" / "geometries.npz")
    table = model.layers[0].embeddings
    assert riemkit.get_manifold(table) == eval(str(wanted["manifold"]), vars(riemkit.manifolds))
    assert riemkit.get_manifold(table).check_point_on_manifold(table)
    assert_all_close([table.value, *slots_of(model.optimizer)], [wanted[name] for name in "xmv"])
