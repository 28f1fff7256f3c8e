"""XLA flags that trade the speed of compiled code for a shorter compile, which rules the suite.

They leave XLA's own rewriting and fusion on. `XLA_FLAGS= make test` runs without them.
"""

import importlib.metadata
import os

_SHARED = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
# XLA aborts on a flag that it does not know, and TensorFlow's does not know this one.
_JAX_0_10 = " --xla_cpu_use_fusion_emitters=false"

_on_jax = os.environ.get("KERAS_BACKEND") == "jax"
_is_0_10 = _on_jax and importlib.metadata.version("jax").startswith("0.10.")
FLAGS = os.environ.get("XLA_FLAGS", _SHARED + _JAX_0_10 * _is_0_10)


def start():
    """Have this process's compiler read the flags, and leave child processes without them."""
    given, os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS"), FLAGS
    from tests.support import compiled, tensor

    compiled(lambda x: x + 1)(tensor(1.0, "float32"))
    if given is None:
        del os.environ["XLA_FLAGS"]
