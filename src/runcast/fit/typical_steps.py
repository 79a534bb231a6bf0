"""A simulated run of a serving engine, reduced to a few typical steps that a fit can reprice.

Which requests share which step hardly depends on how long steps take. So each run is simulated once, and each of its
typical steps gets its share of each figure that benchmarks measure.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import log2
from typing import NamedTuple

import numpy as np

from runcast.jobs.serving.drawn_requests import column
from runcast.jobs.serving.fleet import Served
from runcast.jobs.serving.replica import Replica
from runcast.jobs.serving.scheduler import Steps
from runcast.jobs.serving.simulation import Simulation
from runcast.step.costs.cost_model import Array
from runcast.step.engine_costs import HostDesign, terms_of
from runcast.step.pricing import price
from runcast.step.step import Step
from runcast.step.timeline import Flags


class RunFigures(NamedTuple):
    """What benchmarks measure of a run. NaN where one was not measured."""

    tpot_seconds: float
    ttft_seconds: float
    output_tokens_per_second: float


@dataclass(frozen=True, eq=False)
class TypicalSteps:
    traits: tuple[str, ...]  # of its engine
    host: HostDesign
    stages: int
    launches: Array  # of a step that no graph replays, by `LAUNCH_COSTS`
    prompt_tokens: float  # the mean
    front_end_seconds: float  # as it was simulated
    predicted: RunFigures
    seconds: Array  # of each step, as it was simulated
    kernel_terms: Array  # [step, term], as in `terms_of`
    requests: Array  # in each step
    is_replayed: Flags
    shares: Array  # [figure, step]. The rest of each figure passes in the front end


def typical_steps(replica: Replica, served: Served, simulation: Simulation) -> TypicalSteps:
    job, log = replica.job, served.schedulers[0].log
    groups = _alike_steps(log)
    typical = [_most_typical([log[number] for number in members]) for members in groups]
    priced = price(job, [replica.table.shape_of(each.decoding, each.context, each.chunks) for each in typical])
    assert priced.engine_host is not None
    steps = [schedule.engine_step for schedule in priced.lowered.schedules if schedule.engine_step]
    by_step, facts = _shares_of_figures(replica, served, simulation), job.engine.facts
    prompt_tokens = round(float(column(served.requests, "prompt").mean()))
    return TypicalSteps(
        traits=job.engine.traits,
        host=HostDesign.of(facts),
        stages=job.layout.pp,
        launches=priced.engine_host.launches,
        prompt_tokens=prompt_tokens,
        front_end_seconds=replica.front_end_seconds(prompt_tokens),
        predicted=RunFigures(
            simulation.tpot_seconds or 0, simulation.ttft_seconds or 0, simulation.output_tokens_per_second or 0
        ),
        seconds=priced.path.seconds + priced.between,
        kernel_terms=_terms_by_step(priced),
        requests=np.array([each.requests for each in steps]),
        is_replayed=np.array([facts.replays(each.tokens, each.context, each.has_prompts) for each in steps]),
        shares=np.array([by_step[:, members].sum(axis=1) for members in groups]).T,
    )


def _terms_by_step(priced: Step) -> Array:
    line = priced.timeline
    by_launch = terms_of(line.kernels, priced.costs)[line.kernel] * line.launch_runs[:, None]
    return np.asarray(np.add.reduceat(by_launch, line.starts[:-1]))


def _alike_steps(log: Sequence[Steps]) -> list[list[int]]:
    """Positions in the log, grouped by the nearest powers of two of their decodes and of their prefilled tokens."""
    groups: dict[tuple[int, int], list[int]] = {}
    for number, each in enumerate(log):
        prefill_tokens = sum(tokens for tokens, _ in each.chunks)
        groups.setdefault((round(log2(1 + each.decoding)), round(log2(1 + prefill_tokens))), []).append(number)
    return list(groups.values())


def _most_typical(alike: Sequence[Steps]) -> Steps:
    """The entry whose step is nearest to the mean over their time."""
    lasted = np.array([each.end - each.start for each in alike])
    step_seconds = lasted / [each.steps for each in alike]
    return alike[int(np.abs(step_seconds - np.average(step_seconds, weights=lasted)).argmin())]


def _shares_of_figures(replica: Replica, served: Served, simulation: Simulation) -> Array:
    """[figure, entry of the log]: the share of each figure's time that passes in those steps."""
    requests, log = served.requests, served.schedulers[0].log
    start, end = np.array([each.start for each in log]), np.array([each.end for each in log])
    arrival, first_token, finish = (column(requests, name) for name in ("arrival", "first_token", "finish"))
    scheduled = arrival + np.array([replica.front_end_seconds(int(each)) for each in column(requests, "prompt")])
    per_token = np.array([1 / (output - 1) if output > 1 else 0.0 for output in column(requests, "output")])
    decoding = _overlap(first_token, finish, per_token, start, end)
    waiting = _overlap(scheduled, first_token, np.ones(len(requests)), start, end)
    return np.array(
        [
            decoding / ((finish - first_token) @ per_token),
            waiting / (first_token - arrival).sum(),
            (end - start) / (simulation.duration_seconds or 1),
        ]
    )


def _overlap(begins: Array, ends: Array, weights: Array, start: Array, end: Array) -> Array:
    """For each step from `start` to `end`, the weighted time that it shares with the requests' stretches."""
    times = np.concatenate((begins, ends))
    order = times.argsort()
    level = np.concatenate((weights, -weights))[order].cumsum()
    total = np.concatenate(([0], (level[:-1] * np.diff(times[order])).cumsum()))
    return np.asarray(np.interp(end, times[order], total) - np.interp(start, times[order], total))
