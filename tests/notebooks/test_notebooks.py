"""Each notebook runs in a kernel, with small parameters and a last cell that checks its results."""

import base64
import io
import os
import re

import matplotlib.image
import nbclient
import nbformat
import pytest

from tests import quick_data, quick_xla
from tests.support import ROOT, only_on

pytestmark = only_on("tensorflow")

FOLDER = ROOT / "notebooks"
NAMES = sorted(path.stem for path in FOLDER.glob("*.ipynb"))
NO_IDLING = f"import runpy; runpy.run_path({quick_data.__file__!r})['start']()"
# For each notebook: what overrides its parameters, and what must hold at its end.
SHORT_FORMS = {
    "geometry": (
        "STEPS = 20",
        """
assert abs(kilometres[0] - 5570) < 20 and abs(turn - 90) < 0.01
assert max(*on_sphere.values(), *on_disc.values()) < 0.7, (on_sphere, on_disc)
""",
    ),
    "hierarchies": (
        "DIMS, RATES, EPOCHS = [2], [0.15], 12",
        """
curved, flat = (scores[name, 2].mean_average_precision for name in spaces)
assert curved > 0.4 > flat > 0.1, scores
""",
    ),
    "autoencoder": (
        "SPACES, DEPTH, EPOCHS, SEEDS = {'hyperbolic': Poincare()}, 2, 3, 1",
        """
((likelihood, correlation),) = scores["hyperbolic"]
assert likelihood > -65 and correlation > 0.7, scores
""",
    ),
    "pca": (
        "METHODS, RATES, STEPS = ['lbfgs'], [1.0], 40",
        """
assert results["lbfgs"].converged and abs(unmixed - exact).max() < 1e-3
assert all(error[-1] < error[0] / 5 for error in optimizer_errors.values())
""",
    ),
    "spd_network": (
        "RATES, EPOCHS, SEEDS = [0.01], 4, 1",
        """
assert np.allclose(np.linalg.det(routes["geodesic"]), np.linalg.det(a), rtol=0.01)
assert min(result.accuracies[0] for result in results) > 0.8
""",
    ),
    "imaging": (
        "SIZE, RANK, SEEN = 32, 3, 0.1",
        """
assert retrieval.converged and errors.mean() < 0.03
assert completion.converged and abs(lopsided.cost / completion.cost - 1) < 1e-4
assert unseen["completed"] < 1.15 * unseen["SVD of the whole"] < unseen["the start"]
""",
    ),
    "rotation_fit": (
        "SCENES, EPOCHS, BATCH, CONSTANTS = 256, 60, 256, [8]",
        """
plain, fixed, trained, known = (error.mean() for error in errors.values())
assert trained < 0.9 * fixed < 0.1 * plain and trained < 1.1 * known, (fixed, trained, known)
""",
    ),
    "extending": (
        "STEPS = 40",
        """
assert [check.passed for check in checks.values()] == [True, True, False]
flat, natural, lion = (costs[-1] for costs in excess.values())
assert 0 < natural < 0.01 and 0 < lion < 0.01 and flat > 1
x, u = exact, np.array([1e-6, 2e-6])
step = Poincare(-0.5).dist(to_disc(x), to_disc(x + u))
assert np.allclose(step, Normals().norm(x, u), rtol=1e-4, atol=0)
""",
    ),
}


def read(name):
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)
    nbformat.validate(notebook)
    return notebook


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def pictures(notebook):
    contents = (item for output in outputs(notebook) for item in output.get("data", {}).items())
    return [
        matplotlib.image.imread(io.BytesIO(base64.b64decode(data)), kind.removeprefix("image/"))
        for kind, data in contents
        if kind.startswith("image/")
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_the_short_form_runs_draws_and_gets_its_results(name):
    notebook = read(name)
    stored, (parameters, checks) = len(pictures(notebook)), SHORT_FORMS[name]
    (cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    cell.source += f"\n{parameters}\n{NO_IDLING}"
    notebook.cells.append(nbformat.v4.new_code_cell(checks))
    client = nbclient.NotebookClient(notebook, timeout=600, shutdown_kernel="immediate")
    environment = os.environ | {"XLA_FLAGS": quick_xla.FLAGS}
    for variable in ("MPLBACKEND", "PYTHONPATH"):  # A notebook must do without the user's.
        environment.pop(variable, None)
    client.execute(cwd=FOLDER, env=environment)
    drawn = pictures(notebook)
    assert len(drawn) == stored > 0
    assert all(image[..., :3].std() > 0.03 * image.max() for image in drawn)


@pytest.mark.parametrize("name", NAMES)
def test_it_is_stored_with_the_outputs_of_one_clean_run(name):
    notebook = read(name)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    for output in outputs(notebook):
        assert output.output_type != "error"
        assert output.get("name") != "stderr"
    for cell in notebook.cells:
        assert "execution" not in cell.metadata
        if cell.cell_type == "markdown":
            for target in re.findall(r"\]\((?!http)([^)#]+)", cell.source):
                assert (FOLDER / target).exists(), target
