"""`runcast.predict`"""

from collections.abc import Sequence
from math import prod
from typing import Any, overload

from runcast.base.options import with_keywords
from runcast.hardware.device import Device
from runcast.jobs.local.parsing import parse_local_jobs
from runcast.jobs.measurements import GivenMeasurements, read_measurements
from runcast.jobs.parsing import STEP_OPTIONS, one_or_all, parse_jobs
from runcast.jobs.prediction.predictor import predict_job
from runcast.jobs.prediction.result import Prediction
from runcast.results.matching import measured_records
from runcast.runtimes.layout import Layout
from runcast.runtimes.local.settings import LocalSettings
from runcast.step.job import Job


@overload
def predict(model: Any, *, on: str | Device, **options: Any) -> Prediction: ...


@overload
def predict(model: Any, *, on: Sequence[str | Device], **options: Any) -> list[Prediction]: ...


@with_keywords(*STEP_OPTIONS, LocalSettings)
def predict(
    model: Any, *, on: str | Device | Sequence[str | Device], measured: GivenMeasurements = None, **options: Any
) -> Prediction | list[Prediction]:
    """Time, memory and cost of a profile, or of anything that `profile` takes, with its options.

    One device name gives one `Prediction`, and raises RuncastError if that device cannot run the workload. A list
    of names gives a list, in which such a device has an `error`. Each of `dp` replicas runs the whole batch.
    `measured_seconds` scales from times of the same workload and engine; `{}` ignores a measured profile's own.
    `measured` takes such times too, or the path of a torch.profiler trace of the same job.

    With the `engine` "llama.cpp" or "mlx", or for a GGUF, each answer is a `LocalPrediction`. `host` then names the
    CPU beside a separate GPU, and `measured` takes llama-bench's JSON.
    """
    if local_jobs := parse_local_jobs(model, on, options):
        from runcast.jobs.local.measured import predict_local_jobs  # few questions need the `gguf` package

        return one_or_all(on, predict_local_jobs(local_jobs, measured))
    measurements = read_measurements(measured)
    jobs = [measurements.applied_to(job) for job in parse_jobs(model, on, options)]
    return one_or_all(on, [predict_job(job).prediction for job in jobs])


def stored_timings(job: Job) -> list[dict[str, Any]]:
    """Records of the same workload, to show beside its prediction. They time one device as it is."""
    if job.layout != Layout() or job.terms.clock_mhz:
        return []
    trace = job.trace
    params = sum(prod(parameter.shape) for parameter in trace.parameters)
    return measured_records(trace.name, trace.options, job.device, params=params)
