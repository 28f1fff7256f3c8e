import gc
import math
import os

import hypothesis
import keras
import pytest

from tests import quick_data, quick_xla
from tests.distributed import devices

keras.config.set_x64_mode("explicit_x64")
devices.split_cpu()
quick_xla.start()
quick_data.start()

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", 8)),
    suppress_health_check=list(hypothesis.HealthCheck),
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    # Tracing makes millions of small objects, and each collection would walk the backend's too.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(0)


@pytest.fixture(autouse=True)
def _independent_solves(monkeypatch):
    """Whether `minimize` compiles its whole loop must not depend on the tests that ran before."""
    monkeypatch.setattr("riemkit.solvers.running._run._EARLIER_WORK", math.inf)


@pytest.fixture
def whole_loop(monkeypatch, _independent_solves):
    """Have `minimize` run its loop on tensors from the start: compiled, but on PyTorch."""
    monkeypatch.setattr("riemkit.solvers.running._run.Run._pays_to_compile", lambda _: True)


@pytest.fixture(params=["float32", "float64"], scope="session")
def dtype(request):
    return request.param
