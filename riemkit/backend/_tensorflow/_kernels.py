"""Functions for which LiteRT or XLA has no kernel, written in operations that they do have."""

import tensorflow as tf

from riemkit.backend._types import Tensor

XLA_HAS_DET = tuple(map(int, tf.__version__.split(".")[:2])) >= (2, 22)


def asinh(x: Tensor) -> Tensor:
    """asinh of float32 numbers. LiteRT has no `log1p`, and its `log` loses digits near 1."""
    size = tf.abs(x)
    is_small, is_large = size < 0.5, size > 4096  # From there on, 1 + x² rounds to x².
    bounded = tf.where(is_large, 0.0, x)
    root = tf.sqrt(1 + bounded * bounded)
    # The series of 2 atanh(t), for t = tanh(asinh(x) / 2).
    t = bounded / (1 + root)
    t2, series = t * t, 2 / 11
    for k in (9, 7, 5, 3, 1):
        series = 2 / k + t2 * series
    logarithm = tf.math.log(size + tf.where(is_large, size, root))
    return tf.where(is_small, t * series, tf.sign(x) * logarithm)


def sinh(x: Tensor) -> Tensor:
    """tanh(x) cosh(x), which does not cancel near 0 as a difference of exponentials does."""
    grown, shrunk = tf.exp(x), tf.exp(-x)
    return tf.where(tf.abs(x) < 1, tf.tanh(x) * (grown + shrunk), grown - shrunk) / 2


def orthogonal_det(q: Tensor) -> Tensor:
    """The determinant, 1 or −1, of nearly orthogonal matrices.

    A Householder reflection takes a column to ± its axis, and leaves the rest of the matrix
    orthogonal. The determinant is the product of those signs.
    """

    def reflect(k: Tensor, q: Tensor, det: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        row, column = tf.gather(q, k, axis=-2), tf.gather(q, k, axis=-1)
        pivot = tf.gather(row, k, axis=-1)
        sign = 1 - 2 * tf.cast(pivot < 0, q.dtype)
        update = column[..., :, None] * (row / (pivot + sign)[..., None])[..., None, :]
        return k + 1, q - update, det * sign

    start = (tf.constant(0), q, tf.ones_like(q[..., 0, 0]))
    return tf.while_loop(lambda k, *_: k < q.shape[-1], reflect, start)[2]
