"""Each operator's measured time, beside what the step model expects of it on that device."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from runcast.sources.profiler.priced.operators import MeasuredOperator
from runcast.sources.profiler.recorded import ProfiledInput


@dataclass(frozen=True, kw_only=True)
class OperatorTime:
    """All the calls of one operator on the same shapes, in the mean step. None stands for what is not known."""

    name: str  # a kernel's own, where it has no operator
    family: str
    dtype: str | None  # of its arithmetic
    shapes: tuple[tuple[int, ...], ...] | None  # of its tensor inputs
    calls: float
    seconds: float
    expected_seconds: float | None
    flops: float | None
    moved_bytes: float | None  # the least that it must read and write
    source: str | None  # of its first call
    kernels: tuple[str, ...]  # the names of those that it launches


def operator_times(
    operators: Sequence[MeasuredOperator], steps: int, expected: Mapping[MeasuredOperator, float]
) -> list[OperatorTime]:
    """The slowest first."""
    alike: dict[object, list[MeasuredOperator]] = defaultdict(list)
    for each in operators:
        alike[each.name, _shapes(each), each.dtype if each.calls else "", each in expected].append(each)
    times = [_merged(group, steps, expected) for group in alike.values()]
    return sorted(times, key=lambda each: -each.seconds)


def _shapes(measured: MeasuredOperator) -> tuple[tuple[int, ...], ...] | None:
    """An operator without a formula stands for its calls on all shapes."""
    if not measured.calls or measured.operator is None:
        return None
    inputs: list[ProfiledInput] = []
    for each in measured.operator.inputs or ():
        inputs += each.tensors or ([each] if each.shape else [])
    return tuple(each.shape for each in inputs)


def _merged(group: Sequence[MeasuredOperator], steps: int, expected: Mapping[MeasuredOperator, float]) -> OperatorTime:
    main = max(group, key=lambda each: each.seconds)
    counts = [len(each.runs) / steps for each in group]

    def total(values: Sequence[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return sum(value * count for value, count in zip(known, counts, strict=True)) if known == values else None

    # Without a formula, each kernel is a run of its own, and one call may launch several.
    calls = {
        run[0].operator if each.operator and not each.operator.is_annotation else run[0]
        for each in group
        for run in each.runs
    }
    return OperatorTime(
        name=main.name,
        family=main.family,
        dtype=main.dtype or None,
        shapes=_shapes(main),
        calls=len(calls) / steps,
        seconds=sum(each.seconds for each in group) / steps,
        expected_seconds=total([expected.get(each) for each in group]),
        flops=total([each.flops for each in group]),
        moved_bytes=total([each.moved_bytes for each in group]),
        source=(main.operator.source if main.operator else "") or None,
        kernels=tuple(dict.fromkeys(kernel.name for each in group for kernel in each.runs[0])),
    )
