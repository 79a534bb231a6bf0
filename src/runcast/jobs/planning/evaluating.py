"""Predict the jobs that a search over batches or layouts proposes, and hold them to the limits."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from runcast.base.errors import RuncastError
from runcast.hardware.device import Device
from runcast.jobs.planning.candidate import Candidate, Miss, predicted_candidate
from runcast.jobs.planning.capacity import largest_batch, largest_context
from runcast.jobs.planning.framework_settings import settings_for
from runcast.jobs.planning.limits import assured_throughput
from runcast.jobs.planning.question import PlanQuestion
from runcast.jobs.planning.ranking import Findings
from runcast.jobs.planning.result import Choice
from runcast.jobs.prediction.predictor import predict_job, with_replicas
from runcast.jobs.prediction.result import Prediction
from runcast.runtimes.layout import Layout
from runcast.runtimes.peak import Lifetimes
from runcast.runtimes.recipe import Recipe
from runcast.sources.rescaling import RescalingSource
from runcast.step.job import Job
from runcast.trace.trace import Trace

MAX_BATCH = 4096


class _MemoryKey(NamedTuple):
    """All that shapes a job's memory, but for its batch."""

    layout: Layout
    recipe: Recipe
    on_cpu: bool


class _MemoryUse(NamedTuple):
    trace: Trace
    lifetimes: tuple[Lifetimes, ...]


class Evaluator:
    """It keeps every candidate, but of their steps only the lifetimes of one batch in each layout."""

    def __init__(self, question: PlanQuestion) -> None:
        job = question.jobs[0]
        self.job = replace(job, source=RescalingSource(job.source, job.workload))  # where a search starts
        self.trace, self.limits = job.trace, question.limits
        self.devices = [each.device for each in question.jobs]
        self.findings = Findings[Prediction]()
        self._memory: dict[_MemoryKey, _MemoryUse] = {}
        self._capacities: dict[tuple[_MemoryKey, int], tuple[int | None, int | None]] = {}

        options = self.trace.options
        self.varies_batch = not question.fixed_batch and options.batch is not None and _has_batch_axes(self.trace)
        if not self.varies_batch:
            self.findings.notes.append("Only the workload's own batch was tried.")
        # Every batch is a multiple of it. A list of prompt lengths describes the traffic, so it is repeated whole.
        self.smallest_batch = 1
        if not self.varies_batch or isinstance(options.seq, tuple):
            self.smallest_batch = options.batch or 1

    def at_batch(self, job: Job, batch: int) -> Job:
        return job.changed(batch=batch) if self.varies_batch else job

    def evaluate(self, job: Job, devices: Sequence[Device]) -> dict[Device, Candidate[Prediction]]:
        """The job's candidate on each device that can run it."""
        try:
            trace = job.trace
        except RuncastError as error:
            if not self.findings.candidates:
                raise
            self.findings.notes.append(f"Some batches were not tried: {error}")
            return {}
        found = {}
        for device in devices:
            on_device, step, prediction = predict_job(job.on(device))
            if step is None:
                self.findings.errors.setdefault(device.name, prediction.error or "")
                continue
            self._memory[_memory_key(on_device)] = _MemoryUse(trace, step.lowered.lifetimes)
            found[device] = self._candidate(on_device, prediction)
        self.findings.candidates += found.values()
        return found

    def choice(self, candidate: Candidate[Prediction]) -> Choice:
        job, prediction = candidate.job, candidate.answer
        batch, context = self._capacity(job)
        return Choice(
            **vars(prediction),
            device_hours_per_million=candidate.device_hours,
            largest_batch=batch,
            largest_context=context,
            settings=settings_for(job, prediction.batch or 1) if self.limits.global_batch else None,
        )

    def _candidate(self, job: Job, prediction: Prediction) -> Candidate[Prediction]:
        if self.trace.options.mode != "train":
            prediction = self._replicated(job, prediction)
        misses = list(self.limits.missed_by(prediction))
        used = prediction.layout.devices
        if (rented := rented_devices(job, used)) > used:
            misses.append(Miss(f"the {rented} devices that are rented together", f"{used}", rented / used, final=True))
        return predicted_candidate(job, prediction, misses)

    def _replicated(self, job: Job, prediction: Prediction) -> Prediction:
        """Inference replicas exchange nothing. They are added for the throughput limit, and to fill a machine."""
        replica_devices = prediction.layout.devices
        needed = math.ceil((self.limits.min_throughput or 0) / assured_throughput(prediction)) or 1
        replicas = min(rented_devices(job, needed * replica_devices), self.limits.max_devices) // replica_devices
        return with_replicas(job, prediction, replicas) if replicas > 1 else prediction

    def _capacity(self, job: Job) -> tuple[int | None, int | None]:
        """The largest batch and the largest context that fit in the job's layout."""
        key, capacity = _memory_key(job), job.device.memory_bytes
        if (key, capacity) not in self._capacities:
            trace, lifetimes = self._memory[key]
            room = (lifetimes, trace, capacity, self.limits.max_memory_bytes)
            self._capacities[key, capacity] = largest_batch(*room), largest_context(*room)
        return self._capacities[key, capacity]


def rented_devices(job: Job, used: int) -> int:
    """How many of the job's devices are paid for, in order to use so many."""
    return job.rental.rented(used) if job.rental else used


def _memory_key(job: Job) -> _MemoryKey:
    return _MemoryKey(job.layout, job.recipe, job.device.architecture == "cpu")


def _has_batch_axes(trace: Trace) -> bool:
    return any(storage.batch_power for segment in trace.probe or trace.segments for storage in segment.storages)
