"""Choose among the devices that can serve a rate of requests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from math import inf
from typing import Any

from runcast.base.errors import RuncastError
from runcast.base.progress import progress
from runcast.jobs.planning.serving_search import ServingSearch, ServingTrial
from runcast.jobs.serving.serve_command import ServedCheckpoint, vllm_commands
from runcast.jobs.serving.simulation import Simulation, simulate_load
from runcast.step.job import Job


@dataclass(frozen=True, kw_only=True)
class ServingChoice(Simulation):
    cost_per_hour: float | None = None  # of the machines that hold its devices
    command: str | None = None  # that starts each of the `dp` replicas, if the engine is vLLM
    worker_commands: tuple[str, ...] = ()  # one for each further node of a replica

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"worker_commands": list(self.worker_commands)}

    @property
    def description(self) -> str:
        """Such as "8 x h100-sxm (tp 2, dp 4)"."""
        return f"{self.devices:,} x {self.device}" + f" ({self.layout_text})" * bool(self.layout_text)


@dataclass(frozen=True, kw_only=True)
class ServingPlan:
    """Cheapest means by the price of an hour, or by the number of devices where there is none."""

    best: ServingChoice | None  # the cheapest that meets every limit
    choices: tuple[ServingChoice, ...] = ()  # the same for each device that has one, cheapest first
    excluded: Mapping[str, str] = field(default_factory=dict)  # why each other device has none
    problem: str | None = None  # without a best: which limit failed and what came closest
    closest: ServingChoice | None = None
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """JSON data, under the same names."""
        single = {name: each.to_dict() for name in ("best", "closest") if (each := getattr(self, name))}
        lists = {"choices": [each.to_dict() for each in self.choices], "notes": list(self.notes)}
        return {each.name: getattr(self, each.name) for each in fields(self)} | single | lists


def make_serving_plan(
    search: ServingSearch,
    jobs: Sequence[Job],
    checkpoint: ServedCheckpoint,
    notes: Sequence[str],
) -> ServingPlan:
    trials: list[ServingTrial] = []
    excluded: dict[str, str] = {}
    with progress("Searching", len(jobs)) as advance:
        for job in jobs:
            try:
                trials.append(search.best_for(job))
            except RuncastError as error:
                excluded[job.device.name] = str(error)
            advance(1)
    if not trials:
        raise RuncastError(" ".join(dict.fromkeys(excluded.values())))

    command_notes: dict[str, tuple[str, ...]] = {}

    def choice(trial: ServingTrial) -> ServingChoice:
        replica, price = trial.replica, trial.replica.job.rental
        simulation = simulate_load(replica, search.traffic, search.limits, trial.saturation)
        hourly = price.per_hour * price.rented(trial.devices) if price else None
        chosen = ServingChoice(**vars(simulation), cost_per_hour=hourly)
        if replica.job.runtime.name != "vllm":
            return chosen
        commands = vllm_commands(checkpoint, replica, sum(search.traffic.longest))
        command_notes[chosen.device] = commands.notes
        return replace(chosen, command=commands.first, worker_commands=commands.others)

    missed = sorted((each for each in trials if each.ratio > 1), key=lambda each: each.ratio)
    excluded |= {each.replica.device.name: _shortfall(each) for each in missed}
    choices = sorted(
        (choice(each) for each in trials if each.ratio <= 1),
        key=lambda each: (each.cost_per_hour or inf, each.devices, each.e2el_seconds),
    )
    notes = [*notes, "Limits hold for 99% of requests, even if steps take the slow end of their 80% interval."]
    if not choices:
        most = search.limits.max_devices
        problem = f"No plan with up to {most:,} device{'s' * (most > 1)} meets every limit. "
        problem += f"The closest is {_shortfall(missed[0])}"
        return ServingPlan(best=None, excluded=excluded, problem=problem, closest=choice(missed[0]), notes=tuple(notes))
    if unpriced := [each.device for each in choices if not each.cost_per_hour]:
        notes.append(f"Ranked last and by the number of devices, for lack of a price: {', '.join(unpriced)}.")
    best = choices[0]
    notes += command_notes.get(best.device, ())
    if not best.command:
        notes.append(
            f"Start {best.engine} with steps of up to {best.max_num_batched_tokens:,} tokens and "
            f"{best.max_num_seqs:,} requests."
        )
    return ServingPlan(best=best, choices=tuple(choices), excluded=excluded, notes=tuple(notes))


def _shortfall(trial: ServingTrial) -> str:
    deployment = trial.replica.job.layout
    layout = ", ".join(
        f"{name} {count}" for name in ("tp", "pp", "ep", "dp") if (count := getattr(deployment, name)) > 1
    )
    return f"{trial.devices:,} x {trial.replica.device.name}{f' ({layout})' * bool(layout)}, which misses {trial.miss}."
