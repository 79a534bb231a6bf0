"""`runcast.run`"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, overload

from runcast.base.errors import RuncastError, describe
from runcast.base.options import options_of, refuse_unknown, take, with_keywords
from runcast.hardware.cluster import Wiring
from runcast.hardware.device import Device
from runcast.jobs.measurements import NO_ADVICE, GivenMeasurements, read_measurements
from runcast.jobs.parsing import STEP_OPTIONS, Devices, find_devices, one_or_all, parse_parts
from runcast.jobs.planning.advice import advise_on_script, in_need_of_advice
from runcast.jobs.prediction.predictor import PricedJob
from runcast.jobs.prediction.script_prediction import ScriptPrediction, predict_script
from runcast.jobs.profile import Profile
from runcast.jobs.saved_run import SavedRun
from runcast.jobs.script_check import ScriptLimits, check_script
from runcast.sources.emulation.script_job import ScriptJob
from runcast.sources.script import Script, ScriptLaunch, ScriptRun
from runcast.step.job import Job, Terms
from runcast.trace.describing import describe_options

# The script settles these itself.
SETTLED = tuple(options_of(*STEP_OPTIONS).keys() - options_of(Wiring, Terms).keys())

_MOST_RETRIES = 3


@overload
def run(script: str | os.PathLike[str], args: Sequence[Any] = (), *, on: str | Device, **options: Any) -> Any: ...


@overload
def run(
    script: str | os.PathLike[str], args: Sequence[Any] = (), *, on: Sequence[str | Device], **options: Any
) -> list[ScriptPrediction]: ...


@with_keywords(ScriptLaunch, ScriptLimits, Wiring, Terms, without=SETTLED)
def run(
    script: str | os.PathLike[str],
    args: Sequence[Any] = (),
    *,
    on: str | Device | Sequence[str | Device],
    module: bool = False,
    advice: bool | None = None,
    measured: GivenMeasurements = None,
    **options: Any,
) -> Any:
    """Run an unchanged script as if on these GPUs, and predict its steady step. With `module`, as `python -m` would.

    `script` may also be a notebook or the first word of any command, as in `run("bash", ["go.sh"], on=...)`.

    It returns what `predict` does: one prediction for one name, and a list for a list. Each also has the step's
    `profile`, and a `check` of any limits, which raise nothing. One device gets `advice`, unless that keyword says
    each or none. The script runs in a process of its own, and its output goes to stderr.
    `measured` corrects the prediction by times of its step, or by a torch.profiler trace of it.
    """
    results = run_script(
        script, args, on, options, module=module, output_to_stderr=True, advice=advice, measured=measured
    )
    return one_or_all(on, [each.prediction for each in results])


def run_script(
    path: str | os.PathLike[str],
    args: Iterable[Any],
    on: Devices,
    options: Mapping[str, Any],
    *,
    module: bool,
    output_to_stderr: bool,
    advice: bool | None = False,
    measured: GivenMeasurements = None,
) -> list[PricedJob]:
    """One for each device, whose prediction is a `ScriptPrediction`."""
    devices = find_devices(on)
    refuse_unknown(options, ScriptLaunch, ScriptLimits, *STEP_OPTIONS)
    if settled := [name for name in options if name in SETTLED]:
        raise RuncastError(f"{settled[0]} is for `predict`. Here the script decides how it runs.")
    parts, limits = parse_parts(options), take(ScriptLimits, dict(options))
    measurements = read_measurements(measured)
    if advice and (measurements or parts["terms"].measured_seconds):
        raise RuncastError(NO_ADVICE)
    saved = SavedRun(limits.against, [device.name for device in devices]) if limits.against else None
    script = Script(path, args, take(ScriptLaunch, dict(options)), module=module, output_to_stderr=output_to_stderr)
    launches = [script.launch_on(device, parts["wiring"]) for device in devices]
    results = []
    for device, launched in zip(devices, launches, strict=True):
        first_run = script.run(launched)
        job = measurements.applied_to(Job(source=first_run, workload=first_run.workload({}), device=device, **parts))
        gpus, node_gpus = first_run.count
        if script.asked.nodes or node_gpus != min(gpus, device.node_devices):
            job = job.changed(gpus_per_node=node_gpus)
        results.append(_after_retries(script, launched, job, first_run))
    first = next((each for each in results if not each.prediction.error), results[0])
    advised = {each.prediction.device for each in in_need_of_advice(results, advice)}
    results = [_checked(_beside(first, each), limits, saved) for each in results]
    return [_advised(each) if each.prediction.device in advised else each for each in results]


def _checked(result: PricedJob, limits: ScriptLimits, saved: SavedRun | None) -> PricedJob:
    assert isinstance(result.prediction, ScriptPrediction)
    return result._replace(prediction=replace(result.prediction, check=check_script(result, limits, saved)))


def _advised(result: PricedJob) -> PricedJob:
    prediction = result.prediction
    assert isinstance(prediction, ScriptPrediction)
    try:
        prediction = replace(prediction, advice=advise_on_script(result))
    except Exception as error:  # the prediction may have taken minutes, and stands without advice
        if os.environ.get("RUNCAST_TRACEBACK"):
            raise
        prediction = replace(prediction, notes=(*prediction.notes, f"Advice could not be given: {describe(error)}"))
    return result._replace(prediction=prediction)


def _after_retries(script: Script, launched: ScriptJob, job: Job, run: ScriptRun) -> PricedJob:
    """Kernels' scratch memory shows only in the prediction. If that overflows, a script that retries must meet it."""
    first = result = _predicted(job, run)
    for _ in range(_MOST_RETRIES):
        if result.prediction.fits is not False or not run.outcome.guarded_bytes:
            break
        try:
            run = script.run_with_less_memory(launched, run.outcome.guarded_bytes - 1)
        except RuncastError:
            break
        launched = run.launched
        result = _predicted(job, run)
    return first if result.prediction.fits is False else result


def _predicted(job: Job, run: ScriptRun) -> PricedJob:
    return predict_script(replace(job, source=run, workload=run.workload({})), Profile(run.saved), run.outcome)


def _beside(first: PricedJob, result: PricedJob) -> PricedJob:
    """Reports are headed by what the first device ran."""
    own = describe_options(result.job.trace)
    if result.prediction.error or own == describe_options(first.job.trace):
        return result
    notes = (f"The script runs differently on this device: {own}.", *result.prediction.notes)
    return result._replace(prediction=replace(result.prediction, notes=notes))
