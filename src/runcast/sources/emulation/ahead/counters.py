"""The whole numbers with which a script counts its steps, epochs and tokens. Skipping moves them on."""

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


class _Found(NamedTuple):
    owner: Any  # a frame, a mapping or an object
    name: str
    is_item: bool  # of that owner, and not an attribute or a local variable
    counter: ScriptCounter

    @property
    def key(self) -> Hashable:
        return id(self.owner), self.name


def read_counters() -> dict[Hashable, ScriptCounter]:
    return {each.key: each.counter for each in _counters()}


def advance_counters(amounts: Mapping[Hashable, int]) -> None:
    distinct = {each.key: each for each in _counters()}
    for key, found in distinct.items():
        if not (amount := amounts.get(key)):
            continue
        value = found.counter.value + amount
        if isinstance(found.owner, FrameType):
            set_local(found.owner, found.name, value)
        elif found.is_item:
            found.owner[found.name] = value
        else:
            setattr(found.owner, found.name, value)


def _counters() -> Iterator[_Found]:
    for frame in frames():
        names = probes.COUNTED_NAMES.get(frame.f_code.co_filename, {})
        own = variables_of(frame) if names and frame.f_code.co_flags & CO_OPTIMIZED else {}
        for name, is_linear in names.items():
            if type(own.get(name)) is int:
                yield _Found(frame, name, False, ScriptCounter(own[name], is_linear))
            if type(frame.f_globals.get(name)) is int:
                yield _Found(frame.f_globals, name, True, ScriptCounter(frame.f_globals[name], is_linear))
    for number, (owner, name) in list(probes.SEEN.owners.items()):
        update = probes.UPDATES[number]
        try:
            value = owner[name] if update.is_item else getattr(owner, name)
        except (LookupError, AttributeError):
            continue
        if type(value) is int:
            yield _Found(owner, name, update.is_item, ScriptCounter(value, update.is_linear))


def set_local(frame: FrameType, name: str, value: int) -> None:
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):  # until then, f_locals is a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        variables_of(frame)
