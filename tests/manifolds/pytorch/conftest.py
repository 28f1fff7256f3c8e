import keras
import pytest

from tests.support import BACKEND

collect_ignore_glob = [] if BACKEND == "torch" else ["*.py"]


@pytest.fixture(autouse=True)
def _without_x64():
    """Users of plain PyTorch do not turn Keras's float64 mode on."""
    mode = keras.config.x64_mode()
    keras.config.set_x64_mode("off")
    yield
    keras.config.set_x64_mode(mode)
