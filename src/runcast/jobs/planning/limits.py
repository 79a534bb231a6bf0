"""The limits that a plan must meet."""

from collections.abc import Iterator
from functools import partial
from math import inf

from runcast.base.errors import RuncastError
from runcast.base.options import Bytes, Duration, Money, Rate, Whole, declared, option
from runcast.base.units import format_apart, format_bytes, format_count, format_money, format_seconds
from runcast.jobs.planning.candidate import Miss, throughput, worst_first
from runcast.jobs.prediction.result import Prediction
from runcast.jobs.serving.traffic import Targets
from runcast.runtimes.layout import MAX_DEVICES
from runcast.step.job import Job


@declared
class Limits(Targets):
    max_latency_seconds: Duration | None = option(
        None, "The longest that a step, or a whole request, may take, such as 200ms.", flag="--max-latency"
    )
    max_prefill_seconds: Duration | None = option(
        None, "The longest that a request may wait for its first token, such as 1s.", flag="--max-first-token"
    )
    max_decode_step_seconds: Duration | None = option(
        None, "The longest that each later token may take, such as 30ms.", flag="--max-per-token"
    )
    min_throughput: Rate | None = option(
        None, "The fewest tokens a second, such as 5k. For a model without tokens, it counts samples."
    )
    max_memory_bytes: Bytes | None = option(
        None, "The most memory to use on each device, such as 24GB.", flag="--max-memory"
    )
    max_job_seconds: Duration | None = option(
        None, "The longest that the job of --tokens or --samples may take, such as 30d.", flag="--deadline"
    )
    max_job_cost: Money | None = option(
        None,
        "The most that the job of --tokens or --samples may cost, such as 2M, in the currency of the prices. "
        "Without --deadline, the fastest plan within it is chosen.",
        flag="--budget",
    )
    global_batch: Whole | None = option(
        None,
        "How many samples one optimizer step takes over all devices. With it, the plan tries every kind of "
        "parallelism and prints the framework's settings.",
    )
    max_devices: Whole = option(8, "The most devices to use together. With --rate, the default is 1,024.")

    def __post_init__(self) -> None:
        if self.max_devices > MAX_DEVICES:
            raise RuncastError(f"max_devices is {self.max_devices:,}, over the limit of {MAX_DEVICES:,} devices.")

    def check(self, job: Job) -> None:
        """Raises RuncastError for a limit that cannot apply to the job."""
        options, loop = job.trace.options, job.trace.loop
        if self.global_batch and options.mode != "train":
            raise RuncastError(f'global_batch needs mode "train", but the mode is "{options.mode}".')
        if self.global_batch and job.layout.accumulate > 1:
            raise RuncastError("a global batch decides how many micro-batches are accumulated. Leave accumulate out.")
        if self.global_batch and loop and (loop.devices > 1 or loop.layout.accumulate > 1):
            raise RuncastError(
                f"{job.trace.name} was recorded with a layout of its own. Give a profile of one pass on one device."
            )
        if (self.max_job_seconds or self.max_job_cost) and not (job.terms.tokens or job.terms.samples):
            raise RuncastError("a deadline or a budget needs the job's size. Give tokens or samples.")
        if (self.max_prefill_seconds or self.max_decode_step_seconds) and options.mode != "generate":
            raise RuncastError(f'a limit per token needs mode "generate", but the mode is "{options.mode}".')

    def words(self, currency: str | None = None) -> list[str]:
        """The limits in words such as ["latency at most 200 ms", "up to 8 devices"]."""
        stated = (
            ("latency at most", self.max_latency_seconds, format_seconds),
            ("first token within", self.max_prefill_seconds, format_seconds),
            ("each later token within", self.max_decode_step_seconds, format_seconds),
            ("throughput at least", self.min_throughput, format_count),
            ("memory at most", self.max_memory_bytes, format_bytes),
            ("done within", self.max_job_seconds, format_seconds),
            ("a budget of", self.max_job_cost, partial(format_money, currency=currency)),
            ("a global batch of", self.global_batch, "{:,}".format),
        )
        devices = f"up to {count_devices(self.max_devices)}"
        return [*(f"{name} {show(value)}" for name, value, show in stated if value), devices]

    def missed_by(self, prediction: Prediction) -> tuple[Miss, ...]:
        """The limits that it misses, worst first. The device's own memory is always one of the limits."""
        return worst_first(
            [*self._time_misses(prediction), *self._memory_misses(prediction), *self._rate_misses(prediction)]
        )

    def _time_misses(self, prediction: Prediction) -> Iterator[Miss]:
        slower = _slow_end_factor(prediction)
        for name, limit, seconds in (
            ("latency limit", self.max_latency_seconds, prediction.seconds),
            ("first-token limit", self.max_prefill_seconds, prediction.prefill_seconds),
            ("per-token limit", self.max_decode_step_seconds, prediction.decode_step_seconds),
        ):
            slowest = (seconds or 0) * slower
            if limit and slowest > limit:
                allowed, reached = format_apart(format_seconds, limit, slowest)
                yield Miss(f"the {name} of {allowed}", f"up to {reached}", slowest / limit, final=True)

    def _memory_misses(self, prediction: Prediction) -> Iterator[Miss]:
        peak = prediction.peak_memory_bytes or 0
        for name, limit, size in (
            ("the memory limit", self.max_memory_bytes, peak),
            ("the device's memory", prediction.device_memory_bytes, peak + (prediction.headroom_bytes or 0)),
        ):
            if limit and size > limit:
                allowed, reached = format_apart(format_bytes, limit, size)
                yield Miss(f"{name} of {allowed}", reached, size / limit, final=True)

    def _rate_misses(self, prediction: Prediction) -> Iterator[Miss]:
        """Of the deadline, the budget and the throughput, all of which a larger batch may still meet."""
        slower, money = _slow_end_factor(prediction), partial(format_money, currency=prediction.currency)
        for name, limit, value, show in (
            ("deadline", self.max_job_seconds, (prediction.job_hours or 0) * 3600, format_seconds),
            ("budget", self.max_job_cost, prediction.job_cost or 0, money),
        ):
            if limit and value * slower > limit:
                allowed, reached = format_apart(show, limit, value * slower)
                yield Miss(f"the {name} of {allowed}", f"up to {reached}", value * slower / limit)
        if self.max_job_cost and prediction.job_cost is None:
            yield Miss("the budget", "no price", inf, final=True)
        rate = assured_throughput(prediction)
        if self.min_throughput and rate < self.min_throughput:
            unit = "tokens/s" if prediction.tokens_per_second else "samples/s"
            wanted, reached = format_apart(format_count, self.min_throughput, rate)
            ratio = self.min_throughput / rate
            yield Miss(f"the throughput limit of {wanted} {unit}", f"as few as {reached} {unit}", ratio)


def count_devices(count: int) -> str:
    return "1 device" if count == 1 else f"{count:,} devices"


def assured_throughput(prediction: Prediction) -> float:
    """The throughput at the slow end of the interval."""
    return throughput(prediction) / _slow_end_factor(prediction)


def _slow_end_factor(prediction: Prediction) -> float:
    """Times and costs are judged by the slow end of their interval, which is this many times the prediction."""
    return (prediction.high_seconds or 1) / (prediction.seconds or 1)
