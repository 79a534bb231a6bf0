"""`price`: from a job to the seconds and bytes of its step."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import numpy as np

from runcast.base.errors import RuncastError
from runcast.runtimes.lower import Lowered, lower
from runcast.runtimes.served_generation import as_engine_steps, lower_generation
from runcast.runtimes.served_model import NotServable
from runcast.runtimes.served_replica import Serving
from runcast.runtimes.served_steps import eager_launches, lower_steps
from runcast.runtimes.step_shape import StepShape
from runcast.runtimes.target import Target
from runcast.step.costs.choosing import cost_model_for
from runcast.step.costs.cost_model import LINK, Array, CostModel, Costs
from runcast.step.costs.datasheet.datasheet_model import DatasheetModel
from runcast.step.costs.datasheet.parameters import training_traits
from runcast.step.engine_costs import EngineHost, count_launches, term_values, terms_of
from runcast.step.job import Job
from runcast.step.matrix_share import matrix_share_of
from runcast.step.serving import serving_of
from runcast.step.step import Step
from runcast.step.timeline import Timeline


def price(job: Job, shapes: Sequence[StepShape] | None = None, *, op_factors: Sequence[Array] | None = None) -> Step:
    """The job's own workload or, for a serving engine, steps of these shapes one after another.

    `op_factors` multiply the time of each op of each segment, as a measurement of the same trace asks.
    Raises RuncastError if the job cannot run on its device.
    """
    if job.runtime.local:
        return _price_local(job, shapes)
    job.check()
    model = cost_model_of(job)
    lowered, serving = _lowered(job, model, shapes)
    timeline, costs = _timeline(lowered), _kernel_costs(job, model, lowered)
    if job.trace.options.mode == "train" and isinstance(model, DatasheetModel):
        usual, model = model, model.at_matrix_share(matrix_share_of(lowered, costs.seconds))
        if model.gpu.sustained_cost() != usual.gpu.sustained_cost():
            costs = _kernel_costs(job, model, lowered)
    is_served = any(schedule.engine_step for schedule in lowered.schedules)
    factors = None
    if is_served:
        factors = _engine_factors(job, timeline, costs)
    elif op_factors:
        factors = np.concatenate([op_factors[each.segment][each.op] for each in lowered.schedules])
        factors[costs.bound[timeline.kernel] == LINK] = 1
    path = timeline.follow(costs.seconds, costs.host_seconds, model.host_costs(), factors)
    step = Step(job, model, lowered, costs, timeline, path, np.zeros(len(lowered.schedules)), serving)
    if is_served:
        return _with_engine_host(step)
    if job.runtime.compiled:
        return step
    by_segment = [model.between_seconds(segment) for segment in job.trace.segments]
    return replace(step, between=np.array([by_segment[schedule.segment] for schedule in lowered.schedules]))


def _price_local(job: Job, shapes: Sequence[StepShape] | None) -> Step:
    from runcast.runtimes.local.lowering import lower_local
    from runcast.step.local import start_local

    start = start_local(job)
    model = start.cost_model(start.device)
    lowered = lower_local(start.model, start.setup, shapes or start.shapes(), Target(job.runtime))
    timeline = Timeline([lowered])
    costs = (
        _on_both(lowered, model, start.cost_model(start.host)) if lowered.host_kernels else model.price(lowered.kernels)
    )
    path = timeline.follow(costs.seconds, costs.host_seconds, model.host_costs(), timeline.launch_runs)
    return Step(job, model, lowered, costs, timeline, path, np.zeros(len(lowered.schedules)))


def cost_model_of(job: Job) -> CostModel:
    """Training at scale, or under a framework, has fitted factors of its own."""
    ran, options = job.as_run, job.trace.options
    at_scale = ran.layout.devices > 1 or ran.recipe.framework != "pytorch"
    traits: tuple[str, ...] = ()
    if options.mode == "train" and (at_scale or options.lengths):
        traits = ran.runtime.traits + training_traits(job.device)
    if job.runtime.server:
        traits = (f"engine={job.runtime.name}",)
    return cost_model_for(job.device, job.wiring, job.terms.clock_mhz, job.parameters, traits)


def target_of(job: Job, model: CostModel | None = None) -> Target:
    return (model or cost_model_of(job)).targeting(Target(job.runtime, job.layout))


def _lowered(job: Job, model: CostModel, shapes: Sequence[StepShape] | None) -> tuple[Lowered, Serving | None]:
    """Also how the engine takes the model, if its steps were lowered by their shapes."""
    if shapes is not None:
        serving = serving_of(job)
        return lower_steps(serving, tuple(shapes)), serving
    trace, target = job.trace, target_of(job, model)
    if not job.runtime.server or trace.options.mode != "generate" or target.cpu or job.host:
        return lower(trace, target), None
    if trace.options.lengths and not trace.loop and job.layout.cp == 1:
        with suppress(NotServable):
            serving = serving_of(job)
            return lower_generation(trace, target, serving, job.engine.facts), serving
    return as_engine_steps(trace, lower(trace, target)), None


@lru_cache(maxsize=8)
def _timeline(lowered: Lowered) -> Timeline:
    return Timeline([lowered])


def _kernel_costs(job: Job, model: CostModel, lowered: Lowered) -> Costs:
    """Each kernel is priced on the device that runs it."""
    if not lowered.host_kernels:
        return model.price(lowered.kernels)
    if job.host is None:
        raise RuncastError(f"{job.runtime.name} runs a part of the model on the host, and the job names none.")
    return _on_both(lowered, model, cost_model_for(job.host, parameters=job.parameters))


def _on_both(lowered: Lowered, model: CostModel, hosts_model: CostModel) -> Costs:
    kernels, on_host = lowered.kernels, lowered.host_kernels
    own = model.price([kernel for number, kernel in enumerate(kernels) if number not in on_host])
    return own.with_others(on_host, hosts_model.price([kernels[number] for number in on_host]))


def _engine_factors(job: Job, timeline: Timeline, costs: Costs) -> Array:
    """For each launch: how often it runs, times what the engine changes of its time."""
    by_kernel = terms_of(timeline.kernels, costs) @ term_values(job.engine.fitted) / costs.seconds
    return np.asarray(timeline.launch_runs * by_kernel[timeline.kernel])


def _with_engine_host(step: Step) -> Step:
    host = EngineHost.of(step.job.engine, _launches(step), step.job.layout.pp)
    between = []
    for schedule, device_seconds in zip(step.lowered.schedules, step.path.seconds.tolist(), strict=True):
        seconds, shape = device_seconds, schedule.engine_step
        if shape and schedule.ranks[0] == 0:  # in a pipeline, only the first stage waits for the scheduler
            seconds = host.whole_step(device_seconds, shape.tokens, shape.requests, shape.context, shape.has_prompts)
        between.append(seconds - device_seconds)
    return replace(step, between=np.array(between), engine_host=host)


def _launches(step: Step) -> Array:
    """Those of one step that no graph replays."""
    if step.serving:
        return count_launches(eager_launches(step.serving))
    kernels = step.lowered.kernels
    return count_launches((kernels[number], 1) for number in step.lowered.schedules[-1].kernel.tolist())
