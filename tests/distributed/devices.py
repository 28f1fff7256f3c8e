"""The CPU as several devices. The first is the default, so other tests do not notice."""

import os

import keras

COUNT = {"tensorflow": 2, "jax": 4}


def split_cpu():
    """Call this before the backend has run anything."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        [cpu] = tf.config.list_physical_devices("CPU")
        parts = [tf.config.LogicalDeviceConfiguration()] * COUNT["tensorflow"]
        tf.config.set_logical_device_configuration(cpu, parts)
    elif keras.backend.backend() == "jax":
        import jax

        # With no more threads than devices, a factorisation waits for a free one for ever.
        os.environ.setdefault("PJRT_NPROC", str(2 * COUNT["jax"]))
        jax.config.update("jax_num_cpu_devices", COUNT["jax"])
