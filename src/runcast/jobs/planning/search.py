"""Price every configuration that could be worth renting."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from runcast.base.errors import RuncastError
from runcast.base.progress import progress
from runcast.hardware.device import Device
from runcast.jobs.planning.limits import Limits, Miss, assured_throughput, throughput
from runcast.jobs.prediction.predictor import predict_job, with_replicas
from runcast.jobs.prediction.result import Prediction
from runcast.runtimes.peak import Lifetimes
from runcast.sources.rescaling import RescalingSource
from runcast.step.job import Job
from runcast.trace.trace import Trace

MAX_BATCH = 4096
MAX_TP = 8
# Once doubling the batch gains less than this, a larger one only adds latency.
_WORTHWHILE_GAIN = 1.03


@dataclass(frozen=True, eq=False)
class Candidate:
    device: Device
    job: Job  # at the workload's own batch, and on the search's first device
    prediction: Prediction
    misses: list[Miss]

    @property
    def device_hours(self) -> float:
        """Per million tokens or samples."""
        return self.prediction.layout.devices * 1e6 / 3600 / throughput(self.prediction)


class Search:
    def __init__(self, job: Job, limits: Limits, *, fixed_batch: bool) -> None:
        """The job's device and layout are only where the search starts."""
        self.job = replace(job, source=RescalingSource(job.source, job.workload))
        self.trace, self.limits, self.max_devices = job.trace, limits, limits.max_devices
        trace = job.trace
        options = trace.options
        self.scalable = not fixed_batch and options.batch is not None and _has_batch_axes(trace)
        self.notes = [] if self.scalable else ["Only the workload's own batch was tried."]
        # A list of prompt lengths describes the traffic, so it is only ever repeated whole.
        whole = not self.scalable or isinstance(options.seq, tuple)
        self.smallest = (options.batch if whole else 1) or 1
        self.candidates: list[Candidate] = []
        self.errors: dict[str, str] = {}
        self.lifetimes: dict[tuple[Job, bool], tuple[Trace, tuple[Lifetimes, ...]]] = {}
        self.priced = False

    def at_batch(self, job: Job, batch: int) -> Job:
        return job.changed(batch=batch) if self.scalable else job

    def cost(self, candidate: Candidate) -> float:
        """Per million tokens or samples. Where some devices have a price, one without ranks last."""
        return candidate.device_hours * (candidate.prediction.price_per_hour or (math.inf if self.priced else 1))

    def pace(self, candidate: Candidate) -> float:
        """What "faster" makes smaller: the time of a request or, in training, that of a million tokens or samples."""
        training = self.trace.options.mode == "train"
        return 1e6 / throughput(candidate.prediction) if training else candidate.prediction.seconds or 0

    def preferred(self, cheapest_first: Sequence[Candidate]) -> Candidate:
        return cheapest_first[0]

    def rented(self, device: Device, count: int) -> int:
        """The devices in the machines that hold so many."""
        return price.rented(count) if (price := self.job.terms.known_prices.get(device.name)) else count

    def settings(self, candidate: Candidate) -> str | None:
        """What makes the user's framework run it."""
        return None

    def run(self, devices: Sequence[Device]) -> None:
        jobs = list(self._jobs())
        with progress("Searching", len(jobs)) as advance:
            for job in jobs:
                self._grow_batch(job, devices)
                advance(1)

    def _jobs(self) -> Iterator[Job]:
        base, most = self.job, self.max_devices
        counts = sorted({most, *(2**power for power in range(most.bit_length()))} - {1})
        yield base
        if self.trace.loop and self.trace.loop.devices > 1:  # a script has divided its work already
            return
        yield from (base.changed(tp=count) for count in counts if count <= MAX_TP and count & (count - 1) == 0)
        if self.trace.options.mode == "train":
            yield from (base.changed(dp=count, shard=shard) for count in counts for shard in ("none", "fsdp"))

    def _grow_batch(self, job: Job, devices: Sequence[Device]) -> None:
        batch, rates = self.smallest, dict.fromkeys(devices, 0.0)
        while rates:
            for device, candidate in self.price(job, batch, list(rates)).items():
                previous = rates.pop(device)
                if candidate is None or any(miss.worsens for miss in candidate.misses):
                    continue
                rate = 1 / candidate.device_hours
                if (
                    self.scalable
                    and 2 * batch <= MAX_BATCH
                    and (rate > _WORTHWHILE_GAIN * previous or candidate.misses)
                ):
                    rates[device] = rate
            batch *= 2

    def price(self, job: Job, batch: int, devices: Sequence[Device]) -> dict[Device, Candidate | None]:
        try:
            sized = self.at_batch(job, batch)
            trace = sized.trace
        except RuncastError as error:
            if not self.candidates:
                raise
            self.notes.append(f"Some batches were not tried: {error}")
            return dict.fromkeys(devices)
        found: dict[Device, Candidate | None] = {}
        for device in devices:
            on_device, step, prediction = predict_job(sized.on(device))
            if step is None:
                self.errors.setdefault(device.name, prediction.error or "")
                found[device] = None
                continue
            prediction = self._replicated(on_device, prediction)
            misses, count = self.limits.missed_by(prediction), prediction.layout.devices
            if (rented := self.rented(device, count)) > count:
                misses.append(Miss(f"the {rented} devices that are rented together", f"{count}", rented / count, True))
            found[device] = candidate = Candidate(device, job, prediction, misses)
            self.priced |= bool(prediction.price_per_hour)
            self.candidates.append(candidate)
            self.lifetimes[job, device.architecture == "cpu"] = (trace, step.lowered.lifetimes)
        return found

    def _replicated(self, job: Job, prediction: Prediction) -> Prediction:
        """Inference replicas exchange nothing. They are added for the throughput limit, and to fill a machine."""
        if self.trace.options.mode == "train":
            return prediction
        each = prediction.layout.devices
        needed = math.ceil((self.limits.min_throughput or 0) / assured_throughput(prediction)) or 1
        replicas = min(self.rented(job.device, needed * each), self.max_devices) // each
        return with_replicas(job, prediction, replicas) if replicas > 1 else prediction

    def refine(self, candidate: Candidate) -> None:
        """Look between a batch that meets the limits and its double, if that one does not."""
        low = (candidate.prediction.batch or 1) // self.smallest
        double = (candidate.device, candidate.job, 2 * low * self.smallest)
        if not any(
            each.misses and (each.device, each.job, each.prediction.batch) == double for each in self.candidates
        ):
            return
        high = 2 * low
        while high - low > max(1, low // 8):
            middle = (low + high) // 2
            found = self.price(candidate.job, middle * self.smallest, [candidate.device])[candidate.device]
            low, high = (middle, high) if found and not found.misses else (low, middle)


def _has_batch_axes(trace: Trace) -> bool:
    return any(storage.batch_power for segment in trace.probe or trace.segments for storage in segment.storages)
