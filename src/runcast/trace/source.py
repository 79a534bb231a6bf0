"""What every way into runcast offers. `runcast.sources` has them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from runcast.base.errors import RuncastError
from runcast.trace.trace import Trace
from runcast.trace.workload_options import Options


class Source(Protocol):
    """It gives the trace of a workload, and alone decides whether to rescale, to trace again or to use the cache."""

    @property
    def is_fixed(self) -> bool:
        """Whether its trace was made earlier, so that only what rescaling can do may change."""

    @property
    def runs_user_code(self) -> bool:
        """Whether a new trace runs code that the user wrote. `trust_remote_code` is an option of the workload."""

    def workload(self, given: Mapping[str, Any]) -> Options:
        """The workload that these options ask for, with the source's own defaults."""

    def at_hand(self, workload: Options) -> Trace | None:
        """The trace, if no model has to be run for it."""

    def trace(self, workload: Options) -> Trace:
        """Equal workloads give the same object. Raises RuncastError if it cannot give this one."""


@dataclass(frozen=True)
class OneTrace:
    """A source that has one trace and no model."""

    traced: Trace
    traced_workload: Options

    is_fixed: ClassVar[bool] = True
    runs_user_code: ClassVar[bool] = False

    def workload(self, given: Mapping[str, Any]) -> Options:
        return Options.from_dict(given)

    def at_hand(self, workload: Options) -> Trace | None:
        return self.traced if workload == self.traced_workload else None

    def trace(self, workload: Options) -> Trace:
        if trace := self.at_hand(workload):
            return trace
        raise RuncastError(f"{self.traced.name} was traced for another workload, and its model is not at hand.")
