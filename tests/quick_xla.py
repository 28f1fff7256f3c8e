"""Settings that shorten compiling, which rules the suite, at the cost of the compiled code's speed.

They leave XLA's own rewriting and fusion on. `XLA_FLAGS= make test` runs without them.
"""

import importlib.metadata
import importlib.util
import os
from pathlib import Path

_SHARED = (
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    " --xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"
)
# XLA aborts on a flag that it does not know, and TensorFlow's does not know this one.
_JAX_0_10 = " --xla_cpu_use_fusion_emitters=false"
# XLA does not support unoptimised code on a GPU. There the time goes to trying out kernels.
_GPU = "--xla_gpu_autotune_level=0"
_CACHE = Path(__file__).parent.parent / ".pytest_cache" / "xla"

_on_jax = os.environ.get("KERAS_BACKEND") == "jax"
_is_0_10 = _on_jax and importlib.metadata.version("jax").startswith("0.10.")
_has_plugin = _on_jax and importlib.util.find_spec("jax_plugins") is not None
FLAGS = os.environ.get("XLA_FLAGS", _GPU if _has_plugin else _SHARED + _JAX_0_10 * _is_0_10)


def start():
    """Have this process's compiler read the flags, and leave child processes without them."""
    given, os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS"), FLAGS
    from tests.support import compiled, tensor

    if _on_jax and given is None:
        _share_compiled_code()
    compiled(lambda x: x + 1)(tensor(1.0, "float32"))
    if given is None:
        del os.environ["XLA_FLAGS"]


def _share_compiled_code():
    """JAX compiles each eager operation, and loading one from the disk is ten times as quick."""
    import jax

    jax.config.update("jax_compilation_cache_dir", str(_CACHE))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_traceback_in_locations_limit", 0)
