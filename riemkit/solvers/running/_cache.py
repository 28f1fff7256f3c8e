"""Keep compiled code for later problems whose traces have the same keys."""

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

_SIZE = 48  # A problem takes up to three entries: for its shape, its cost and its whole loop.
_entries: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
_lock = threading.Lock()


def cached(key: Hashable | None, build: Callable[[], T], room: int = 0) -> T:
    """`build()`, or its earlier result for `key`. The least recently used entries are dropped.

    A problem with many entries asks for more `room`, or it would drop its own.
    """
    if key is None:
        return build()
    with _lock:
        if key in _entries:
            _entries.move_to_end(key)
            return _entries[key]
    value = build()
    with _lock:
        _entries[key] = value
        while len(_entries) > _SIZE + room:
            _entries.popitem(last=False)
    return value


def is_cached(key: Hashable | None) -> bool:
    return key in _entries


class Novelty:
    """Bounds the memory of a backend that keeps compiled code, where each cost is a new graph."""

    def __init__(self, most_in_a_row: int = 8) -> None:
        self._most_in_a_row, self._in_a_row = most_in_a_row, 0
        self._declined: collections.deque[int] = collections.deque(maxlen=_SIZE)

    def admits(self, graph: Hashable, is_compiled: bool) -> bool:
        """Whether to run this graph compiled."""
        self._in_a_row = 0 if is_compiled else self._in_a_row + 1
        if self._in_a_row <= self._most_in_a_row or hash(graph) in self._declined:
            return True
        self._declined.append(hash(graph))
        return False
