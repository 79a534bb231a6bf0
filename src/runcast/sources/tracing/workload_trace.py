"""A workload's trace."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from fractions import Fraction

import torch

from runcast.base.collector import collector_paused
from runcast.base.errors import RuncastError, describe
from runcast.base.timing.clocks import Clock
from runcast.sources.tracing.attempt import Attempt, lacks_values
from runcast.sources.tracing.generation import trace_generation
from runcast.sources.tracing.logical.optimizing import assume_step
from runcast.sources.tracing.recorder.dispatch_mode import Recorder
from runcast.sources.tracing.recorder.real import Allowance, OverBudget
from runcast.sources.tracing.switching import assemble, caches_in, described, mark_cache, mark_gradients
from runcast.sources.workloads.tensors import tensors_in
from runcast.sources.workloads.workload import Workload
from runcast.trace.batch_doubts import why_not_rescalable
from runcast.trace.counting import work_of
from runcast.trace.rescaling import scale_call
from runcast.trace.trace import PROBE_BATCH, Call, Segment, Trace

_QUICK = Allowance(memory_bytes=2**30, seconds=1.5)
_PATIENT_SECONDS = 120


def trace_workload(workload: Workload, *, weight_free: bool | None = None, clock: Clock | None = None) -> Trace:
    """Traces a workload. With a clock, every operator really runs and is timed.

    Otherwise real tensors are used while that is quick, and then stand-ins without values. If the model turns out to
    need its values, it gets a longer real run where memory allows.
    """
    module = workload.module
    tensors = [*module.parameters(), *module.buffers(), *tensors_in((workload.args, workload.kwargs))]
    has_values = not any(map(lacks_values, tensors))
    if clock is not None or weight_free is False:
        if not has_values:
            raise RuncastError(f"{workload.name} or its input is on the meta device. Running it needs real tensors.")
        return _trace(Attempt(workload, weight_free=False, clock=clock))
    # This machine's own autocast is not a GPU's.
    if weight_free or not has_values or workload.options.autocast:
        return _trace(Attempt(workload, weight_free=True))
    try:
        with suppress(OverBudget):
            return _trace(Attempt(workload, weight_free=False, budget=_QUICK))
    except RuncastError as error:
        if not isinstance(error.__cause__, NotImplementedError):  # this machine lacks a kernel that a GPU has
            raise
    import psutil  # only here, since the environment of a script that generates may lack it

    patient = Attempt(
        workload, weight_free=False, budget=Allowance(psutil.virtual_memory().available / 3, _PATIENT_SECONDS)
    )
    attempt = Attempt(workload, weight_free=True)
    try:
        trace = _trace(attempt)
    except RuncastError:
        with suppress(OverBudget):
            return _trace(patient)
        raise
    if attempt.guessed_in or _may_stop_early(workload):
        with suppress(OverBudget):
            return _trace(patient)
    return trace


def with_probe(workload: Workload, trace: Trace, weight_free: bool | None = None) -> Trace:
    """Where a batch of 1 leaves it open what a larger one runs, the trace also gets the segments of a larger one."""
    if trace.options.batch != 1:
        return trace
    if trace.probe is None and _plainly_linear(trace) and not why_not_rescalable(trace.segments, 1):
        return trace
    try:
        probe = trace_workload(workload.at_batch(PROBE_BATCH), weight_free=weight_free)
    except RuncastError:
        return replace(trace, probe=())
    return replace(trace, probe=probe.segments if probe.modules.keys() <= trace.modules.keys() else ())


def _plainly_linear(trace: Trace) -> bool:
    runs = Counter(op.call for segment in trace.segments for op in segment.ops)

    def is_plain(call: Call) -> bool:
        skips_copies = call.name in ("bmm", "baddbmm")  # that a larger batch would need
        return not skips_copies and work_of(scale_call(call, Fraction(2))).macs == 2 * work_of(call).macs

    macs = {call: count * work_of(call).macs for call, count in runs.items()}
    return sum(each for call, each in macs.items() if each and not is_plain(call)) <= sum(macs.values()) / 1000


def _may_stop_early(workload: Workload) -> bool:
    least, most = workload.kwargs.get("min_new_tokens"), workload.kwargs.get("max_new_tokens")
    return workload.options.mode == "generate" and (least is None or most is None or least < most)


@contextmanager
def _without_advice() -> Iterator[None]:
    """What transformers advises about the arguments of a traced run is no use to anyone."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _trace(attempt: Attempt) -> Trace:
    workload = attempt.workload
    options = workload.options
    try:
        # The cycle collector would free tensors at moments that vary from run to run.
        with collector_paused(), _without_advice():
            recorder, segments = (trace_generation if options.mode == "generate" else _trace_step)(attempt)
    except RuncastError:
        raise
    except Exception as error:  # the model's code can fail in any way
        how = " without weights" if attempt.weight_free else ""
        raise RuncastError(f"{workload.name} failed while being traced{how}: {describe(error)}") from error
    notes = [*workload.notes, *attempt.notes]
    if options.mode == "generate":
        generated = sum(segment.steps for segment in segments)
        options = replace(options, new_tokens=min(generated, options.new_tokens or generated))
        if attempt.weight_free and _may_stop_early(workload):
            notes.append("Without weights no sequence ends early, so generation runs to its limit.")
    if attempt.guessed_in:
        places = [path or "the model" for path in attempt.guessed_in]
        listed = ", ".join(places[:2]) + (f" and {len(places) - 2} more" if len(places) > 2 else "")
        notes.append(
            f"What runs in {listed} depends on values that need the weights. "
            "They were guessed: routing is balanced, numbers are finite and positive, and masks select everything."
        )
    parameters = described(dict(attempt.module.named_parameters()) | attempt.loss_parameters)
    stored = [each._replace(quantized=workload.formats.get(each.name, "")) for each in parameters]
    return replace(assemble(workload.name, options, recorder, segments, stored, notes), checkpoint=workload.checkpoint)


def _trace_step(attempt: Attempt) -> tuple[Recorder, list[Segment]]:
    workload, module = attempt.workload, attempt.module
    with attempt.running((workload.args, dict(workload.kwargs))) as (recorder, (args, kwargs)):
        with attempt.precision():
            output = module(*args, **kwargs)
            mark_cache(recorder, caches_in(output))
            if workload.options.mode != "train":
                return recorder, [recorder.segment()]
            with attempt.lending_to_loss(recorder):
                loss = workload.loss(output)
            del output
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise RuncastError("loss must return a tensor of one element.")
        if not loss.requires_grad:
            raise RuncastError(
                f"{workload.name} has nothing to train: no parameter that needs a gradient reaches the loss."
            )
        loss.backward()
        parameters = dict(module.named_parameters()) | attempt.loss_parameters
        mark_gradients(recorder, parameters.items())
        assume_step(recorder, workload.options.optimizer, parameters)
        return recorder, [recorder.segment()]
