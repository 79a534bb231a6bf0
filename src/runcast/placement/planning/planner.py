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


class _Candidates:
    """The distinct plans that compiled and gave eager's outputs, by name."""

    def __init__(self, chains: Sequence[Sequence[GraphSegment]], runner: PlanRunner) -> None:
        self.chains, self.runner = chains, runner
        self.choices: dict[str, Choices] = {}

    def enter(self, name: str, choices: Choices) -> None:
        if choices not in self.choices.values() and self.runner.enter(name, _plan(self.chains, choices)):
            self.choices[name] = choices

    def enter_by_segment(self, name: str, choose: Callable[[GraphSegment], str]) -> None:
        self.enter(name, tuple(tuple(map(choose, chain)) for chain in self.chains))


def find_plan(problem: PlacementProblem, runner: PlanRunner) -> RaceOutcome:
    """Races a plan for each backend in short heats, adds mixed plans, and races all that have a chance in a final."""
    measured = survey(problem)
    chains = [measured.segments[capture] for capture in problem.captures]
    candidates = _Candidates(chains, runner)
    with progress("Building plans", len(problem.roster.present)) as advance:
        candidates.enter_by_segment(EAGER, lambda segment: EAGER)
        for name in problem.roster.present:
            candidates.enter_by_segment(PINNED if name == EAGER else name, partial(_as_far_as, name))
            advance(1)
    with progress("Racing plans"):
        heats = runner.race(candidates.choices, _HEATS)
        if chains:
            _enter_mixed_plans(candidates, heats)
        has_pins = PINNED in heats
        hopeless = {} if has_pins else _hopeless(heats)
        finalists = [name for name in candidates.choices if name not in hopeless and name not in runner.dropped]
        final = _with_best_mixed_plan(candidates, runner.race(finalists, _FINAL))
    winner = _winner(final, has_pins)
    choices = candidates.choices[winner]
    return RaceOutcome(measured, winner, choices, _plan(chains, choices), hopeless | final)


def _enter_mixed_plans(candidates: _Candidates, heats: Mapping[str, Samples]) -> None:
    chains, dropped = candidates.chains, candidates.runner.dropped
    # A whole graph runs faster than the sum of its segments, by a factor that differs between backends.
    scales = {name: heats[name].median_seconds / _sum(chains, candidates.choices[name]) for name in heats}
    best_seconds = min(taken.median_seconds for taken in heats.values())
    for number, share in enumerate(_SWITCH_SHARES):
        switch_seconds = max(share * best_seconds, _LEAST_SWITCH_SECONDS)
        options = [[_options(segment, scales, dropped) for segment in chain] for chain in chains]
        candidates.enter(f"{MIXED} {number}", tuple(tuple(cheapest(chain, switch_seconds)) for chain in options))


def _hopeless(heats: Mapping[str, Samples]) -> dict[str, Samples]:
    limit = _HOPELESS * heats[EAGER].median_seconds
    return {name: taken for name, taken in heats.items() if taken.median_seconds > limit}


def _with_best_mixed_plan(candidates: _Candidates, final: Mapping[str, Samples]) -> dict[str, Samples]:
    """Keeps only the fastest of the numbered mixed plans, under the name `MIXED`."""
    mixed = [name for name in final if name.startswith(f"{MIXED} ")]
    kept = {name: taken for name, taken in final.items() if name not in mixed}
    if mixed:
        best = min(mixed, key=lambda name: final[name].median_seconds)
        runner = candidates.runner
        kept[MIXED] = final[best]
        candidates.choices[MIXED] = candidates.choices[best]
        runner.routes[MIXED] = runner.routes[best]
        runner.errors[MIXED] = runner.errors[best]
    return kept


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
