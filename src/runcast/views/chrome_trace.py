"""A profile in the Trace Event format, which Perfetto and chrome://tracing open."""

import json
from functools import cache
from typing import Any, NamedTuple

from runcast.trace.counting import work_of
from runcast.trace.describing import describe_options
from runcast.trace.lifetimes import live_bytes
from runcast.trace.summary import Summary, ancestors, trace_of
from runcast.trace.trace import Call, Op, Segment, Trace
from runcast.views.profile_figures import ROLE_NAMES
from runcast.views.roofline import REFERENCE_DEVICE, Roof, reference_roof

Event = dict[str, Any]


def chrome_trace(summary: Summary) -> str:
    """Operators back to back, nested in their phase and modules, with a memory counter."""
    trace = trace_of(summary)
    is_measured = summary.modules[""].seconds is not None
    clock = "measured operator times" if is_measured else f"not measured: roofline times on {REFERENCE_DEVICE}"
    track = _Track(trace, roof=None if is_measured else reference_roof(trace.options))
    for segment in trace.segments:
        track.add_segment(segment)
    names = [
        {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": f"{trace.name} ({clock})"}},
        {"ph": "M", "pid": 1, "tid": 1, "name": "thread_name", "args": {"name": describe_options(trace)}},
    ]
    return json.dumps({"traceEvents": names + track.events, "displayTimeUnit": "ns"}, separators=(",", ":")) + "\n"


class _OpenSpan(NamedTuple):
    key: str  # a phase, or a module's path
    event: Event
    start_ns: int


class _Track:
    """The events of one thread. With a roof, its limits stand in for measured times."""

    def __init__(self, trace: Trace, roof: Roof | None) -> None:
        self.events: list[Event] = []
        self._classes, self._roof = trace.modules, roof
        self._now_ns = 0
        self._open: list[_OpenSpan] = []
        self._details = cache(_details)

    def add_segment(self, segment: Segment) -> None:
        live = {ROLE_NAMES[role]: sizes for role, sizes in live_bytes(segment).items() if any(sizes)}
        counter: dict[str, int] = {}
        for index, op in enumerate(segment.ops):
            self._enter(op, segment.steps)
            if (in_use := {role: sizes[index] for role, sizes in live.items()}) != counter:
                self.events.append({"ph": "C", "pid": 1, "name": "bytes", "ts": self._now_ns / 1000, "args": in_use})
                counter = in_use
            self._run(op)
        self._end_all_but(0)

    def _enter(self, op: Op, steps: int) -> None:
        """Ends the spans that the operator is outside of, and begins those of its phase and modules."""
        phase = op.phase if steps == 1 else f"{op.phase} (one of {steps} steps)"
        keys = [phase, *ancestors(op.module)]
        kept = 0
        while kept < min(len(keys), len(self._open)) and self._open[kept].key == keys[kept]:
            kept += 1
        self._end_all_but(kept)
        if not kept:
            self._begin(phase, phase, "phase", {"steps": steps})
        for path in keys[len(self._open) :]:
            self._begin(path, path or self._classes[""], "module", {"class": self._classes.get(path, "")})

    def _run(self, op: Op) -> None:
        details = self._details(op.call)
        self._begin("", op.call.name, "recomputed" if op.recomputed else "operator", details)
        seconds = self._roof.seconds(details["flops"], details["bytes_moved"]) if self._roof else op.seconds
        self._now_ns += max(round((seconds or 0) * 1e9), 1)
        self._end_all_but(len(self._open) - 1)

    def _begin(self, key: str, name: str, category: str, details: dict[str, Any]) -> None:
        start = self._now_ns / 1000
        event = {"ph": "X", "pid": 1, "tid": 1, "name": name, "cat": category, "ts": start, "args": details}
        self.events.append(event)
        self._open.append(_OpenSpan(key, event, self._now_ns))

    def _end_all_but(self, count: int) -> None:
        while len(self._open) > count:
            span = self._open.pop()
            span.event["dur"] = (self._now_ns - span.start_ns) / 1000


def _details(call: Call) -> dict[str, Any]:
    work = work_of(call)
    inputs = ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in call.inputs[:8])
    moved = work.read_bytes + work.written_bytes
    return {"inputs": inputs, "macs": work.macs, "flops": work.flops, "bytes_moved": moved}
