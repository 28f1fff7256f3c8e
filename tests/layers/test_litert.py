"""Hyperbolic models run in LiteRT, on its built-in operations alone."""

import keras
import numpy as np
import pytest

from riemkit import layers
from riemkit.manifolds import Hyperboloid, Poincare
from tests.support import only_on

pytestmark = [only_on("tensorflow"), pytest.mark.slow]


def hyperbolic_model(space):
    """Every hyperbolic layer, from ids and from features."""
    width = 4 + space.time_coordinates
    ids, features = keras.Input((2,), dtype="int32"), keras.Input((4,))
    rows = layers.ManifoldEmbedding(9, width, space)(ids)
    points = layers.ExpMap0(space)(features)
    hidden = layers.HyperbolicDense(4, manifold=space, activation="relu")(points)
    outputs = [
        rows,
        points,
        hidden,
        layers.LogMap0(space)(points),
        layers.HyperbolicMLR(3, manifold=space)(points),
        layers.ManifoldPrototypes(3, manifold=space, name="prototypes")(points),
        space.dist(rows[:, 0], rows[:, 1]),
        space.dist(rows[:, 0], points),
    ]
    return keras.Model(
        {"ids": ids, "features": features}, {f"y{i}": y for i, y in enumerate(outputs)}
    )


@pytest.mark.parametrize("space", [Poincare(-0.7), Hyperboloid(-0.7)], ids=repr)
def test_an_exported_model_gives_the_same_outputs(tmp_path, space):
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    model, path = hyperbolic_model(space), tmp_path / "model.tflite"
    rng = np.random.default_rng(0)
    lengths = np.array([0, 1e-20, 1e-6, 1e-3, 0.03, 0.3, 1, 2])[:, None]
    inputs = {
        "ids": np.array([[i, i * i % 9] for i in range(8)], np.int32),
        "features": (lengths * rng.standard_normal((8, 4))).astype(np.float32),
    }
    # Close pairs take a route of their own in a table of distances.
    near = layers.ExpMap0(space)(inputs["features"][-3:] * 1.0001)
    model.get_layer("prototypes").set_weights([near])
    builtins = {"supported_ops": [tf.lite.OpsSet.TFLITE_BUILTINS]}
    model.export(path, format="litert", verbose=False, target_spec=builtins)

    run = tf.lite.Interpreter(str(path)).get_signature_runner()
    names = {details["dtype"]: name for name, details in run.get_input_details().items()}
    found = run(**{names[x.dtype.type]: x for x in inputs.values()})
    for name, expected in model(inputs).items():
        exported, expected = (np.reshape(y, (8, -1)) for y in (found[name], expected))
        size = np.abs(expected).max(axis=1, keepdims=True)
        assert (np.abs(exported - expected) <= 2e-5 * size).all(), name
