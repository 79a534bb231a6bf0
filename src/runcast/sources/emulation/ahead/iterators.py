"""How many items a loop will get, and passing over some of them without making them."""

import gc
import threading
from collections.abc import Iterator, Sized
from itertools import count, repeat
from time import perf_counter
from types import GeneratorType
from typing import Any

_RANGES = (type(iter(range(0))), type(iter(range(2**64))))
_END = object()


class _Skipping(threading.local):
    is_on = False  # a data loader then loads nothing


SKIPPING = _Skipping()


def length_of(items: Any, iterator: Any) -> int | None:
    """How many items a loop will get, if that shows. Call it before the first item is taken."""
    try:
        if isinstance(items, Sized) and items is not iterator:
            return len(items)
    except Exception:  # a stream's loader, or a progress bar round a generator, fails in its own way
        items = getattr(items, "iterable", None)
        return length_of(items, items) if isinstance(items, Iterator) else None
    try:
        return _items_left(iterator)
    except Exception:
        return None


def _items_left(iterator: Any) -> int | None:
    if type(iterator) is enumerate:
        return _items_left(iterator.__reduce__()[1][0])
    if type(iterator) is zip:
        parts: Any = iterator.__reduce__()[1]
        return min(filter(None, map(_items_left, parts)), default=None)
    if (owner := _owner_of(iterator)) is not None:
        return length_of(owner, iterator) if isinstance(owner, Sized) else None
    if isinstance(iterator, Sized):
        return len(iterator) - getattr(iterator, "_num_yielded", 0)
    return iterator.__length_hint__() if type(iterator).__module__ == "builtins" else None


def _owner_of(iterator: Any) -> Any:
    """The object whose `__iter__` a generator runs."""
    if isinstance(iterator, GeneratorType) and iterator.gi_frame and iterator.gi_code.co_name == "__iter__":
        return iterator.gi_frame.f_locals.get("self")
    return None


def skip(iterator: Any, items: int, deadline: float) -> tuple[Iterator[Any], int | None]:
    """The iterator to go on with, and how many items there were if it ran out.

    Those that cannot be passed by the deadline stay, so the script gets earlier data than it would.
    """
    if type(iterator) in _RANGES:
        _, (numbers,), *taken = iterator.__reduce__()
        return iter(numbers[(taken and taken[0]) or 0 :][items:]), None
    if type(iterator) is repeat:
        return iterator, None
    if type(iterator) is count:
        first, second = next(iterator), next(iterator)
        return count(first + items * (second - first), second - first), None
    if type(iterator) is enumerate:
        parts: Any = iterator.__reduce__()[1]
        inner, found = skip(parts[0], items, deadline)
        return enumerate(inner, parts[1] + items), found
    if type(iterator) is zip:
        parts = [skip(each, items, deadline) for each in iterator.__reduce__()[1]]
        founds = (found for _, found in parts if found is not None)
        return zip(*(inner for inner, _ in parts), strict=False), min(founds, default=None)
    if type(_owner_of(iterator)).__module__.startswith("tqdm"):
        for inner in gc.get_referents(iterator):
            if isinstance(inner, Iterator):
                return skip(inner, items, deadline)
    return iterator, _consume(iterator, items, deadline)


def _consume(iterator: Iterator[Any], items: int, deadline: float) -> int | None:
    SKIPPING.is_on = True
    try:
        for found in range(items):
            if perf_counter() > deadline:
                break
            if next(iterator, _END) is _END:
                return found
    finally:
        SKIPPING.is_on = False
    return None
