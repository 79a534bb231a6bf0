"""What a search hands to the ranking: a job, what it would cost, and the limits that it misses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from runcast.jobs.prediction.result import Prediction
from runcast.runtimes.layout import AXES
from runcast.step.job import Job

LEAST_SPEEDUP = 1.05  # a smaller gain is lost in the error of two predictions

Answer = TypeVar("Answer")


class Miss(NamedTuple):
    limit: str  # such as "the latency limit of 200 ms"
    reached: str  # such as "up to 240 ms"
    ratio: float  # of the two, above 1
    final: bool = False  # a larger batch would miss it too


@dataclass(frozen=True, eq=False, kw_only=True)
class Candidate(Generic[Answer]):
    """All the candidates of a plan do the same work: a million tokens or samples, or an hour of the load."""

    job: Job
    answer: Answer  # its prediction or its simulation
    description: str  # such as "4 x h100-sxm (tp 4) at batch 32"
    device_hours: float  # for that work
    seconds: float  # what "faster" makes smaller: the time of a request or, in training, that of the work
    fits: bool
    misses: tuple[Miss, ...]  # worst first
    # The slow end of its 80% interval against its time. 1 where the devices were already counted for that end.
    slow_factor: float = 1.0

    @property
    def has_price(self) -> bool:
        return self.job.rental is not None

    @property
    def cost(self) -> float:
        """What the work costs, or its device-hours if the device has no price."""
        price = self.job.rental
        return self.device_hours * price.per_hour if price else self.device_hours

    @property
    def assured_cost(self) -> float:
        return self.cost * self.slow_factor


def worst_first(misses: Sequence[Miss]) -> tuple[Miss, ...]:
    return tuple(sorted(misses, key=lambda miss: -miss.ratio))


def predicted_candidate(job: Job, prediction: Prediction, misses: Sequence[Miss] = ()) -> Candidate[Prediction]:
    seconds_per_million = 1e6 / throughput(prediction)
    return Candidate(
        job=job,
        answer=prediction,
        description=describe_choice(prediction),
        device_hours=prediction.layout.devices * seconds_per_million / 3600,
        seconds=seconds_per_million if job.trace.options.mode == "train" else prediction.seconds or 0.0,
        fits=prediction.fits is not False,
        misses=tuple(misses),
        slow_factor=(prediction.high_seconds or 1) / (prediction.seconds or 1),
    )


def throughput(prediction: Prediction) -> float:
    """Tokens a second, or else samples. A workload with no known batch counts each step as a sample."""
    return prediction.tokens_per_second or prediction.samples_per_second or prediction.dp / (prediction.seconds or 1e-9)


def layout_text(prediction: Prediction) -> str:
    """The layout in words such as "tp 2, fsdp 4". It is empty for one device."""
    layout = prediction.layout
    words = []
    for axis in (*AXES, "ep"):
        name = layout.shard if axis == "dp" and layout.shard != "none" else axis
        if (size := getattr(layout, axis)) > 1:
            words.append(f"{name} {size}")
    if layout.shard_group:
        words.append(f"groups of {layout.shard_group}")
    if layout.virtual_stages > 1:
        words.append(f"{layout.virtual_stages} virtual")
    if prediction.recipe.recompute != "none":
        words.append("recompute")
    return ", ".join(words)


def describe_choice(prediction: Prediction) -> str:
    """The configuration in words such as "4 x h100-sxm (tp 4) at batch 32"."""
    text = prediction.device
    if layout := layout_text(prediction):
        text = f"{prediction.layout.devices} x {text} ({layout})"
    if prediction.batch:
        text += f" at batch {prediction.batch}"
        if prediction.accumulate > 1:
            text += f", {prediction.accumulate} times a step"
    return text
