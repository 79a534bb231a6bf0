"""The whole numbers with which a script counts its steps, epochs and tokens. They move on with the turns skipped."""

import ctypes
import sys
from collections.abc import Hashable, Iterator, Mapping
from inspect import CO_OPTIMIZED
from types import FrameType
from typing import Any, NamedTuple

from runcast.sources.emulation.ahead import probes
from runcast.sources.emulation.user_code import frames, variables_of


class ScriptCounter(NamedTuple):
    value: int
    is_linear: bool


def read_counters() -> dict[Hashable, ScriptCounter]:
    return {(id(owner), name): counter for owner, name, _, counter in _counters()}


def advance_counters(amounts: Mapping[Hashable, int]) -> None:
    due = {(id(owner), name): (owner, is_item, counter) for owner, name, is_item, counter in _counters()}
    for (identity, name), (owner, is_item, counter) in due.items():
        if not (amount := amounts.get((identity, name))):
            continue
        if isinstance(owner, FrameType):
            _set_local(owner, name, counter.value + amount)
        elif is_item:
            owner[name] = counter.value + amount
        else:
            setattr(owner, name, counter.value + amount)


def _counters() -> Iterator[tuple[Any, str, bool, ScriptCounter]]:
    """Each with its owner, its name, and whether it is an item of that owner."""
    for frame in frames():
        names = probes.COUNTED_NAMES.get(frame.f_code.co_filename, {})
        own = variables_of(frame) if names and frame.f_code.co_flags & CO_OPTIMIZED else {}
        for name, is_linear in names.items():
            if type(own.get(name)) is int:
                yield frame, name, False, ScriptCounter(own[name], is_linear)
            if type(frame.f_globals.get(name)) is int:
                yield frame.f_globals, name, True, ScriptCounter(frame.f_globals[name], is_linear)
    for number, (owner, name) in list(probes.SEEN.owners.items()):
        update = probes.UPDATES[number]
        try:
            value = owner[name] if update.is_item else getattr(owner, name)
        except (LookupError, AttributeError):
            continue
        if type(value) is int:
            yield owner, name, update.is_item, ScriptCounter(value, update.is_linear)


def _set_local(frame: FrameType, name: str, value: int) -> None:
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):  # until then, f_locals is a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        variables_of(frame)
