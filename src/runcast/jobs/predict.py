"""`runcast.predict`"""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any, overload

from runcast.base.errors import RuncastError
from runcast.base.options import take, with_keywords
from runcast.hardware.catalogue import all_devices, find_device
from runcast.hardware.device import Device
from runcast.jobs.prediction.predictor import Predictor
from runcast.jobs.prediction.question import Question
from runcast.jobs.prediction.result import Prediction
from runcast.jobs.profile import profile
from runcast.results.matching import measured_records
from runcast.runtimes.layout import Layout
from runcast.trace.summary import Summary, trace_of
from runcast.trace.trace import Trace


@overload
def predict(model: Any, *, on: str | Device, **options: Any) -> Prediction: ...


@overload
def predict(model: Any, *, on: Sequence[str | Device], **options: Any) -> list[Prediction]: ...


@with_keywords(Question)
def predict(model: Any, *, on: str | Device | Sequence[str | Device], **options: Any) -> Prediction | list[Prediction]:
    """Time, memory and cost of a profile, or of anything that `profile` takes, with its options.

    One device name gives one `Prediction`, and raises RuncastError if that device cannot run the workload. A list
    of names gives a list, in which such a device has an `error`. Each of `dp` replicas runs the whole batch.
    `measured_seconds` scales from times of the same workload and engine; `{}` ignores a measured profile's own.
    """
    devices = find_devices(on)
    question = take(Question, options)
    predictor = Predictor(trace_of(summary_of(model, options)), question)
    predictions = [predictor.predict(device) for device in devices]
    if not isinstance(on, Device) and (not isinstance(on, str) or "," in on or on.strip().lower() == "all"):
        return predictions
    if predictions[0].error:
        raise RuncastError(predictions[0].error)
    return predictions[0]


def summary_of(model: Any, workload: Mapping[str, Any]) -> Summary:
    if isinstance(model, Summary) and not workload:
        return model
    return profile(model, **workload)


def find_devices(names: str | Device | Iterable[str | Device]) -> list[Device]:
    """Names may be joined by commas, and "all" stands for every known device."""
    found: dict[str, Device] = {}
    for item in names if isinstance(names, Iterable) and not isinstance(names, str) else [names]:
        if isinstance(item, Device):
            found[item.name] = item
            continue
        if not isinstance(item, str):
            raise RuncastError(f'devices are given by name, such as "h100-sxm", not as {item!r}.')
        for name in filter(None, map(str.strip, item.split(","))):
            found.update(
                {each.name: each for each in (all_devices() if name.lower() == "all" else [find_device(name)])}
            )
    if not found:
        raise RuncastError("no device was named. Give one such as h100-sxm; `runcast devices` lists them all.")
    return list(found.values())


def stored_timings(trace: Trace, question: Question, devices: Iterable[Device]) -> dict[str, list[dict[str, Any]]]:
    """Records of the same workload, by device, to show beside the predictions. They time one device as it is."""
    if question.setup.layout != Layout() or question.clock_mhz:
        return {}
    params = sum(prod(parameter.shape) for parameter in trace.parameters)
    return {device.name: measured_records(trace.name, trace.options, device, params=params) for device in devices}
