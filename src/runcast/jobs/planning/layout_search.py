"""Search every way to train at a global batch: screen all the layouts, then predict the most promising in full."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runcast.base.errors import RuncastError
from runcast.base.progress import progress
from runcast.hardware.device import Device
from runcast.jobs.planning.candidate import LEAST_SPEEDUP, Candidate
from runcast.jobs.planning.evaluating import MAX_BATCH, Evaluator, rented_devices
from runcast.jobs.planning.folding import Folded, folded
from runcast.jobs.planning.framework_settings import trainer_of
from runcast.jobs.planning.layout_screen import MEMORY_SLACK, MemoryRange, Proposal, Screen, propose
from runcast.jobs.planning.layout_space import LayoutSpace
from runcast.jobs.planning.limits import Limits
from runcast.jobs.prediction.result import Prediction
from runcast.runtimes.layout import Layout
from runcast.runtimes.target import Target
from runcast.step.costs.cost_model import Array, CostModel
from runcast.step.job import Job
from runcast.step.pricing import cost_model_of
from runcast.step.step import training_situation
from runcast.trace.rescaling import NotRescalable, at_batch

_FINALIST_DEVICES = 4
_LAYOUTS_ON_THE_BEST_DEVICE = 2  # that are predicted in full and meet the limits; each other finalist gets one
_SPARE_TRIES = 4  # for layouts that turn out to miss a limit
_FASTER_COUNTS = 3  # the largest numbers of devices, each of which gets a layout for the Pareto front
_EQUAL_COST = 1.1  # inside the error of a prediction, and not worth months of waiting
_SCREENED_EQUAL_COST = 1.09  # less, since the screen errs too
_SIMPLER = 0.02  # what sharded weights or a pipeline must each gain, to be tried before a simpler layout
_PRICE_IF_UNKNOWN = 1e9  # an hour, which ranks the device last


class _Estimates(NamedTuple):
    """The screen's figures for one device, with an entry for each proposal."""

    miss_ratio: Array  # the worst ratio to a limit, or 1 if it meets them all
    goal: Array  # what is to be least: its cost, or its time if a budget buys speed
    seconds: Array  # with its handicap

    def best_first(self) -> NDArray[np.intp]:
        return np.lexsort((self.seconds, self.goal, self.miss_ratio))

    def best(self) -> tuple[float, float]:
        first = self.best_first()[0]
        return self.miss_ratio[first], self.goal[first]


def search_layouts(evaluator: Evaluator) -> None:
    findings, limits = evaluator.findings, evaluator.limits
    findings.cost_tolerance = np.inf if _budget_buys_speed(limits) else _EQUAL_COST
    job = _with_settled_recipe(evaluator.job, findings.notes)
    screen = screen_of(job, evaluator)
    findings.notes.append(f"{len(screen.proposals):,} layouts were screened, and the best were predicted in full.")

    handicap = np.array([_handicap(each) for each in screen.proposals])
    estimates = {}
    for device in evaluator.devices:
        try:
            estimates[device] = _estimates(screen, handicap, job.on(device), limits)
        except RuncastError as error:
            findings.errors[device.name] = str(error)
    ranked = sorted(estimates, key=lambda device: estimates[device].best())
    for device in ranked[_FINALIST_DEVICES:]:
        reason = (
            "misses a limit" if estimates[device].miss_ratio.min() > 1 else f"ranks below {_FINALIST_DEVICES} others"
        )
        findings.errors[device.name] = f"By a first estimate it {reason}. Name it with --on for a full prediction."
    if ranked:
        _Final(evaluator, job, screen, {device: estimates[device] for device in ranked[:_FINALIST_DEVICES]}).run()


def screen_of(job: Job, evaluator: Evaluator) -> Screen:
    """All the layouts of the job that may fit one of the evaluator's devices."""
    limits, smallest = evaluator.limits, evaluator.smallest_batch
    global_batch = limits.global_batch or 1
    largest = min(global_batch, MAX_BATCH) if evaluator.varies_batch else smallest
    micro_batches = [size for size in range(smallest, largest + 1, smallest) if global_batch % size == 0]
    if not micro_batches:
        raise RuncastError(f"a batch of {smallest} does not divide the global batch of {global_batch:,}.")
    model = folded(evaluator.trace)

    @cache
    def folded_at(batch: int) -> Folded:
        if not evaluator.varies_batch:
            return model
        try:
            once = at_batch(model.once, batch)
            return model._replace(once=once, twice=at_batch(model.twice, batch) if model.repeated_kinds else once)
        except NotRescalable:
            return folded(job.changed(batch=batch).trace)

    sizes = [device.memory_bytes for device in evaluator.devices]
    memory = MemoryRange(least_bytes=min(*sizes, limits.max_memory_bytes or np.inf), most_bytes=max(sizes))
    return Screen(propose(LayoutSpace(job, global_batch, limits.max_devices), micro_batches, folded_at, memory))


def job_of(proposal: Proposal, job: Job, evaluator: Evaluator) -> Job:
    laid_out = replace(job, layout=proposal.layout, recipe=replace(job.recipe, recompute=proposal.recompute))
    return evaluator.at_batch(laid_out, proposal.micro_batch)


class _Final:
    """The full predictions. A layout that is lowered for one finalist device is priced on all of them."""

    def __init__(self, evaluator: Evaluator, job: Job, screen: Screen, finalists: dict[Device, _Estimates]) -> None:
        self.evaluator, self.job, self.screen, self.finalists = evaluator, job, screen, finalists
        self.candidates: dict[int, dict[Device, Candidate[Prediction]]] = {}  # by proposal

    def run(self) -> None:
        best_device = next(iter(self.finalists))
        with progress("Searching", len(self.finalists)) as advance:
            for device, estimates in self.finalists.items():
                wanted = _LAYOUTS_ON_THE_BEST_DEVICE if device is best_device else 1
                spare = _SPARE_TRIES if estimates.miss_ratio.min() == 1 else 0
                self._predict(device, estimates.best_first()[: wanted + spare], wanted)
                advance(1)
            self._predict_larger_counts(best_device)
            self._predict_fastest()

    def _predict_larger_counts(self, device: Device) -> None:
        estimates, counts = self.finalists[device], self.screen.devices
        order = estimates.best_first()
        feasible = order[estimates.miss_ratio[order] == 1]
        for count in np.unique(counts)[-_FASTER_COUNTS:]:
            self._predict(device, feasible[counts[feasible] == count][: 1 + _SPARE_TRIES], wanted=1)

    def _predict_fastest(self) -> None:
        """The fast end of the Pareto front, on whichever finalist has it, unless one nearly as fast is known."""
        feasible = {
            device: np.where(each.miss_ratio == 1, each.seconds, np.inf) for device, each in self.finalists.items()
        }
        device = min(feasible, key=lambda each: feasible[each].min())
        seconds = feasible[device]
        if seconds.min() * LEAST_SPEEDUP < seconds[list(self.candidates)].min():
            self._predict(device, np.argsort(seconds)[:1], wanted=1)

    def _predict(self, device: Device, proposals: NDArray[np.intp], wanted: int) -> None:
        """Predicts the proposals in order, until enough of them meet the limits on the device."""
        for number in proposals.tolist():
            if number not in self.candidates:
                job = job_of(self.screen.proposals[number], self.job, self.evaluator)
                self.candidates[number] = self.evaluator.evaluate(job, list(self.finalists))
            candidate = self.candidates[number].get(device)
            if candidate and not candidate.misses:
                wanted -= 1
            if not wanted:
                return


def _with_settled_recipe(job: Job, notes: list[str]) -> Job:
    """What is predicted must be what the settings run."""
    recipe, options = job.recipe, job.trace.options
    if recipe.framework == "pytorch":
        # Few long runs survive Adam in 16 bits.
        if options.storage_dtype in ("bf16", "fp16") and not options.lora_rank and recipe.master_weights is None:
            recipe = replace(recipe, master_weights=True)
            notes.append("Weights and optimizer state are kept in fp32. --no-master-weights keeps them in 16 bits.")
        if options.lengths:
            recipe = replace(recipe, framework="torchtitan")
    trainer = trainer_of(recipe)
    if trainer.can_sync_each_batch and recipe.sync_each_batch is None:
        recipe = replace(recipe, sync_each_batch=True)
    notes.append(f"The settings are for {trainer.title}. Add your model, data and learning rate.")
    return replace(job, recipe=recipe)


def _budget_buys_speed(limits: Limits) -> bool:
    return bool(limits.max_job_cost and not limits.max_job_seconds)


def _handicap(proposal: Proposal) -> float:
    """A factor on its time, for being harder to set up."""
    factor = 1.0
    if proposal.sharding.divides_weights:
        factor += _SIMPLER
    if proposal.layout.pp > 1:
        factor += _SIMPLER
    return factor


def _estimates(screen: Screen, handicap: Array, job: Job, limits: Limits) -> _Estimates:
    model = cost_model_of(job)
    seconds = screen.seconds(model)
    cost_per_second = screen.devices * (job.rental.per_hour if job.rental else _PRICE_IF_UNKNOWN) / 3600
    miss_ratio = _miss_ratios(screen, seconds * _slow_end_factors(screen, job, model), cost_per_second, job, limits)
    cost = seconds * cost_per_second
    seconds = seconds * handicap
    if _budget_buys_speed(limits):
        return _Estimates(miss_ratio, seconds, seconds)
    least_cost = cost[miss_ratio == miss_ratio.min()].min()
    # All that cost about the least tie, so that the fastest of them comes first.
    return _Estimates(miss_ratio, cost.clip(least_cost * _SCREENED_EQUAL_COST), seconds)


def _slow_end_factors(screen: Screen, job: Job, model: CostModel) -> Array:
    counts, count_of = np.unique(screen.devices, return_inverse=True)
    targets = [model.targeting(Target(job.runtime, Layout(dp=count))) for count in counts.tolist()]
    return np.array([model.interval(training_situation(target))[1] for target in targets])[count_of]


def _miss_ratios(screen: Screen, slowest_seconds: Array, cost_per_second: Array, job: Job, limits: Limits) -> Array:
    samples = limits.global_batch or 1
    tokens = samples * max(job.trace.options.lengths, default=0)
    steps = job.terms.tokens / tokens if job.terms.tokens and tokens else (job.terms.samples or 0) / samples
    reached_and_limit = (
        (screen.needed_bytes / MEMORY_SLACK, job.device.memory_bytes),
        (screen.peak_bytes / MEMORY_SLACK, limits.max_memory_bytes),
        (slowest_seconds, limits.max_latency_seconds),
        (slowest_seconds * steps, limits.max_job_seconds),
        (slowest_seconds * steps * cost_per_second, limits.max_job_cost),
        (slowest_seconds, limits.min_throughput and (tokens or samples) / limits.min_throughput),
    )
    ratios: Array = np.max([reached / limit for reached, limit in reached_and_limit if limit], axis=0).clip(1)
    part_of_a_machine = [count for count in np.unique(screen.devices).tolist() if rented_devices(job, count) > count]
    ratios[np.isin(screen.devices, part_of_a_machine)] = np.inf
    return ratios
