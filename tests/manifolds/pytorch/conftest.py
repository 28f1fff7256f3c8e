from tests.support import BACKEND, on_keras_device, without_x64  # noqa: F401

collect_ignore_glob = [] if BACKEND == "torch" else ["*.py"]
