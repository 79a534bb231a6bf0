"""From what a user gives to jobs. The Python functions, the command line and the server all start here."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from runcast.base.errors import RuncastError
from runcast.base.options import options_of, refuse_unknown, take
from runcast.hardware.catalogue import all_devices, find_device
from runcast.hardware.cluster import Wiring
from runcast.hardware.device import Device
from runcast.jobs.profile import profile
from runcast.runtimes.catalogue import LOCAL_ENGINES
from runcast.runtimes.choosing import EngineChoice
from runcast.runtimes.layout import Layout
from runcast.runtimes.local.settings import LocalSettings
from runcast.runtimes.recipe import Recipe
from runcast.sources.choosing import source_of
from runcast.sources.inputs import ModelInputs
from runcast.sources.kinds.profiler_trace import ProfiledRun
from runcast.step.job import PARTS, Job, Terms
from runcast.trace.source import Source
from runcast.trace.workload_options import Options

# What `predict` takes beside the workload.
STEP_OPTIONS = (EngineChoice, Layout, Recipe, Wiring, Terms)

Devices = str | Device | Iterable[str | Device]


def parse_jobs(model: Any, on: Devices, options: Mapping[str, Any]) -> list[Job]:
    """A job for each device, from the arguments of `predict`. They share one source, and nothing is traced yet.

    A profile of a script brings the options that it gave to its engine, and the user's own take their place.
    """
    devices = find_devices(on)
    refuse_unknown(options, Options, *STEP_OPTIONS, also=(*ModelInputs._fields, "measure"))
    source, workload = parse_source(model, options)
    given = {name: value for name, value in options.items() if value is not None}
    saved = source.at_hand(workload) if source.is_fixed else None
    parts = parse_parts({**(saved.job_options if saved else {}), **given})
    if isinstance(source, ProfiledRun):
        if given.get("measured_seconds") is not None:  # a plan and `unscaled` set the measurements aside
            raise RuncastError(f"{model} is a profiler's trace, which has only its own times. Give the model itself.")
        parts["measured_trace"] = source.carrier
    return [Job(source=source, workload=workload, device=device, **parts) for device in devices]


def parse_parts(options: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a PyTorch job that need no source. Options that belong to none of them are passed over."""
    parts: dict[str, Any] = {
        part: take(cls, dict(options)) for part, cls in PARTS.items() if cls not in (Options, LocalSettings)
    }
    if (engine := parts["choice"].engine) in LOCAL_ENGINES:
        raise RuncastError(f"{engine} answers only `runcast predict`, `runcast plan` and the page My machine.")
    return parts


def parse_source(model: Any, options: Mapping[str, Any]) -> tuple[Source, Options]:
    inputs = {name: options.get(name) for name in ModelInputs._fields}
    given = {name: options[name] for name in options_of(Options) if name in options}
    if options.get("measure"):
        model, inputs, given = profile(model, measure=True, **inputs, **given), {}, {}
    source = source_of(model, ModelInputs(**inputs))
    return source, source.workload(given)


def find_devices(names: Devices) -> list[Device]:
    """As PyTorch sees them: a GPU in unified memory has only the share that it may take."""
    return [_with_gpus_share(device) for device in find_machines(names, all_devices)]


def _with_gpus_share(device: Device) -> Device:
    if not device.is_unified or device.gpu_memory_bytes == device.memory_bytes:
        return device
    return replace(device, memory_bytes=device.gpu_memory_bytes, gpu_limit_bytes=device.gpu_memory_bytes)


def find_machines(
    names: Devices, everyone: Callable[[], list[Device]], find: Callable[[str], Device] = find_device
) -> list[Device]:
    """Names may be joined by commas, and "all" stands for `everyone`."""
    found: dict[str, Device] = {}
    for item in names if isinstance(names, Iterable) and not isinstance(names, str) else [names]:
        if isinstance(item, Device):
            found[item.name] = item
            continue
        if not isinstance(item, str):
            raise RuncastError(f'devices are given by name, such as "h100-sxm", not as {item!r}.')
        for name in filter(None, map(str.strip, item.split(","))):
            named = everyone() if name.lower() == "all" else [find(name)]
            found.update({device.name: device for device in named})
    if not found:
        raise RuncastError("no device was named. Give one such as h100-sxm; `runcast devices` lists them all.")
    return list(found.values())


class _Answer(Protocol):
    @property
    def error(self) -> str | None: ...


A = TypeVar("A", bound=_Answer)


def one_or_all(on: Devices, answers: Sequence[A]) -> A | list[A]:
    """A single device's name gives its answer, or raises its error. Anything else gives a list."""
    names_one = isinstance(on, Device) or (isinstance(on, str) and "," not in on and on.strip().lower() != "all")
    if not names_one:
        return list(answers)
    if answers[0].error:
        raise RuncastError(answers[0].error)
    return answers[0]
