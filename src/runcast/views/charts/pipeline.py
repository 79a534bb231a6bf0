"""A pipeline's stages: when each works on which micro-batch, and what each holds."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from runcast.base.units import format_seconds
from runcast.runtimes.layout import Layout
from runcast.runtimes.peak import PARTS
from runcast.step.step import Step
from runcast.views.charts import plots
from runcast.views.report import Chart

_MOST_BARS = 1024
_ROUNDING = 1e-9  # of the step's time
_SPAN_COLORS = {"forward": plots.BLUE, "backward": plots.ORANGE, "bubble": plots.PALE, "update": plots.PURPLE}
_PART_COLORS = dict(zip(PARTS, (plots.BLUE, plots.GREEN, plots.PURPLE, plots.ORANGE, plots.RED), strict=True))

TaskSeconds = dict[int, dict[str, float]]  # by rank, and by forward or backward


class Task(NamedTuple):
    phase: str  # forward or backward
    micro_batch: int
    chunk: int  # which of the rank's virtual stages


class StartedTask(NamedTuple):
    rank: int
    task: Task
    start_seconds: float


class _Span(NamedTuple):
    """A bar of the schedule."""

    kind: str  # one of _SPAN_COLORS
    rank: int
    start_seconds: float
    seconds: float
    about: str = ""


def stage_memory_chart(step: Step) -> Chart:
    held = _peak_bytes_by_rank(step)
    bars = [
        {
            "type": "bar",
            "name": name.replace("_", " "),
            "x": list(range(len(held))),
            "y": (sizes / 2**30).tolist(),
            "marker": {"color": color},
        }
        for (name, color), sizes in zip(_PART_COLORS.items(), held.T, strict=True)
        if sizes.any()
    ]
    device = step.model.device
    capacity = device.memory_bytes / 2**30
    layout = {
        "barmode": "stack",
        "xaxis": {"title": {"text": "Stage"}, "dtick": max(1, len(held) // 16)},
        "yaxis": {"title": {"text": "GiB"}, "range": [0, 1.12 * max(capacity, held.sum(axis=1).max() / 2**30)]},
        "shapes": [plots.horizontal_rule(capacity)],
        "annotations": [{"text": "capacity", "xref": "paper", "x": 1, "y": capacity, "yshift": 9, "showarrow": False}],
        "legend": {"traceorder": "normal"},
    }
    return Chart(title=f"Memory of each stage on {device.name}", plot=plots.plot(bars, layout))


def _peak_bytes_by_rank(step: Step) -> np.ndarray:
    """A row for each stage, with each part of the memory at its peak."""
    held = np.zeros((step.lowered.target.layout.pp, len(PARTS)))
    for stage in step.lowered.lifetimes:
        live = stage.live_bytes()
        for rank, lighter in zip(stage.ranks, stage.lighter_bytes, strict=True):
            own = live.copy()
            own[PARTS.index("activations"), np.array(stage.phases) != "optimizer"] -= lighter
            held[rank] = max(held[rank], own[:, own.sum(axis=0).argmax()], key=np.sum)
    return held


def pipeline_chart(step: Step) -> Chart:
    """It ends when the step does, and its slowest stage idles for as long as the tables say."""
    layout, seconds = step.lowered.target.layout, _task_seconds(step)
    bubble_seconds = step.by_phase()["bubble"]
    slowest = max(seconds, key=lambda rank: sum(seconds[rank].values()))
    tasks_of_a_phase = layout.accumulate * layout.virtual_stages
    passes_seconds = tasks_of_a_phase * sum(seconds[slowest].values()) + bubble_seconds
    caption = (
        f"Stage {slowest} is the slowest. It idles for {format_seconds(bubble_seconds)}, which is the bubble. "
        "Each bar includes its communication."
    )
    spans = _scheduled_spans(layout, seconds, slowest, passes_seconds)
    if spans is None:
        spans = _summed_spans(seconds, tasks_of_a_phase)
        caption += f" The {layout.accumulate:,} micro-batches are drawn as one."
    spans += _gaps([each for each in spans if each.rank == slowest], passes_seconds)
    spans += [_Span("update", rank, passes_seconds, step.seconds() - passes_seconds) for rank in seconds]
    axes = {
        "barmode": "overlay",
        "xaxis": {"title": {"text": "Seconds"}},
        "yaxis": {"title": {"text": "Stage"}, "autorange": "reversed", "dtick": max(1, layout.pp // 16)},
    }
    bars = [_bars(kind, [each for each in spans if each.kind == kind]) for kind in _SPAN_COLORS]
    return Chart(
        title=f"The pipeline on {step.model.device.name}",
        caption=caption,
        plot=plots.plot(bars, axes, height=160 + min(22 * layout.pp, 500)),
    )


def _scheduled_spans(layout: Layout, seconds: TaskSeconds, slowest: int, end_seconds: float) -> list[_Span] | None:
    """Each task at its time. None if there are too many to see, or if their plain order would end too late.

    The step is priced with the slowest stage waiting for one micro-batch to go through all the others and back. Where
    the plain order hides a part of that wait, it is put back before that stage's first backward pass.
    """
    if 2 * layout.accumulate * layout.virtual_stages * layout.pp > _MOST_BARS:
        return None
    spans = [
        _Span(task.phase, rank, start, seconds[rank][task.phase], f"micro-batch {task.micro_batch + 1}")
        for rank, task, start in one_forward_one_backward(layout, layout.accumulate, seconds)
    ]
    if len(spans) < 2 * layout.accumulate * layout.virtual_stages * layout.pp:
        return None
    hidden_seconds = end_seconds - max(each.start_seconds + each.seconds for each in spans)
    if hidden_seconds < -_ROUNDING * end_seconds:
        return None
    turn = min(each.start_seconds for each in spans if (each.kind, each.rank) == ("backward", slowest))
    return [
        each._replace(start_seconds=each.start_seconds + hidden_seconds) if each.start_seconds >= turn else each
        for each in spans
    ]


def _summed_spans(seconds: TaskSeconds, tasks_of_a_phase: int) -> list[_Span]:
    spans = []
    for rank, own in seconds.items():
        forward, backward = tasks_of_a_phase * own["forward"], tasks_of_a_phase * own["backward"]
        spans += [_Span("forward", rank, 0.0, forward), _Span("backward", rank, forward, backward)]
    return spans


def _gaps(spans: list[_Span], end_seconds: float) -> list[_Span]:
    """When one stage, whose spans these are, does nothing."""
    spans = sorted(spans, key=lambda each: each.start_seconds)
    free_at = [0.0, *(each.start_seconds + each.seconds for each in spans)]
    busy_at = [*(each.start_seconds for each in spans), end_seconds]
    return [
        _Span("bubble", spans[0].rank, start, end - start)
        for start, end in zip(free_at, busy_at, strict=True)
        if end - start > _ROUNDING * end_seconds
    ]


def _task_seconds(step: Step) -> TaskSeconds:
    """Communication is shared out between forward and backward in proportion."""
    schedules = step.lowered.schedules
    seconds: TaskSeconds = {}
    for number, schedule in enumerate(schedules):
        if schedule.updates:
            continue
        parts = step.by_phase(np.eye(len(schedules))[number])
        forward_share = parts["forward"] / (parts["forward"] + parts["backward"])
        both = sum(parts.values()) / step.lowered.target.layout.virtual_stages
        for rank in schedule.ranks:
            seconds[rank] = {"forward": both * forward_share, "backward": both * (1 - forward_share)}
    return seconds


def _bars(kind: str, spans: list[_Span]) -> dict[str, Any]:
    return {
        "type": "bar",
        "orientation": "h",
        "name": kind,
        "x": [each.seconds for each in spans],
        "y": [each.rank for each in spans],
        "base": [each.start_seconds for each in spans],
        "text": [each.about for each in spans],
        "textposition": "none",
        "marker": {"color": _SPAN_COLORS[kind], "line": {"color": "white", "width": 0.4}},
        "hovertemplate": f"{kind} %{{text}}<extra></extra>",
    }


def one_forward_one_backward(layout: Layout, num_micro_batches: int, seconds: TaskSeconds) -> Iterator[StartedTask]:
    """The 1F1B schedule. A task starts once its rank is free and the stage that feeds it has finished."""
    depths = range(layout.pp * layout.virtual_stages)
    queues = [_task_order(layout, num_micro_batches, rank) for rank in range(layout.pp)]
    ends: dict[tuple[str, int, int], float] = {}  # by phase, micro-batch and depth in the model
    free_at = [0.0] * layout.pp
    has_moved = True
    while has_moved:
        has_moved = False
        for rank, queue in enumerate(queues):
            while queue:
                task = queue[0]
                depth = task.chunk * layout.pp + rank
                feeding_depth = depth + 1 if task.phase == "backward" else depth - 1
                fed_at = ends.get((task.phase, task.micro_batch, feeding_depth)) if feeding_depth in depths else 0.0
                if fed_at is None:
                    break
                start = max(free_at[rank], fed_at)
                free_at[rank] = ends[task.phase, task.micro_batch, depth] = start + seconds[rank][task.phase]
                has_moved = True
                yield StartedTask(rank, queue.popleft(), start)


def _task_order(layout: Layout, num_micro_batches: int, rank: int) -> deque[Task]:
    """A rank warms up with forward passes, then alternates, and ends with the backward passes that are left."""
    pp, chunks = layout.pp, layout.virtual_stages
    forwards = [Task("forward", batch, chunk) for batch in range(num_micro_batches) for chunk in range(chunks)]
    forwards.sort(key=lambda task: (task.micro_batch // pp, task.chunk, task.micro_batch))
    later_ranks = pp - rank - 1
    warmup = later_ranks if chunks == 1 else 2 * later_ranks + (chunks - 1) * pp
    order = deque(forwards[:warmup])
    for number, task in enumerate(forwards):
        if warmup + number < len(forwards):
            order.append(forwards[warmup + number])
        order.append(Task("backward", task.micro_batch, chunks - 1 - task.chunk))
    return order
