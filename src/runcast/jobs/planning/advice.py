"""Changes that make a workload fit on a device, or make it faster. Each one's figures are a prediction of it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from runcast.base.errors import RuncastError
from runcast.hardware.catalogue import find_device, shipped_devices
from runcast.hardware.device import Device
from runcast.jobs.planning.candidate import throughput
from runcast.jobs.planning.capacity import largest_batch
from runcast.jobs.prediction.predictor import PricedJob, predict_job
from runcast.jobs.prediction.result import Prediction
from runcast.jobs.prediction.scaling import is_scaled
from runcast.step.job import Job
from runcast.step.step import Step

_LORA_RANK = 16
_LEAST_SPEEDUP = 1.05
_MOST_SPEEDUPS = 4
_BATCH_FACTORS = (8, 4, 2)
_DEVICE_COUNTS = (2, 4, 8, 16, 32, 64, 128)
_TRIES = 3  # of candidates that an estimate of their memory put first


@dataclass(frozen=True, slots=True)
class Suggestion:
    title: str
    options: Mapping[str, Any]  # keywords of `predict`, in place of those that were given
    prediction: Prediction
    speedup: float  # in samples or tokens per second, over all its devices

    @property
    def flags(self) -> str:
        return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in self.options.items())

    def to_dict(self) -> dict[str, Any]:
        head = {"title": self.title, "options": dict(self.options), "flags": self.flags, "speedup": self.speedup}
        return head | {"prediction": self.prediction.to_dict()}


@dataclass(frozen=True, slots=True)
class Advice:
    """If the workload fits, the changes that speed it up most. If not, those that make it fit, cheapest first."""

    device: str
    fits: bool
    changes: tuple[Suggestion, ...]
    untried: tuple[str, ...] = ()  # for lack of a trace

    def to_dict(self) -> dict[str, Any]:
        changes = [change.to_dict() for change in self.changes]
        return {"device": self.device, "fits": self.fits, "changes": changes, "untried": list(self.untried)}


class _Idea(NamedTuple):
    titles: tuple[str, ...] = ()
    options: Mapping[str, Any] = {}

    def with_(self, title: str, **options: Any) -> "_Idea":
        return _Idea((*self.titles, title), {**self.options, **options})


class _Tried(NamedTuple):
    idea: _Idea
    step: Step
    prediction: Prediction


def most_in_need(results: Sequence[PricedJob]) -> Job:
    """Of the jobs that can run, the first that does not fit its device, or else the first."""
    return min((each for each in results if each.step), key=lambda each: bool(each.prediction.fits)).job


def advise_on(job: Job, *, may_trace: bool = True) -> Advice:
    """Without `may_trace`, a change that needs a new trace is left untried."""
    if is_scaled(job):
        raise RuncastError(
            "a measured time says nothing of a changed workload. For advice, leave --measured out, "
            "or pass --unscaled with a measured profile."
        )
    _, step, prediction = predict_job(job)
    if step is None:
        raise RuncastError(prediction.error)
    device = job.device
    adviser = _Adviser(device, _Tried(_Idea(), step, prediction), may_trace and not job.source.is_fixed)
    changes = [
        Suggestion(
            ", ".join(idea.titles)[:1].upper() + ", ".join(idea.titles)[1:],
            idea.options,
            changed,
            throughput(changed) / throughput(prediction),
        )
        for idea, _, changed in filter(None, adviser.speedups() if prediction.fits else adviser.ways_to_fit())
    ]
    if prediction.fits:
        faster = (each for each in changes if each.speedup >= _LEAST_SPEEDUP)
        changes = sorted(faster, key=lambda each: -each.speedup)[:_MOST_SPEEDUPS]
    else:
        priced = all(each.prediction.price_per_hour for each in changes)
        changes.sort(key=lambda each: _cost(each.prediction, priced))
    return Advice(device.name, bool(prediction.fits), tuple(changes), tuple(adviser.untried))


def _cost(prediction: Prediction, priced: bool) -> float:
    return prediction.layout.devices * ((prediction.price_per_hour or 1) if priced else 1) / throughput(prediction)


def _state_bytes(prediction: Prediction) -> int:
    """What no smaller batch shrinks."""
    memory = prediction.memory
    return memory.weights_bytes + memory.gradients_bytes + memory.optimizer_bytes if memory else 0


@dataclass
class _Adviser:
    device: Device
    base: _Tried
    may_trace: bool
    untried: dict[str, None] = field(default_factory=dict)
    combines: bool = True  # a drastic change that needs the help of a mild one is no use if that one does alone

    def __post_init__(self) -> None:
        self.options, self.job = self.base.step.trace.options, self.base.step.job
        self.trains = self.options.mode == "train"
        self.resizable = bool(self.options.batch) and not isinstance(self.options.seq, tuple)

    def attempt(self, idea: _Idea, device: Device | None = None) -> _Tried | None:
        """None if the change does not apply to this model or device."""
        options = {name: value for name, value in idea.options.items() if name != "on"}
        try:
            job = self.job.changed(**options).on(device or self.device)
            if not self.may_trace and job.source.at_hand(job.workload) is None:
                self.untried[idea.titles[-1]] = None
                return None
            _, step, prediction = predict_job(job)
        except RuncastError:
            return None
        return _Tried(idea, step, prediction) if step else None

    def first_to_fit(self, ideas: Iterable[_Idea]) -> _Tried | None:
        return next((tried for tried in map(self.attempt, ideas) if tried and tried.prediction.fits), None)

    def leaner_kernels(self) -> Iterator[_Idea]:
        half = next((name for name in ("bf16", "fp16") if name in self.device.flops_per_second), None)
        if half and self.options.dtype in ("fp32", "tf32"):
            title, dtype = ("autocast", f"amp-{half}") if self.trains else ("16-bit weights", half)
            yield _Idea().with_(title, dtype=dtype)
        if self.options.attention == "eager":
            yield _Idea().with_("fused attention", attention="sdpa")

    def speedups(self) -> Iterator[_Tried | None]:
        ideas = list(self.leaner_kernels())
        if self.options.dtype == "fp32" and "tf32" in self.device.flops_per_second:
            ideas.append(_Idea().with_("TF32", dtype="tf32"))
        if not self.job.runtime.compiled:
            ideas.append(_Idea().with_("compiling", engine="compiled"))
        if not self.job.runtime.server and self.options.mode == "generate":
            ideas.append(_Idea().with_("a serving engine", engine="serving"))
        yield from (self.first_to_fit([idea]) for idea in ideas)
        if self.resizable:
            batch, most = self.options.batch or 1, self.largest_batch(self.base)
            batches = [batch * factor for factor in _BATCH_FACTORS if batch * factor <= most]
            yield self.first_to_fit(_Idea().with_("a larger batch", batch=each) for each in batches)

    def ways_to_fit(self) -> Iterator[_Tried | None]:
        yield self.smallest_device()
        yield from (self.first_to_fit([idea]) for idea in self.leaner_kernels())
        yield (smaller := self.at_smaller_batch(self.base))
        yield (checkpointed := self.checkpointed(self.base, or_smaller=not smaller))
        self.combines = not (smaller or checkpointed)
        memory = self.base.prediction.memory
        weights_bytes, capacity = memory.weights_bytes if memory else 0, self.device.memory_bytes
        quantized, lora = self.options.quantize is not None, {"lora_rank": self.options.lora_rank or _LORA_RANK}
        if not self.trains:
            kinds = ("int8", "int4") if not quantized else ("int4",) * (self.options.quantize in ("int8", "fp8"))
            if weights_bytes / 8 < capacity:
                yield self.first_workable(_Idea().with_("quantisation", quantize=kind) for kind in kinds)
        else:
            if not self.options.lora_rank and weights_bytes < capacity:
                yield self.first_workable([_Idea().with_("LoRA", **lora)])
            if not quantized and weights_bytes / 8 < capacity:
                yield self.first_workable([_Idea().with_("QLoRA", **lora, quantize="int4")])
        yield self.first_workable(self.more_devices())

    def more_devices(self) -> Iterator[_Idea]:
        """Only counts among which the weights and the training state could be divided."""
        layout = self.job.layout
        name, now = ("dp", layout.dp if layout.shard != "none" else 1) if self.trains else ("tp", layout.tp)
        least = now * _state_bytes(self.base.prediction) / self.device.memory_bytes
        counts = [count for count in _DEVICE_COUNTS if count > max(now, least) and count >= getattr(layout, name)]
        for count in counts[:_TRIES]:
            if self.trains:
                yield _Idea().with_("sharding", dp=count, shard="fsdp")
            else:
                yield _Idea().with_("tensor parallelism", tp=count)

    def first_workable(self, ideas: Iterable[_Idea]) -> _Tried | None:
        """The first that fits as it is. Failing that, the first that fits with fewer activations."""
        tried: list[_Tried] = []
        for each in filter(None, map(self.attempt, ideas)):
            if each.prediction.fits:
                return each
            tried.append(each)
        helped = (self.at_smaller_batch(each) or self.checkpointed(each, or_smaller=True) for each in tried)
        return next(filter(None, helped), None) if self.combines else None

    def checkpointed(self, start: _Tried, *, or_smaller: bool) -> _Tried | None:
        already = self.options.checkpointing or self.job.recipe.recompute == "full"
        if not self.trains or already or _state_bytes(start.prediction) > self.device.memory_bytes:
            return None
        tried = self.attempt(start.idea.with_("checkpointing", recompute="full"))
        if tried is None or tried.prediction.fits:
            return tried
        return self.at_smaller_batch(tried) if or_smaller else None

    def at_smaller_batch(self, start: _Tried) -> _Tried | None:
        """In training, more passes make up the same batch."""
        if not self.resizable:
            return None
        batch, most = self.options.batch or 1, self.largest_batch(start)
        sizes = range(min(most, batch - 1), 0, -1)
        if self.trains:
            passes = self.job.layout.accumulate * batch
            choices = [{"batch": size, "accumulate": passes // size} for size in sizes if batch % size == 0]
        else:
            choices = [{"batch": size} for size in sizes if size.bit_count() == 1]
        return self.first_to_fit(start.idea.with_("a smaller batch", **each) for each in choices[:_TRIES])

    def largest_batch(self, tried: _Tried) -> int:
        return largest_batch(tried.step.lowered.lifetimes, tried.step.trace, self.device.memory_bytes, None) or 0

    def smallest_device(self) -> _Tried | None:
        """Of those with a price, since they can be rented, if one of them holds it."""
        prediction, prices = self.base.prediction, self.job.terms.known_prices
        needed = (prediction.peak_memory_bytes or 0) + (prediction.headroom_bytes or 0)
        rentable = [find_device(name) for name in sorted(prices, key=lambda name: prices[name].per_hour)]
        for devices in (rentable, shipped_devices()):
            large = [each for each in devices if each.memory_bytes >= needed]
            for device in sorted(large, key=lambda each: round(each.memory_bytes / 2**32)):  # sizes as they are sold
                tried = self.attempt(_Idea().with_("a larger GPU", on=device.name), device)
                if tried and tried.prediction.fits:
                    return tried
        return None
