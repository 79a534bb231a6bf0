"""A pipeline's stages: when each works on which micro-batch, and what each holds."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from runcast.runtimes.layout import Layout
from runcast.runtimes.peak import PARTS
from runcast.step.step import Step
from runcast.views.charts import plots
from runcast.views.report import Chart

_MOST_BARS = 3000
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


def stage_memory_chart(step: Step) -> Chart:
    held = _peak_bytes_by_rank(step)
    bars = [
        {"type": "bar", "name": name.replace("_", " "), "y": (sizes / 2**30).tolist(), "marker": {"color": color}}
        for (name, color), sizes in zip(_PART_COLORS.items(), held.T, strict=True)
        if sizes.any()
    ]
    device = step.model.device
    capacity = device.memory_bytes / 2**30
    layout = {
        "barmode": "stack",
        "xaxis": {"title": {"text": "Stage"}, "dtick": max(1, len(held) // 16)},
        "yaxis": {"title": {"text": "GiB"}},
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
    layout, seconds = step.lowered.target.layout, _task_seconds(step)
    rounds_that_fit = max(1, _MOST_BARS // (2 * layout.virtual_stages * layout.pp**2))
    num_micro_batches = min(layout.accumulate, layout.pp * rounds_that_fit)
    tasks = list(one_forward_one_backward(layout, num_micro_batches, seconds))
    bars = [_bars("forward", plots.BLUE, tasks, seconds), _bars("backward", plots.ORANGE, tasks, seconds)]
    axes = {
        "barmode": "overlay",
        "xaxis": {"title": {"text": "Seconds"}},
        "yaxis": {"title": {"text": "Stage"}, "autorange": "reversed", "dtick": max(1, layout.pp // 16)},
    }
    caption = "Gaps are the bubble. The optimizer's step follows."
    if num_micro_batches < layout.accumulate:
        caption += f" Drawn for {num_micro_batches} of the {layout.accumulate} micro-batches."
    return Chart(
        title=f"The pipeline on {step.model.device.name}",
        caption=caption,
        plot=plots.plot(bars, axes, height=140 + min(22 * layout.pp, 500)),
    )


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


def _bars(phase: str, color: str, tasks: list[StartedTask], seconds: TaskSeconds) -> dict[str, Any]:
    own = [each for each in tasks if each.task.phase == phase]
    return {
        "type": "bar",
        "orientation": "h",
        "name": phase,
        "x": [seconds[each.rank][phase] for each in own],
        "y": [each.rank for each in own],
        "base": [each.start_seconds for each in own],
        "customdata": [each.task.micro_batch + 1 for each in own],
        "marker": {"color": color, "line": {"color": "white", "width": 0.4}},
        "hovertemplate": f"{phase}, micro-batch %{{customdata}}<extra></extra>",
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
