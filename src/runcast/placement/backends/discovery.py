"""Which backends there are, and which of them can run here."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import EntryPoint, entry_points

from runcast.base.errors import RuncastError, describe, did_you_mean
from runcast.placement.backends.onnxruntime import OnnxRuntime
from runcast.placement.backends.opencl.backend import OpenCl
from runcast.placement.backends.openvino import OpenVino
from runcast.placement.backends.protocol import EAGER, Backend
from runcast.placement.backends.pytorch import ChannelsLast, Cuda, Eager

ENTRY_POINT_GROUP = "runcast.backends"

_BUILT_IN: tuple[type[Backend], ...] = (Eager, ChannelsLast, Cuda, OnnxRuntime, OpenVino, OpenCl)
_ALIASES = {"torch": EAGER, "onnx": "onnxruntime", "ort": "onnxruntime", "onnx-runtime": "onnxruntime"}


@dataclass
class Roster:
    """Eager comes first and is always present."""

    present: dict[str, Backend] = field(default_factory=dict)
    descriptions: dict[str, str] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)  # a name, and why

    def require(self, spelling: str) -> str:
        name = _resolve(spelling, [*self.present, *self.absent])
        if name in self.absent:
            raise RuncastError(f"cannot use {name}: {self.absent[name]}")
        return name


def open_backends(chosen: str | Sequence[str | Backend] | None, *, opencl: bool) -> Roster:
    """A backend that is not chosen is never imported."""
    factories: dict[str, Callable[[], Backend]] = {backend.name: backend for backend in _BUILT_IN}
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        factories.setdefault(entry.name, partial(_load, entry))
    wanted = list(factories) if chosen is None else _choose(chosen, factories)
    roster = Roster()
    for name, factory in factories.items():
        if name != EAGER and name not in wanted:
            roster.absent[name] = "it is not among the chosen backends."
        elif name == OpenCl.name and (switch := _opencl_switch(opencl)):
            roster.absent[name] = f"it is turned off by {switch}."
        else:
            try:
                backend = factory()
                roster.descriptions[name], roster.present[name] = str(backend.describe()), backend
            except Exception as error:
                roster.absent[name] = str(error) if isinstance(error, RuncastError) else describe(error)
    if not any(name in roster.present for name in wanted):
        roster.require(wanted[0])
    return roster


def _load(entry: EntryPoint) -> Backend:
    return _checked(entry.load()())


def _checked(backend: object) -> Backend:
    if not isinstance(backend, Backend) or isinstance(backend, type):
        raise RuncastError(
            f"{backend!r} is not a backend. Give a name, or an object with name, describe, lacks, compile."
        )
    return backend


def _choose(chosen: str | Sequence[str | Backend], factories: dict[str, Callable[[], Backend]]) -> list[str]:
    """Adds the user's own backend objects to `factories`."""
    names = []
    for item in chosen.replace(",", " ").split() if isinstance(chosen, str) else chosen:
        if isinstance(item, str):
            names.append(_resolve(item, factories))
            continue
        backend = _checked(item)
        if backend.name == EAGER:
            raise RuncastError(f'the name "{EAGER}" is taken by the reference backend. Choose another.')
        factories[backend.name] = partial(_checked, backend)
        names.append(backend.name)
    if not names:
        raise RuncastError(f"the list of backends is empty. Choose from {', '.join(factories)}.")
    return names


def _resolve(spelling: str, known: Iterable[str]) -> str:
    by_folded = {name.lower().replace("_", "-"): name for name in known}
    folded = str(spelling).strip().lower().replace("_", "-")
    name = by_folded.get(folded) or by_folded.get(_ALIASES.get(folded, ""))
    if name is None:
        names = list(by_folded.values())
        raise RuncastError(f'unknown backend "{spelling}".{did_you_mean(folded, names)} There are: {", ".join(names)}.')
    return name


def _opencl_switch(opencl: bool) -> str | None:
    if os.environ.get("RUNCAST_NO_OPENCL", "").strip().lower() not in ("", "0", "false", "no"):
        return "RUNCAST_NO_OPENCL"
    return None if opencl else "--no-opencl (opencl=False)"
