"""Classify Fashion-MNIST through two features, with a hyperbolic head, and draw the disc."""

import keras
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Circle
from study import picture, sources
from study.command import Study, run
from study.comparison import Contender, Result
from study.data import Data

from riemkit.layers import ExpMap0, HyperbolicMLR
from riemkit.manifolds import Poincare

CLASSES = len(sources.GARMENTS)


def through_two_features(*head: keras.layers.Layer) -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            keras.layers.Flatten(),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(64, activation="relu"),
            keras.layers.Dense(2),
            # It keeps the features from running out to the rim, where gradients vanish.
            keras.layers.BatchNormalization(momentum=0.9, center=False, scale=False),
            *head,
        ]
    )


def hyperbolic_network() -> keras.Model:
    disc = Poincare()
    return through_two_features(ExpMap0(disc), HyperbolicMLR(CLASSES, disc))


def flat_network() -> keras.Model:
    return through_two_features(keras.layers.Dense(CLASSES))


def show(axes: Axes, result: Result, data: Data) -> None:
    """The test images, over the region that the head gives to each class."""
    points, head = picture.features(result.model, data.test.x), result.model.layers[-1]
    is_disc = isinstance(head, HyperbolicMLR)
    reach = 1.0 if is_disc else 1.05 * float(np.quantile(np.abs(points), 0.999))
    grid = np.stack(np.meshgrid(*[np.linspace(-reach, reach, 600, dtype=np.float32)] * 2), axis=-1)
    if is_disc:  # The corners of the grid are outside the disc, and are not drawn.
        grid = head.manifold.projx(grid)
    winners = keras.ops.convert_to_numpy(head(grid)).argmax(axis=-1)
    extent = (-reach, reach, -reach, reach)
    regions = axes.imshow(picture.COLOURS(winners, alpha=0.2), origin="lower", extent=extent)
    picture.scatter(axes, points, data, size=3)
    axes.set(xlim=(-1.01 * reach, 1.01 * reach), ylim=(-1.01 * reach, 1.01 * reach))
    if is_disc:
        regions.set_clip_path(axes.add_patch(Circle((0, 0), 1, fill=False)))
        axes.set_axis_off()


RATES = (0.001, 0.003, 0.01, 0.03, 0.1)
STUDY = Study(
    name="fashion",
    title="Fashion-MNIST: ten kinds of garment, through a feature space of two dimensions",
    load=sources.fashion,
    contenders=[
        Contender("Hyperbolic head", hyperbolic_network, RATES),
        Contender("Euclidean head", flat_network, RATES),
    ],
    show=show,
    epochs=10,
    batch=250,
)

if __name__ == "__main__":
    run(STUDY)
