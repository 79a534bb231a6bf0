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
from runcast.jobs.served_workload import served_workload
from runcast.jobs.serving.bench_files import BenchResult, correction, read_bench
from runcast.jobs.serving.deployment import NOT_DEPLOYED, check_deployment
from runcast.jobs.serving.needed_settings import deployed, replica_for
from runcast.jobs.serving.simulation import Simulation, described, simulate_load
from runcast.jobs.serving.traced_replica import check_settings, traced_replica
from runcast.jobs.serving.traced_steps import has_traced_steps, takes_text
from runcast.jobs.serving.traffic import Load, Targets, Traffic
from runcast.runtimes.catalogue import SERVERS
from runcast.runtimes.choosing import ServerChoice
from runcast.runtimes.layout import Layout
from runcast.runtimes.server_settings import PREFILL_POOL, ServerSettings
from runcast.sources.inputs import ModelInputs
from runcast.step.job import Job
from runcast.trace.workload_options import Options

# What `simulate` takes beside the workload and the targets, less `NOT_DEPLOYED`.
SERVING_OPTIONS = (Load, ServerChoice, Layout, ServerSettings, Wiring)
# The load decides these, or an engine does.
NOT_SERVED = (
    "batch",
    "lora_rank",
    "lora_targets",
    "lora_dropout",
    "attention",
    "optimizer",
    "channels_last",
    "checkpointing",
)
MODEL_INPUTS = ("args", "kwargs")
Measured = StrPath | Mapping[str, StrPath] | list[tuple[str, StrPath]]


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
    """Latency, throughput and cost of a model under a `rate`, a `concurrency` or a file of `requests`.

    One device name gives one `Simulation`, and raises RuncastError if that device cannot serve the load. A list of
    names gives a list, in which such a device has an `error`. `measured` maps a device to a result file of
    `vllm bench serve`, and corrects every step by what that shows.
    """
    refuse_unknown(options, *SERVING_OPTIONS, Targets, Options, also=MODEL_INPUTS)
    targets = take(Targets, options)
    runs = read_measured(measured)
    jobs, traffic = parse_serving_jobs(model, on, options | {"prices": prices})
    targets.check_for(traffic)
    slowdown, notes = correction_of(jobs[0], runs)
    simulations = []
    with progress("Simulating", len(jobs)) as advance:
        for job in jobs:
            try:
                replica = (traced_replica if has_traced_steps(job.trace) else replica_for)(job, traffic)
                replica = replace(replica.slowed(slowdown), notes=(*notes, *replica.notes))
                simulations.append(simulate_load(replica, traffic, targets))
            except RuncastError as error:
                simulations.append(Simulation(**described(job), error=str(error)))
            advance(1)
    return one_or_all(on, simulations)


def parse_serving_jobs(model: Any, on: Devices, options: Mapping[str, Any]) -> tuple[list[Job], Traffic]:
    """A job for each device, and the load on it."""
    devices = find_devices(on)
    given = {name: value for name, value in options.items() if value is not None}
    if refused := [name for name in (*NOT_SERVED, *NOT_DEPLOYED) if name in given]:
        raise RuncastError(f"a model under load takes no {refused[0]}.")
    load, choice = take(Load, given), take(ServerChoice, given)
    parts, ep = parse_parts(given | vars(choice) | {"ep": None}), positive("ep", given.get("ep", 1))
    check_deployment(parts["layout"], parts["server"], ep)
    parts["layout"] = replace(parts["layout"], ep=ep)
    asked = {name: given[name] for name in options_of(Options) if name in given}
    inputs = ModelInputs(given.get("args"), given.get("kwargs"))
    source, workload, traffic = served_workload(model, inputs, asked, load)
    if not (traffic.generates or takes_text(source.trace(workload)) or options.get("engine")):
        # The engines serve language models, so any other runs as the module that it is.
        parts = parse_parts(given | {"engine": "eager"})
    jobs = [Job(source=source, workload=workload, device=device, **parts) for device in devices]
    _check_engine(jobs[0], traffic)
    return jobs, traffic


def _check_engine(job: Job, traffic: Traffic) -> None:
    if traffic.generates and not job.runtime.server:
        raise RuncastError(
            f"{job.trace.name} generates, so a load needs an engine that batches continuously: {', '.join(SERVERS)}."
        )
    if has_traced_steps(job.trace):
        check_settings(job)
    elif job.server.max_queue_delay_seconds:
        raise RuncastError(f"{job.trace.name} generates, so each request joins the next step. Leave the delay out.")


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
    if has_traced_steps(job.trace):
        raise RuncastError(f"a measured run corrects only decoder-only language models, and {job.trace.name} is none.")
    factors, notes = [], []
    for device, result in runs:
        ran = job.on(device)
        if result.tp is not None:
            ran = ran.changed(tp=result.tp, pp=1, ep=1, dp=1, **dict.fromkeys(PREFILL_POOL))
        factors.append(correction(deployed(ran), result))
        run = f"{result.model_id[:200]} on {ran.device.name} with tp {ran.layout.tp}"
        notes.append(f"Corrected by a run of {run}, whose steps took {factors[-1]:.2f} times as long as predicted.")
    return geometric_mean(factors), tuple(notes)
