"""The saved profile: one JSON document, in which ops refer to tables of distinct calls, modules and lines.

Version 2 only adds keys, and columns at the end of rows, so one reader with defaults opens both versions.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, TypeAdapter

from runcast.base.errors import RuncastError, describe
from runcast.base.files.documents import check_format, read_json
from runcast.base.files.writing import StrPath, write_text
from runcast.trace.counting import work_of
from runcast.trace.steps import NotLinear, call_at
from runcast.trace.trace import (
    ITEM_BYTES,
    LAYOUTS,
    PHASES,
    ROLES,
    Call,
    Checkpoint,
    Loop,
    Measured,
    Op,
    Parameter,
    Segment,
    Storage,
    Tensor,
    Trace,
    Window,
)
from runcast.trace.workload_options import Options

FORMAT = "runcast-profile"
VERSION = 2

_Index = Annotated[int, Field(ge=0, lt=2**63)]
_Indices = tuple[_Index, ...]
# An `Op`, with indices for its calls, module and phase. `_Segment.marks` has its last three fields.
_Row = tuple[_Index, _Index, _Index, _Indices, _Indices, _Index, _Index, bool, _Index | None, float | None]


@dataclass
class _Segment:
    steps: PositiveInt
    ops: list[_Row]
    storages: list[tuple[NonNegativeInt, Literal[*ITEM_BYTES], Literal[*ROLES], int, int, _Index, _Index, str]]  # type: ignore[valid-type]
    aside: bool = False
    marks: list[tuple[bool, _Index, _Index]] | None = None


@dataclass
class _Document:
    name: str
    options: dict[str, Any]
    notes: tuple[str, ...]
    measured: Measured | None
    versions: dict[str, str]
    modules: list[tuple[str, str]]
    parameters: tuple[Parameter, ...]
    stages: Annotated[list[_Segment], Field(min_length=1)]
    max_context: PositiveInt | None = None
    windows: dict[str, Window] | None = None
    loop: Loop | None = None
    lines: tuple[str, ...] = ()
    probe: list[_Segment] | None = None
    checkpoint: Checkpoint = field(default_factory=Checkpoint)


_adapter = cache(TypeAdapter)


def write_trace(trace: Trace, path: StrPath, totals: Mapping[str, Any]) -> None:
    write_text(path, trace_text(trace, totals) + "\n")


def trace_text(trace: Trace, totals: Mapping[str, Any]) -> str:
    """`totals` head the file for scripts to read. runcast works them out again, so that corrections apply."""
    calls: dict[Call, int] = {}
    lines: dict[str, int] = {}
    modules = {path: index for index, path in enumerate(trace.modules)}

    def row(op: Op) -> list[Any]:
        call, first = (each and calls.setdefault(each, len(calls)) for each in (op.call, op.first_call))
        head = [call, modules[op.module], PHASES.index(op.phase), op.reads, op.writes]
        return [*head, op.views, op.module_calls, int(op.recomputed), first, op.seconds]

    def stored(segment: Segment) -> dict[str, Any]:
        document = {"steps": segment.steps, "ops": [row(op) for op in segment.ops], "storages": segment.storages}
        if any(op.compiled or op.stream or op.line for op in segment.ops):
            document["marks"] = [
                (int(op.compiled), op.stream, lines.setdefault(op.line, len(lines))) for op in segment.ops
            ]
        return document | ({"aside": True} if segment.aside else {})

    segments, probe = [stored(each) for each in trace.segments], trace.probe and [stored(each) for each in trace.probe]
    document = {
        "format": FORMAT,
        "version": VERSION,
        "name": trace.name,
        **totals,
        "options": trace.options.to_dict(),
        "notes": trace.notes,
        "measured": trace.measured and asdict(trace.measured),
        "loop": trace.loop and asdict(trace.loop),
        "versions": dict(trace.versions),
        "max_context": trace.max_context,
        "windows": dict(trace.windows),
        "checkpoint": asdict(trace.checkpoint),
        "modules": list(trace.modules.items()),
        "parameters": [each if each.quantized else each[:-1] for each in trace.parameters],
        "lines": list(lines),
        "calls": [call_document(call) for call in calls],
        # The order of a call's arguments matters, and formatters sort an object's keys.
        "argument_order": [" ".join(call.args) for call in calls],
        "stages": segments,
        "probe": probe,
    }
    return json.dumps(document, separators=(",", ":"), allow_nan=False)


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


def read_trace(path: StrPath) -> Trace:
    return trace_from(read_json(path), path)


def trace_from(document: Any, source: object) -> Trace:
    check_format(document, source, name=FORMAT, version=VERSION)
    try:
        return _trace(_adapter(_Document).validate_python(document), _calls(document))
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, NotLinear) as error:
        raise RuncastError(f"{source} is a damaged profile ({describe(error)}). Profile the model again.") from error


def _expect(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"invalid {what}")


def _decoded(value: Any) -> Any:
    if isinstance(value, dict):
        tensor = _adapter(Tensor).validate_python(value)
        _expect(tensor.dtype in ITEM_BYTES and tensor.layout in LAYOUTS and _are_sizes(tensor.shape), "tensor")
        return tensor
    return tuple(map(_decoded, value)) if isinstance(value, list) else value


def _are_sizes(shape: tuple[int, ...]) -> bool:
    return all(0 <= size < 2**63 for size in shape)


def call_from(document: dict[str, Any]) -> Call:
    call = Call(
        name=str(document["name"]),
        args={name: _decoded(value) for name, value in document["args"].items()},
        outputs=_decoded(document["outputs"]),
        mutated=tuple(document.get("mutated", ())),
        overload=document.get("overload", ""),
        tag=document.get("tag", ""),
        declared=_decoded(document.get("declared")),
    )
    _expect(work_of(call).flops >= 0, "call")
    return call


def _calls(document: dict[str, Any]) -> list[Call]:
    if "argument_order" not in document:
        if next(iter(document)) != "format":
            raise ValueError("its keys were reordered, which loses the order of each call's arguments")
        return [call_from(call) for call in document["calls"]]
    pairs = zip(document["calls"], document["argument_order"], strict=True)
    return [call_from(call | {"args": {name: call["args"][name] for name in order.split()}}) for call, order in pairs]


def _segment(stored: _Segment, document: _Document, calls: list[Call]) -> Segment:
    storages = tuple(map(Storage._make, stored.storages))
    marks: Any = stored.marks or [(False, 0, None)] * len(stored.ops)
    ops = tuple(
        Op._make(
            (
                *(calls[call], document.modules[module][0], PHASES[phase], *counts),
                *(None if first is None else calls[first], seconds),
                *(compiled, stream, "" if line is None else document.lines[line]),
            )
        )
        for (call, module, phase, *counts, first, seconds), (compiled, stream, line) in zip(
            stored.ops, marks, strict=True
        )
    )
    operands = {call: (len(call.inputs), len(call.outputs)) for call in {op.call for op in ops}}
    _expect(all(operands[op.call] == (len(op.reads), len(op.writes)) for op in ops), "operands")
    _expect(all(index < len(storages) for op in ops for index in op.reads + op.writes), "storage index")
    _expect(all(-1 <= each.born <= each.freed <= len(ops) for each in storages), "lifetime")
    for first, last in {(op.first_call, op.call) for op in ops if op.first_call}:
        call_at(first, last, 0, stored.steps)
    return Segment(ops, storages, stored.steps, stored.aside)


def _trace(document: _Document, calls: list[Call]) -> Trace:
    modules, loop, windows = dict(document.modules), document.loop, document.windows or {}
    _expect("" in modules and all(_are_sizes(each.shape) for each in document.parameters), "model")
    _expect(all(each.tokens > 0 for each in windows.values()), "window")
    _expect(all(0 < size <= 8 for size in document.checkpoint.bytes_per_weight.values()), "size of a weight")
    _expect(document.checkpoint.kv_cache_dtype in (None, "fp8", "nvfp4"), "type of the cache")
    _expect(not loop or min(loop.steps, loop.devices, loop.replicas, loop.passes) > 0, "loop")
    built: dict[str, Any] = {
        "options": Options.from_dict(document.options),
        "segments": tuple(_segment(each, document, calls) for each in document.stages),
        "probe": None if document.probe is None else tuple(_segment(each, document, calls) for each in document.probe),
        "modules": modules,
        "windows": windows,
    }
    return Trace(**{name: value for name, value in vars(document).items() if name not in ("lines", "stages")} | built)
