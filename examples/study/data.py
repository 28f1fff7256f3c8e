"""Labelled samples, split for training, for choosing settings, and for the final score."""

import contextlib
import importlib
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray


class DataError(Exception):
    """The data is missing or damaged. The message says what to do."""


class Split(NamedTuple):
    x: NDArray[np.float32]
    y: NDArray[np.int32]

    def take(self, rows: NDArray[np.bool_] | NDArray[np.intp]) -> Self:
        return self._replace(x=self.x[rows], y=self.y[rows])

    def divided(self, every: int) -> tuple[Self, Self]:
        """The rest, and one in `every` samples of each class: the same ones in each run."""
        order = np.random.default_rng(0).permutation(len(self.y))
        order = order[np.argsort(self.y[order], kind="stable")]
        is_held = np.isin(np.arange(len(self.y)), order[::every])
        return self.take(~is_held), self.take(is_held)


class Data(NamedTuple):
    train: Split
    validation: Split
    test: Split
    classes: Sequence[str]


def package(module: str, name: str) -> ModuleType:
    """The module that loads a data set."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise DataError(f"the data needs {name} ({error}). Run: pip install {name}") from error


@contextlib.contextmanager
def reading(path: Path, advice: str) -> Iterator[None]:
    """Turns a failure to read `path` into a `DataError`."""
    try:
        yield
    except (OSError, EOFError, ValueError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise DataError(f"cannot read {path}: {cause.rstrip('.')}. {advice}") from error
