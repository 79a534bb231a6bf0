"""The saved profile: one JSON document, in which ops refer to tables of distinct calls, modules and lines.

Ops, storages and parameters are stored as named columns, and a column that holds nothing but its default is left out.
A reader passes over keys and columns that it does not know, so an optional one can be added without a new version.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, TypeAdapter

from runcast.base.errors import RuncastError, describe
from runcast.base.files.documents import check_format, read_json
from runcast.base.files.writing import StrPath
from runcast.trace.counting import work_of
from runcast.trace.file_migration import to_version_3
from runcast.trace.steps import NotLinear, call_at
from runcast.trace.trace import (
    ITEM_BYTES,
    LAYOUTS,
    PHASES,
    ROLES,
    SHARDINGS,
    Call,
    Checkpoint,
    Loop,
    Measured,
    Segment,
    Tensor,
    Trace,
    Window,
)
from runcast.trace.trace_reading import call_of, trace_of_parts
from runcast.trace.trace_writing import FORMAT, VERSION
from runcast.trace.workload_options import FP8_FORMATS

_Index = Annotated[int, Field(ge=0, lt=2**63)]


@dataclass
class _OpColumns:
    """The fields of `Op`. Its calls, module and line are indices into the document's tables of those."""

    call: list[_Index]
    module: list[_Index]
    phase: list[Literal[*PHASES]]  # type: ignore[valid-type]
    reads: list[tuple[_Index, ...]]
    writes: list[tuple[_Index, ...]]
    views: list[_Index] | None = None
    module_calls: list[_Index] | None = None
    recomputed: list[bool] | None = None
    first_call: list[_Index | None] | None = None
    seconds: list[float | None] | None = None
    compiled: list[bool] | None = None
    stream: list[_Index] | None = None
    line: list[_Index] | None = None


@dataclass
class _StorageColumns:
    size_bytes: list[NonNegativeInt]
    dtype: list[Literal[*ITEM_BYTES]]  # type: ignore[valid-type]
    role: list[Literal[*ROLES]]  # type: ignore[valid-type]
    born: list[int]
    freed: list[int]
    batch_power: list[_Index] | None = None
    token_power: list[_Index] | None = None
    name: list[str] | None = None


@dataclass
class _ParameterColumns:
    name: list[str]
    shape: list[tuple[_Index, ...]]
    dtype: list[str]
    trainable: list[bool]
    quantized: list[str] | None = None


@dataclass
class _StoredSegment:
    steps: PositiveInt
    ops: _OpColumns
    storages: _StorageColumns
    aside: bool = False


@dataclass
class _Document:
    name: str
    options: dict[str, Any]
    notes: tuple[str, ...]
    measured: Measured | None
    versions: dict[str, str]
    modules: list[tuple[str, str]]  # path and class; a list, since their order matters
    parameters: _ParameterColumns
    calls: list[dict[str, Any]]
    argument_order: list[str]  # for each call, since formatters sort an object's keys
    segments: Annotated[list[_StoredSegment], Field(min_length=1)]
    max_context: PositiveInt | None = None
    windows: dict[str, Window] = field(default_factory=dict)
    loop: Loop | None = None
    lines: tuple[str, ...] = ()
    probe: list[_StoredSegment] | None = None
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    other_optimizers: tuple[str, ...] = ()
    cuda_graphs: bool = False
    job_options: dict[str, bool | int | str] = field(default_factory=dict)
    unpriced_bytes: NonNegativeInt = 0


_adapter = cache(TypeAdapter)


def read_trace(path: StrPath) -> Trace:
    return trace_from(read_json(path), path)


def trace_from(document: Any, source: object) -> Trace:
    check_format(document, source, name=FORMAT, version=VERSION)
    try:
        if document["version"] < 3:
            document = to_version_3(document)
        trace = _trace(_adapter(_Document).validate_python(document))
        _check(trace)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, NotLinear) as error:
        raise RuncastError(f"{source} is a damaged profile ({describe(error)}). Profile the model again.") from error
    return trace


def _expect(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"invalid {what}")


def _tensor(document: Mapping[str, Any]) -> Tensor:
    tensor: Tensor = _adapter(Tensor).validate_python(document)
    _expect(tensor.dtype in ITEM_BYTES and tensor.layout in LAYOUTS and _are_sizes(tensor.shape), "tensor")
    return tensor


def _are_sizes(shape: tuple[int, ...]) -> bool:
    return all(0 <= size < 2**63 for size in shape)


def call_from(document: Mapping[str, Any]) -> Call:
    call = call_of(document, _tensor)
    _expect(work_of(call).flops >= 0, "call")
    return call


def _trace(document: _Document) -> Trace:
    def segments(stored: list[_StoredSegment]) -> list[dict[str, Any]]:
        return [vars(each) | {"ops": vars(each.ops), "storages": vars(each.storages)} for each in stored]

    tables = {
        "parameters": vars(document.parameters),
        "segments": segments(document.segments),
        "probe": None if document.probe is None else segments(document.probe),
    }
    return trace_of_parts(vars(document) | tables, call_from)


def _check(trace: Trace) -> None:
    """Checks what the types of the document cannot say."""
    _expect("" in trace.modules, "model")
    for window in trace.windows.values():
        _expect(window.tokens > 0 if window.chunked else window.tokens >= 0, "window")
        if sparsity := window.sparsity:
            is_valid = min(sparsity[1:]) >= 0 and min(sparsity.compression, sparsity.index_compression) >= 1
            _expect(is_valid, "sparse attention")
    _expect(all(0 < size <= 8 for size in trace.checkpoint.bytes_per_weight.values()), "size of a weight")
    _expect(trace.checkpoint.fp8_format in FP8_FORMATS, "format of fp8 weights")
    _expect(trace.checkpoint.kv_cache_dtype in (None, "fp8", "nvfp4"), "type of the cache")
    if trace.loop:
        _check_loop(trace.loop)
    for segment in (*trace.segments, *(trace.probe or ())):
        _check_segment(segment)


def _check_loop(loop: Loop) -> None:
    layout, outlook = loop.layout, loop.memory_outlook
    _expect(min(loop.steps, layout.dp, layout.tp, layout.accumulate) > 0, "loop")
    _expect(layout.shard in SHARDINGS and (layout.shard_group is None or layout.shard_group > 0), "sharding")
    _expect(outlook.growth_bytes >= 0 and outlook.unseen_growth_steps >= 0, "growth of memory")


def _check_segment(segment: Segment) -> None:
    ops, storages = segment.ops, segment.storages
    operands = {call: (len(call.inputs), len(call.outputs)) for call in {op.call for op in ops}}
    _expect(all(operands[op.call] == (len(op.reads), len(op.writes)) for op in ops), "operands")
    _expect(all(index < len(storages) for op in ops for index in op.reads + op.writes), "storage index")
    _expect(all(-1 <= each.born <= each.freed <= len(ops) for each in storages), "lifetime")
    for first, last in {(op.first_call, op.call) for op in ops if op.first_call}:
        call_at(first, last, 0, segment.steps)
