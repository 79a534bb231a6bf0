"""From examples and a request to a plan for each range of shapes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from torch import Tensor, nn

from runcast.base.errors import RuncastError, describe
from runcast.base.progress import progress
from runcast.base.timing.sampling import time_once
from runcast.placement.backends.protocol import EAGER
from runcast.placement.capture.call_capture import Arguments, call_flattener, call_like
from runcast.placement.capture.exporting import CaptureError
from runcast.placement.capture.snapshot import copy_model
from runcast.placement.capture.structure import OpaqueError, Structure
from runcast.placement.planning.decisions import ContenderSummary, ProbeSummary, RangeSummary
from runcast.placement.planning.plan_runner import RestingClock
from runcast.placement.planning.problem import PlacementProblem
from runcast.placement.ranges.contenders import BACKENDS, PRECISIONS, build_contenders
from runcast.placement.ranges.dynamic_graph import DynamicGraph, export_dynamic
from runcast.placement.ranges.free_axes import probes_near, with_free_axes
from runcast.placement.ranges.probing import Probe, Reference
from runcast.placement.ranges.racing import LAYERS, Standings, beats_eager, fastest, race_at
from runcast.placement.ranges.region import RangePlan, RangeRegion
from runcast.placement.ranges.shape_range import (
    AXIS_NAMES,
    Bounds,
    ShapeRange,
    Sizes,
    infer_range,
    resized,
    without_sizes,
)
from runcast.placement.runtime.regions import Events, Region


@dataclass(frozen=True, slots=True, kw_only=True)
class RangeRequest:
    """`examples` stretch a range and calibrate int8, but are not planned layer by layer."""

    examples: Sequence[Arguments] = ()
    batches: Bounds | None = None
    lengths: Bounds | None = None
    precision: str | None = None
    for_saving: bool = False
    frees_axes: bool = True  # the batch and the length also vary where nothing else gives their sizes

    def __post_init__(self) -> None:
        for name, bounds in (("batches", self.batches), ("lengths", self.lengths)):
            is_pair = isinstance(bounds, tuple | list) and [type(size) for size in bounds] == [int, int]
            if bounds is not None and not (is_pair and 1 <= bounds[0] <= bounds[1]):
                raise RuncastError(f"{name} is the least and the greatest size, such as (1, 16), not {bounds!r}.")
        if self.precision not in (None, *PRECISIONS):
            raise RuncastError(f"precision is {' or '.join(PRECISIONS)}, not {self.precision!r}.")


@dataclass
class RangeOutcome:
    plans: list[RangePlan] = field(default_factory=list)
    summaries: list[RangeSummary] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)  # clauses such as "it keeps state between calls"
    why_not_free: list[str] = field(default_factory=list)  # the same, where only the free axes are lost


@dataclass(frozen=True, slots=True)
class _FlatCall:
    call: Arguments
    layout: Structure
    tensors: list[Tensor]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(tensor.shape) for tensor in self.tensors]


def kinds_of_call(model: nn.Module, calls: Sequence[Arguments]) -> list[list[_FlatCall]]:
    """Calls are of one kind if they differ only in their tensors' sizes and values."""
    kinds: dict[object, list[_FlatCall]] = {}
    for number, call in enumerate(calls):
        tensors: list[Tensor] = []
        try:
            layout = call_flattener(model.forward)(*call, tensors)
        except (OpaqueError, TypeError, ValueError):
            layout, tensors = ("opaque", number), []
        kinds.setdefault(without_sizes(layout), []).append(_FlatCall(call, layout, tensors))
    return list(kinds.values())


def plan_ranges(
    model: nn.Module, snapshot: nn.Module, problem: PlacementProblem, request: RangeRequest, refusal: str | None
) -> RangeOutcome:
    """`snapshot` runs the plan made layer by layer. `refusal` says why the model was not captured whole."""
    outcome = RangeOutcome()
    is_asked_for = request.batches or request.lengths or request.precision or request.for_saving
    frees_axes = request.frees_axes and not problem.roster.present.keys().isdisjoint(BACKENDS)

    def attempt(calls: Sequence[_FlatCall], *, free: bool) -> tuple[RangePlan | None, RangeSummary]:
        if refusal:
            raise CaptureError(refusal)
        return _plan(copy_model(model, share_with=problem.model), snapshot, problem, request, calls, free=free)

    for calls in kinds_of_call(model, [*problem.calls, *request.examples]):
        is_wanted = is_asked_for or any(call.shapes != calls[0].shapes for call in calls)
        plan, summary = None, None
        if frees_axes:
            try:
                plan, summary = attempt(calls, free=True)
            except CaptureError as error:
                outcome.why_not_free += [] if is_wanted else [str(error)]
        if is_wanted and (plan is None or (request.for_saving and not plan.savable)):
            try:
                plan, summary = attempt(calls, free=False)
            except CaptureError as error:
                outcome.refusals.append(str(error))
                continue
        outcome.summaries += [summary] if summary else []
        outcome.plans += [plan] if plan else []
    return outcome


def _pinned_backend(problem: PlacementProblem) -> str | None:
    """A whole graph can honour pins only if they put all of it on one backend."""
    pins = {problem.pins.get(node) for capture in problem.captures for node in capture.graph.nodes} or {None}
    if len(pins) > 1 or not pins <= {None, *BACKENDS}:
        raise CaptureError("a pin or a bypass keeps it from running whole on one backend")
    return pins.pop()


def _plan(
    model: nn.Module,
    snapshot: nn.Module,
    problem: PlacementProblem,
    request: RangeRequest,
    calls: Sequence[_FlatCall],
    *,
    free: bool,
) -> tuple[RangePlan | None, RangeSummary]:
    pin, first = _pinned_backend(problem), calls[0]
    if not first.tensors or not all(tensor.is_cpu for tensor in (*first.tensors, *model.parameters())):
        raise CaptureError("it takes no tensors, or they are not on the CPU")
    if not all(tensor.numel() for call in calls for tensor in call.tensors):
        raise CaptureError("an example holds an empty tensor")
    wanted = infer_range([call.shapes for call in calls], request.batches, request.lengths)
    reference = Reference(model, first.call, first.layout, [tensor.detach().clone() for tensor in first.tensors])
    if free:
        graph, probes = _with_free_axes(reference, wanted, calls, problem, request)
    else:
        with progress("Running the model across the range"):
            probes = list(_probes(reference, wanted, wanted.probes(), calls, problem, request))
        with progress("Exporting the whole graph"):
            graph = export_dynamic(model, reference, first.tensors, wanted)
        reference.accept_state()
        if graph.range != wanted:
            probes = list(_probes(reference, graph.range, graph.range.probes(), calls, problem, request))
    with progress("Compiling the whole graph"):
        # Every other example is kept from int8's scales, so that the error covers inputs that are new to them.
        examples = [[tensor.detach() for tensor in call.tensors] for call in calls[::2]]
        backends = [pin] if pin else problem.roster.present
        built = build_contenders(graph, backends, request.precision, examples, problem.threads)
    entries = Standings(
        {name: each for name, each in built.items() if not isinstance(each, str)},
        {name: each for name, each in built.items() if isinstance(each, str)},
    )
    plan = RangePlan(
        range=graph.range,
        input_layout=first.layout,
        output_layout=reference.output_layout,
        order=reference.output_order(graph.inputs),
        winners={},
        left_to_layers=frozenset(),
        savable={},
    )
    # Where the snapshot has a plan of its own for these very shapes.
    routes = snapshot.forward.routes if isinstance(snapshot.forward, Region) else {}
    by_layer = {
        graph.range.sizes_of(call.shapes)
        for call in calls
        if call.layout in routes and routes[call.layout].pipeline and not pin
    }
    races, example_sizes = {}, graph.range.sizes_of(first.shapes)
    with progress("Racing across the range", len(probes)) as advance:
        for probe in probes:
            entries.check(probe, problem.tolerance)
            if entries.contenders and probe.is_raced:
                regions: dict[str, Region | RangeRegion] = {
                    name: RangeRegion(model, [replace(plan, winners={probe.sizes: each})], Events())
                    for name, each in entries.contenders.items()
                }
                if probe.sizes in by_layer and isinstance(snapshot.forward, Region):
                    regions[LAYERS] = snapshot.forward
                call = call_like(model, first.call, first.layout, probe.examples[0].inputs)
                runners = {EAGER: partial(model.forward, *call[0], **call[1])}
                runners |= {name: partial(_as_placed, region, call, problem) for name, region in regions.items()}
                clock = RestingClock(problem.clock, problem.threads)
                races[probe.sizes] = race_at(runners, clock, is_example=probe.sizes == example_sizes)
            advance(1)
    winners, savable, left, rows = {}, {}, set(), []
    for sizes, samples in races.items():
        best = fastest(samples, list(entries.contenders))
        winner = best if best and (pin or beats_eager(samples, best)) else EAGER
        winners[sizes] = entries.contenders.get(winner)
        if name := fastest(samples, [name for name, each in entries.contenders.items() if each.onnx is not None]):
            savable[sizes] = entries.contenders[name]
        if LAYERS in samples and beats_eager(samples, LAYERS) and fastest(samples, [winner, LAYERS]) == LAYERS:
            left.add(sizes)
            winner = LAYERS
        seconds = {name: taken.median_seconds for name, taken in samples.items() if name not in entries.dropped}
        is_example = sizes == example_sizes
        rows.append(
            ProbeSummary(sizes=_named(graph.range, sizes), is_example=is_example, winner=winner, race_seconds=seconds)
        )
    used = {each.name for each in winners.values() if each}
    summary = RangeSummary(
        shapes=str(graph.range),
        axes={axis.name: (axis.low, axis.high) for axis in graph.range.axes},
        probes=tuple(rows),
        contenders=tuple(
            ContenderSummary(
                name=name,
                status="dropped" if name in entries.dropped else "used" if name in used else "unused",
                relative_error=entries.errors.get(name),
                reason=entries.dropped.get(name, ""),
            )
            for name in built
        ),
    )
    if not entries.contenders:
        return None, summary
    return replace(plan, winners=winners, left_to_layers=frozenset(left), savable=savable), summary


def _with_free_axes(
    reference: Reference, base: ShapeRange, calls: Sequence[_FlatCall], problem: PlacementProblem, request: RangeRequest
) -> tuple[DynamicGraph, list[Probe]]:
    example = calls[0].tensors
    given = [name for name, bounds in zip(AXIS_NAMES, (request.batches, request.lengths), strict=True) if bounds]
    with progress("Exporting the whole graph"):
        wanted = with_free_axes(reference.model, reference, example, base, given)
        graph = export_dynamic(reference.model, reference, example, wanted)
    reference.accept_state()
    seconds = time_once(partial(reference, example), clock=problem.clock)
    # A failure here may be of a size that nobody asked for, and only loses the free axes.
    unasked = replace(request, batches=None, lengths=None)

    def probed(shapes: ShapeRange) -> tuple[DynamicGraph, list[Probe]]:
        sizes = probes_near(shapes, base, example, seconds)
        return replace(graph, range=shapes), list(_probes(reference, shapes, sizes, calls, problem, unasked))

    with progress("Running the model across the range"):
        try:
            return probed(graph.range)
        except CaptureError:  # a squeeze(), say, changes what a size of 1 returns
            free = [replace(axis, low=max(axis.low, 2)) for axis in graph.range.axes[len(base.axes) :]]
            above_one = replace(graph.range, axes=(*graph.range.axes[: len(base.axes)], *free))
            if above_one == graph.range or above_one.sizes_of(calls[0].shapes) is None:
                raise
            return probed(above_one)


def _as_placed(region: Region | RangeRegion, call: Arguments, problem: PlacementProblem) -> object:
    """All that the placed module does in a call."""
    region.serves(*call)
    problem.check()
    return region(*call[0], **call[1])


def _named(shapes: ShapeRange, sizes: Sizes) -> dict[str, int]:
    return {axis.name: size for axis, size in zip(shapes.axes, sizes, strict=True)}


def _probes(
    reference: Reference,
    shapes: ShapeRange,
    chosen: Sequence[Sizes],
    calls: Sequence[_FlatCall],
    problem: PlacementProblem,
    request: RangeRequest,
) -> Iterator[Probe]:
    """The chosen sizes and the examples, from the smallest up. Further examples are only checked."""
    inputs: dict[Sizes, list[list[Tensor]]] = {sizes: [] for sizes in chosen}
    raced = {*inputs, *(shapes.sizes_of(each.shapes) for each in calls if any(each.call is c for c in problem.calls))}
    for call in calls:
        if (sizes := shapes.sizes_of(call.shapes)) is not None:
            inputs.setdefault(sizes, []).append([tensor.detach().clone() for tensor in call.tensors])
    largest = max(calls, key=lambda call: sum(tensor.numel() for tensor in call.tensors))
    for sizes in sorted(inputs, key=math.prod):
        try:
            given = inputs[sizes] or [[*map(resized, largest.tensors, shapes.shapes_at(sizes))]]
            yield reference.probe(sizes, given, is_raced=sizes in raced, mirror=request.precision == "int8")
        except CaptureError:
            raise
        except Exception as error:
            place = ", ".join(f"{name} {size}" for name, size in _named(shapes, sizes).items())
            if request.batches or request.lengths:
                raise RuncastError(
                    f"the model fails at {place}: {describe(error)}. Narrow the range, or give examples of other "
                    "shapes in its place, which show the axes that vary."
                ) from error
            raise CaptureError(f"it fails at {place} with {describe(error)}") from error
