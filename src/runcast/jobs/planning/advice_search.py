"""Propose changes to a job that may make it fit or make it faster, and predict each."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from runcast.base.errors import RuncastError
from runcast.hardware.catalogue import find_device, shipped_devices
from runcast.hardware.device import Device
from runcast.jobs.planning.capacity import largest_batch
from runcast.jobs.prediction.predictor import predict_job
from runcast.jobs.prediction.result import Prediction
from runcast.step.job import Job
from runcast.step.step import Step
from runcast.trace.workload_options import FP8_FORMATS

_LORA_RANK = 16
_BATCH_FACTORS = (8, 4, 2)
_DEVICE_COUNTS = (2, 4, 8, 16, 32, 64, 128)
_TRIES = 3  # of the sizes that an estimate of their memory put first
_MOST_COMPRESSION = 8  # of weights, from fp32 to int4


class ChangedOptions(NamedTuple):
    titles: tuple[str, ...]  # one for each of its parts
    options: Mapping[str, Any]  # keywords of `predict`

    def plus(self, title: str, **options: Any) -> "ChangedOptions":
        return ChangedOptions((*self.titles, title), {**self.options, **options})


class Tried(NamedTuple):
    change: ChangedOptions
    step: Step
    prediction: Prediction

    @property
    def fits(self) -> bool:
        """As far as the traced steps show."""
        return self.prediction.fits is not False


def change_of(title: str, **options: Any) -> ChangedOptions:
    return ChangedOptions((title,), options)


class AdviceSearch:
    def __init__(self, step: Step, prediction: Prediction, *, may_trace: bool) -> None:
        """Without `may_trace`, the titles of the changes that need a new trace go into `untried`."""
        self.unchanged, self.may_trace = Tried(ChangedOptions((), {}), step, prediction), may_trace
        self.job, self.options, self.device = step.job, step.trace.options, step.job.device
        self.trains = self.options.mode == "train"
        self.varies_batch = bool(self.options.batch) and not isinstance(self.options.seq, tuple)
        self.untried: dict[str, None] = {}  # an ordered set

    def speedups(self) -> list[Tried]:
        """Single changes that still fit, whatever they gain."""
        changes = list(self._leaner_kernels())
        if self.options.dtype == "fp32" and "tf32" in self.device.flops_per_second:
            changes.append(change_of("TF32", dtype="tf32"))
        if not self.job.runtime.compiled:
            changes.append(change_of("compiling", engine="compiled"))
        if not self.job.runtime.server and self.options.mode == "generate":
            changes.append(change_of("a serving engine", engine="serving"))
        found = [self._first_to_fit([change]) for change in changes]
        return [each for each in (*found, self._at_larger_batch()) if each]

    def ways_to_fit(self) -> list[Tried]:
        found = [self._on_smallest_device()]
        found += [self._first_to_fit([change]) for change in self._leaner_kernels()]
        smaller = self._at_smaller_batch(self.unchanged)
        checkpointed = self._checkpointed(self.unchanged, or_smaller=not smaller)
        found += [smaller, checkpointed]
        # A drastic change that needs the help of a mild one is no use if the mild one does alone.
        may_combine = not (smaller or checkpointed)
        found += [self._first_workable(changes, may_combine=may_combine) for changes in self._drastic_changes()]
        return [each for each in found if each]

    def _leaner_kernels(self) -> Iterator[ChangedOptions]:
        half = next((name for name in ("bf16", "fp16") if name in self.device.flops_per_second), None)
        if half and self.options.dtype in ("fp32", "tf32"):
            yield change_of("autocast", dtype=f"amp-{half}") if self.trains else change_of("16-bit weights", dtype=half)
        if self.options.attention == "eager":
            yield change_of("fused attention", attention="sdpa")

    def _drastic_changes(self) -> Iterator[list[ChangedOptions]]:
        """For each kind of change, its sizes, mildest first."""
        memory, capacity = self.unchanged.prediction.memory, self.device.memory_bytes
        weights_bytes = memory.weights_bytes if memory else 0
        quantize, lora_rank = self.options.quantize, self.options.lora_rank
        may_fit_quantized = weights_bytes / _MOST_COMPRESSION < capacity
        if self.trains:
            if not lora_rank and weights_bytes < capacity:
                yield [change_of("LoRA", lora_rank=_LORA_RANK)]
            if quantize is None and may_fit_quantized:
                yield [change_of("QLoRA", lora_rank=lora_rank or _LORA_RANK, quantize="int4")]
        elif may_fit_quantized and quantize is None:
            yield [change_of("quantisation", quantize="int8"), change_of("quantisation", quantize="int4")]
        elif may_fit_quantized and quantize in ("int8", *FP8_FORMATS):
            yield [change_of("quantisation", quantize="int4")]
        yield self._more_devices()

    def _more_devices(self) -> list[ChangedOptions]:
        """Only counts among which the weights and the training state could be divided."""
        layout = self.job.layout
        devices_now = layout.dp if self.trains else layout.tp
        dividing_now = 1 if self.trains and layout.shard == "none" else devices_now
        too_few = max(dividing_now, dividing_now * _state_bytes(self.unchanged.prediction) / self.device.memory_bytes)
        counts = [count for count in _DEVICE_COUNTS if count > too_few and count >= devices_now][:_TRIES]
        if self.trains:
            return [change_of("sharding", dp=count, shard="fsdp") for count in counts]
        return [change_of("tensor parallelism", tp=count) for count in counts]

    def _on_smallest_device(self) -> Tried | None:
        """The smallest that holds the job among those with a price, since they can be rented, or else among all."""
        prediction, prices = self.unchanged.prediction, self.job.terms.known_prices
        needed_bytes = (prediction.peak_memory_bytes or 0) + (prediction.headroom_bytes or 0)
        rentable = [find_device(name) for name in sorted(prices, key=lambda name: prices[name].per_hour)]
        for devices in (rentable, shipped_devices()):
            large = [each for each in devices if each.memory_bytes >= needed_bytes]
            for device in sorted(large, key=lambda each: round(each.memory_bytes / 2**32)):  # sizes as they are sold
                tried = self._try(change_of("a larger GPU", on=device.name), device)
                if tried and tried.fits:
                    return tried
        return None

    def _at_larger_batch(self) -> Tried | None:
        if not self.varies_batch:
            return None
        batch, largest = self.options.batch or 1, self._largest_batch(self.unchanged)
        batches = [batch * factor for factor in _BATCH_FACTORS if batch * factor <= largest]
        return self._first_to_fit(change_of("a larger batch", batch=each) for each in batches)

    def _at_smaller_batch(self, start: Tried) -> Tried | None:
        """In training, more micro-batches make up the same batch."""
        if not self.varies_batch:
            return None
        batch = self.options.batch or 1
        sizes = range(min(self._largest_batch(start), batch - 1), 0, -1)
        if self.trains:
            samples = self.job.layout.accumulate * batch
            choices = [{"batch": size, "accumulate": samples // size} for size in sizes if batch % size == 0]
        else:
            choices = [{"batch": size} for size in sizes if size.bit_count() == 1]
        return self._first_to_fit(start.change.plus("a smaller batch", **each) for each in choices[:_TRIES])

    def _checkpointed(self, start: Tried, *, or_smaller: bool) -> Tried | None:
        """With `or_smaller`, the batch shrinks too where checkpointing is not enough."""
        already = self.options.checkpointing or self.job.recipe.recompute == "full"
        if not self.trains or already or _state_bytes(start.prediction) > self.device.memory_bytes:
            return None
        tried = self._try(start.change.plus("checkpointing", recompute="full"))
        if tried is None or tried.fits:
            return tried
        return self._at_smaller_batch(tried) if or_smaller else None

    def _first_workable(self, changes: Iterable[ChangedOptions], *, may_combine: bool) -> Tried | None:
        """The first that fits as it is. Failing that, the first that fits with fewer activations."""
        too_large: list[Tried] = []
        for tried in filter(None, map(self._try, changes)):
            if tried.fits:
                return tried
            too_large.append(tried)
        if not may_combine:
            return None
        for tried in too_large:
            if combined := self._at_smaller_batch(tried) or self._checkpointed(tried, or_smaller=True):
                return combined
        return None

    def _first_to_fit(self, changes: Iterable[ChangedOptions]) -> Tried | None:
        return next((tried for tried in map(self._try, changes) if tried and tried.fits), None)

    def _try(self, change: ChangedOptions, device: Device | None = None) -> Tried | None:
        """None if the change does not apply to this model or device."""
        options = {name: value for name, value in change.options.items() if name != "on"}
        try:
            job = self._job_with(options).on(device or self.device)
            if not self.may_trace and job.source.at_hand(job.workload) is None:
                self.untried[change.titles[-1]] = None
                return None
            _, step, prediction = predict_job(job)
        except RuncastError:
            return None
        return Tried(change, step, prediction) if step else None

    def _job_with(self, options: Mapping[str, Any]) -> Job:
        return self.job.changed(**options)

    def _largest_batch(self, tried: Tried) -> int:
        return largest_batch(tried.step.lowered.lifetimes, tried.step.trace, self.device.memory_bytes, None) or 0


def _state_bytes(prediction: Prediction) -> int:
    """What no smaller batch shrinks."""
    memory = prediction.memory
    return memory.weights_bytes + memory.gradients_bytes + memory.optimizer_bytes if memory else 0
