"""Keep TensorFlow's `fit` from idling after its last step.

Keras prefetches batches under tf.data's tuner, a thread that sleeps for ever longer, up to a
minute. On a busy machine it can miss the end of its data, and `fit` then waits until it wakes.
"""

import keras


def start():
    if keras.backend.backend() != "tensorflow":
        return
    import tensorflow as tf

    prefetch, untuned = tf.data.Dataset.prefetch, tf.data.Options()
    untuned.autotune.enabled = False
    tf.data.Dataset.prefetch = lambda *args, **kwargs: prefetch(*args, **kwargs).with_options(
        untuned
    )
