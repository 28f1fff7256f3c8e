"""`lr_multipliers`: from regular expressions to a factor for each variable."""

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from riemkit.optimizers._arguments import require_in

Multipliers: TypeAlias = dict[str, float] | None
Matches: TypeAlias = dict[str, list[int]]  # For each key, the positions of its variables.


def checked(multipliers: Any) -> Multipliers:
    """The argument as a new dict of valid patterns and factors, or None."""
    if multipliers is None:
        return None
    if not isinstance(multipliers, Mapping) or not all(isinstance(k, str) for k in multipliers):
        raise ValueError(
            "`lr_multipliers` must be a dict from regular expressions, as strings, to factors; "
            f"got {multipliers!r}."
        )
    for key in multipliers:
        try:
            re.compile(key)
        except re.error as error:
            raise ValueError(
                f"The key {key!r} of `lr_multipliers` is not a regular expression: {error}."
            ) from None
    return {k: require_in("[0, inf)", f"lr_multipliers[{k!r}]", f) for k, f in multipliers.items()}


def search(multipliers: Multipliers, paths: list[str], known: Matches) -> Matches:
    """The matches of each key that has any. Those that are `known` stand."""
    found = {k: [i for i, p in enumerate(paths) if re.search(k, p)] for k in multipliers or {}}
    return {key: known.get(key, hits) for key, hits in found.items() if hits or key in known}


def require_matched(multipliers: Multipliers, paths: list[str], matches: Matches) -> None:
    for key in multipliers or {}:
        if key not in matches:
            raise ValueError(
                f"The key {key!r} of `lr_multipliers` matches none of the variables that the "
                f"optimizer trains: {paths}."
            )


def factor(index: int, multipliers: Multipliers, matches: Matches) -> float:
    """The factor of the first key that matches a variable."""
    return next((f for key, f in (multipliers or {}).items() if index in matches[key]), 1.0)
