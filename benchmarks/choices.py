"""Choose cases and backends, for the benchmarks that run on several of each."""

import argparse
import os
import subprocess
import sys
from collections.abc import Collection

BACKENDS = ("tensorflow", "jax", "torch")


def add_choices(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", choices=BACKENDS, action="append", help="only this backend; may be repeated")
    add("--case", default="", metavar="TEXT", help="only the cases whose names contain this")


def chosen_cases(parser: argparse.ArgumentParser, text: str, names: Collection[str]) -> list[str]:
    """The names that contain the `text` of `--case`."""
    chosen = [name for name in names if text.lower() in name.lower()]
    if not chosen:
        parser.error(f"--case matches none of {list(names)}")
    return chosen


def parse_cases(
    parser: argparse.ArgumentParser, names: Collection[str]
) -> tuple[argparse.Namespace, list[str]]:
    """The arguments and the chosen cases. Without `--here`, run each backend in turn and exit."""
    parser.add_argument("--here", action="store_true", help="run on KERAS_BACKEND alone")
    add_choices(parser)
    arguments = parser.parse_args()
    chosen = chosen_cases(parser, arguments.case, names)
    if ran_on_each_backend(arguments):
        parser.exit()
    return arguments, chosen


def ran_on_each_backend(arguments: argparse.Namespace) -> bool:
    """Unless given `--here`, run this command with that flag on each chosen backend."""
    if not arguments.here:
        for backend in arguments.backend or BACKENDS:
            rerun_on(backend, "--here")
    return not arguments.here


def rerun_on(backend: str, *flags: str) -> None:
    """Run this command again with more flags, as Keras has one backend in a process."""
    command = [sys.executable, *sys.argv, *flags]
    subprocess.run(command, env=os.environ | {"KERAS_BACKEND": backend}, check=True)
