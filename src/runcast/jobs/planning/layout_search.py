"""Search every way to train at a fixed global batch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from runcast.base.errors import RuncastError
from runcast.base.progress import progress
from runcast.hardware.device import Device
from runcast.jobs.planning.candidate import Candidate
from runcast.jobs.planning.evaluating import MAX_BATCH, Evaluator, rented_devices
from runcast.jobs.planning.framework_settings import trainer_of
from runcast.jobs.planning.layout_screening import Screening
from runcast.jobs.planning.thinning import blocks_of, thinned
from runcast.jobs.prediction.result import Prediction
from runcast.runtimes.layout import Layout
from runcast.runtimes.target import USUAL_NODE_DEVICES, Target
from runcast.step.costs.cost_model import Array
from runcast.step.pricing import cost_model_of
from runcast.step.step import training_situation
from runcast.trace.rescaling import NotRescalable, at_batch
from runcast.trace.trace import Trace

_DEVICES_IN_FULL = 4
_FINALISTS = 3  # layouts that are predicted in full on the best device
_TRIES = 4  # for each question, before giving up on layouts that turn out to miss a limit
_FASTER_SIZES = 3
_EQUAL_COST = 1.1  # inside the error of a prediction, and not worth months of waiting


class LayoutSearch:
    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator, self.job, self.trace, self.limits = evaluator, evaluator.job, evaluator.trace, evaluator.limits
        self.notes, self.errors = evaluator.findings.notes, evaluator.findings.errors
        evaluator.findings.cost_tolerance = np.inf if self._wants_speed else _EQUAL_COST

    def run(self) -> None:
        devices = self.evaluator.devices
        self._settle_recipe()
        screening = self._screening(devices)
        self.notes.append(f"{len(screening.sketches):,} layouts were screened, and the best were predicted in full.")
        figures = {}
        for device in devices:
            try:
                figures[device] = self._screened(screening, device)
            except RuncastError as error:
                self.errors[device.name] = str(error)
        ranked = sorted(figures, key=lambda device: min(zip(*figures[device][:2], strict=True)))
        finalists, done = ranked[:_DEVICES_IN_FULL], dict[int, dict[Device, Candidate[Prediction]]]()
        for device in ranked[_DEVICES_IN_FULL:]:
            reason = "misses a limit" if figures[device][0].min() > 1 else f"ranks below {len(finalists)} others"
            self.errors[device.name] = f"By a first estimate it {reason}. Name it with --on for a full prediction."

        def settle(device: Device, wanted: int, among: Array | None = None) -> None:
            """Predict the most promising sketches until enough of them meet the limits."""
            miss, goal, seconds = figures[device]
            order = [
                each for each in np.lexsort((seconds, goal, miss)) if among is None or (among[each] and miss[each] == 1)
            ]
            for number in order[: wanted + _TRIES * (miss.min() == 1)]:
                if number not in done:
                    done[number] = self.evaluator.evaluate(self.evaluator.at_batch(*screening.job(number)), finalists)
                if not (wanted := wanted - bool((found := done[number].get(device)) and not found.misses)):
                    return

        with progress("Searching", len(finalists)) as advance:
            for device in finalists:
                settle(device, _FINALISTS if device is finalists[0] else 1)
                advance(1)
            for device in finalists[:1]:
                for size in sorted(set(screening.devices))[-_FASTER_SIZES:]:
                    settle(device, 1, screening.devices == size)

    def _settle_recipe(self) -> None:
        """What is predicted must be what the settings run."""
        recipe, options = self.job.recipe, self.trace.options
        if recipe.framework == "pytorch":
            # Few long runs survive Adam in 16 bits.
            if options.storage_dtype in ("bf16", "fp16") and not options.lora_rank and recipe.master_weights is None:
                recipe = replace(recipe, master_weights=True)
                self.notes.append(
                    "Weights and optimizer state are kept in fp32. --no-master-weights keeps them in 16 bits."
                )
            if options.lengths:
                recipe = replace(recipe, framework="torchtitan")
        trainer = trainer_of(recipe)
        if trainer.can_sync_each_batch and recipe.sync_each_batch is None:
            recipe = replace(recipe, sync_each_batch=True)
        self.job = replace(self.job, recipe=recipe)
        self.notes.append(f"The settings are for {trainer.title}. Add your model, data and learning rate.")

    def _screening(self, devices: Sequence[Device]) -> Screening:
        whole, most = self.limits.global_batch or 1, self.limits.max_devices
        few = {blocks: thinned(self.trace, blocks) for blocks in (1, 2)}

        @cache
        def thin(blocks: int, batch: int) -> Trace:
            try:
                return at_batch(few[blocks], batch) if self.evaluator.varies_batch else few[blocks]
            except NotRescalable:
                return thinned(self.evaluator.at_batch(self.job, batch).trace, blocks)

        sizes = (
            range(self.evaluator.smallest_batch, min(whole, MAX_BATCH) + 1, self.evaluator.smallest_batch)
            if self.evaluator.varies_batch
            else [self.evaluator.smallest_batch]
        )
        if not (batches := [each for each in sizes if whole % each == 0]):
            raise RuncastError(
                f"a batch of {self.evaluator.smallest_batch} does not divide the global batch of {whole:,}."
            )
        node = self.job.wiring.gpus_per_node or USUAL_NODE_DEVICES
        counts = {most // node * node or most, *(2**power for power in range(most.bit_length()))}
        counts |= {each for each in range(node, most + 1, node) if whole % each == 0}
        layers, most_bytes = len(blocks_of(self.trace)), max(device.memory_bytes for device in devices)
        return Screening(thin, layers, self.job, node, batches, whole, sorted(counts), most_bytes)

    def _screened(self, screening: Screening, device: Device) -> tuple[Array, Array, Array]:
        """For each sketch: its worst ratio to a limit, or 1; what is to be least; and its step's time."""
        job = self.job.on(device)
        limits, terms, model = self.limits, job.terms, cost_model_of(job)
        seconds, whole = screening.seconds(model), limits.global_batch or 1
        tokens = whole * max(self.trace.options.lengths, default=0)
        steps = terms.tokens / tokens if terms.tokens and tokens else (terms.samples or 0) / whole
        cost = seconds * screening.devices / 3600 * (job.rental.per_hour if job.rental else 1e9)
        sizes, which = np.unique(screening.devices, return_inverse=True)
        setups = [model.targeting(Target(job.runtime, Layout(dp=int(size)))) for size in sizes]
        slowest = seconds * np.array([model.interval(training_situation(each))[1] for each in setups])[which]
        ratios = (
            (screening.needed_bytes, min(device.memory_bytes, limits.max_memory_bytes or np.inf)),
            (slowest, limits.max_latency_seconds),
            (slowest * steps, limits.max_job_seconds),
            (cost * steps * slowest / seconds, limits.max_job_cost),
            (slowest, limits.min_throughput and (tokens or whole) / limits.min_throughput),
        )
        miss = np.max([value / limit for value, limit in ratios if limit], axis=0).clip(1)
        partial = [count for count in set(screening.devices.tolist()) if rented_devices(job, count) > count]
        miss[np.isin(screening.devices, partial)] = np.inf
        cheap = cost.clip(cost[miss == miss.min()].min() * _EQUAL_COST**0.7)  # screening errs too
        return miss, seconds if self._wants_speed else cheap, seconds

    @property
    def _wants_speed(self) -> bool:
        return bool(self.limits.max_job_cost and not self.limits.max_job_seconds)
