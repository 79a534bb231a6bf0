"""Choose among the searched configurations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any

from runcast.base.errors import RuncastError
from runcast.hardware.device import Device
from runcast.jobs.planning.capacity import largest_batch, largest_context
from runcast.jobs.planning.search import Candidate, Search
from runcast.jobs.prediction.result import Prediction
from runcast.runtimes.layout import AXES

_REFINED_DEVICES = 3
_FASTER = 1.05  # a smaller gain is lost in the error of two predictions


@dataclass(frozen=True, kw_only=True)
class Choice(Prediction):
    """A prediction, with what else would fit in memory in the same layout."""

    device_hours_per_million: float  # tokens, or samples for a workload without tokens
    largest_batch: int | None = None  # at the workload's context
    largest_context: int | None = None  # prompt and new tokens of a single request, up to the model's limit
    settings: str | None = None  # at a global batch: what to paste into the framework


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Cheapest means by the user's prices or the listed ones, or by device-hours if no device has a price."""

    best: Choice | None  # the cheapest that meets every limit
    choices: tuple[Choice, ...] = ()  # the same for each device that has one, cheapest first
    pareto: tuple[Choice, ...] = ()  # those that nothing beats in both speed and cost, fastest first
    excluded: Mapping[str, str] = field(default_factory=dict)  # why each other device has none
    problem: str | None = None  # without a best: which limit failed and what came closest
    closest: Choice | None = None
    notes: tuple[str, ...] = ()
    _search: Any = field(default=None, repr=False, compare=False)  # what the page's chart is drawn from

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_search": None}

    def to_dict(self) -> dict[str, Any]:
        """JSON data, under the same names."""

        def data(value: Any) -> Any:
            if isinstance(value, tuple):
                return [data(item) for item in value]
            return value.to_dict() if isinstance(value, Choice) else value

        return {each.name: data(getattr(self, each.name)) for each in fields(self) if each.compare}


def layout_text(prediction: Prediction) -> str:
    """Such as "tp 2, fsdp 4"; empty for one device."""
    layout = prediction.layout
    names = {"dp": "dp" if layout.shard == "none" else layout.shard}
    words = [f"{names.get(axis, axis)} {n}" for axis in (*AXES, "ep") if (n := getattr(layout, axis)) > 1]
    words += [f"groups of {layout.shard_group}"] * bool(layout.shard_group)
    words += [f"{layout.virtual_stages} virtual"] * (layout.virtual_stages > 1)
    return ", ".join(words + ["recompute"] * (prediction.recipe.recompute != "none"))


def describe_choice(prediction: Prediction) -> str:
    """Such as "4 x h100-sxm (tp 4) at batch 32"."""
    layout = layout_text(prediction)
    devices = f"{prediction.layout.devices} x {prediction.device} ({layout})" if layout else prediction.device
    passes = f", {prediction.accumulate} times a step" * (prediction.accumulate > 1)
    return devices + (f" at batch {prediction.batch}{passes}" if prediction.batch else "")


def make_plan(search: Search, devices: Sequence[Device]) -> Plan:
    search.run(devices)
    if not search.candidates:
        raise RuncastError(" ".join(dict.fromkeys(search.errors.values())))

    def feasible() -> list[Candidate]:
        met = (each for each in search.candidates if not each.misses)
        return sorted(met, key=lambda each: (search.cost(each), each.device_hours))

    def cheapest_by_device() -> dict[str, Candidate]:
        left, cheapest = feasible(), {}
        while left:
            best = search.preferred(left)
            cheapest[best.device.name] = best
            left = [each for each in left if each.device != best.device]
        return cheapest

    for candidate in list(cheapest_by_device().values())[:_REFINED_DEVICES]:
        search.refine(candidate)
    cheapest = cheapest_by_device()
    nearest: dict[str, Candidate] = {}
    for candidate in sorted((each for each in search.candidates if each.misses), key=_distance):
        nearest.setdefault(candidate.device.name, candidate)
    excluded = {
        name: _shortfall(nearest[name]) if name in nearest else search.errors.get(name, "No layout could be tried.")
        for name in (device.name for device in devices)
        if name not in cheapest
    }
    choice = _chooser(search)
    notes = tuple(_notes(search, list(cheapest)))
    if not cheapest:
        closest = next(iter(nearest.values()))
        problem = f"No plan with up to {search.max_devices} device{'s' * (search.max_devices > 1)} meets every limit. "
        problem += f"The closest is {_shortfall(closest)}"
        return Plan(best=None, excluded=excluded, problem=problem, closest=choice(closest), notes=notes, _search=search)
    best, *others = cheapest.values()
    choices = tuple(map(choice, (best, *sorted(others, key=search.cost))))
    pareto = tuple(map(choice, _frontier(feasible(), search)))
    return Plan(best=choices[0], choices=choices, pareto=pareto, excluded=excluded, notes=notes, _search=search)


def _distance(candidate: Candidate) -> tuple[bool, float]:
    """One that runs too slowly is closer than one that cannot run at all."""
    return not candidate.prediction.fits, candidate.misses[0].ratio


def _shortfall(candidate: Candidate) -> str:
    misses = " and ".join(f"{miss.limit} with {miss.reached}" for miss in candidate.misses)
    return f"{describe_choice(candidate.prediction)}, which misses {misses}."


def _frontier(cheapest_first: Sequence[Candidate], search: Search) -> list[Candidate]:
    frontier: list[Candidate] = []
    for each in cheapest_first:
        faster = not frontier or search.pace(each) * _FASTER < search.pace(frontier[-1])
        if faster and search.cost(each) < float("inf"):
            frontier.append(each)
    return frontier[::-1]


def _chooser(search: Search) -> Callable[[Candidate], Choice]:
    @cache
    def capacity(key: Any, memory_bytes: int) -> dict[str, Any]:
        trace, stages = search.lifetimes[key]
        room = (stages, trace, memory_bytes, search.limits.max_memory_bytes)
        return {"largest_batch": largest_batch(*room), "largest_context": largest_context(*room)}

    def choice(candidate: Candidate) -> Choice:
        device = candidate.device
        room = capacity((candidate.job, device.architecture == "cpu"), device.memory_bytes)
        own: dict[str, Any] = {
            "device_hours_per_million": candidate.device_hours,
            "settings": search.settings(candidate),
        }
        return Choice(**vars(candidate.prediction), **own, **room)

    return choice


def _notes(search: Search, chosen: Sequence[str]) -> list[str]:
    notes = []
    if not search.priced:
        notes.append("No device has a price, so choices are ranked by device-hours, which favours the fastest device.")
    elif unpriced := [name for name in chosen if name not in search.job.terms.known_prices]:
        notes.append(f"Ranked last, for lack of a price: {', '.join(unpriced)}.")
    return notes + list(dict.fromkeys(search.notes))
