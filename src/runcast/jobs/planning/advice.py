"""Changes that make a workload fit on a device, or make it faster. Each one's figures are a prediction of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from runcast.base.errors import RuncastError
from runcast.jobs.planning.advice_for_scripts import ScriptAdviceSearch
from runcast.jobs.planning.advice_search import AdviceSearch, Tried
from runcast.jobs.planning.advice_wording import ScriptEdit, edits_of, num_micro_batches
from runcast.jobs.planning.candidate import LEAST_SPEEDUP, predicted_candidate, throughput
from runcast.jobs.prediction.predictor import PricedJob, predict_job
from runcast.jobs.prediction.result import Prediction
from runcast.jobs.prediction.scaling import is_scaled
from runcast.step.job import Job

_MOST_SPEEDUPS = 4
_MOST_DEVICES_ADVISED = 8  # a longer list is a survey
_MOST_SCRIPT_SPEEDUPS = 5
_LEAST_SPEEDUP_WITHOUT_WAITS = 1.02  # the kernels stay the same, so a smaller gain can be told
_RUN_OPTIONS = {"on": "on", "dp": "gpus"}  # by the keyword of `predict`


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
class ScriptSuggestion(Suggestion):
    """Its `options` are keywords of `run`."""

    edits: tuple[ScriptEdit, ...]
    saved_seconds: float  # on the samples of one of today's steps
    saved_bytes: int

    @property
    def lines(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(line for edit in self.edits for line in edit.lines))

    def to_dict(self) -> dict[str, Any]:
        edits = [{"title": each.title, "how": each.how, "lines": list(each.lines)} for each in self.edits]
        own = {"lines": list(self.lines), "saved_seconds": self.saved_seconds, "saved_bytes": self.saved_bytes}
        return {"title": self.title, "edits": edits} | own | Suggestion.to_dict(self)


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


@dataclass(frozen=True, slots=True)
class ScriptAdvice(Advice):
    largest_batch: int | None = None  # that fits as the script is

    def to_dict(self) -> dict[str, Any]:
        return Advice.to_dict(self) | {"largest_batch": self.largest_batch}


def in_need_of_advice(results: Sequence[PricedJob], asked: bool | None) -> list[PricedJob]:
    """All that can run or none, if the user said so, and otherwise one."""
    runnable = [each for each in results if each.step]
    if asked is not None:
        return runnable if asked else []
    if not runnable or is_scaled(runnable[0].job) or len(results) > _MOST_DEVICES_ADVISED:
        return []
    neediest = most_in_need(runnable)
    return [each for each in runnable if each.job is neediest]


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


def advise_on_script(result: PricedJob) -> ScriptAdvice:
    """Every change is priced on the recorded trace, and the script does not run again."""
    _, step, before = result
    assert step is not None
    search, fits = ScriptAdviceSearch(step, before), before.fits is not False

    def speedup(tried: Tried) -> float:
        return throughput(tried.prediction) / throughput(before)

    if fits:
        faster = sorted(
            (each for each in search.speedups() if speedup(each) >= LEAST_SPEEDUP), key=speedup, reverse=True
        )
        found = faster[:_MOST_SCRIPT_SPEEDUPS]
        for tried, is_notable in search.without_waits():
            if is_notable or speedup(tried) >= _LEAST_SPEEDUP_WITHOUT_WAITS:
                found.append(tried)
        found.sort(key=speedup, reverse=True)
    else:
        found = _cheapest_first(search.ways_to_fit())
    changes = tuple(_script_suggestion(each, before, search) for each in found)
    largest_batch = search.largest_batch() if before.fits is not None else None
    return ScriptAdvice(before.device, fits, changes, tuple(search.untried), largest_batch)


def _script_suggestion(tried: Tried, before: Prediction, search: ScriptAdviceSearch) -> ScriptSuggestion:
    plain, after = _suggestion(tried, before), tried.prediction
    after = replace(after, layout=replace(after.layout, accumulate=num_micro_batches(tried)))
    options = {_RUN_OPTIONS[name]: value for name, value in plain.options.items() if name in _RUN_OPTIONS}
    return ScriptSuggestion(
        plain.title,
        options,
        replace(after, fits=None) if before.fits is None else after,
        plain.speedup,
        edits=edits_of(tried, search),
        saved_seconds=(before.seconds or 0) * (1 - 1 / plain.speedup),
        saved_bytes=(before.peak_memory_bytes or 0) - (after.peak_memory_bytes or 0),
    )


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
