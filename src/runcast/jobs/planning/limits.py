"""The limits that a plan must meet."""

from math import inf
from typing import NamedTuple

from runcast.base.errors import RuncastError
from runcast.base.options import Bytes, Duration, Money, Rate, Whole, declared, option
from runcast.base.units import format_bytes, format_count, format_money, format_seconds
from runcast.jobs.prediction.result import Prediction
from runcast.runtimes.layout import MAX_DEVICES
from runcast.step.job import Job


class Miss(NamedTuple):
    limit: str  # such as "the latency limit of 200 ms"
    reached: str
    ratio: float  # above 1
    worsens: bool  # with a larger batch


@declared
class Limits:
    max_latency_seconds: Duration | None = option(None, "Of a step or a whole generation.", flag="--max-latency")
    max_prefill_seconds: Duration | None = option(None, "When generating.", flag="--max-first-token")
    max_decode_step_seconds: Duration | None = option(None, "For each later token.", flag="--max-per-token")
    min_throughput: Rate | None = option(None, "Tokens per second, or samples for a model without tokens: 5k.")
    max_memory_bytes: Bytes | None = option(None, "Peak memory on each device: 24GB.", flag="--max-memory")
    max_job_seconds: Duration | None = option(None, "For the job of --tokens or --samples: 30d.", flag="--deadline")
    max_job_cost: Money | None = option(None, "For the same job. With no deadline, it buys speed: 2M.", flag="--budget")
    global_batch: Whole | None = option(None, "Samples in each optimizer step. Searches every kind of parallelism.")
    max_devices: Whole = option(8, "The most devices to use together; with --rate, 1,024 if not given.")

    def __post_init__(self) -> None:
        if self.max_devices > MAX_DEVICES:
            raise RuncastError(f"max_devices is {self.max_devices:,}, over the limit of {MAX_DEVICES:,} devices.")

    def check(self, job: Job) -> None:
        options = job.trace.options
        if self.global_batch and options.mode != "train":
            raise RuncastError(f'global_batch needs mode "train", but the mode is "{options.mode}".')
        if self.global_batch and job.layout.accumulate > 1:
            raise RuncastError("a global batch decides how many passes are accumulated. Leave accumulate out.")
        if (self.max_job_seconds or self.max_job_cost) and not (job.terms.tokens or job.terms.samples):
            raise RuncastError("a deadline or a budget needs the job's size. Give tokens or samples.")
        if (self.max_prefill_seconds or self.max_decode_step_seconds) and options.mode != "generate":
            raise RuncastError(f'a limit per token needs mode "generate", but the mode is "{options.mode}".')

    def missed_by(self, prediction: Prediction) -> list[Miss]:
        """Worst first. Times and costs are judged by the slow end of their interval.

        The device's own memory is always a limit.
        """
        each, peak = prediction, prediction.peak_memory_bytes or 0
        slower = (each.high_seconds or 1) / (each.seconds or 1)
        timed = (
            ("latency limit", self.max_latency_seconds, each.seconds, format_seconds, True),
            ("first-token limit", self.max_prefill_seconds, each.prefill_seconds, format_seconds, True),
            ("per-token limit", self.max_decode_step_seconds, each.decode_step_seconds, format_seconds, True),
            ("deadline", self.max_job_seconds, (each.job_hours or 0) * 3600, format_seconds, False),
            ("budget", self.max_job_cost, each.job_cost, format_money, False),
        )
        misses = [
            Miss(f"the {name} of {show(limit)}", f"up to {show(value * slower)}", value * slower / limit, worsens)
            for name, limit, value, show, worsens in timed
            if limit and value and value * slower > limit
        ]
        sizes = (
            ("the memory limit", self.max_memory_bytes, peak),
            ("the device's memory", each.device_memory_bytes, peak + (each.headroom_bytes or 0)),
        )
        misses += [
            Miss(f"{name} of {format_bytes(limit)}", format_bytes(size), size / limit, worsens=True)
            for name, limit, size in sizes
            if limit and size > limit
        ]
        if self.max_job_cost and each.job_cost is None:
            misses.append(Miss(f"the budget of {format_money(self.max_job_cost)}", "no price", inf, worsens=True))
        if self.min_throughput and (rate := assured_throughput(each)) < self.min_throughput:
            unit = "tokens/s" if each.tokens_per_second else "samples/s"
            limit = f"the throughput limit of {format_count(self.min_throughput)} {unit}"
            reached = f"as few as {format_count(rate)} {unit}"
            misses.append(Miss(limit, reached, self.min_throughput / rate, worsens=False))
        return sorted(misses, key=lambda miss: -miss.ratio)

    def words(self) -> list[str]:
        """Such as ["latency at most 200 ms", "up to 8 devices"]."""
        stated = (
            ("latency at most", self.max_latency_seconds, format_seconds),
            ("first token within", self.max_prefill_seconds, format_seconds),
            ("each later token within", self.max_decode_step_seconds, format_seconds),
            ("throughput at least", self.min_throughput, format_count),
            ("memory at most", self.max_memory_bytes, format_bytes),
            ("done within", self.max_job_seconds, format_seconds),
            ("a budget of", self.max_job_cost, format_money),
            ("a global batch of", self.global_batch, "{:,}".format),
        )
        devices = f"up to {self.max_devices:,} device{'s' * (self.max_devices > 1)}"
        return [*(f"{name} {show(value)}" for name, value, show in stated if value), devices]


def assured_throughput(prediction: Prediction) -> float:
    """At the slow end of the interval."""
    return throughput(prediction) * (prediction.seconds or 1) / (prediction.high_seconds or 1)


def throughput(prediction: Prediction) -> float:
    """A workload with no known batch counts each step as a sample."""
    return prediction.tokens_per_second or prediction.samples_per_second or prediction.dp / (prediction.seconds or 1e-9)
