"""Check the arguments of `least_squares`, and make a `Problem` of them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.manifolds import Manifold
from riemkit.numerics._complex import as_complex
from riemkit.solvers._unknowns import Unknowns
from riemkit.solvers.lsq.problem._blocks import Block
from riemkit.solvers.lsq.problem._groups import Group
from riemkit.solvers.lsq.problem._problem import Problem
from riemkit.solvers.lsq.problem._residuals import Residuals, as_indices, require_loss
from riemkit.solvers.lsq.problem._vectors import Array

BlockMaker = Callable[[Manifold, tuple[int, ...], Tensor], Block]


def make_problem(
    residuals: Any,
    x: Any,
    manifold: Any,
    name: str,
    fixed: Any,
    args: Any,
    loss: str,
    scale: float,
    make_block: BlockMaker,
) -> Problem:
    """The problem in either form. `name` is that of the argument `x`."""
    if callable(residuals):
        if fixed is not None:
            raise ValueError(
                "`fixed` needs `Residuals`. With one function, pass what is fixed in `args`."
            )
        args = args if isinstance(args, tuple) else (args,)
        unknowns = Unknowns(x, manifold, name, batched=False)
        return _dense_problem(
            residuals, unknowns, args, (loss, require_loss(loss, scale)), make_block
        )
    groups = [residuals] if isinstance(residuals, Residuals) else residuals
    if not isinstance(groups, list | tuple) or not all(isinstance(g, Residuals) for g in groups):
        raise TypeError(
            "`residuals` must be a list of `riemkit.solvers.Residuals`, or one function of the "
            f"point; got {type(residuals).__name__}."
        )
    if not groups:
        raise ValueError("`residuals` is empty.")
    if not (isinstance(args, tuple) and not args and (loss, scale) == ("linear", 1)):
        raise ValueError("With `Residuals`, give `args`, `loss` and `scale` to each of those.")
    if not isinstance(x, Mapping):
        raise TypeError(
            f'With `Residuals`, `{name}` must be a dict of arrays, such as {{"poses": poses}}; got '
            f"{type(x).__name__}."
        )
    return _sparse_problem(
        groups,
        list(x),
        Unknowns(x, manifold, name, False, may_be_empty=True),
        name,
        fixed,
        make_block,
    )


def select_points(selection: Any, counts: Mapping[Hashable, int], subject: str) -> dict[Any, Array]:
    """The indices of some points of some blocks, given as integers, a mask, or True for all."""
    if not isinstance(selection, Mapping):
        raise TypeError(
            f'`{subject}` must be a dict of indices, such as {{"poses": [0]}}; got '
            f"{type(selection).__name__}."
        )
    selected = {}
    for key, value in selection.items():
        label, count = f"`{subject}[{key!r}]`", _count(counts, key, f"`{subject}`")
        value = np.asarray(native.to_numpy(value) if ops.is_tensor(value) else _listed(value))
        if value.dtype == bool:
            if value.shape not in ((), (count,)):
                raise ValueError(f"{label}: a mask needs the shape ({count},); got {value.shape}.")
            value = np.flatnonzero(np.broadcast_to(value, count))
        elif value.shape == (count,) and count > 2 and np.isin(value, (0, 1)).all():
            raise ValueError(f"{label} looks like a mask, but is not of booleans. Convert it.")
        selected[key] = _in_range(as_indices(value, label).ravel(), count, key, f"{label}: entry")
    return selected


def _dense_problem(
    function: Callable[..., Any],
    unknowns: Unknowns,
    args: tuple[Any, ...],
    loss: tuple[str, float],
    make_block: BlockMaker,
) -> Problem:
    """Each array is the only point of a block, and one row takes them all."""
    unknowns.require_concrete()
    factors, like = unknowns.space.factors, unknowns.parts[0]

    def of_one_row(*arguments: Any) -> Any:
        points = [x[0] for x in arguments[: len(factors)]]
        return function(unknowns.unflatten(points), *arguments[len(factors) :])

    blocks = [make_block(factor.manifold, (1, *factor.shape), like) for factor in factors]
    variables = [(i, np.zeros(1, int)) for i in range(len(blocks))]
    group = Group("`residuals`", function, of_one_row, args, loss, variables, True, like, 1)
    return Problem(unknowns, blocks, [group], [np.zeros(1, bool) for _ in blocks])


def _sparse_problem(
    groups: Sequence[Residuals],
    keys: list[Hashable],
    unknowns: Unknowns,
    name: str,
    fixed: Any,
    make_block: BlockMaker,
) -> Problem:
    unknowns.require_concrete()
    factors, like = unknowns.space.factors, unknowns.parts[0]
    if len(factors) != len(keys):
        raise ValueError(f"With `Residuals`, each value of `{name}` must be one array.")
    for key, (manifold, shape, _) in zip(keys, factors, strict=True):
        if len(shape) <= manifold.ndims:
            raise ValueError(
                f"`{name}[{key!r}]` has the shape {shape}, but needs a first axis that counts its "
                f"points on {manifold!r}. For a single point, pass `x[None]`."
            )
    blocks = [make_block(factor.manifold, factor.shape, like) for factor in factors]
    counts = {key: block.shape[0] for key, block in zip(keys, blocks, strict=True)}
    held = select_points({} if fixed is None else fixed, counts, "fixed")
    is_fixed = [np.isin(np.arange(count), held.get(key, ())) for key, count in counts.items()]

    def bound(number: int, group: Residuals) -> Group:
        label = f"`residuals[{number}]` ({group.name})"
        variables = [
            (keys.index(key), index)
            for key, given in group.variables
            for index in [_in_range(given, _count(counts, key, label), key, f"{label}: row")]
        ]
        function = _with_complex(group.function, [unknowns.is_complex[i] for i, _ in variables])
        return Group(
            label,
            group.function,
            function,
            group.args,
            (group.loss, group.scale),
            variables,
            False,
            like,
            len(groups),
        )

    bound_groups = [bound(number, group) for number, group in enumerate(groups)]
    return Problem(unknowns, blocks, [g for g in bound_groups if len(g.variables[0][1])], is_fixed)


def _with_complex(function: Callable[..., Any], is_complex: list[bool]) -> Callable[..., Any]:
    """`function`, given complex tensors for the variables whose blocks the user gave so."""

    def converted(*arguments: Tensor) -> Any:
        points = (as_complex(x) if c else x for x, c in zip(arguments, is_complex, strict=False))
        return function(*points, *arguments[len(is_complex) :])

    return converted


def _count(counts: Mapping[Hashable, int], key: Any, subject: str) -> int:
    if not isinstance(key, Hashable) or key not in counts:
        raise ValueError(f"{subject} names the block {key!r}, but the blocks are {list(counts)}.")
    return counts[key]


def _in_range(indices: Array, count: int, key: Hashable, place: str) -> Array:
    if len(outside := np.flatnonzero((indices < 0) | (indices >= count))):
        raise ValueError(
            f"{place} {outside[0]} has the index {indices[outside[0]]}, which is out of range: "
            f"{key!r} has {count} points, from 0."
        )
    return indices.astype(np.intp)


def _listed(value: Any) -> Any:
    return sorted(value) if isinstance(value, set | frozenset) else value
