"""A profile, or the file of one. It can change its batch and its what-if quantisation, and nothing else."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar

from cachetools import LRUCache

from runcast.base.errors import RuncastError
from runcast.base.files.documents import read_json
from runcast.sources.inputs import ModelInputs
from runcast.sources.what_if import with_weights_as
from runcast.trace.replica_step import as_one_replica
from runcast.trace.rescaling import at_batch
from runcast.trace.summary import Summary, trace_of
from runcast.trace.trace import Trace
from runcast.trace.trace_writing import FORMAT
from runcast.trace.workload_options import Options

CANNOT_RUN = "a saved profile cannot be run again. Give the model that it was made from."

_MAY_CHANGE = ("batch", "quantize", "trust_remote_code")
_WITH_DEFAULTS = [field.name for field in fields(Options) if field.default is not None]


def recognise(model: object, inputs: ModelInputs) -> "SavedProfile | None":
    trace = trace_of(model) if isinstance(model, Summary) else _read(model)
    if trace is None:
        return None
    if inputs.args is not None or inputs.kwargs or inputs.loss:
        raise RuncastError(CANNOT_RUN)
    return SavedProfile(trace)


def _read(model: object) -> Trace | None:
    if not isinstance(model, str | os.PathLike):
        return None
    path = Path(model).expanduser()
    if not os.path.isfile(path):
        if path.name.lower().endswith((".json", ".json.gz")):
            raise RuncastError(f"cannot read {path}: there is no such file.")
        return None
    document = read_json(path)
    if not isinstance(document, dict):
        return None
    if document.get("format") == FORMAT:
        from runcast.trace.trace_file import trace_from  # only here, since its checks are slow to import

        return trace_from(document, path)
    if {"macs", "phases"} <= document.keys():
        raise RuncastError(f"{path} holds a profile's figures but not its trace. Save the profile with -o, not --json.")
    return None


@dataclass(eq=False)
class SavedProfile:
    saved: Trace

    is_fixed: ClassVar[bool] = True
    runs_user_code: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self._traces: LRUCache[Options, Trace] = LRUCache(maxsize=16)

    def workload(self, given: Mapping[str, Any]) -> Options:
        own = {name: getattr(self.saved.options, name) for name in _WITH_DEFAULTS}
        return Options.from_dict(own | {name: value for name, value in given.items() if value is not None})

    def at_hand(self, workload: Options) -> Trace | None:
        return None if self._traced_otherwise(workload) else self.trace(workload)

    def trace(self, workload: Options) -> Trace:
        if name := self._traced_otherwise(workload):
            raise RuncastError(
                f"the profile of {self.saved.name} was made with {name} {getattr(self.saved.options, name)}. "
                f"For {getattr(workload, name)}, give the model instead of its profile."
            )
        if workload not in self._traces:
            rescaled = at_batch(self.saved, workload.batch) if workload.batch else self.saved
            self._traces[workload] = as_one_replica(with_weights_as(rescaled, workload.quantize))
        return self._traces[workload]

    def _traced_otherwise(self, workload: Options) -> str | None:
        """The first option that only a new trace could change."""
        for name, value in vars(workload).items():
            if name not in _MAY_CHANGE and value not in (None, getattr(self.saved.options, name)):
                return name
        return None
