from tests.support import BACKEND

collect_ignore_glob = [] if BACKEND == "jax" else ["*.py"]
