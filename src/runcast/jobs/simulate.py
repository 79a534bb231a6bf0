"""`runcast.simulate`"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import geometric_mean
from typing import Any, overload

from runcast.base.errors import RuncastError
from runcast.base.files.writing import StrPath
from runcast.base.options import refuse_unknown, take, with_keywords
from runcast.base.progress import progress
from runcast.hardware.catalogue import find_device
from runcast.hardware.device import Device
from runcast.hardware.own_prices import Prices, all_prices
from runcast.jobs.predict import find_devices
from runcast.jobs.profile import profile, saved_profile
from runcast.jobs.serving.bench_files import correction, read_bench
from runcast.jobs.serving.deployment import Deployment
from runcast.jobs.serving.engines import shipped_fit
from runcast.jobs.serving.replica import replica_of
from runcast.jobs.serving.served_model import check_servable
from runcast.jobs.serving.simulation import Simulation, described, simulate_load
from runcast.jobs.serving.traffic import Load, Targets, Traffic
from runcast.trace.summary import trace_of
from runcast.trace.trace import Trace
from runcast.trace.workload_options import Options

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


@with_keywords(Load, Deployment, Targets)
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
    devices, price_list, fit = find_devices(on), all_prices(prices), shipped_fit()
    refuse_unknown(options, Load, Deployment, Targets, Options)
    load, deployment, targets = take(Load, options), take(Deployment, options), take(Targets, options)
    trace, traffic = served_trace(model, load, options)
    factor, corrected = correction_of(trace, deployment, measured)

    def answer(device: Device) -> Simulation:
        try:
            replica = replica_of(trace, device, deployment, fit)
            replica = replace(replica.slowed(factor), notes=(*corrected, *replica.notes))
            return simulate_load(replica, traffic, targets, price_list.get(device.name))
        except RuncastError as error:
            return Simulation(**described(trace, device.name, deployment), error=str(error))

    simulations = []
    with progress("Simulating", len(devices)) as advance:
        for device in devices:
            simulations.append(answer(device))
            advance(1)
    if not isinstance(on, Device) and (not isinstance(on, str) or "," in on or on.strip().lower() == "all"):
        return simulations
    if simulations[0].error:
        raise RuncastError(simulations[0].error)
    return simulations[0]


def served_trace(model: Any, load: Load, workload: Mapping[str, Any]) -> tuple[Trace, Traffic]:
    """A few decode steps tell all that an engine needs. A saved profile also brings its lengths, as defaults."""
    if given := [name for name in NOT_SERVED if workload.get(name) is not None]:
        raise RuncastError(f"a model under load takes no {given[0]}.")
    if Options.from_dict({"mode": "generate", **workload}).mode != "generate" and workload.get("mode"):
        raise RuncastError('a model under load generates. Leave mode out, or make it "generate".')
    if (saved := saved_profile(model)) is None:
        traffic = Traffic(load)
        trace = trace_of(profile(model, **{**workload, **_SHORT_RUN}))
    else:
        trace = trace_of(profile(saved, **workload))
        lengths = trace.options.lengths or (1,)
        traffic = Traffic(load, round(sum(lengths) / len(lengths)), trace.options.new_tokens or 1)
    check_servable(trace)
    return trace, traffic


def correction_of(trace: Trace, deployment: Deployment, measured: Measured | None) -> tuple[float, tuple[str, ...]]:
    """The factor on every step that those runs show, and a note on each."""
    if not measured:
        return 1.0, ()
    factors, notes = [], []
    runs = [("", measured)] if isinstance(measured, str | os.PathLike) else measured
    for name, path in runs.items() if isinstance(runs, Mapping) else runs:
        result = read_bench(path)
        if not (name := name or result.gpu or ""):
            raise RuncastError(f"{path} does not say which GPU ran it. Name it, as in --measured l4={path}.")
        same = (
            deployment
            if result.tp is None
            else replace(deployment, tp=result.tp, pp=1, ep=1, dp=1, prefill_replicas=None)
        )
        device = find_device(name)
        factors.append(correction(replica_of(trace, device, same, shipped_fit()), result))
        run = f"{result.model_id[:200]} on {device.name} with tp {same.tp}"
        notes.append(f"Corrected by a run of {run}, whose steps took {factors[-1]:.2f} times as long as predicted.")
    return geometric_mean(factors), tuple(notes)
