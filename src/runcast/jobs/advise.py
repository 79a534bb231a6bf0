"""`runcast.advise`"""

from collections.abc import Mapping
from typing import Any

from runcast.base.errors import RuncastError
from runcast.base.options import options_of, take, with_keywords
from runcast.hardware.device import Device
from runcast.jobs.planning.advice import Advice, advise_on
from runcast.jobs.predict import find_devices, summary_of
from runcast.jobs.prediction.predictor import Predictor
from runcast.jobs.prediction.question import Question
from runcast.jobs.profile import NotTraced, may_trace, saved_profile
from runcast.trace.summary import Summary, trace_of
from runcast.trace.trace import Trace


@with_keywords(Question)
def advise(model: Any, *, on: str | Device, **options: Any) -> Advice:
    """What would make a workload fit on one device, or make it faster there. It takes what `predict` takes."""
    devices = find_devices(on)
    if len(devices) != 1:
        raise RuncastError(f"advice is for one device at a time, and {len(devices)} were named.")
    return Adviser(model, options).advise(devices[0])


class Adviser:
    """Holds the traces that the devices share. Without `traces`, it uses only those that the cache has."""

    def __init__(
        self, model: Any, options: Mapping[str, Any], summary: Summary | None = None, *, traces: bool = True
    ) -> None:
        asked = options_of(Question)
        self._asked = {name: value for name, value in options.items() if name in asked}
        self._workload = {name: value for name, value in options.items() if name not in asked}
        self._model, self._may_trace = saved_profile(model) or model, traces
        self.is_saved = isinstance(self._model, Summary)
        base = trace_of(summary or summary_of(self._model, self._workload))
        self._traces: dict[tuple[tuple[str, Any], ...], Trace | None] = {(): base}
        measured = self._asked.get("measured_seconds")
        self.is_scaled = bool(base.measured if measured is None else measured)

    def advise(self, device: Device) -> Advice:
        if self.is_scaled:
            raise RuncastError(
                "a measured time says nothing of a changed workload. For advice, leave --measured out, "
                "or pass --unscaled with a measured profile."
            )
        base = self._varied({})
        assert base is not None
        return advise_on(device, base, self._varied)

    def _varied(self, changes: Mapping[str, Any]) -> Predictor | None:
        changed = {name: value for name, value in changes.items() if name != "on"}
        asked = options_of(Question)
        question = take(Question, self._asked | {name: changed.pop(name) for name in asked if name in changed})
        if (key := tuple(sorted(changed.items()))) not in self._traces:
            self._traces[key] = self._traced(changed)
        return Predictor(trace, question) if (trace := self._traces[key]) else None

    def _traced(self, changes: dict[str, Any]) -> Trace | None:
        if self.is_saved and changes.keys() - {"batch", "quantize"}:
            return None
        token = may_trace.set(self._may_trace)
        try:
            return trace_of(summary_of(self._model, self._workload | changes))
        except NotTraced:
            return None
        finally:
            may_trace.reset(token)
