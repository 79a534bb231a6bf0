"""From examples and a request to a plan for each range of shapes."""

import math
from collections.abc import Iterator, Mapping, Sequence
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
from runcast.placement.planning.decisions import RangeSummary
from runcast.placement.planning.plan_runner import RestingClock
from runcast.placement.planning.problem import PlacementProblem
from runcast.placement.ranges.contenders import BACKENDS, PRECISIONS, build_contenders
from runcast.placement.ranges.dynamic_graph import DynamicGraph, export_dynamic
from runcast.placement.ranges.free_axes import probes_near, with_free_axes
from runcast.placement.ranges.probing import Probe, Reference
from runcast.placement.ranges.racing import LAYERS, Standings, race_at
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
from runcast.placement.ranges.winners import Races, choose_winners, summarize_contenders, summarize_probes
from runcast.placement.runtime.regions import Events, Region


@dataclass(frozen=True, slots=True, kw_only=True)
class RangeRequest:
    """The shapes and the precision that the user asked for.

    `examples` stretch a range and calibrate int8, but are not planned layer by layer.
    """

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
    """Plans a range of shapes for each kind of call.

    `snapshot` runs the plan made layer by layer. `refusal` says why the model was not captured whole.
    """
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
                if not is_wanted:
                    outcome.why_not_free.append(str(error))
        if is_wanted and (plan is None or (request.for_saving and not plan.savable)):
            try:
                plan, summary = attempt(calls, free=False)
            except CaptureError as error:
                outcome.refusals.append(str(error))
                continue
        if summary:
            outcome.summaries.append(summary)
        if plan:
            outcome.plans.append(plan)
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
    """Exports, compiles and races the whole graph for one kind of call. There is no plan if every contender is out."""
    pin, first = _pinned_backend(problem), calls[0]
    _check_examples(model, calls)
    wanted = infer_range([call.shapes for call in calls], request.batches, request.lengths)
    reference = Reference(model, first.call, first.layout, [tensor.detach().clone() for tensor in first.tensors])
    export = _with_free_axes if free else _with_wanted_axes
    graph, probes = export(reference, wanted, calls, problem, request)
    with progress("Compiling the whole graph"):
        # Every other example is kept from int8's scales, so that the error covers inputs that are new to them.
        examples = [[tensor.detach() for tensor in call.tensors] for call in calls[::2]]
        backends = [pin] if pin else problem.roster.present
        built = build_contenders(graph, backends, request.precision, examples, problem.threads)
    standings = Standings(
        contenders={name: each for name, each in built.items() if not isinstance(each, str)},
        dropped={name: each for name, each in built.items() if isinstance(each, str)},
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
    by_layer = {} if pin else _planned_by_layer(snapshot, graph.range, calls)
    races = _race_across(model, plan, probes, standings, by_layer, first, problem)
    winners = choose_winners(races, standings, is_pinned=bool(pin))
    summary = RangeSummary(
        shapes=str(graph.range),
        axes={axis.name: (axis.low, axis.high) for axis in graph.range.axes},
        probes=summarize_probes(graph.range, races, standings, winners, graph.range.sizes_of(first.shapes)),
        contenders=summarize_contenders(built, standings, winners),
    )
    if not standings.contenders:
        return None, summary
    plan = replace(
        plan, winners=winners.whole_graph, left_to_layers=frozenset(winners.left_to_layers), savable=winners.savable
    )
    return plan, summary


def _check_examples(model: nn.Module, calls: Sequence[_FlatCall]) -> None:
    tensors = calls[0].tensors
    if not tensors or not all(tensor.is_cpu for tensor in (*tensors, *model.parameters())):
        raise CaptureError("it takes no tensors, or they are not on the CPU")
    if not all(tensor.numel() for call in calls for tensor in call.tensors):
        raise CaptureError("an example holds an empty tensor")


def _planned_by_layer(
    snapshot: nn.Module, shapes: ShapeRange, calls: Sequence[_FlatCall]
) -> dict[Sizes | None, Region]:
    """Finds the sizes for which the snapshot has a plan of its own, made layer by layer."""
    region = snapshot.forward
    if not isinstance(region, Region):
        return {}
    return {
        shapes.sizes_of(call.shapes): region
        for call in calls
        if call.layout in region.routes and region.routes[call.layout].pipeline
    }


def _race_across(
    model: nn.Module,
    plan: RangePlan,
    probes: Sequence[Probe],
    standings: Standings,
    by_layer: Mapping[Sizes | None, Region],
    example: _FlatCall,
    problem: PlacementProblem,
) -> Races:
    """Checks the contenders at each probe, and races those that are left against eager."""
    races = {}
    example_sizes = plan.range.sizes_of(example.shapes)
    clock = RestingClock(problem.clock, problem.threads)
    with progress("Racing across the range", len(probes)) as advance:
        for probe in probes:
            standings.check(probe, problem.tolerance)
            if standings.contenders and probe.is_raced:
                regions: dict[str, Region | RangeRegion] = {
                    name: RangeRegion(model, [replace(plan, winners={probe.sizes: each})], Events())
                    for name, each in standings.contenders.items()
                }
                if probe.sizes in by_layer:
                    regions[LAYERS] = by_layer[probe.sizes]
                args, kwargs = call = call_like(model, example.call, example.layout, probe.examples[0].inputs)
                runners = {EAGER: partial(model.forward, *args, **kwargs)}
                runners |= {name: partial(_as_placed, region, call, problem) for name, region in regions.items()}
                races[probe.sizes] = race_at(runners, clock, is_example=probe.sizes == example_sizes)
            advance(1)
    return races


def _with_wanted_axes(
    reference: Reference,
    wanted: ShapeRange,
    calls: Sequence[_FlatCall],
    problem: PlacementProblem,
    request: RangeRequest,
) -> tuple[DynamicGraph, list[Probe]]:
    with progress("Running the model across the range"):
        probes = list(_probes(reference, wanted, wanted.probes(), calls, problem, request))
    with progress("Exporting the whole graph"):
        graph = export_dynamic(reference.model, reference, calls[0].tensors, wanted)
    reference.accept_state()
    if graph.range != wanted:
        probes = list(_probes(reference, graph.range, graph.range.probes(), calls, problem, request))
    return graph, probes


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
    """Does all that the placed module does in a call."""
    region.serves(*call)
    problem.check()
    return region(*call[0], **call[1])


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
            place = ", ".join(f"{name} {size}" for name, size in shapes.named(sizes).items())
            if request.batches or request.lengths:
                raise RuncastError(
                    f"the model fails at {place}: {describe(error)}. Narrow the range, or give examples of other "
                    "shapes in its place, which show the axes that vary."
                ) from error
            raise CaptureError(f"it fails at {place} with {describe(error)}") from error
