"""The prediction for a step that torch.profiler measured."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import exp, hypot, log
from typing import Any

from runcast.base.errors import RuncastError
from runcast.base.units import format_seconds
from runcast.hardware.cluster import Wiring
from runcast.hardware.device import Device
from runcast.hardware.own_prices import all_prices
from runcast.hardware.price_list import Price
from runcast.jobs.prediction.fixed_workload import without_workload_flags
from runcast.jobs.prediction.result import Prediction, price_fields
from runcast.runtimes.caching_allocator import ALLOCATOR, RUNTIME_BYTES
from runcast.runtimes.layout import Layout
from runcast.sources.profiler.priced.carrying import CarriedStep, Carrier, UnnamedGpuError, is_cpu
from runcast.sources.profiler.priced.exchanges import traced_ranks
from runcast.sources.profiler.priced.kernel_names import UNKNOWN
from runcast.sources.profiler.recorded import ProfilerTrace
from runcast.step.costs.datasheet.evidence import MULTI_NODE_TRAINING, SCALED
from runcast.step.job import Job

_REPEAT_FACTOR = 1.04  # two runs of one step differ by this much
# Another GPU comes with another host. Those of the three public pairs differ by up to 14%, and are of one generation.
_OTHER_HOST_FACTOR = 1.2
_NOTICEABLE_SHARE = 0.01
_HOST_BOUND_SHARE = 0.25


@dataclass(frozen=True, kw_only=True)
class TracePrediction(Prediction):
    kernel_seconds: float | None = None  # of one step, without collectives
    kernel_low_seconds: float | None = None  # its 80% interval
    kernel_high_seconds: float | None = None
    collective_seconds: float | None = None  # hidden or not, and with the wait for other ranks
    named_share: float | None = None  # of the measured kernel time, that was known only by its kernels' names
    unknown_share: float | None = None  # and that was not known at all
    cost_per_thousand_steps: float | None = None  # of all the devices


def predict_trace(
    trace: ProfilerTrace,
    devices: Sequence[Device],
    *,
    traced_on: Device | None = None,
    dp: int | None = None,
    wiring: Wiring | None = None,
    prices: Mapping[str, float] | None = None,
) -> list[TracePrediction]:
    """One for each device. What only one device cannot do becomes its `error`.

    Raises UnnamedGpuError if neither the trace nor `traced_on` says on which GPU it was taken.
    """
    carrier, rentals = Carrier(trace, traced_on), all_prices(prices)
    if devices and trace.platform != "cpu":
        carrier.known_device()
    return [predict_carried(carrier, device, dp, wiring, rentals.get(device.name)) for device in devices]


def predict_profiled_run(job: Job, carrier: Carrier) -> TracePrediction:
    """For a job whose source is the trace. Of its options, only those hold that `explain` has too."""
    plain = Job(source=job.source, device=job.device, layout=Layout(dp=job.layout.dp), wiring=job.wiring)
    if replace(job, terms=plain.terms, measured_trace=None) != plain or replace(job.terms, prices=None) != plain.terms:
        raise RuncastError(
            f"{carrier.trace.path} is a profiler's trace. Only its device, its links and dp can change; "
            "for anything else, give the model itself."
        )
    try:
        if carrier.trace.platform != "cpu":
            carrier.known_device()
    except UnnamedGpuError as error:
        raise RuncastError(f"{error} Name it, with `runcast explain --traced-on`.") from error
    return predict_carried(carrier, job.device, job.layout.dp, job.wiring, job.rental)


def predict_carried(
    carrier: Carrier, device: Device, dp: int | None, wiring: Wiring | None, rental: Price | None
) -> TracePrediction:
    layout = Layout(dp=dp or traced_ranks(carrier.trace))
    blank = TracePrediction(device=device.name, engine="as traced", layout=layout)
    try:
        step = carrier.carry(device, dp, wiring)
    except RuncastError as error:
        return replace(blank, error=without_workload_flags(str(error)))
    named_share, unknown_share = doubted_shares(carrier)
    is_as_traced = layout.dp == traced_ranks(carrier.trace) and wiring in (None, Wiring())
    times = carried_times(carrier, step, is_as_traced)
    result = replace(
        blank,
        **times,
        **_memory(carrier.trace, step, device),
        collective_seconds=step.collective_seconds,
        named_share=named_share,
        unknown_share=unknown_share,
        basis=_basis(carrier, step),
    )
    if rental:
        cost = rental.per_hour * layout.devices * (result.seconds or 0.0) * 1000 / 3600
        result = replace(result, **price_fields(rental), cost_per_thousand_steps=cost)
    notes = carrying_notes(carrier, step, times["bound_seconds"])
    return replace(result, notes=(*notes, *_memory_notes(carrier.trace, result)))


def doubted_shares(carrier: Carrier) -> tuple[float, float]:
    """Of the measured kernel time: what is known by name alone, and what is not known."""
    total = sum(each.seconds for each in carrier.operators) or 1.0
    shapeless = [each for each in carrier.operators if not each.kernels]
    unknown = sum(each.seconds for each in shapeless if each.family == UNKNOWN)
    return (sum(each.seconds for each in shapeless) - unknown) / total, unknown / total


def carried_times(carrier: Carrier, step: CarriedStep, is_as_traced: bool) -> dict[str, Any]:
    """The interval joins replays with the fastest and slowest likely kernels, with such hosts, and a second run."""
    low, high = _kernel_interval(carrier, step)
    link_low, link_high = step.model.interval(MULTI_NODE_TRAINING)
    if is_as_traced and _is_own(carrier, step):
        link_low = link_high = 1.0
    seconds = step.seconds()
    host = 1.0 if _is_own(carrier, step) else _OTHER_HOST_FACTOR
    spread = [
        _joined_factor(seconds, step.seconds(kernels, links), _with_host(step, slower))
        for kernels, links, slower in ((low, link_low, 1 / host), (high, link_high, host))
    ]
    busy = min(seconds, step.kernel_seconds)
    link = min(seconds - busy, seconds - step.seconds(link_factor=0.0)) if step.exchanges.seconds else 0.0
    limits = {"kernels": busy, "link": max(0.0, link), "host": seconds - busy - max(0.0, link)}
    return {
        "seconds": seconds,
        "low_seconds": seconds / spread[0],
        "high_seconds": seconds * spread[1],
        "kernel_seconds": step.kernel_seconds,
        "kernel_low_seconds": step.kernel_seconds * min(low, 1 / _REPEAT_FACTOR),
        "kernel_high_seconds": step.kernel_seconds * max(high, _REPEAT_FACTOR),
        "bound": max(limits, key=limits.__getitem__),
        "bound_seconds": limits,
    }


def _with_host(step: CarriedStep, factor: float) -> float:
    """A slower host is a faster device, on a slower clock."""
    return factor * step.seconds(1 / factor, 1 / factor)


def _joined_factor(seconds: float, *extremes: float) -> float:
    """Of causes that are independent."""
    apart = [log(extreme / seconds) for extreme in extremes if extreme > 0 and seconds > 0]
    return exp(hypot(*apart, log(_REPEAT_FACTOR)))


def _is_own(carrier: Carrier, step: CarriedStep) -> bool:
    if carrier.device is None:
        return is_cpu(step.model.device)
    return carrier.device.name == step.model.device.name


def _kernel_interval(carrier: Carrier, step: CarriedStep) -> tuple[float, float]:
    if _is_own(carrier, step):
        return 1.0, 1.0
    if step.launch_seconds is not None:  # no measurement went into it
        return step.model.interval("eager")
    low, high = step.model.interval(SCALED)
    if carrier.device and not is_cpu(carrier.device) and carrier.device.vendor != step.model.device.vendor:
        low, high = min(low, carrier.fit.interval[0]), max(high, carrier.fit.interval[1])
    # A kernel that is known by its name alone is taken to be half as far off again, and an unknown one twice as far.
    named_share, unknown_share = doubted_shares(carrier)
    widening = 1 + named_share / 2 + unknown_share
    return low**widening, high**widening


def _basis(carrier: Carrier, step: CarriedStep) -> str:
    if _is_own(carrier, step):
        return "Measured in the trace."
    if step.launch_seconds is not None:
        return f"Priced from the shapes in a CPU's trace, whose times say nothing of a GPU's. {step.model.basis()}"
    return f"Carried kernel by kernel from a trace on {carrier.known_device().name}."


def carrying_notes(carrier: Carrier, step: CarriedStep, bound_seconds: Mapping[str, float]) -> Iterator[str]:
    trace = carrier.trace
    named_share, unknown_share = doubted_shares(carrier)
    if step.launch_seconds is not None:
        if unknown_share >= _NOTICEABLE_SHARE:
            yield f"Not counted: operators without a formula, which took {unknown_share:.0%} of the CPU's kernel time."
        if bound_seconds["host"] > _HOST_BOUND_SHARE * sum(bound_seconds.values()):
            yield "The time in the data loader and between operators stays as it was traced. Another host will differ."
        return
    if carrier.device is None:
        yield f"The trace does not name its CPU, which is taken to be {step.model.device.name}."
    if not _is_own(carrier, step) and trace.platform != "cpu":
        if named_share >= _NOTICEABLE_SHARE:
            yield f"{named_share:.0%} of the kernel time is known only by name, and moves as kernels of its kind do."
        if unknown_share >= _NOTICEABLE_SHARE:
            yield f"{unknown_share:.0%} of the kernel time is in unknown kernels, taken to be bound by memory."
    if trace.platform != "cpu" and bound_seconds["host"] > _HOST_BOUND_SHARE * sum(bound_seconds.values()):
        slowed = "the profiler's Python stacks" if trace.has_stacks else "the profiler"
        yield f"The host's time stays as it was traced, with {slowed} in it. Another host will differ."
    if step.exchanges.waiting_seconds >= _NOTICEABLE_SHARE * trace.step_seconds:
        waiting = format_seconds(step.exchanges.waiting_seconds)
        yield f"{waiting} of a step's collectives is beyond their transfers, and stays as waiting for other ranks."
    if step.exchanges.gradient_bytes:
        yield "Each replica runs the traced batch, and DistributedDataParallel's all-reduces are added."


def _memory(trace: ProfilerTrace, step: CarriedStep, device: Device) -> dict[str, Any]:
    if trace.memory is None or trace.platform == "cpu":
        return {"device_memory_bytes": device.memory_bytes}
    # DistributedDataParallel keeps a second copy of the gradients in its buckets.
    peak_bytes = trace.memory.allocated_bytes + step.exchanges.gradient_bytes
    # The trace does not say how much of the peak is activations, between which gaps are stranded.
    stranded = min(
        round(ALLOCATOR.stranded_share * peak_bytes), trace.memory.reserved_bytes - trace.memory.allocated_bytes
    )
    headroom_bytes = RUNTIME_BYTES + max(0, stranded)
    ran_there = device.name == trace.device and not step.exchanges.gradient_bytes
    return {
        "peak_memory_bytes": peak_bytes,
        "reserved_memory_bytes": trace.memory.reserved_bytes + step.exchanges.gradient_bytes,
        "headroom_bytes": headroom_bytes,
        "device_memory_bytes": device.memory_bytes,
        "fits": ran_there or peak_bytes + headroom_bytes <= device.memory_bytes,
    }


def _memory_notes(trace: ProfilerTrace, result: TracePrediction) -> Iterator[str]:
    if trace.platform == "cpu":
        yield "Memory is unknown: a CPU's trace counts only what was allocated while it was taken."
    elif trace.memory is None:
        yield "Memory is unknown: the trace has none. Record it with profile_memory=True."
    elif result.dp != traced_ranks(trace) > 1:
        yield f"Memory is that of the traced {traced_ranks(trace)} ranks. Any state that they shard changes with --dp."
