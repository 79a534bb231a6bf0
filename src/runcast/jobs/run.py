"""`runcast.run`"""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, overload

from runcast.base.errors import RuncastError
from runcast.base.options import Duration, Whole, declared, option, options_of, refuse_unknown, take, with_keywords
from runcast.hardware.device import Device
from runcast.jobs.predict import find_devices
from runcast.jobs.prediction.question import Question
from runcast.jobs.prediction.script_prediction import ScriptPrediction, price_script
from runcast.jobs.profile import Profile
from runcast.runtimes.caching_allocator import RUNTIME_BYTES
from runcast.runtimes.layout import MAX_DEVICES
from runcast.runtimes.setup import Setup
from runcast.sources.emulation.launching import facts_of, launch
from runcast.sources.emulation.script_job import GAVE_UP_ON_MEMORY, ScriptJob, ScriptOutcome
from runcast.trace.describing import describe_options
from runcast.trace.summary import trace_of
from runcast.trace.trace import Trace

# The script settles these itself.
SETTLED = (*options_of(Setup), "measured_seconds")

_MOST_RETRIES = 3
_LAUNCHERS = (
    *("python", "python3", "torchrun", "accelerate", "deepspeed"),
    *("torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch"),
)


@declared
class ScriptLaunch:
    gpus: Whole = option(1, "How many GPUs in all. With more than one, the script runs as under torchrun.")
    nodes: Whole | None = option(None, "How many machines hold them. Default: as few as the device usually needs.")
    steps: Whole | None = option(None, "How many steps to record in a row, after the first. Default: 1 to 24.")
    total_steps: Whole | None = option(None, "The job's optimizer steps. Default: the script's own, if it shows.")
    timeout: Duration = option(120, "How many seconds the script may go without a backward pass.")
    allow_network: bool = option(False, "Let the script reach any host. What it sends there is made up.")
    allow_weak_isolation: bool = option(False, "Run the script even where the kernel cannot isolate it.")

    def __post_init__(self) -> None:
        if self.gpus > MAX_DEVICES:
            raise RuncastError(f"gpus is {self.gpus:,}, over the limit of {MAX_DEVICES:,} devices.")
        if self.gpus % (self.nodes or 1):
            raise RuncastError(f"{self.gpus:,} GPUs do not divide among {self.nodes:,} nodes. gpus counts all of them.")
        if self.timeout > 1e6:
            raise RuncastError("timeout is over the limit of a million seconds.")


class _Run(NamedTuple):
    job: ScriptJob
    trace: Trace
    outcome: ScriptOutcome


class Ran(NamedTuple):
    device: Device
    question: Question
    profile: Profile  # a script may run differently on each device
    prediction: ScriptPrediction


@overload
def run(script: str | os.PathLike[str], args: Sequence[Any] = (), *, on: str | Device, **options: Any) -> Any: ...


@overload
def run(
    script: str | os.PathLike[str], args: Sequence[Any] = (), *, on: Sequence[str | Device], **options: Any
) -> list[ScriptPrediction]: ...


@with_keywords(ScriptLaunch, Question, without=SETTLED)
def run(
    script: str | os.PathLike[str],
    args: Sequence[Any] = (),
    *,
    on: str | Device | Sequence[str | Device],
    module: bool = False,
    **options: Any,
) -> Any:
    """Run an unchanged script as if on these GPUs, and predict its steady step. With `module`, as `python -m` would.

    It returns what `predict` does: one prediction for one name, and a list for a list. Each also has the step's
    `profile`. The script runs in a process of its own, and its output goes to stderr.
    """
    results = run_script(script, args, find_devices(on), options, module=module, output_to_stderr=True)
    predictions = [each.prediction for each in results]
    if not isinstance(on, Device) and (not isinstance(on, str) or "," in on or on.strip().lower() == "all"):
        return predictions
    if predictions[0].error:
        raise RuncastError(predictions[0].error)
    return predictions[0]


def run_script(
    script: str | os.PathLike[str],
    args: Iterable[Any],
    devices: Sequence[Device],
    options: dict[str, Any],
    *,
    module: bool,
    output_to_stderr: bool,
) -> list[Ran]:
    """The script runs again only for a device that would have answered one of its questions differently."""
    refuse_unknown(options, ScriptLaunch, Question)
    if settled := [name for name in options if name in SETTLED]:
        raise RuncastError(f"{settled[0]} is for `predict`. Here the script decides how it runs.")
    if isinstance(args, str):
        raise RuncastError('args must be a list of the script\'s arguments, such as ["--batch", "8"].')
    if os.fspath(script) in _LAUNCHERS:
        raise RuncastError(f"runcast takes the place of {script}. Give the script itself, and --gpus for its GPUs.")
    if not module and not (os.path.isfile(script) or Path(script, "__main__.py").is_file()):
        raise RuncastError(f"cannot run {script}: there is no such file. For a module, use -m.")
    asked, question = take(ScriptLaunch, options), take(Question, options)
    words, facts = list(map(str, args)), [facts_of(device) for device in devices]
    runs: list[_Run] = []
    results = []
    for device, gpu in zip(devices, facts, strict=True):
        node_gpus = _node_gpus(asked, question, device)
        job = ScriptJob(os.fspath(script), module, words, asked.gpus, node_gpus, gpu, asked.steps, asked.timeout)
        job = replace(job, allow_network=asked.allow_network, allow_weak_isolation=asked.allow_weak_isolation)
        job = replace(job, memory_limit_bytes=device.memory_bytes - RUNTIME_BYTES)
        if (found := next((each for each in runs if _runs_alike(job, each)), None)) is None:
            runs.append(found := _launched(job, output_to_stderr))
        wired = replace(question, wiring=replace(question.wiring, gpus_per_node=node_gpus)) if asked.nodes else question
        priced = partial(_priced, total_steps=asked.total_steps, question=wired, device=device)
        results.append(_settled(job, found, priced, output_to_stderr))
    first = next((each for each in results if not each.prediction.error), results[0])
    return [_beside(first, each) for each in results]


def _beside(first: Ran, result: Ran) -> Ran:
    """Reports are headed by what the first device ran."""
    own = describe_options(trace_of(result.profile))
    if result.prediction.error or own == describe_options(trace_of(first.profile)):
        return result
    notes = (f"The script runs differently on this device: {own}.", *result.prediction.notes)
    return result._replace(prediction=replace(result.prediction, notes=notes))


def _launched(job: ScriptJob, output_to_stderr: bool) -> _Run:
    """A script that cannot get over an out-of-memory error runs again without one, to show how much it needs."""
    try:
        return _Run(job, *launch(job, output_to_stderr=output_to_stderr))
    except RuncastError as error:
        if GAVE_UP_ON_MEMORY not in str(error):
            raise
    trace, outcome = launch(replace(job, memory_limit_bytes=None), output_to_stderr=output_to_stderr)
    return _Run(job, trace, replace(outcome, asked=[*outcome.asked, "total_memory"]))


def _settled(job: ScriptJob, run: _Run, priced: Callable[[_Run], Ran], output_to_stderr: bool) -> Ran:
    """Kernels' scratch memory shows only in the prediction. If that overflows, a script that retries must meet it."""
    first = result = priced(run)
    for _ in range(_MOST_RETRIES):
        if result.prediction.fits is not False or not run.outcome.guarded_bytes:
            break
        job = replace(job, memory_limit_bytes=min(job.memory_limit_bytes or 0, run.outcome.guarded_bytes - 1))
        try:
            run = _Run(job, *launch(job, output_to_stderr=output_to_stderr))
        except RuncastError:
            break
        result = priced(run)
    return first if result.prediction.fits is False else result


def _priced(run: _Run, *, total_steps: int | None, question: Question, device: Device) -> Ran:
    job, trace, outcome = run
    if total_steps:
        if trace.loop is None:
            raise RuncastError(f"{job.name} only generates, so it has no steps to count. Size the job in tokens.")
        trace = replace(trace, loop=replace(trace.loop, total_steps=total_steps))
        outcome = replace(outcome, total_steps_source="", saw_last_step=False)
    profile = Profile(trace)
    return Ran(device, question, profile, price_script(profile, outcome, question, device))


def _node_gpus(asked: ScriptLaunch, question: Question, device: Device) -> int:
    given = question.wiring.gpus_per_node
    if asked.nodes and given and given * asked.nodes != asked.gpus:
        raise RuncastError(f"{asked.nodes:,} nodes of {given:,} GPUs are not {asked.gpus:,}. Leave out gpus_per_node.")
    return asked.gpus // asked.nodes if asked.nodes else min(asked.gpus, given or device.node_devices)


def _runs_alike(job: ScriptJob, earlier: _Run) -> bool:
    answers_alike = all(job.gpu[name] == earlier.job.gpu[name] for name in earlier.outcome.asked)
    return job.node_gpus == earlier.job.node_gpus and answers_alike
