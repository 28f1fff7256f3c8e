"""The three public data sets, from their usual loaders or from the user's own copy."""

import gzip
import math
from pathlib import Path
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from study.data import Data, DataError, Split, package, reading

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
GARMENTS = (
    *("T-shirt", "trouser", "pullover", "dress", "coat"),
    *("sandal", "shirt", "sneaker", "bag", "ankle boot"),
)

GET_VOWELS = (
    "--data needs a folder with JapaneseVowels_TRAIN.ts and JapaneseVowels_TEST.ts. Leave it out "
    "to use the copy in aeon."
)
GET_FASHION = (
    "Run `apt-get install dataset-fashion-mnist`, or give --data a folder with the four files from "
    "https://github.com/zalandoresearch/fashion-mnist."
)
GET_DIGITS = (
    "--data needs comma-separated rows of 64 pixels from 0 to 16 and a digit, as in UCI's "
    "optdigits.tes. Leave it out to use the copy in scikit-learn."
)


def vowels(folder: Path | None) -> Data:
    """Utterances as `[frames, 13]`: 12 standardised coefficients and a 1, then rows of zeros."""
    aeon = package("aeon.datasets", "aeon")
    if folder is None:
        parts = [aeon.load_japanese_vowels(split) for split in ("train", "test")]
    else:
        parts = [_series(aeon, folder / f"JapaneseVowels_{s}.ts") for s in ("TRAIN", "TEST")]
    speakers = sorted({speaker for _, labels in parts for speaker in labels})
    if len(speakers) > 9:
        raise DataError(f"the networks tell nine speakers apart, but {folder} has {len(speakers)}")
    longest = max(one.shape[1] for series, _ in parts for one in series)

    def padded(series: Any, labels: Any) -> Split:
        x = np.zeros((len(series), longest, 13), np.float32)
        for frames, one in zip(x, series, strict=True):
            frames[: one.shape[1]] = np.vstack([one, np.ones(one.shape[1])]).T
        return Split(x, np.searchsorted(speakers, labels).astype(np.int32))

    splits = *padded(*parts[0]).divided(5), padded(*parts[1])
    known = splits[0].x[splits[0].x[..., 12] > 0][:, :12]
    spread = np.where(np.ptp(known, axis=0) > 0, known.std(axis=0), np.inf)  # A flat channel is 0.
    for x, _ in splits:
        x[..., :12] = x[..., 12:] * (x[..., :12] - known.mean(axis=0)) / spread
    return Data(*splits, [f"speaker {speaker}" for speaker in speakers])


def _series(aeon: Any, path: Path) -> tuple[Any, Any]:
    with reading(path, GET_VOWELS):
        series, labels = aeon.load_from_ts_file(str(path), encoding="utf-8-sig")
        if len(series) < 2 or any(len(one) != 12 or not np.isfinite(one).all() for one in series):
            raise ValueError("it must hold series of 12 channels, with no missing value")
    return series, labels


def fashion(folder: Path | None) -> Data:
    """Images as `[28, 28, 1]`, from 0 to 1."""
    if folder is None and not DEBIAN.is_dir():
        try:
            parts = keras.datasets.fashion_mnist.load_data()
        except Exception as error:  # What Keras raises for a failed download.
            raise DataError(f"cannot download Fashion-MNIST ({error}). {GET_FASHION}") from error
    else:
        parts = [_images(folder or DEBIAN, name) for name in ("train", "t10k")]
    train, test = (Split(x[..., None] / np.float32(255), y.astype(np.int32)) for x, y in parts)
    return Data(*train.divided(12), test, GARMENTS)


def _images(folder: Path, name: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    images = _idx(folder / f"{name}-images-idx3-ubyte", rank=3)
    labels = _idx(folder / f"{name}-labels-idx1-ubyte", rank=1)
    if len(labels) < 2 or images.shape != (len(labels), 28, 28) or labels.max() >= len(GARMENTS):
        raise DataError(
            f"the {name} files in {folder} must hold 28 x 28 images, with a label from 0 to 9 for "
            f"each; got {images.shape} and {len(labels)} labels. {GET_FASHION}"
        )
    return images, labels


def _idx(path: Path, rank: int) -> NDArray[np.uint8]:
    """An array of bytes in the IDX format, compressed or not."""
    if not path.exists():
        path = path.with_suffix(".gz")
    with reading(path, GET_FASHION):
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        if not content.startswith(bytes([0, 0, 8, rank])):
            raise ValueError(f"it is no IDX file of bytes with {rank} axes")
        shape = np.frombuffer(content, ">u4", count=rank, offset=4).tolist()
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * rank)
        if len(values) != math.prod(shape):
            raise ValueError(f"it holds {len(values):,} of its {math.prod(shape):,} values")
        return values.reshape(shape)


def digits(path: Path | None) -> Data:
    """Digits as `[64, 1]`: their pixels, from 0 to 1, in one fixed random order."""
    if path is None:
        pixels, labels = package("sklearn.datasets", "scikit-learn").load_digits(return_X_y=True)
    else:
        with reading(path, GET_DIGITS):
            rows = np.loadtxt(path, comments=None, delimiter=",", ndmin=2, encoding="utf-8-sig")
            if rows.shape[1] != 65 or len(rows) < 10:
                raise ValueError(f"it has {len(rows)} rows of {rows.shape[1]} numbers")
            pixels, labels = rows[:, :64], rows[:, 64]
            if not (np.isin(pixels, range(17)).all() and np.isin(labels, range(10)).all()):
                raise ValueError("a number is out of range")
    x = pixels[:, np.random.default_rng(0).permutation(64), None] / 16
    rest, test = Split(x.astype(np.float32), labels.astype(np.int32)).divided(5)
    return Data(*rest.divided(5), test, list("0123456789"))
