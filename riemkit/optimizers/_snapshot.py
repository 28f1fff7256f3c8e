"""The state of an optimizer that is pickled or copied without a model, until the copy is built."""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, NoReturn

import keras
from keras import ops

from riemkit.backend import Variable, native
from riemkit.backend.keras_internals import backing, is_deferred
from riemkit.manifolds import Manifold
from riemkit.optimizers._arguments import opening_stored
from riemkit.optimizers._multipliers import Matches
from riemkit.optimizers._saved import short_name, unnumbered
from riemkit.variable._tags import name_of, tagged_manifold


def rebuilt(cls: Any, config: dict[str, Any]) -> Any:
    """The optimizer of a config that may hold a lambda. Pickles name this function: keep it."""
    rate = config["learning_rate"]
    if isinstance(rate, dict):
        rate = keras.saving.deserialize_keras_object(rate, safe_mode=False)
    with opening_stored():
        return cls.from_config(config | {"learning_rate": rate})


def picklable(manifold: Manifold | None) -> Manifold | str | None:
    """A built-in manifold itself, and the `repr` of a user's, whose class may not be importable."""
    return manifold if manifold is None or manifold.is_builtin else repr(manifold)


def digest(variable: Variable) -> str | None:
    """A hash of the variable's value, or None if it has none yet."""
    if is_deferred(variable) or not native.has_value(variable):
        return None
    with native.outside_trace():
        return hashlib.sha256(ops.convert_to_numpy(backing(variable)).tobytes()).hexdigest()


@dataclasses.dataclass
class Snapshot:
    """The values for the variables that `build` will make, and what they were made for.

    Its fields are pickled as a tuple. Release 0.1 knew only the first two, and some manifolds.

    Attributes:
        shapes: Those of the variables that the original trained.
        values: The values of its state for them.
        manifolds: Their `picklable` manifolds by position, as far as they are known.
        names: Their paths.
        digests: The `digest` of each.
        selections: What each key of `lr_multipliers` matched, and what did not decay.
    """

    shapes: list[tuple[int, ...]]
    values: list[Any]
    manifolds: dict[int, Manifold | str | None]
    names: list[str] | None = None
    digests: list[str | None] | None = None
    selections: tuple[Matches, list[int]] | None = None

    def positions(self, trained: list[Variable], *, is_fresh: bool) -> list[int]:
        """The place in `trained` of each variable of the original. Raises if that is in doubt.

        Variables of one shape and manifold are told apart by their values, or else by their names.

        Args:
            trained: The variables that the copy is being built for.
            is_fresh: Whether all variables of a kind have the same state and options.
        """
        shapes = [tuple(variable.shape) for variable in trained]
        manifolds = [picklable(tagged_manifold(variable)) for variable in trained]
        is_ordered = self.names is None or self.digests is None
        if sorted(shapes) != sorted(self.shapes) or (is_ordered and shapes != self.shapes):
            _refuse(f"variables of shapes {self.shapes}, but these have the shapes {shapes}")
        if self.names is None or self.digests is None:
            for i, saved in self.manifolds.items():
                if manifolds[i] != saved:
                    _refuse(_other_manifold(saved, name_of(trained[i]), manifolds[i]))
            return list(range(len(trained)))
        old = [
            _Weight(i, (shape, self.manifolds[i]), self.names[i], self.digests[i])
            for i, shape in enumerate(self.shapes)
        ]
        new = [
            _Weight(i, (shapes[i], manifolds[i]), name_of(variable), digest(variable))
            for i, variable in enumerate(trained)
        ]
        kinds = _split(old, new, lambda weight: weight.kind)
        if kinds is None:
            lost, found = _surplus(old, new), _surplus(new, old)
            _refuse(_other_manifold(lost.kind[1], found.name, found.kind[1]))
        pairs = []
        for kind in kinds:
            for group in _split(*kind, lambda weight: weight.digest) or [kind]:
                pairs += _paired_by_name(*group) or (
                    list(zip(*group, strict=True)) if is_fresh else _refuse_lookalikes(*group)
                )
        return [found.position for _, found in sorted(pairs, key=lambda pair: pair[0].position)]


class _Weight(NamedTuple):
    position: int
    kind: tuple[tuple[int, ...], Manifold | str | None]
    name: str
    digest: str | None


_Weights = list[_Weight]


def _split(
    old: _Weights, new: _Weights, key: Callable[[_Weight], Hashable]
) -> list[tuple[_Weights, _Weights]] | None:
    """The old and new weights that share each value of `key`, or None if their numbers differ."""
    groups: dict[Hashable, tuple[_Weights, _Weights]] = {}
    for side, weights in enumerate((old, new)):
        for weight in weights:
            groups.setdefault(key(weight), ([], []))[side].append(weight)
    return list(groups.values()) if all(len(a) == len(b) for a, b in groups.values()) else None


def _paired_by_name(old: _Weights, new: _Weights) -> list[tuple[_Weight, _Weight]] | None:
    """Each old weight with the new one of its name, or of its place if Keras only renumbered."""
    if len(old) == 1:
        return [(old[0], new[0])]
    for trim in (str, short_name):
        before, after = ([trim(weight.name) for weight in side] for side in (old, new))
        if len(set(before)) < len(old) or len(set(after)) < len(new):
            continue
        if set(before) == set(after):
            return [(weight, new[after.index(n)]) for weight, n in zip(old, before, strict=True)]
        if _pattern(before) == _pattern(after):
            return list(zip(old, new, strict=True))
    return None


def _pattern(names: list[str]) -> tuple[list[str], list[int]]:
    """What renumbering keeps of automatic names: their stems, and the order of their numbers."""

    def numbers(name: str) -> Iterable[int]:
        return (int(m[1]) if (m := re.search(r"_(\d+)(:0)?$", p)) else 0 for p in name.split("/"))

    stems = list(map(unnumbered, names))
    return stems, sorted(range(len(names)), key=lambda i: (stems[i], *numbers(names[i])))


def _surplus(weights: _Weights, others: _Weights) -> _Weight:
    """A weight whose kind is rarer among `others`."""
    kinds, other_kinds = ([weight.kind for weight in side] for side in (weights, others))
    return next(w for w in weights if kinds.count(w.kind) > other_kinds.count(w.kind))


def _other_manifold(old: Manifold | str | None, name: str, new: Manifold | str | None) -> str:
    return f"a variable on {old or 'no manifold'}, but {name!r} is on {new or 'no manifold'}"


def _refuse_lookalikes(old: _Weights, new: _Weights) -> NoReturn:
    before, after = ([weight.name for weight in side] for side in (old, new))
    _refuse(
        f"the variables {before} of one shape, and cannot tell which of {after} is which. "
        "They need the values that they had when it was copied, or the same distinct names"
    )


def _refuse(original: str) -> NoReturn:
    raise ValueError(
        f"This optimizer is a copy of one with state for {original}. Build it for all the "
        "variables of the original or their copies, or make a new optimizer to start afresh."
    )
