"""Finds the best quantisation, split and context that fit a machine and meet the user's speed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from runcast.base.errors import RuncastError
from runcast.jobs.local.limits import LocalLimits
from runcast.jobs.local.measured import Corrections
from runcast.jobs.local.parsing import parse_local_jobs
from runcast.jobs.local.prediction import predict_local
from runcast.jobs.local.result import LocalPlan, LocalPrediction
from runcast.jobs.measurements import GivenMeasurements
from runcast.jobs.parsing import Devices
from runcast.runtimes.local.preset_outlines import chat_presets
from runcast.runtimes.local.quantize_names import QUALITY_ORDER
from runcast.sources.workloads.naming import Published
from runcast.sources.workloads.presets import PRESETS
from runcast.step.job import Job, LocalWeights
from runcast.step.local import context_of, generation_of, model_of, start_local

_LEAST_CONTEXT = 4096
_LONGEST_UNASKED_CONTEXT = 2**15  # a longer one takes memory that the user may want for other things
_LARGE_UBATCH = 2048  # which pays for copying the host's weights over more tokens
_NARROW_CACHE = "q8_0"
_LISTED_MIXES = {"llama.cpp": (None, "iq3_m"), "mlx": (None, "mlx-3bit")}  # the usual one, and a smaller one


def plan_model(jobs: Sequence[Job], asked_limits: Mapping[str, Any], measured: GivenMeasurements) -> LocalPlan:
    search = _Search(LocalLimits.of(asked_limits), Corrections(jobs, measured))
    tried = [search.quantisations(job) for job in jobs]
    chosen = filter(None, map(search.best_of, tried))
    choices = [search.with_longest_context(*each, may_grow=not jobs[0].local.ctx_size) for each in chosen]
    candidates = [prediction for each in tried for _, prediction in each]
    return _plan(search.limits, sorted(choices, key=_quality_then_speed), candidates)


def list_presets(on: Devices, given: Mapping[str, Any], asked_limits: Mapping[str, Any]) -> LocalPlan:
    search = _Search(LocalLimits.of(asked_limits, usual_speed=False), Corrections((), None))
    choices, candidates = [], []
    for name in chat_presets():
        if (jobs := parse_local_jobs(Published(name, PRESETS[name]), on, given)) is None:
            raise RuncastError("a plan that is not for llama.cpp or MLX needs a model. Name one.")
        for job in jobs:
            found = search.first_that_meets(job, (None,) if "quantize" in given else _LISTED_MIXES[job.runtime.name])
            candidates.append(found)
            if not search.limits.misses(found):
                choices.append(found)
    return _plan(search.limits, sorted(choices, key=lambda each: -(each.params or 0)), candidates)


def _plan(limits: LocalLimits, choices: Sequence[LocalPrediction], candidates: Sequence[LocalPrediction]) -> LocalPlan:
    if all(each.error for each in candidates):
        raise RuncastError(" ".join(dict.fromkeys(each.error or "" for each in candidates)))
    return LocalPlan(
        best=choices[0] if choices else None,
        choices=tuple(choices),
        candidates=tuple(replace(each, misses=limits.misses(each)) for each in candidates),
        limits=tuple(limits.words()),
        reason="" if choices else limits.why_none(candidates),
        notes=tuple(limits.notes_on(choices)),
    )


def _quality_then_speed(choice: LocalPrediction) -> tuple[float, float]:
    return -(choice.file_bytes or 0), -(choice.output_tokens_per_second or 0)


class _Search:
    def __init__(self, limits: LocalLimits, corrections: Corrections) -> None:
        self.limits, self.corrections = limits, corrections

    def predict(self, job: Job) -> LocalPrediction:
        return predict_local(job, self.corrections.of(job))

    def quantisations(self, job: Job) -> list[tuple[Job, LocalPrediction]]:
        """The best first, each in its best setup."""
        return [self._best_setup(each) for each in _each_quantisation(job)]

    def first_that_meets(self, job: Job, mixes: Sequence[str | None]) -> LocalPrediction:
        for mix in mixes:
            _, prediction = self._best_setup(_in_mix(job, mix) if mix else job)
            if not self.limits.misses(prediction):
                break
        return prediction

    def best_of(self, tried: Sequence[tuple[Job, LocalPrediction]]) -> tuple[Job, LocalPrediction] | None:
        """Where only the speed that nobody asked for is out of reach, the usual quantisation or the next that fits."""
        if meeting := [each for each in tried if not self.limits.misses(each[1])]:
            return meeting[0]
        allowed = [each for each in tried if not self.limits.as_asked().misses(each[1])]
        if not allowed:
            return None
        usual_bytes = model_of(_in_mix(tried[0][0], None)).file_bytes
        return next((each for each in allowed if (each[1].file_bytes or 0) <= usual_bytes), allowed[-1])

    def _best_setup(self, job: Job) -> tuple[Job, LocalPrediction]:
        """The first that meets the limits or, if none does, the first that fits."""
        tried = []
        for each in _each_setup(job):
            prediction = self.predict(each)
            if prediction.error or not self.limits.misses(prediction):
                return each, prediction
            tried.append((each, prediction))
            if sum(use.model_bytes - use.available_bytes for use in prediction.buffers) > 0:  # no setting helps
                break
        return next((each for each in tried if each[1].fits), tried[0])

    def with_longest_context(self, job: Job, prediction: LocalPrediction, *, may_grow: bool) -> LocalPrediction:
        """Doubles the context while the same split holds it, and generation at its end is still fast enough."""
        limits = self.limits if not self.limits.misses(prediction) else self.limits.as_asked()
        setup = start_local(job).setup
        if job.runtime.local and job.runtime.local.splits and setup.gpus:
            job = job.changed(n_gpu_layers=setup.n_gpu_layers, n_cpu_moe=setup.n_cpu_moe)
        full = self.predict(_filled(job))
        if may_grow:
            most = min(model_of(job).max_context or _LONGEST_UNASKED_CONTEXT, _LONGEST_UNASKED_CONTEXT)
            while (context := min(2 ** context_of(job).bit_length(), most)) > context_of(job):
                longer = self.predict(_filled(job.changed(ctx_size=context)))
                if limits.for_generation().misses(longer):
                    break
                job, full = job.changed(ctx_size=context), longer
        return replace(self.predict(job), full_output_tokens_per_second=full.output_tokens_per_second)


def _in_mix(job: Job, mix: str | None) -> Job:
    return replace(job, weights=replace(job.weights or LocalWeights(), quantize=mix))


def _each_quantisation(job: Job) -> Iterator[Job]:
    """Those that are each smaller than the one before. 16 bits are left out: they answer no better than 8."""
    weights = job.weights or LocalWeights()
    if weights.quantize or weights.file or job.local.file_bytes or "mxfp4" in model_of(job).quantize:
        yield job
        return
    size_bytes = float("inf")
    for mix in QUALITY_ORDER[job.runtime.name]:
        if "f16" not in mix and (own_bytes := model_of(_in_mix(job, mix)).file_bytes) < size_bytes:
            size_bytes = own_bytes
            yield _in_mix(job, mix)


def _each_setup(job: Job) -> Iterator[Job]:
    """The engine's defaults first, and then the settings that the user left open."""
    if job.local.ctx_size is None:
        least = min(_LEAST_CONTEXT, model_of(job).max_context or _LEAST_CONTEXT)
        job = job.changed(ctx_size=max(context_of(job), least))
    yield job
    if job.local.cache_type is None and job.local.flash_attn is not False:
        yield job.changed(cache_type=_NARROW_CACHE)
    if job.local.ubatch_size is None and start_local(job).is_split:
        yield job.changed(ubatch_size=_LARGE_UBATCH)


def _filled(job: Job) -> Job:
    """The same generation, at the end of its context."""
    generation = generation_of(job)
    longest = max(job.workload.lengths or (generation.prompt_tokens,))
    return job.changed(depth=context_of(job) - longest - generation.new_tokens)
