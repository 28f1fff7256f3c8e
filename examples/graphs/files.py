"""Read the features of nodes, and pairs of their ids."""

import math
import re
import zipfile
from pathlib import Path

import numpy as np
import scipy.sparse

from graphs.graph import Floats, GraphError, Pairs

# A spreadsheet's error, such as #N/A or #REF!, is no comment: to drop its row would shift the rest.
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*")


def read_features(path: Path) -> Floats:
    """A row for each node, from `numpy.save`, or from `scipy.sparse.save_npz` for a `.npz`."""
    try:
        if path.suffix == ".npz":
            features = scipy.sparse.load_npz(path).toarray()
        else:
            features = np.asarray(np.load(path))
    except OSError as error:
        raise GraphError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, EOFError, KeyError, TypeError, zipfile.BadZipFile):
        raise GraphError(
            f"{path} is not an array of numbers from numpy.save, or a .npz from "
            "scipy.sparse.save_npz"
        ) from None
    if features.dtype.kind not in "biuf" or features.ndim not in (1, 2) or not features.size:
        raise GraphError(
            f"{path} must hold a row of real numbers for each node; got {features.dtype} of the "
            f"shape {features.shape}"
        )
    features = features.reshape(len(features), -1).astype(np.float64)
    if len(bad := np.flatnonzero(~np.isfinite(features).all(axis=1))):
        raise GraphError(f"{path}: the features of node {bad[0]} hold NaN or infinity")
    return features


def read_pairs(path: Path, nodes: int) -> Pairs:
    """Two ids from each row, in order. A header, blank rows and `# comments` are passed over."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise GraphError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise GraphError(f"{path} is not UTF-8 text; save it as a CSV file in UTF-8") from None
    pairs: list[list[float]] = []
    for number, line in enumerate(lines, 1):
        cells = re.findall(r"""[^\s,;|"']+""", _COMMENT.sub("", line))
        ids = [_number(cell) for cell in cells]
        if not cells or (not pairs and all(map(_is_title, cells))):
            continue
        if len(ids) != 2 or not all(each.is_integer() for each in ids):
            raise GraphError(
                f"{path}, line {number}: a row must be two whole numbers, with no index or weight "
                f"beside them; got {line[:60]!r}"
            )
        if not 0 <= min(ids) <= max(ids) < nodes:
            raise GraphError(
                f"{path}, line {number}: ids count the {nodes} rows of the features, from 0 to "
                f"{nodes - 1}; got {line[:60]!r}"
            )
        pairs.append(ids)
    if not pairs:
        raise GraphError(f"{path} has no row of two integer ids")
    return np.array(pairs, np.int64)


def _is_title(cell: str) -> bool:
    """Whether a cell before the first pair is a word, and not a number or a missing one."""
    is_missing = cell.lower() in ("nan", "na", "n/a", "null", "none") or cell.startswith("#")
    return math.isnan(_number(cell)) and not is_missing


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan
