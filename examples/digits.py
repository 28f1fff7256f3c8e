"""Read digits one pixel at a time, in a shuffled order, with an orthogonal RNN."""

import keras
import numpy as np
from matplotlib.axes import Axes
from study import sources
from study.command import Study, run
from study.comparison import Contender, Result
from study.data import Data

from riemkit.layers import OrthogonalRNNCell

UNITS = 64


def reader(recurrence: keras.layers.RNN) -> keras.Model:
    return keras.Sequential([keras.Input((64, 1)), recurrence, keras.layers.Dense(10)])


def orthogonal_network() -> keras.Model:
    return reader(keras.layers.RNN(OrthogonalRNNCell(UNITS)))


def simple_network() -> keras.Model:
    return reader(keras.layers.SimpleRNN(UNITS))


def show(axes: Axes, result: Result, data: Data) -> None:
    """The moduli of the recurrent kernel's eigenvalues decide what the state keeps."""
    kernel = result.model.layers[0].cell.recurrent_kernel.numpy()
    values, circle = np.linalg.eigvals(kernel), np.exp(1j * np.linspace(0, 2 * np.pi, 200))
    axes.plot(circle.real, circle.imag, color="lightgray", zorder=0)
    axes.scatter(values.real, values.imag, s=18)
    reach = max(1.3, 1.05 * float(np.abs(values).max()))
    axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")
    axes.set(xlabel="eigenvalues of the recurrent kernel: real part", ylabel="imaginary part")


RATES = (0.0003, 0.001, 0.003, 0.01, 0.03)
STUDY = Study(
    name="digits",
    title="Handwritten digits: 64 pixels, one at a time, in a fixed random order",
    load=sources.digits,
    contenders=[
        Contender("Orthogonal RNN", orthogonal_network, RATES),
        Contender("SimpleRNN", simple_network, RATES),
    ],
    show=show,
    epochs=60,
    batch=32,
)

if __name__ == "__main__":
    run(STUDY)
