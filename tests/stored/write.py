"""Store everything in `recipes.py`, with the values that it must give when it is opened.

    python -m tests.stored.write tests/stored/0.1

Run it once for a release, with that release installed, on each backend. TensorFlow writes the files
that every backend can open, and each backend writes the pickles that hold its own tensors. The
files are a promise to users: never write them again.
"""

import inspect
import json
import pickle
import sys
import zipfile
from pathlib import Path

import keras
import numpy as np
from keras import ops

import riemkit
from riemkit.manifolds import Euclidean, Poincare, Sphere
from tests.stored import recipes

BACKEND = keras.backend.backend()


class Archive:
    """A zip file of bare pickles, JSON configs and expected values, each under its own name."""

    def __init__(self, path):
        self.file = zipfile.ZipFile(path, "x", zipfile.ZIP_DEFLATED)

    def pickle(self, name, value):
        self.file.writestr(f"{name}.pickle", pickle.dumps(value))

    def json(self, name, value):
        self.file.writestr(f"{name}.json", json.dumps(keras.saving.serialize_keras_object(value)))

    def both(self, name, value):
        self.pickle(name, value)
        self.json(name, value)

    def expect(self, name, *arrays):
        with self.file.open(f"{name}.npz", "w") as file:
            np.savez(file, *map(ops.convert_to_numpy, arrays))


def write_public_names(folder, archive):
    modules = [riemkit, *filter(inspect.ismodule, map(vars(riemkit).get, riemkit.__all__))]
    public = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    public = {name: value for name, value in public.items() if not inspect.ismodule(value)}
    archive.pickle("public", public)
    lines = (f"{name} {value.__module__}:{value.__qualname__}\n" for name, value in public.items())
    (folder / "names.txt").write_text("".join(lines))


def write_values(archive):
    for name, (manifold, shape) in recipes.MANIFOLDS.items():
        x = manifold.random((2, *shape), seed=0)
        y = manifold.retr(x, manifold.proju(x, recipes.numbers(2, *shape, seed=1) / 8))
        archive.both(f"manifolds/{name}", manifold)  # After use, with whatever it has cached.
        archive.expect(f"manifolds/{name}", x, y)
    for name, value in recipes.VALUES.items():
        (archive.both if hasattr(value, "get_config") else archive.pickle)(f"values/{name}", value)
    archive.pickle("values/method", Poincare(-2.0).dist)
    archive.pickle("values/curvatures", Poincare(np.array([-1.0, -2.0], "float32")))
    archive.pickle("values/Hyperparameter", riemkit.optimizers.Hyperparameter("[0, 1)"))


def write_optimizers(archive):
    for name, make in recipes.OPTIMIZERS.items():
        optimizer, variables = make(), recipes.variables()
        archive.both(f"optimizers/{name}-unbuilt", optimizer)
        start = recipes.step(optimizer, variables, seed=1)
        archive.both(f"optimizers/{name}-built", optimizer)
        archive.expect(f"optimizers/{name}", *start, *recipes.step(optimizer, variables, seed=2))
    inner = recipes.OPTIMIZERS["RiemannianSGD"]()
    archive.both("optimizers/LossScaleOptimizer", riemkit.optimizers.LossScaleOptimizer(inner, 8.0))


def write_layers(archive):
    for name, (make, x) in recipes.LAYERS.items():
        layer = make()
        layer(x, **({"training": True} if "BatchNorm" in name else {}))
        archive.both(f"layers/{name}", layer)
        archive.expect(f"layers/{name}", layer(x))


def write_models(folder, archive):
    for name, make in recipes.MODELS.items():
        model = make()
        recipes.fit(model)
        model.save(folder / f"{name}.keras")
        if name == "functional":
            model.save_weights(folder / f"{name}.weights.h5")
        if name == "sequential":
            archive.both(f"models/{name}", model)
        if name == "subclassed":
            archive.pickle(f"models/{name}", model)
        archive.expect(f"models/{name}", *recipes.fit(model))


def write_checkpoint(folder, archive):
    run = recipes.checkpoint()
    recipes.step(run.optimizer, [run.point, run.plain], seed=1)
    run.write(str(folder / "checkpoint"))
    archive.expect("checkpoint", *recipes.step(run.optimizer, [run.point, run.plain], seed=2))


def write_tensors(archive):
    for name, result in recipes.results().items():
        archive.pickle(f"results/{name}", result)
        archive.expect(f"results/{name}", *recipes.arrays_of(result))
        archive.json(f"results/{name}", result.message)
    archive.pickle("SparseRows", riemkit.SparseRows(ops.array([1, 4]), ops.ones((2, 3))))
    archive.pickle("curvature", Poincare(ops.array([-1.0, -2.0])))

    names = ["projected", "unprojected", "integer", "constrained"]
    tagged = {name: keras.Variable([3.0, 4.0], name=name) for name in names}
    tagged["integer"] = keras.Variable([3, 4], dtype="int32", trainable=False)
    tagged["constrained"].constraint = keras.constraints.NonNeg()
    if BACKEND == "tensorflow":
        import tensorflow as tf

        tagged["raw"] = tf.Variable([3.0, 4.0])
    for name, variable in tagged.items():
        manifold = Euclidean(1) if name == "constrained" else Sphere()
        riemkit.assign_to_manifold(variable, manifold, project=name != "unprojected")
        archive.pickle(f"variables/{name}", variable)
    table = riemkit.layers.ManifoldEmbedding(3, 2, Sphere(), weights=recipes.numbers(3, 2))
    archive.pickle("variables/table", table.embeddings)


def main(folder):
    keras.utils.set_random_seed(0)
    archive = Archive(folder / f"{BACKEND}.zip")
    with archive.file:
        write_tensors(archive)
    if BACKEND == "tensorflow":
        archive = Archive(folder / "objects.zip")
        with archive.file:
            write_public_names(folder, archive)
            write_values(archive)
            write_optimizers(archive)
            write_layers(archive)
            write_models(folder, archive)
            write_checkpoint(folder, archive)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
