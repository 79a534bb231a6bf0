"""A trace that torch.profiler took of a real run. It is of one workload, which cannot change."""

import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from runcast.base.errors import RuncastError
from runcast.base.files.documents import open_bytes
from runcast.sources.inputs import ModelInputs
from runcast.trace.trace import Trace
from runcast.trace.workload_options import Options

if TYPE_CHECKING:
    from runcast.sources.profiler.priced.carrying import Carrier

_OPENING_BYTES = 2**16
_KINETO_KEYS = (b'"traceEvents"', b'"deviceProperties"')


def recognise(model: object, inputs: ModelInputs) -> "ProfiledRun | None":
    if not isinstance(model, str | os.PathLike) or not _opens_as_trace(Path(model).expanduser()):
        return None
    from runcast.sources.profiler.priced.carrying import Carrier
    from runcast.sources.profiler.reading import read_trace

    if inputs.args is not None or inputs.kwargs or inputs.loss:
        raise RuncastError("a profiler's trace cannot be run again. Give the model that it was taken of.")
    return ProfiledRun(Carrier(read_trace(model)))


def _opens_as_trace(path: Path) -> bool:
    if not os.path.isfile(path) or not path.name.lower().endswith((".json", ".gz")):
        return False
    try:
        with open_bytes(path) as file:
            opening = file.read(_OPENING_BYTES)
    except (OSError, EOFError, zlib.error):  # the reader of saved profiles says what is wrong with it
        return False
    return any(key in opening for key in _KINETO_KEYS)


@dataclass(eq=False)
class ProfiledRun:
    carrier: "Carrier"

    is_fixed: ClassVar[bool] = True
    runs_user_code: ClassVar[bool] = False

    def workload(self, given: Mapping[str, Any]) -> Options:
        workload = Options.from_dict(given)
        if workload != Options():
            raise self._unchangeable()
        return workload

    def at_hand(self, workload: Options) -> Trace | None:
        return self._trace if workload == Options() else None

    def trace(self, workload: Options) -> Trace:
        if workload != Options():
            raise self._unchangeable()
        return self._trace

    @cached_property
    def _trace(self) -> Trace:
        from runcast.sources.profiler.priced.as_trace import trace_of_steps

        return trace_of_steps(self.carrier.trace, self.carrier.operators)

    def _unchangeable(self) -> RuncastError:
        return RuncastError(
            f"{self.carrier.trace.path} is a profiler's trace, so its workload cannot change. Leave such options out, "
            "or predict the model itself."
        )
