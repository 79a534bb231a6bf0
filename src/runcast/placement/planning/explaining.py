"""Putting a planner's outcome into words and figures."""

from collections.abc import Iterator, Sequence

from runcast.base.timing.noise import noise_warning
from runcast.hardware.host import describe_host
from runcast.placement.backends.discovery import Roster
from runcast.placement.backends.protocol import EAGER
from runcast.placement.capture.operator_facts import is_heavy
from runcast.placement.planning.assignment import transfer_seconds
from runcast.placement.planning.decisions import BackendSummary, LayerSummary, PlacementReport
from runcast.placement.planning.plan_runner import PlanRunner
from runcast.placement.planning.planner import MIXED, RaceOutcome
from runcast.placement.planning.problem import PlacementProblem
from runcast.placement.planning.segments import shared_path
from runcast.placement.planning.trials import GraphSegment


def explain(problem: PlacementProblem, runner: PlanRunner, outcome: RaceOutcome) -> PlacementReport:
    seconds = {name: taken.median_seconds for name, taken in outcome.samples.items()}
    chains = [outcome.survey.segments[capture] for capture in problem.captures]
    layers = [
        _layer(chain, names, index, outcome, runner)
        for chain, names in zip(chains, outcome.choices, strict=True)
        for index in range(len(chain))
    ]
    cpu = describe_host().cpu
    return PlacementReport(
        model=type(problem.model).__name__,
        cpu=cpu.name,
        vector_instructions=cpu.vector_instructions,
        threads=problem.threads,
        winner=outcome.winner,
        seconds=seconds[outcome.winner],
        eager_seconds=seconds[EAGER],
        speedup=seconds[EAGER] / seconds[outcome.winner],
        race_seconds=dict(sorted(seconds.items(), key=lambda item: item[1])),
        relative_error=runner.errors[outcome.winner],
        backends=tuple(_backend(name, problem.roster, layers, outcome, runner) for name in problem.roster.present),
        layers=tuple(layers),
        notes=tuple(_notes(problem, layers, chains, outcome, runner)),
    )


def absent_backends(roster: Roster) -> list[BackendSummary]:
    return [
        BackendSummary(name=name, status="absent", description="", reason=why) for name, why in roster.absent.items()
    ]


def _backend(
    name: str, roster: Roster, layers: Sequence[LayerSummary], outcome: RaceOutcome, runner: PlanRunner
) -> BackendSummary:
    fault = outcome.survey.faults.get(name)
    usable = any(name in (layer.backend, *layer.alternatives_seconds) for layer in layers)
    is_used = any(layer.backend == name for layer in layers) or (name == EAGER and not layers)
    if not is_used and (name in runner.dropped or (fault and not usable)):
        status, reason = "dropped", runner.dropped.get(name) or f"it {fault}"
    elif fault:
        status, reason = "used" if is_used else "unused", f"dropped from some layers, where it {fault}"
    elif is_used or not layers:
        status, reason = "used" if is_used else "unused", ""
    else:
        status, reason = "unused", "" if usable else layers[0].obstacles[name]
    return BackendSummary(name=name, status=status, description=roster.descriptions[name], reason=reason)


def _layer(
    chain: Sequence[GraphSegment], names: Sequence[str], index: int, outcome: RaceOutcome, runner: PlanRunner
) -> LayerSummary:
    segment, backend = chain[index], names[index]
    cost = segment.costs[backend]
    dropped = {name: runner.dropped[name] for name in segment.costs if name in runner.dropped and name != backend}
    times = {name: other.compute_seconds for name, other in segment.costs.items() if name not in dropped}
    return LayerSummary(
        name=_name(segment),
        layers=tuple(dict.fromkeys(node.layer for node in segment.graph.nodes if node.layer)),
        operators=tuple(dict.fromkeys(node.name for node in segment.graph.nodes)),
        backend=backend,
        compute_seconds=cost.compute_seconds,
        transfer_seconds=transfer_seconds(cost, names, index),
        alternatives_seconds={name: seconds for name, seconds in times.items() if name != backend},
        obstacles=segment.obstacles | dropped,
        reason=_reason(segment, backend, times, outcome.winner),
    )


def _name(segment: GraphSegment) -> str:
    """The module that holds all its heavy layers, or else the first and last of them."""
    nodes = [node for node in segment.graph.nodes if is_heavy(node)] or segment.graph.nodes
    paths = [node.layer or node.name for node in nodes]
    return ".".join(shared_path(paths)) or f"{paths[0]} to {paths[-1]}"


def _reason(segment: GraphSegment, backend: str, times: dict[str, float], winner: str) -> str:
    if segment.pin == backend:
        return "bypassed" if backend == EAGER else "pinned"
    if segment.pin is not None:
        return f"{segment.pin} cannot run it"
    if len(times) == 1:
        return "only choice"
    if backend == min(times, key=times.__getitem__):
        return "fastest"
    if winner in segment.obstacles:
        return f"{winner} cannot run it"
    return "saves a switch" if winner == MIXED else "won end to end"


def _notes(
    problem: PlacementProblem,
    layers: Sequence[LayerSummary],
    chains: Sequence[Sequence[GraphSegment]],
    outcome: RaceOutcome,
    runner: PlanRunner,
) -> Iterator[str]:
    for layer, segment in zip(layers, (segment for chain in chains for segment in chain), strict=True):
        if segment.pin not in (None, layer.backend):
            why = layer.obstacles.get(str(segment.pin), "the pinned plan failed its check")
            yield f"{layer.name} is pinned to {segment.pin}, but runs on {layer.backend} ({why})."
    for name, reason in runner.dropped.items():
        if name not in problem.roster.present:
            yield f"A {name.split()[0]} plan was dropped: {reason}."
    if outcome.samples[outcome.winner].median_seconds > outcome.samples[EAGER].median_seconds:
        yield "The pins make this plan slower than eager."
    if len(problem.calls) > 1:
        yield f"End-to-end times are for all {len(problem.calls)} examples together."
    if not problem.is_repeatable:
        yield "The model's output changes from call to call, so its parts were checked, but not the whole."
    if warning := noise_warning(outcome.samples[outcome.winner]):
        yield warning
