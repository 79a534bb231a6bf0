"""Price every configuration that could be worth renting."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from runcast.base.errors import RuncastError
from runcast.base.progress import progress
from runcast.hardware.device import Device
from runcast.jobs.planning.limits import Limits, Miss, assured_throughput, throughput
from runcast.jobs.prediction.predictor import Predictor
from runcast.jobs.prediction.question import Question
from runcast.jobs.prediction.result import Prediction
from runcast.runtimes.peak import Lifetimes
from runcast.runtimes.setup import Setup
from runcast.trace.rescaling import NotRescalable, at_batch
from runcast.trace.trace import Trace

MAX_BATCH = 4096
MAX_TP = 8
# Once doubling the batch gains less than this, a larger one only adds latency.
_WORTHWHILE_GAIN = 1.03


@dataclass(frozen=True, eq=False)
class Candidate:
    device: Device
    setup: Setup
    prediction: Prediction
    misses: list[Miss]

    @property
    def device_hours(self) -> float:
        """Per million tokens or samples."""
        return self.prediction.layout.devices * 1e6 / 3600 / throughput(self.prediction)


class Search:
    def __init__(
        self,
        trace: Trace,
        question: Question,
        limits: Limits,
        *,
        fixed_batch: bool,
        retrace: Callable[[int], Trace] | None = None,
    ) -> None:
        self.trace, self.question, self.limits, self.max_devices = trace, question, limits, limits.max_devices
        options = trace.options
        self.scalable = not fixed_batch and options.batch is not None and _has_batch_axes(trace)
        self.notes = [] if self.scalable else ["Only the workload's own batch was tried."]
        # A list of prompt lengths describes the traffic, so it is only ever repeated whole.
        whole = not self.scalable or isinstance(options.seq, tuple)
        self.smallest = (options.batch if whole else 1) or 1
        self.candidates: list[Candidate] = []
        self.errors: dict[str, str] = {}
        self.lifetimes: dict[tuple[Setup, bool], tuple[Trace, tuple[Lifetimes, ...]]] = {}
        self.priced = False
        self._retrace = retrace
        self.at_batch = lru_cache(maxsize=16)(self._at_batch)

    def _at_batch(self, batch: int) -> Trace:
        try:
            return at_batch(self.trace, batch) if self.scalable else self.trace
        except NotRescalable:
            if self._retrace is None:
                raise
            return self._retrace(batch)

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
        return price.rented(count) if (price := self.question.known_prices.get(device.name)) else count

    def settings(self, candidate: Candidate) -> str | None:
        """What makes the user's framework run it."""
        return None

    def run(self, devices: Sequence[Device]) -> None:
        setups = list(self._setups())
        with progress("Searching", len(setups)) as advance:
            for setup in setups:
                self._grow_batch(setup, devices)
                advance(1)

    def _setups(self) -> Iterator[Setup]:
        base, most = self.question.setup, self.max_devices
        counts = sorted({most, *(2**power for power in range(most.bit_length()))} - {1})
        yield base
        if self.trace.loop and self.trace.loop.devices > 1:  # a script has divided its work already
            return
        yield from (
            replace(base, layout=replace(base.layout, tp=count))
            for count in counts
            if count <= MAX_TP and count & (count - 1) == 0
        )
        if self.trace.options.mode == "train":
            yield from (
                replace(base, layout=replace(base.layout, dp=count, shard=shard))
                for count in counts
                for shard in ("none", "fsdp")
            )

    def _grow_batch(self, setup: Setup, devices: Sequence[Device]) -> None:
        batch, rates = self.smallest, dict.fromkeys(devices, 0.0)
        while rates:
            for device, candidate in self.price(setup, batch, list(rates)).items():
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

    def price(self, setup: Setup, batch: int, devices: Sequence[Device]) -> dict[Device, Candidate | None]:
        try:
            trace = self.at_batch(batch)
        except RuncastError as error:
            if not self.candidates:
                raise
            self.notes.append(f"Some batches were not tried: {error}")
            return dict.fromkeys(devices)
        predictor = Predictor(trace, replace(self.question, setup=setup))
        found: dict[Device, Candidate | None] = {}
        for device in devices:
            prediction = predictor.predict(device)
            if prediction.error:
                self.errors.setdefault(device.name, prediction.error)
                found[device] = None
                continue
            prediction = self._replicated(prediction, predictor, device)
            misses, count = self.limits.missed_by(prediction), prediction.layout.devices
            if (rented := self.rented(device, count)) > count:
                misses.append(Miss(f"the {rented} devices that are rented together", f"{count}", rented / count, True))
            found[device] = candidate = Candidate(device, setup, prediction, misses)
            self.priced |= bool(prediction.price_per_hour)
            self.candidates.append(candidate)
            self.lifetimes[setup, device.architecture == "cpu"] = (trace, predictor.lowered(device).lifetimes)
        return found

    def _replicated(self, prediction: Prediction, predictor: Predictor, device: Device) -> Prediction:
        """Inference replicas exchange nothing. They are added for the throughput limit, and to fill a machine."""
        if self.trace.options.mode == "train":
            return prediction
        each = prediction.layout.devices
        needed = math.ceil((self.limits.min_throughput or 0) / assured_throughput(prediction)) or 1
        replicas = min(self.rented(device, needed * each), self.max_devices) // each
        return predictor.with_replicas(prediction, device, replicas) if replicas > 1 else prediction

    def refine(self, candidate: Candidate) -> None:
        """Look between a batch that meets the limits and its double, if that one does not."""
        low = (candidate.prediction.batch or 1) // self.smallest
        double = (candidate.device, candidate.setup, 2 * low * self.smallest)
        if not any(
            each.misses and (each.device, each.setup, each.prediction.batch) == double for each in self.candidates
        ):
            return
        high = 2 * low
        while high - low > max(1, low // 8):
            middle = (low + high) // 2
            found = self.price(candidate.setup, middle * self.smallest, [candidate.device])[candidate.device]
            low, high = (middle, high) if found and not found.misses else (low, middle)


def _has_batch_axes(trace: Trace) -> bool:
    return any(storage.batch_power for segment in trace.probe or trace.segments for storage in segment.storages)
