"""Corrects a local engine's predictions by llama-bench's runs on the user's own machine."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import geometric_mean
from typing import TYPE_CHECKING

from runcast.base.errors import RuncastError
from runcast.hardware.catalogue import find_device, is_named
from runcast.hardware.device import Device
from runcast.jobs.local.prediction import PHASES, Correction, predict_local, situation_of, stored_params
from runcast.jobs.local.result import LocalPrediction
from runcast.jobs.measurements import GivenMeasurements, entries_of
from runcast.runtimes.local.settings import LocalSettings
from runcast.step.job import Job, LocalWeights
from runcast.step.local import model_of, start_local

if TYPE_CHECKING:
    from runcast.results.importers.llama_bench import LlamaBenchRun

_SAME_MODEL = 0.03  # how far the counts of parameters may differ
_MOST_RUNS = 200
_BACKENDS = {
    "cuda": "cuda",
    "metal": "metal",
    "mtl": "metal",
    "rocm": "rocm",
    "hip": "rocm",
    "sycl": "sycl",
    "vulkan": "vulkan",
}


class Corrections:
    """By device. Other machines keep their own predictions, since what sets one apart says nothing of another."""

    def __init__(self, jobs: Sequence[Job], measured: GivenMeasurements) -> None:
        self._ratios: dict[str, dict[tuple[str, str], list[float]]] = {}  # then by situation and phase
        for entry in entries_of(measured):
            self._add(jobs, entry)

    def _add(self, jobs: Sequence[Job], entry: str) -> None:
        from runcast.results.importers.llama_bench import read_llama_bench

        name, _, path = entry.partition("=")
        job = next((job for job in jobs if path and is_named(job.device, name)), None)
        if jobs[0].runtime.name != "llama.cpp":
            raise RuncastError("llama-bench times llama.cpp, so its file says nothing of MLX. Leave measured out.")
        path = path if job else entry
        if not os.path.isfile(os.path.expanduser(path)):
            raise RuncastError(f'"{path}" is no file. llama.cpp is corrected by what `llama-bench -o json` writes.')
        runs = read_llama_bench(path)
        if len(runs) > _MOST_RUNS:
            raise RuncastError(f"{entry} has {len(runs):,} runs, over the limit of {_MOST_RUNS}. Give fewer.")
        job = job or _job_of_machine(jobs, runs[0], entry)
        params = stored_params(model_of(job))
        own = [run for run in runs if abs((run.model_params or params) / params - 1) <= _SAME_MODEL]
        if not own:
            raise RuncastError(
                f"{entry} times a model of {runs[0].model_params:,} parameters, and this one has {params:,}. "
                "Give runs of the same model, in any quantisation."
            )
        ratios = self._ratios.setdefault(job.device.name, {})
        for run in own:
            if setting := _unpriced_setting(run):
                raise RuncastError(f"a run in {entry} has {setting}, which runcast does not price. Measure without it.")
            as_run = _as_run(job, run)
            situation, ratio = situation_of(start_local(as_run)), _ratio(as_run, run)
            for phase in _phases_of(run):
                ratios.setdefault((situation, phase), []).append(ratio)

    def of(self, job: Job) -> Correction | None:
        """A run on the GPU alone says nothing of the CPU, and the other way round."""
        if not (known := self._ratios.get(job.device.name)):
            return None
        situation = situation_of(start_local(job))
        ratios = {phase: geometric_mean(known[situation, phase]) for phase in PHASES if (situation, phase) in known}
        if not ratios:
            return Correction({}, "llama-bench's runs divide the model otherwise, so they do not correct this.")
        names = {"prefill": "prompts", "decode": "generation"}
        took = " and ".join(f"{ratio:.2f} times as long for {names[phase]}" for phase, ratio in ratios.items())
        return Correction(ratios, f"Corrected by llama-bench's runs, which took {took} as predicted.")


def predict_local_jobs(jobs: Sequence[Job], measured: GivenMeasurements = None) -> list[LocalPrediction]:
    corrections = Corrections(jobs, measured)
    return [predict_local(job, corrections.of(job)) for job in jobs]


def _job_of_machine(jobs: Sequence[Job], run: "LlamaBenchRun", path: str) -> Job:
    """The job whose device the file names. A machine that runcast does not know can only be the one that was asked."""
    printed = run.gpu_info.split(",")[0].strip() or run.cpu_info
    named = None
    with suppress(RuncastError):
        named = find_device(printed)
    alike = [job for job in jobs if named is None or job.device.name == "local" or _is_same_chip(job.device, named)]
    if len(alike) != 1:
        raise RuncastError(
            f'{path} was measured on "{printed}", which is {"more than one" if alike else "none"} of the devices. '
            f"Name its device, as in --measured {jobs[0].device.name}={path}."
        )
    return alike[0]


def _is_same_chip(device: Device, named: Device) -> bool:
    """Whatever its memory. A Mac does not print the size of its GPU."""
    same_rates = (device.flops_per_second, device.architecture) == (named.flops_per_second, named.architecture)
    return same_rates or (
        device.vendor == "apple" and device.title.partition(" (")[0] == named.title.partition(" (")[0]
    )


def _unpriced_setting(run: "LlamaBenchRun") -> str | None:
    used = {
        "--override-tensor": run.tensor_overrides,
        "--no-kv-offload": run.cache_on_host,
        "--embeddings": run.embeddings,
        "a --split-mode by rows or tensors": run.split_mode in ("row", "tensor"),
        "other types for keys and values": run.cache_type != run.value_cache_type,
    }
    return next((name for name, is_used in used.items() if is_used), None)


def _phases_of(run: "LlamaBenchRun") -> list[str]:
    return [phase for phase, tokens in zip(PHASES, (run.prompt_tokens, run.new_tokens), strict=True) if tokens]


def _as_run(job: Job, run: "LlamaBenchRun") -> Job:
    backend = next((_BACKENDS[name] for name in map(str.lower, run.backends) if name in _BACKENDS), "cpu")
    uses_gpu = backend != "cpu" and run.devices != "none" and not job.device.is_cpu
    weights, file_bytes = job.weights or LocalWeights(), None
    is_other_file = abs((run.model_size_bytes or 0) / model_of(job).file_bytes - 1) > _SAME_MODEL
    if is_other_file or job.local.file_bytes:
        weights, file_bytes = replace(weights, quantize=run.quantize, file=None), run.model_size_bytes
    settings = LocalSettings(
        backend=backend if uses_gpu else "cpu",
        n_gpu_layers=run.n_gpu_layers if uses_gpu else None,
        n_cpu_moe=run.n_cpu_moe or None,
        gpus=job.local.gpus if uses_gpu else None,
        threads=run.threads,
        depth=run.depth,
        ubatch_size=min(filter(None, (run.ubatch_size, run.batch_size)), default=None),
        cache_type=run.cache_type,
        flash_attn=run.flash_attention,
        file_bytes=file_bytes,
    )
    workload = replace(job.workload, batch=1, seq=run.prompt_tokens or 1, new_tokens=run.new_tokens + 1)
    return replace(job, workload=workload, local=settings, weights=weights)


def _ratio(job: Job, run: "LlamaBenchRun") -> float:
    prediction = predict_local(job)
    if prediction.error:
        raise RuncastError(prediction.error)
    predicted = run.new_tokens * (prediction.decode_step_seconds or 0)
    if run.prompt_tokens:
        predicted += prediction.prefill_seconds or 0
    return (run.prompt_tokens + run.new_tokens) / run.tokens_per_second / predicted
