"""What a module's own code does and reads beyond the model. A graph would drop the one and freeze the other."""

import dis
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import CodeType, FrameType, ModuleType
from typing import Any

from runcast.placement.capture.snapshot import State

# Their code computes, and keeps nothing that a user would miss.
_LIBRARIES = {"torch", "transformers", "timm", "torchvision", "numpy", "runcast", *sys.stdlib_module_names}
_OUTSIDE = {"_io", "io", "posix", "nt", "os", "pathlib", "logging", "warnings", "_warnings", "time", "datetime"}
_OUTSIDE |= {"random", "_random", "queue", "_queue", "socket", "_socket", "subprocess", "sqlite3", "threading"}


def _package(frame: FrameType | None) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0] if frame else "runcast"


@dataclass
class Surroundings:
    """What a model's code touches outside the model. `observe` is a function for `sys.setprofile`."""

    has_effects: bool = False
    _codes: set[CodeType] = field(default_factory=set)
    _variables: list[tuple[Any, str]] = field(default_factory=list)  # a namespace, and a name in it

    def observe(self, frame: FrameType, event: str, callee: Any) -> None:
        if event == "call" and _package(frame) in _OUTSIDE:
            self.has_effects |= _package(frame.f_back) not in _LIBRARIES
        elif event == "c_call" and _package(frame) not in _LIBRARIES:
            home = callee.__module__ or type(callee.__self__).__module__
            self.has_effects |= callee is print or home in _OUTSIDE
        elif event == "call" and _package(frame) not in _LIBRARIES and frame.f_code not in self._codes:
            self._enter(frame)

    def _enter(self, frame: FrameType) -> None:
        code, local = frame.f_code, dict(frame.f_locals)
        self._codes.add(code)
        # The variables of a function that is running, as round a comprehension, are not from outside.
        closed = () if frame.f_back and code in frame.f_back.f_code.co_consts else code.co_freevars
        found: list[tuple[Any, str]] = []
        for step in dis.get_instructions(code):
            self.has_effects |= step.opname == "STORE_GLOBAL" or (
                step.opname == "STORE_DEREF" and step.argval in closed
            )
            if step.opname == "LOAD_GLOBAL" and step.argval in frame.f_globals:
                found.append((frame.f_globals, step.argval))
        found += [(local, name) for name in closed if name in local]
        for holder in [type(local.get("self")), *(space[name] for space, name in found)]:
            if isinstance(holder, type | ModuleType):
                home = holder.__module__ if isinstance(holder, type) else holder.__name__
                if home.partition(".")[0] not in _LIBRARIES:
                    found += [(vars(holder), name) for name in code.co_names if name in vars(holder)]
        self._variables += found

    @classmethod
    def joined(cls, parts: Iterable["Surroundings"]) -> "Surroundings":
        """Each variable once, however many layers name it."""
        variables = {(id(space), name): (space, name) for part in parts for space, name in part._variables}
        return cls(_variables=list(variables.values()))

    def state(self) -> State:
        """Takes the state of the global, class and closure variables that the code names."""
        return State(space.get(name) for space, name in self._variables)
