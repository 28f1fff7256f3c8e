import gc
import os

import hypothesis
import keras
import pytest

from tests import quick_xla

keras.config.set_x64_mode("explicit_x64")
quick_xla.start()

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


def pytest_collection_modifyitems(items):
    """Start the long tests at once: each worker gets an even share of the list, in order."""
    long = [item for item in items if item.get_closest_marker("long")]
    items[:] = [item for item in items if item not in long]
    share = len(items) // max(len(long), 1) + 1
    for place, item in enumerate(long):
        items.insert(place * share, item)


def pytest_collection_finish():
    # Tracing makes millions of small objects, and each collection would walk the backend's too.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(0)


@pytest.fixture(params=["float32", "float64"], scope="session")
def dtype(request):
    return request.param
