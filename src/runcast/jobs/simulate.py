"""`runcast.simulate`"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import geometric_mean
from typing import Any, overload

from runcast.base.errors import RuncastError
from runcast.base.files.writing import StrPath
from runcast.base.options import options_of, positive, refuse_unknown, take, with_keywords
from runcast.base.progress import progress
from runcast.hardware.catalogue import find_device
from runcast.hardware.cluster import Wiring
from runcast.hardware.device import Device
from runcast.hardware.own_prices import Prices
from runcast.jobs.parsing import Devices, find_devices, one_or_all, parse_parts
from runcast.jobs.serving.bench_files import BenchResult, correction, read_bench
from runcast.jobs.serving.deployment import NOT_DEPLOYED, check_deployment
from runcast.jobs.serving.needed_settings import deployed, replica_for
from runcast.jobs.serving.simulation import Simulation, described, simulate_load
from runcast.jobs.serving.traffic import Load, Targets, Traffic
from runcast.runtimes.choosing import ServerChoice
from runcast.runtimes.layout import Layout
from runcast.runtimes.served_model import check_servable
from runcast.runtimes.server_settings import PREFILL_POOL, ServerSettings
from runcast.sources.choosing import source_of
from runcast.sources.inputs import ModelInputs
from runcast.step.job import Job
from runcast.trace.workload_options import Options

# What `simulate` takes beside the workload and the targets, less `NOT_DEPLOYED`.
SERVING_OPTIONS = (Load, ServerChoice, Layout, ServerSettings, Wiring)
# The load decides these, or an engine does.
NOT_SERVED = (
    "batch",
    "image_size",
    "lora_rank",
    "lora_targets",
    "lora_dropout",
    "attention",
    "optimizer",
    "channels_last",
    "checkpointing",
)
Measured = StrPath | Mapping[str, StrPath] | list[tuple[str, StrPath]]

_SHORT_RUN = {"mode": "generate", "batch": 2, "seq": 8, "new_tokens": 3}


@overload
def simulate(model: Any, *, on: str | Device, **options: Any) -> Simulation: ...


@overload
def simulate(model: Any, *, on: Sequence[str | Device], **options: Any) -> list[Simulation]: ...


@with_keywords(*SERVING_OPTIONS, Targets, without=NOT_DEPLOYED)
def simulate(
    model: Any,
    *,
    on: str | Device | Sequence[str | Device],
    prices: Prices | None = None,
    measured: Measured | None = None,
    **options: Any,
) -> Simulation | list[Simulation]:
    """Latency, throughput and cost of a language model under a `rate`, a `concurrency` or a file of `requests`.

    One device name gives one `Simulation`, and raises RuncastError if that device cannot serve the load. A list of
    names gives a list, in which such a device has an `error`. `measured` maps a device to a result file of
    `vllm bench serve`, and corrects every step by what that shows.
    """
    refuse_unknown(options, *SERVING_OPTIONS, Targets, Options)
    targets = take(Targets, options)
    runs = read_measured(measured)
    jobs, traffic = parse_serving_jobs(model, on, options | {"prices": prices})
    slowdown, notes = correction_of(jobs[0], runs)
    simulations = []
    with progress("Simulating", len(jobs)) as advance:
        for job in jobs:
            try:
                replica = replica_for(job, traffic)
                replica = replace(replica.slowed(slowdown), notes=(*notes, *replica.notes))
                simulations.append(simulate_load(replica, traffic, targets))
            except RuncastError as error:
                simulations.append(Simulation(**described(job), error=str(error)))
            advance(1)
    return one_or_all(on, simulations)


def parse_serving_jobs(model: Any, on: Devices, options: Mapping[str, Any]) -> tuple[list[Job], Traffic]:
    """A job for each device, and the load on it. A few decode steps tell all that an engine needs of the model."""
    devices = find_devices(on)
    given = {name: value for name, value in options.items() if value is not None}
    if refused := [name for name in (*NOT_SERVED, *NOT_DEPLOYED) if name in given]:
        raise RuncastError(f"a model under load takes no {refused[0]}.")
    load, choice = take(Load, given), take(ServerChoice, given)
    parts, ep = parse_parts(given | vars(choice) | {"ep": None}), positive("ep", given.get("ep", 1))
    check_deployment(parts["layout"], parts["server"], ep)
    parts["layout"] = replace(parts["layout"], ep=ep)
    asked = {name: given[name] for name in options_of(Options) if name in given}
    if Options.from_dict({"mode": "generate", **asked}).mode != "generate":
        raise RuncastError('a model under load generates. Leave mode out, or make it "generate".')
    source = source_of(model, ModelInputs())
    if source.is_fixed:  # it brings its lengths, as defaults
        workload = source.workload(asked)
        traced = source.trace(workload).options
        lengths = traced.lengths or (1,)
        traffic = Traffic(load, round(sum(lengths) / len(lengths)), traced.new_tokens or 1)
    else:
        workload, traffic = source.workload(asked | _SHORT_RUN), Traffic(load)
    if workload.autocast:
        raise RuncastError(
            f"an engine keeps its weights in the type that it computes in, so it takes no {workload.dtype}. "
            f'Make dtype "{workload.compute_dtype}".'
        )
    check_servable(source.trace(workload))
    return [Job(source=source, workload=workload, device=device, **parts) for device in devices], traffic


def read_measured(measured: Measured | None) -> list[tuple[Device, BenchResult]]:
    """Each run with its device. It needs no model, so a bad file is refused before one is traced."""
    if not measured:
        return []
    runs = []
    files = [("", measured)] if isinstance(measured, str | os.PathLike) else measured
    for name, path in files.items() if isinstance(files, Mapping) else files:
        result = read_bench(path)
        if not (name := name or result.gpu or ""):
            raise RuncastError(f"{path} does not say which GPU ran it. Name it, as in --measured l4={path}.")
        runs.append((find_device(name), result))
    return runs


def correction_of(job: Job, runs: Sequence[tuple[Device, BenchResult]]) -> tuple[float, tuple[str, ...]]:
    """The factor on every step that those runs show, and a note on each."""
    if not runs:
        return 1.0, ()
    factors, notes = [], []
    for device, result in runs:
        ran = job.on(device)
        if result.tp is not None:
            ran = ran.changed(tp=result.tp, pp=1, ep=1, dp=1, **dict.fromkeys(PREFILL_POOL))
        factors.append(correction(deployed(ran), result))
        run = f"{result.model_id[:200]} on {ran.device.name} with tp {ran.layout.tp}"
        notes.append(f"Corrected by a run of {run}, whose steps took {factors[-1]:.2f} times as long as predicted.")
    return geometric_mean(factors), tuple(notes)
