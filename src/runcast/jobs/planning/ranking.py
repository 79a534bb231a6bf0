"""The one ranking of candidates, and the plan that follows from it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Generic, TypeVar

from runcast.base.errors import RuncastError
from runcast.jobs.planning.candidate import LEAST_SPEEDUP, Answer, Candidate
from runcast.jobs.planning.limits import count_devices
from runcast.jobs.planning.question import PlanQuestion
from runcast.jobs.planning.result import Plan
from runcast.jobs.planning.tradeoff import tradeoff_of
from runcast.trace.describing import describe_options

KindOfPlan = TypeVar("KindOfPlan", bound=Plan[Any])


@dataclass
class Findings(Generic[Answer]):
    """All that a search has to tell."""

    candidates: list[Candidate[Answer]] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)  # by device: why it may have no candidate
    notes: list[str] = field(default_factory=list)
    # The fastest candidate is preferred among those that cost up to this many times the least.
    cost_tolerance: float = 1.0


def cheapest_first(candidates: Iterable[Candidate[Answer]]) -> list[Candidate[Answer]]:
    """Candidates without a price come last, in the order of their device-hours."""
    return sorted(candidates, key=lambda each: (not each.has_price, each.cost, each.device_hours, each.seconds))


def best_on_each_device(findings: Findings[Answer]) -> list[Candidate[Answer]]:
    """Of the candidates that meet every limit: the best of all, then the best on each other device, cheapest first.

    Devices are compared at the slow ends of their intervals, so one that little has measured must be clearly cheaper.
    """
    by_device: dict[str, list[Candidate[Answer]]] = defaultdict(list)
    for candidate in _feasible(findings):
        by_device[candidate.job.device.name].append(candidate)
    tolerance = findings.cost_tolerance
    chosen = [_fastest_of_cheapest(alike, lambda each: each.cost, tolerance) for alike in by_device.values()]
    if not chosen:
        return []
    comparable = [each for each in chosen if each.has_price] or chosen
    best = _fastest_of_cheapest(comparable, lambda each: each.assured_cost, tolerance)
    return [best, *cheapest_first(each for each in chosen if each is not best)]


def _fastest_of_cheapest(
    candidates: Sequence[Candidate[Answer]], cost_of: Callable[[Candidate[Answer]], float], tolerance: float
) -> Candidate[Answer]:
    most = min(map(cost_of, candidates)) * tolerance
    return min((each for each in candidates if cost_of(each) <= most), key=lambda each: each.seconds)


def make_plan(
    kind: type[KindOfPlan],
    question: PlanQuestion,
    findings: Findings[Answer],
    choice_of: Callable[[Candidate[Answer]], object],
) -> KindOfPlan:
    """`choice_of` adds what is worth working out only for the candidates that the plan names."""
    if not findings.candidates:
        raise RuncastError("\n".join(dict.fromkeys(map(_for_a_plan, findings.errors.values()))))
    choice_of = cache(choice_of)
    best, frontier = best_on_each_device(findings), _frontier(findings)
    missing = sorted((each for each in findings.candidates if each.misses), key=_distance)
    chosen = best[0] if best else missing[0]
    problem = None
    if not best:
        problem = f"No plan with up to {count_devices(question.limits.max_devices)} meets every limit: "
        problem += f"the closest is {_shortfall(chosen)}"

    chosen_devices = [each.job.device.name for each in best]
    other_devices = [job.device.name for job in question.jobs if job.device.name not in chosen_devices]
    prices = chosen.job.terms.known_prices
    workload = [word for word in describe_options(chosen.job.trace).split(", ") if not word.startswith("batch")]
    notes = (*_doubt_notes(best), *_price_notes(findings, best), *question.notes, *findings.notes)
    return kind(
        best=choice_of(chosen) if best else None,
        choices=tuple(map(choice_of, best)),
        pareto=tuple(map(choice_of, frontier)),
        excluded={name: _why_excluded(name, missing, findings) for name in other_devices},
        problem=problem,
        closest=None if best else choice_of(chosen),
        notes=tuple(dict.fromkeys(notes)),
        model=chosen.job.trace.name,
        workload="" if question.traffic else ", ".join(workload),
        limits=question.limits,
        prices=tuple(prices[name] for name in (*chosen_devices, *other_devices) if name in prices),
        tradeoff=tradeoff_of(findings.candidates, frontier, chosen, question.limits),
    )


def _feasible(findings: Findings[Answer]) -> list[Candidate[Answer]]:
    return cheapest_first(each for each in findings.candidates if not each.misses)


def _frontier(findings: Findings[Answer]) -> list[Candidate[Answer]]:
    """The feasible candidates that are clearly faster than every cheaper one, fastest first."""
    frontier: list[Candidate[Answer]] = []
    for candidate in _feasible(findings):
        if not frontier:
            frontier.append(candidate)
        elif candidate.has_price != frontier[0].has_price:  # money and device-hours do not compare
            break
        elif candidate.seconds * LEAST_SPEEDUP < frontier[-1].seconds:
            frontier.append(candidate)
    return frontier[::-1]


def _distance(candidate: Candidate[Answer]) -> tuple[bool, float]:
    """A candidate that runs too slowly is closer to the limits than one that cannot run at all."""
    return not candidate.fits, candidate.misses[0].ratio


def _why_excluded(device: str, closest_first: Sequence[Candidate[Answer]], findings: Findings[Answer]) -> str:
    for candidate in closest_first:
        if candidate.job.device.name == device:
            return _shortfall(candidate)
    return _for_a_plan(findings.errors.get(device, "No layout could be tried."))


def _for_a_plan(error: str) -> str:
    """A plan chooses the layout itself, so all that its user can raise is the number of devices."""
    return error.replace("Raise tp", "Raise max_devices")


def _shortfall(candidate: Candidate[Answer]) -> str:
    misses = " and ".join(f"{miss.limit} with {miss.reached}" for miss in candidate.misses)
    return f"{candidate.description}, which misses {misses}."


def _doubt_notes(best: Sequence[Candidate[Answer]]) -> list[str]:
    """Why a device that looks cheaper than the first is not recommended."""
    cheaper = [each for each in best[1:] if each.has_price == best[0].has_price and each.cost < best[0].cost]
    doubted = [each.job.device.name for each in cheaper if each.assured_cost > best[0].assured_cost]
    slower = [each.job.device.name for each in cheaper if each.assured_cost <= best[0].assured_cost]
    notes = []
    if doubted:
        notes.append(f"Cheaper as predicted, but dearer at the slow end of the 80% interval: {', '.join(doubted)}.")
    if slower:
        notes.append(f"Cheaper than the best plan, but slower: {', '.join(slower)}.")
    return notes


def _price_notes(findings: Findings[Answer], best: Sequence[Candidate[Answer]]) -> list[str]:
    if not any(each.has_price for each in findings.candidates):
        return ["No device has a price, so choices are ranked by device-hours, which favours the fastest device."]
    if unpriced := [each.job.device.name for each in best if not each.has_price]:
        return [f"Ranked last, for lack of a price: {', '.join(unpriced)}."]
    return []
