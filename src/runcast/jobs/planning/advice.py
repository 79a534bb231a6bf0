"""Changes that make a workload fit on a device, or make it faster. Each one's figures are a prediction of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runcast.base.errors import RuncastError
from runcast.jobs.planning.advice_search import AdviceSearch, Tried
from runcast.jobs.planning.candidate import LEAST_SPEEDUP, predicted_candidate, throughput
from runcast.jobs.prediction.predictor import PricedJob, predict_job
from runcast.jobs.prediction.result import Prediction
from runcast.jobs.prediction.scaling import is_scaled
from runcast.step.job import Job

_MOST_SPEEDUPS = 4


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


def most_in_need(results: Sequence[PricedJob]) -> Job:
    """Of the jobs that can run, the first that does not fit its device, or else the first."""
    return min((each for each in results if each.step), key=lambda each: each.prediction.fits is not False).job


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
    search = AdviceSearch(step, prediction, may_trace=may_trace and not job.source.is_fixed)
    fits = prediction.fits is not False  # the steps that were seen do
    if fits:
        tried = [_suggestion(each, prediction) for each in search.speedups()]
        faster = [each for each in tried if each.speedup >= LEAST_SPEEDUP]
        changes = sorted(faster, key=lambda each: -each.speedup)[:_MOST_SPEEDUPS]
    else:
        changes = [_suggestion(each, prediction) for each in _cheapest_first(search.ways_to_fit())]
    return Advice(job.device.name, fits, tuple(changes), tuple(search.untried))


def _suggestion(tried: Tried, before: Prediction) -> Suggestion:
    title = ", ".join(tried.change.titles)
    speedup = throughput(tried.prediction) / throughput(before)
    return Suggestion(title[0].upper() + title[1:], tried.change.options, tried.prediction, speedup)


def _cheapest_first(ways: Sequence[Tried]) -> list[Tried]:
    """By a plan's cost. A device without a price is the user's own, so device-hours then decide for all."""
    candidates = [predicted_candidate(each.step.job, each.prediction) for each in ways]
    all_priced = all(each.has_price for each in candidates)
    costs = [each.cost if all_priced else each.device_hours for each in candidates]
    return [way for _, way in sorted(zip(costs, ways, strict=True), key=lambda pair: pair[0])]
