"""`price`: the one place where a job becomes seconds and bytes."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from runcast.runtimes.lower import Lowered, lower
from runcast.runtimes.target import Target
from runcast.step.costs.choosing import cost_model_for
from runcast.step.costs.cost_model import LINK, Array, CostModel
from runcast.step.costs.datasheet.parameters import training_traits
from runcast.step.job import Job
from runcast.step.step import Step
from runcast.step.timeline import Timeline


def price(job: Job, *, op_factors: Sequence[Array] | None = None) -> Step:
    """Raises RuncastError if the job cannot run on its device.

    `op_factors` multiply the time of each op of each segment, as a measurement of the same trace asks.
    """
    job.check()
    trace, model = job.trace, cost_model_of(job)
    lowered = lower(trace, target_of(job, model))
    timeline, costs = _timeline(lowered), model.price(lowered.kernels)
    factors = None
    if op_factors:
        factors = np.concatenate([op_factors[each.segment][each.op] for each in lowered.schedules])
        factors[costs.bound[timeline.kernel] == LINK] = 1
    between = np.zeros(len(lowered.schedules))
    if not job.runtime.compiled:
        by_segment = [model.between_seconds(segment) for segment in trace.segments]
        between = np.array([by_segment[schedule.segment] for schedule in lowered.schedules])
    path = timeline.follow(costs.seconds, costs.host_seconds, model.host_costs(), factors)
    return Step(job, model, lowered, costs, timeline, path, between)


def cost_model_of(job: Job) -> CostModel:
    """Training at scale, or under a framework, has fitted factors of its own."""
    ran, options = job.as_run, job.trace.options
    at_scale = ran.layout.devices > 1 or ran.recipe.framework != "pytorch"
    traits: tuple[str, ...] = ()
    if options.mode == "train" and (at_scale or options.lengths):
        traits = ran.runtime.traits + training_traits(job.device)
    return cost_model_for(job.device, job.wiring, job.terms.clock_mhz, job.parameters, traits)


def target_of(job: Job, model: CostModel | None = None) -> Target:
    return (model or cost_model_of(job)).targeting(Target(job.runtime, job.layout))


@lru_cache(maxsize=8)
def _timeline(lowered: Lowered) -> Timeline:
    return Timeline([lowered])
