"""A trace from its document. `trace_file.py` first checks a document that runcast did not just write itself."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from runcast.trace.trace import (
    Call,
    Checkpoint,
    Op,
    Parameter,
    Segment,
    Sparsity,
    Storage,
    Tensor,
    Trace,
    Window,
)
from runcast.trace.trace_writing import Row
from runcast.trace.workload_options import Options

Document = Mapping[str, Any]


def own_trace_from(document: Document) -> Trace:
    """For the document of a traced model, as JSON gives it back. It has no loop and no measured times."""
    checkpoint = {name: _tuples(value) for name, value in document["checkpoint"].items()}
    windows = {
        path: Window(**window | {"sparsity": Sparsity(**window["sparsity"]) if "sparsity" in window else None})
        for path, window in document["windows"].items()
    }
    return trace_of_parts({**document, "checkpoint": Checkpoint(**checkpoint), "windows": windows}, _own_call)


def _tuples(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _own_call(document: Document) -> Call:
    return call_of(document, lambda tensor: Tensor(**{name: _tuples(part) for name, part in tensor.items()}))


def call_of(document: Document, tensor_from: Callable[[Document], Tensor]) -> Call:
    def decoded(value: Any) -> Any:
        if isinstance(value, dict):
            return tensor_from(value)
        return tuple(map(decoded, value)) if isinstance(value, list) else value

    return Call(
        name=str(document["name"]),
        args={name: decoded(value) for name, value in document["args"].items()},
        outputs=decoded(document["outputs"]),
        mutated=tuple(document.get("mutated", ())),
        overload=document.get("overload", ""),
        tag=document.get("tag", ""),
        declared=decoded(document.get("declared")),
    )


def trace_of_parts(parts: Document, call_from: Callable[[Document], Call]) -> Trace:
    """`parts` are those of a document, but its checkpoint, windows, loop and measured times are objects."""
    calls = [
        call_from(call | {"args": {name: call["args"][name] for name in order.split()}})
        for call, order in zip(parts["calls"], parts["argument_order"], strict=True)
    ]

    def segments(stored: Sequence[Document]) -> tuple[Segment, ...]:
        return tuple(_segment(each, parts, calls) for each in stored)

    return Trace(
        name=parts["name"],
        options=Options.from_dict(parts["options"]),
        segments=segments(parts["segments"]),
        modules=dict(parts["modules"]),
        parameters=_rows(Parameter, {**parts["parameters"], "shape": list(map(tuple, parts["parameters"]["shape"]))}),
        notes=tuple(parts["notes"]),
        measured=parts["measured"],
        versions=parts["versions"],
        max_context=parts["max_context"],
        windows=parts["windows"],
        loop=parts["loop"],
        probe=None if parts["probe"] is None else segments(parts["probe"]),
        checkpoint=parts["checkpoint"],
        other_optimizers=tuple(parts["other_optimizers"]),
        cuda_graphs=parts["cuda_graphs"],
        job_options=parts["job_options"],
        unpriced_bytes=parts["unpriced_bytes"],
    )


def _segment(stored: Document, parts: Document, calls: Sequence[Call]) -> Segment:
    ops, paths = stored["ops"], [path for path, _ in parts["modules"]]
    columns = {
        **ops,
        "call": [calls[index] for index in ops["call"]],
        "module": [paths[index] for index in ops["module"]],
        "reads": list(map(tuple, ops["reads"])),
        "writes": list(map(tuple, ops["writes"])),
    }
    if ops.get("first_call"):
        columns["first_call"] = [None if index is None else calls[index] for index in ops["first_call"]]
    if ops.get("line"):
        columns["line"] = [parts["lines"][index] for index in ops["line"]]
    return Segment(_rows(Op, columns), _rows(Storage, stored["storages"]), stored["steps"], stored["aside"])


def _rows(kind: type[Row], columns: Mapping[str, Sequence[Any] | None]) -> tuple[Row, ...]:
    length = len(columns[kind._fields[0]] or ())
    filled = []
    for name in kind._fields:
        column = columns.get(name)
        filled.append([kind._field_defaults[name]] * length if column is None else column)
    return tuple(map(kind._make, zip(*filled, strict=True)))
