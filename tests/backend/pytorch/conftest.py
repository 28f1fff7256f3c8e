import keras
import pytest

from tests.support import BACKEND, on_keras_device  # noqa: F401

collect_ignore_glob = [] if BACKEND == "torch" else ["test_*.py"]


@pytest.fixture(autouse=True)
def _as_users_have_it():
    keras.config.set_x64_mode("off")
    yield
    mode = keras.config.x64_mode()
    keras.config.set_x64_mode("explicit_x64")
    assert mode == "off"
