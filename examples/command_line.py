"""What the commands of all examples share."""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path


def integer(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) < 2**31:
            raise argparse.ArgumentTypeError(f"must be an integer from {least} to 2^31; got {text}")
        return int(text)

    return parse


@contextlib.contextmanager
def staged(out: Path) -> Iterator[Path]:
    """A folder whose files move to `out` at the end. An interrupted run leaves `out` as it was."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        staging = tempfile.TemporaryDirectory(prefix=".unfinished-", dir=out)
    except OSError as error:
        sys.exit(f"error: cannot write to --out {out}: {error.strerror}")
    with staging as folder:
        yield Path(folder)
        for path in sorted(Path(folder).iterdir()):
            print(f"wrote {path.replace(out / path.name)}")
