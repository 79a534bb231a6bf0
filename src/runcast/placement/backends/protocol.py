"""What a backend is. A plug-in needs no import from here: any object with these members will do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from runcast.placement.capture.flat_graph import FlatGraph, FlatNode

EAGER = "eager"


@runtime_checkable
class Backend(Protocol):
    name: str

    def describe(self) -> str:
        """Names the backend's version and what it runs on, which key saved plans. Raises if it cannot run here."""

    def lacks(self, nodes: Sequence[FlatNode]) -> Mapping[FlatNode, str]:
        """The nodes that it cannot run, each with the reason."""

    def compile(self, segment: FlatGraph, threads: int) -> Callable[..., Sequence[Any]]:
        """A function from the segment's inputs to its outputs, which leaves its inputs alone.

        It may have `upload` and `download` members, as a `Program` does, so that transfers are timed apart.
        """


def _unchanged(items: Sequence[Any]) -> Sequence[Any]:
    return items


@dataclass(frozen=True, slots=True)
class Program:
    """A compiled graph.

    `upload` takes tensors to the backend's own form. `download` gives tensors that no later run will overwrite.
    """

    run: Callable[..., Sequence[Any]]
    upload: Callable[[Sequence[Any]], Sequence[Any]] = _unchanged
    download: Callable[[Sequence[Any]], Sequence[Any]] = _unchanged
    is_reentrant: bool = False  # several threads may be in it at once

    @classmethod
    def of(cls, compiled: Callable[..., Sequence[Any]]) -> "Program":
        if isinstance(compiled, Program):
            return compiled
        return cls(compiled, getattr(compiled, "upload", _unchanged), getattr(compiled, "download", _unchanged))

    def __call__(self, *tensors: Any) -> Sequence[Any]:
        return self.download(self.run(*self.upload(tensors)))
