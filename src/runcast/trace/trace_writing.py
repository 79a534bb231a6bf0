"""Writing the file that `trace_file.py` describes and reads. A script's own process does it, with no other package."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, TypeVar

from runcast.base.files.writing import StrPath, write_text
from runcast.trace.trace import Call, Op, Parameter, Segment, Storage, Tensor, Trace, Window

FORMAT = "runcast-profile"
VERSION = 3

Row = TypeVar("Row", Op, Storage, Parameter)


def write_trace(trace: Trace, path: StrPath, totals: Mapping[str, Any]) -> None:
    write_text(path, trace_text(trace, totals) + "\n")


def trace_text(trace: Trace, totals: Mapping[str, Any]) -> str:
    """`totals` head the file for scripts to read. runcast works them out again, so that corrections apply."""
    return json.dumps(trace_document(trace, **totals), separators=(",", ":"), allow_nan=False)


def trace_document(trace: Trace, **totals: Any) -> dict[str, Any]:
    calls: dict[Call, int] = {}
    lines: dict[str, int] = {}
    modules = {path: index for index, path in enumerate(trace.modules)}

    def stored(segment: Segment) -> dict[str, Any]:
        ops = _columns(Op, segment.ops)
        ops["module"] = [modules[path] for path in ops["module"]]
        ops["call"] = _indices(ops["call"], calls)
        if "first_call" in ops:
            ops["first_call"] = _indices(ops["first_call"], calls)
        if "line" in ops:
            ops["line"] = _indices(ops["line"], lines)
        storages = _columns(Storage, segment.storages)
        return {"steps": segment.steps, "aside": segment.aside, "ops": ops, "storages": storages}

    segments = [stored(segment) for segment in trace.segments]
    probe = None if trace.probe is None else [stored(segment) for segment in trace.probe]
    return {
        "format": FORMAT,
        "version": VERSION,
        "name": trace.name,
        **totals,
        "options": trace.options.to_dict(),
        "notes": trace.notes,
        "measured": trace.measured and asdict(trace.measured),
        "loop": trace.loop and asdict(trace.loop),
        "other_optimizers": trace.other_optimizers,
        "cuda_graphs": trace.cuda_graphs,
        "job_options": dict(trace.job_options),
        "unpriced_bytes": trace.unpriced_bytes,
        "versions": dict(trace.versions),
        "max_context": trace.max_context,
        "windows": {path: _window_document(window) for path, window in trace.windows.items()},
        "checkpoint": asdict(trace.checkpoint),
        "modules": list(trace.modules.items()),
        "parameters": _columns(Parameter, trace.parameters),
        "lines": list(lines),
        "calls": [call_document(call) for call in calls],
        "argument_order": [" ".join(call.args) for call in calls],
        "segments": segments,
        "probe": probe,
    }


def _columns(kind: type[Row], rows: Sequence[Row]) -> dict[str, Sequence[Any]]:
    """The rows' values by field, without the fields in which every row has the default."""
    defaults = kind._field_defaults
    columns = zip(*rows, strict=True) if rows else [()] * len(kind._fields)
    return {
        name: column
        for name, column in zip(kind._fields, columns, strict=True)
        if name not in defaults or column.count(defaults[name]) < len(column)
    }


def _indices(values: Iterable[Any], table: dict[Any, int]) -> list[int | None]:
    """Each value's place in the table, to which new ones are added."""
    return [None if value is None else table.setdefault(value, len(table)) for value in values]


def call_document(call: Call) -> dict[str, Any]:
    def encoded(value: Any) -> Any:
        if isinstance(value, Tensor):
            return {name: part for name, part in value._asdict().items() if part != Tensor._field_defaults.get(name)}
        return [encoded(item) for item in value] if isinstance(value, tuple) else value

    optional = {"mutated": call.mutated, "overload": call.overload, "tag": call.tag, "declared": call.declared}
    return {
        "name": call.name,
        "args": {name: encoded(value) for name, value in call.args.items()},
        "outputs": encoded(call.outputs),
        **{name: value for name, value in optional.items() if value},
    }


def _window_document(window: Window) -> dict[str, Any]:
    document = window._asdict()
    if sparsity := document.pop("sparsity"):
        document["sparsity"] = sparsity._asdict()
    return document
