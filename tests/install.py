"""Install riemkit as a user would, in a new environment, and train the README's model there.

Run `python -m tests.install`, or name some of `wheel`, `sdist` and `git`. That last route installs
what is committed.
"""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from tests.pages import blocks

ROOT = Path(__file__).resolve().parent.parent
ROUTES = ["wheel", "sdist", "git"]
# Runs after the README's code, and uses its names.
CHECKS = """
import importlib.metadata, importlib.util, pathlib, sys

package = pathlib.Path(riemkit.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists()
assert importlib.metadata.version("riemkit") == riemkit.__version__
assert not importlib.util.find_spec("matplotlib"), "an extra came with the plain package"

losses = model.history.history["loss"]
assert losses[-1] < losses[0], losses
model.save("model.keras")
kernel = keras.saving.load_model("model.keras").layers[-1].kernel
assert riemkit.get_manifold(kernel) == Stiefel()
np.testing.assert_allclose(kernel.numpy().T @ kernel.numpy(), np.eye(8), atol=1e-5)
assert np.linalg.norm(table.embeddings.numpy(), axis=1).max() < 1
"""


def run(*command: str | Path, folder: Path) -> None:
    """Run a command away from the checkout, and show its output only if it fails."""
    hidden = ("PYTHONPATH", "KERAS_BACKEND", "VIRTUAL_ENV")
    environment = {key: value for key, value in os.environ.items() if key not in hidden}
    environment["KERAS_HOME"] = str(folder)
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{result.stdout}{result.stderr}\nThis failed: {' '.join(map(str, command))}")


def requirement(route: str, folder: Path) -> str | Path:
    if route == "git":
        return f"git+{ROOT.as_uri()}"
    # The wheel is built from the sdist, so it lacks whatever that lacks.
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, folder=folder)
    [built] = folder.glob("*.whl" if route == "wheel" else "*.tar.gz")
    return built


def check(route: str, folder: Path) -> None:
    venv.create(folder / "env", with_pip=True)
    python = folder / "env" / "bin" / "python"
    run(python, "-m", "pip", "install", "--no-compile", requirement(route, folder), folder=folder)
    model = next(blocks(ROOT / "README.md"))
    (folder / "train.py").write_text(model + CHECKS, encoding="utf-8")
    run(python, "train.py", folder=folder)


def main(routes: list[str]) -> None:
    if not set(routes) <= set(ROUTES):
        sys.exit(f"Choose among {', '.join(ROUTES)}; got {' '.join(routes)}.")
    for route in routes or ROUTES:
        with tempfile.TemporaryDirectory() as folder:
            check(route, Path(folder).resolve())
        print(f"{route}: installed, and trained the README's model")


if __name__ == "__main__":
    main(sys.argv[1:])
