"""Tell nine speakers apart by the covariance of an utterance, with an SPD network."""

import keras
import numpy as np
from matplotlib.axes import Axes
from study import picture, sources
from study.command import Study, run
from study.comparison import Contender, Result
from study.data import Data

from riemkit.layers import BiMap, Covariance, LogEig, ReEig, SPDBatchNorm

SPEAKERS = 9


def on_covariances(*layers: keras.layers.Layer) -> keras.Model:
    # Beside a constant channel, the second moments hold both the covariance and the mean.
    moments = Covariance(shrinkage=0.05, center=False)
    front = [keras.Input((None, 13)), keras.layers.Masking(), moments]
    return keras.Sequential([*front, *layers, keras.layers.Dense(SPEAKERS)])


def spd_network() -> keras.Model:
    return on_covariances(
        BiMap(12), SPDBatchNorm(), ReEig(epsilon=0.1), LogEig(), keras.layers.Flatten()
    )


def flat_network() -> keras.Model:
    normalise = keras.layers.BatchNormalization(momentum=0.9, scale=False)
    return on_covariances(keras.layers.Flatten(), normalise)


def show(axes: Axes, result: Result, data: Data) -> None:
    features = picture.features(result.model, data.test.x)
    left, sizes, _ = np.linalg.svd(features - features.mean(axis=0), full_matrices=False)
    picture.scatter(axes, left[:, :2] * sizes[:2], data, size=18)
    axes.set(xlabel="first principal component of the last layer's input", ylabel="second")


RATES = (0.001, 0.003, 0.01, 0.03, 0.1)
STUDY = Study(
    name="vowels",
    title="Japanese Vowels: which of nine speakers, from 12 cepstral coefficients over time",
    load=sources.vowels,
    contenders=[
        Contender("SPD network", spd_network, RATES),
        Contender("Euclidean", flat_network, RATES),
    ],
    show=show,
    epochs=40,
    batch=36,
)

if __name__ == "__main__":
    run(STUDY)
