"""Spare a trace, which takes ten times as long as a call, where a call shows it unchanged.

The call is recorded: its operations, the values of their small inputs, which a graph inlines, and
the shapes of the large ones, which it captures. If the same function leaves the same record, its
last trace holds with the new large inputs. That is not so for a graph with a branch, of which a
call shows one side, or with other data than the call was seen to read: those are never kept.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from riemkit.backend._tensorflow._internals import watching_operations
from riemkit.backend._tracing import Retracer, Trace
from riemkit.backend._types import Tensor

_INLINED = 128  # The most numbers of a tensor that a graph takes as a constant.
_KEPT = 1024  # The most of a constant that is kept. A larger one is the user's data.


class _Kept(NamedTuple):
    """A trace without the tensors that it captured.

    Attributes:
        record: That of the call before it.
        constants: The bytes of each large input of that call which it did not capture.
        sources: For each of the trace's arrays, which large input it is, if any.
    """

    record: list[Hashable]
    constants: dict[int, bytes]
    trace: Trace
    sources: list[int | None]


class TensorFlowRetracer(Retracer):
    def __init__(self, memory: dict[str, Any]) -> None:
        self._memory = memory
        self._record: list[Hashable] = []
        self._large: list[Tensor] = []

    def call(self, function: Callable[..., Tensor], *xs: Tensor) -> Tensor:
        numbers = {x.ref(): number for number, x in enumerate(xs)}

        def describe(tensor: Tensor) -> Hashable:
            if (ref := tensor.ref()) not in numbers:
                if _is_within(tensor, _INLINED):
                    return tensor.dtype, tuple(tensor.shape), tensor.numpy().tobytes()
                numbers[ref] = len(numbers)
                self._large.append(tensor)
            return numbers[ref]

        def note(
            kind: str, inputs: Sequence[Tensor], options: Any, outputs: Sequence[Tensor]
        ) -> None:
            self._record.append((kind, repr(options), *map(describe, inputs)))
            for output in outputs:
                numbers.setdefault(output.ref(), len(numbers))

        with watching_operations(note):
            result = function(*xs)
        self._record += [
            describe(result),
            *((x.dtype, tuple(x.shape)) for x in (*xs, *self._large)),
        ]
        return result

    def trace(self, make: Callable[[], Trace]) -> Trace:
        last = self._memory.get("last")
        if (
            last is not None
            and last.record == self._record
            and all(self._large[i].numpy().tobytes() == old for i, old in last.constants.items())
        ):
            pairs = zip(last.trace.arrays, last.sources, strict=True)
            arrays = [a if i is None else tf.stop_gradient(self._large[i]) for a, i in pairs]
            return last.trace._replace(arrays=arrays)
        trace, places = make(), {tensor.ref(): i for i, tensor in enumerate(self._large)}
        captured = [None if tensor is None else tensor.ref() for tensor in trace.captured]
        # What was a NumPy array is a constant of the graph, whatever its size.
        constants = {i: self._large[i] for ref, i in places.items() if ref not in captured}
        is_known = all(ref is None or ref in places for ref in captured)
        is_light = all(_is_within(tensor, _KEPT) for tensor in constants.values())
        if is_known and is_light and not trace.has_custom_derivative:
            small = [a if c is None else None for a, c in zip(trace.arrays, captured, strict=True)]
            self._memory["last"] = _Kept(
                self._record,
                {i: tensor.numpy().tobytes() for i, tensor in constants.items()},
                trace._replace(arrays=small, captured=()),
                list(map(places.get, captured)),
            )
        return trace


def _is_within(tensor: Tensor, size: int) -> bool:
    return (tensor.dtype.is_numeric or tensor.dtype.is_bool) and tensor.shape.num_elements() <= size
