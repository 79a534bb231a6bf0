"""From measured segments to the plan that wins end to end."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

from runcast.base.progress import progress
from runcast.base.timing.samples import Samples
from runcast.base.timing.sampling import Budget
from runcast.placement.backends.protocol import EAGER
from runcast.placement.planning.assignment import Cost, cheapest, transfer_seconds
from runcast.placement.planning.plan_runner import PlanRunner
from runcast.placement.planning.problem import PlacementProblem, StagePlan
from runcast.placement.planning.trials import GraphSegment, Survey, survey
from runcast.placement.runtime.pipeline import merge

MIXED, PINNED = "mixed", "pinned"

# A short call is repeated within a sample, so that it runs with warm caches and threads, as it will in use.
_HEATS = Budget(seconds=0.05, min_samples=3, max_samples=5, warmup_seconds=0, min_sample_seconds=0.01)
_FINAL = Budget(
    seconds=0.5, min_samples=11, max_samples=25, uncertainty=0.005, warmup_seconds=0, min_sample_seconds=0.02
)
# What a plan must gain to replace the user's own model, and a mixed plan to replace a single backend.
_MARGIN_OVER_EAGER, _MARGIN_OVER_SINGLE = 0.03, 0.01
# A plan this many times slower than eager in the heats does not run again.
_HOPELESS = 2.0
# A cut also loses fusion and warm caches, which no segment's time shows. Plans are tried for both shares of the total.
_SWITCH_SHARES = (0.004, 0.02)
_LEAST_SWITCH_SECONDS = 1e-5

Choices = tuple[tuple[str, ...], ...]  # a backend for each segment of each capture


@dataclass(frozen=True, slots=True)
class RaceOutcome:
    survey: Survey
    winner: str
    choices: Choices
    plan: StagePlan
    samples: Mapping[str, Samples]


def find_plan(problem: PlacementProblem, runner: PlanRunner) -> RaceOutcome:
    measured = survey(problem)
    chains = [measured.segments[capture] for capture in problem.captures]
    entered: dict[str, Choices] = {}

    def enter(name: str, choices: Choices) -> None:
        if choices not in entered.values() and runner.enter(name, _plan(chains, choices)):
            entered[name] = choices

    def each(choose: Callable[[GraphSegment], str]) -> Choices:
        return tuple(tuple(map(choose, chain)) for chain in chains)

    with progress("Building plans", len(problem.roster.present)) as advance:
        enter(EAGER, each(lambda segment: EAGER))
        for name in problem.roster.present:
            enter(PINNED if name == EAGER else name, each(partial(_as_far_as, name)))
            advance(1)
    with progress("Racing plans"):
        heats = runner.race(entered, _HEATS)
        # A whole graph runs faster than the sum of its segments, by a factor that differs between backends.
        scales = {name: heats[name].median_seconds / _sum(chains, entered[name]) for name in heats} if chains else {}
        for number, share in enumerate(_SWITCH_SHARES if chains else ()):
            switch_seconds = max(share * min(taken.median_seconds for taken in heats.values()), _LEAST_SWITCH_SECONDS)
            options = [[_options(segment, scales, runner.dropped) for segment in chain] for chain in chains]
            enter(f"{MIXED} {number}", tuple(tuple(cheapest(chain, switch_seconds)) for chain in options))
        limit = _HOPELESS * heats[EAGER].median_seconds
        has_pins = PINNED in heats
        hopeless = [name for name in heats if heats[name].median_seconds > limit and not has_pins]
        final = runner.race([name for name in entered if name not in (*hopeless, *runner.dropped)], _FINAL)
    mixed = sorted((name for name in final if name.startswith(f"{MIXED} ")), key=lambda n: final[n].median_seconds)
    if mixed:
        for table in (entered, final, runner.routes, runner.errors):
            table[MIXED] = table[mixed[0]]  # type: ignore[assignment]
    final = {name: taken for name, taken in final.items() if name not in mixed}
    winner = _winner(final, has_pins)
    samples = {name: heats[name] for name in hopeless} | final
    return RaceOutcome(measured, winner, entered[winner], _plan(chains, entered[winner]), samples)


def race_again(problem: PlacementProblem, runner: PlanRunner, name: str) -> tuple[bool, dict[str, Samples]]:
    """Whether a plan that has entered still beats eager, with this model and on the machine as it is now."""
    runner.enter(EAGER, (None,) * len(problem.captures))
    samples = runner.race([EAGER, name], _HEATS)
    return _winner(samples, has_pins=bool(problem.pins)) == name, samples


def _as_far_as(backend: str, segment: GraphSegment) -> str:
    return next(name for name in (segment.pin, backend, EAGER) if name is not None and name in segment.costs)


def _plan(chains: Sequence[Sequence[GraphSegment]], choices: Choices) -> StagePlan:
    return tuple(
        None if set(names) == {EAGER} else merge([0, *(s.start + len(s.graph.nodes) for s in chain)], names)
        for chain, names in zip(chains, choices, strict=True)
    )


def _sum(chains: Sequence[Sequence[GraphSegment]], choices: Choices) -> float:
    return sum(
        chain[index].costs[name].compute_seconds + transfer_seconds(chain[index].costs[name], names, index)
        for chain, names in zip(chains, choices, strict=True)
        for index, name in enumerate(names)
    )


def _options(segment: GraphSegment, scales: Mapping[str, float], dropped: Mapping[str, str]) -> dict[str, Cost]:
    usable = [name for name in segment.costs if name not in dropped]
    names = [segment.pin] if segment.pin in usable else usable
    return {
        name: replace(cost, compute_seconds=cost.compute_seconds * scales.get(name, scales[EAGER]))
        for name, cost in segment.costs.items()
        if name in names
    }


def _winner(samples: Mapping[str, Samples], has_pins: bool) -> str:
    def beats(name: str, rival: str, margin: float) -> bool:
        ratios = [ours / theirs for ours, theirs in zip(samples[name].seconds, samples[rival].seconds, strict=True)]
        return median(ratios) < 1 - margin and samples[name].median_seconds < samples[rival].median_seconds

    singles = [name for name in samples if name not in (EAGER, MIXED)]
    best = min(singles, key=lambda name: samples[name].median_seconds, default=None)
    if MIXED in samples and (best is None or beats(MIXED, best, _MARGIN_OVER_SINGLE)):
        best = MIXED
    return best if best is not None and (has_pins or beats(best, EAGER, _MARGIN_OVER_EAGER)) else EAGER
