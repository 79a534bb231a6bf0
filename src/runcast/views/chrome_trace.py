"""A profile in the Trace Event format, which Perfetto and chrome://tracing open."""

import json
from functools import cache
from itertools import takewhile
from operator import eq
from typing import Any

from runcast.trace.counting import work_of
from runcast.trace.describing import describe_options
from runcast.trace.lifetimes import live_bytes
from runcast.trace.summary import Summary, ancestors, trace_of
from runcast.trace.trace import Call
from runcast.views.profile_figures import ROLE_NAMES
from runcast.views.roofline import REFERENCE_DEVICE, reference_roof


def chrome_trace(summary: Summary) -> str:
    """Operators back to back, nested in their phase and modules, with a memory counter."""
    trace = trace_of(summary)
    roof = reference_roof(trace.options)
    measured = summary.modules[""].seconds is not None
    clock = "measured operator times" if measured else f"not measured: roofline times on {REFERENCE_DEVICE}"
    events: list[dict[str, Any]] = [
        {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": f"{trace.name} ({clock})"}},
        {"ph": "M", "pid": 1, "tid": 1, "name": "thread_name", "args": {"name": describe_options(trace)}},
    ]
    now_ns = 0
    open_spans: list[tuple[str, dict[str, Any], int]] = []

    def begin(key: str, name: str, category: str, details: dict[str, Any]) -> None:
        event = {"ph": "X", "pid": 1, "tid": 1, "name": name, "cat": category, "ts": now_ns / 1000, "args": details}
        events.append(event)
        open_spans.append((key, event, now_ns))

    def end_all_but(count: int) -> None:
        while len(open_spans) > count:
            _, event, start_ns = open_spans.pop()
            event["dur"] = (now_ns - start_ns) / 1000

    @cache
    def facts(call: Call) -> dict[str, Any]:
        work = work_of(call)
        inputs = ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in call.inputs[:8])
        moved = work.read_bytes + work.written_bytes
        return {"inputs": inputs, "macs": work.macs, "flops": work.flops, "bytes_moved": moved}

    for segment in trace.segments:
        live = {ROLE_NAMES[role]: sizes for role, sizes in live_bytes(segment).items() if any(sizes)}
        shown: dict[str, int] = {}
        for index, op in enumerate(segment.ops):
            phase = op.phase if segment.steps == 1 else f"{op.phase} (one of {segment.steps} steps)"
            keys = [phase, *ancestors(op.module)]
            kept = sum(takewhile(bool, map(eq, keys, (key for key, _, _ in open_spans))))
            end_all_but(kept)
            if not kept:
                begin(phase, phase, "phase", {"steps": segment.steps})
            for path in keys[max(kept, 1) :]:
                begin(path, path or trace.modules[""], "module", {"class": trace.modules.get(path, "")})
            if changed := {role: sizes[index] for role, sizes in live.items() if sizes[index] != shown.get(role)}:
                events.append({"ph": "C", "pid": 1, "name": "bytes", "ts": now_ns / 1000, "args": shown | changed})
                shown |= changed
            details = facts(op.call)
            begin("", op.call.name, "recomputed" if op.recomputed else "operator", details)
            seconds = op.seconds if measured else roof.seconds(details["flops"], details["bytes_moved"])
            now_ns += max(round((seconds or 0) * 1e9), 1)
            end_all_but(len(keys))
        end_all_but(0)
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}, separators=(",", ":")) + "\n"
