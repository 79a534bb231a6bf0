"""A pipeline's stages: when each works on which micro-batch, and what each holds."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from markupsafe import Markup

from runcast.runtimes.layout import Layout
from runcast.runtimes.peak import PARTS
from runcast.step.step import Step
from runcast.views.pages import html

_MOST_BARS = 3000
_PART_COLORS = dict(zip(PARTS, (html.COLORS[index] for index in (0, 2, 3, 1, 4)), strict=True))

Task = tuple[str, int, int]  # forward or backward, the micro-batch, and which of the stage's runs of layers


def stage_memory_chart(result: Step) -> Markup:
    held = np.zeros((result.lowered.target.layout.pp, len(PARTS)))
    for stage in result.lowered.lifetimes:
        live = stage.live_bytes()
        for rank, lighter in zip(stage.ranks, stage.lighter_bytes, strict=True):
            own = live.copy()
            own[PARTS.index("activations"), np.array(stage.phases) != "optimizer"] -= lighter
            held[rank] = max(held[rank], own[:, own.sum(axis=0).argmax()], key=np.sum)
    bars = [
        {"type": "bar", "name": name.replace("_", " "), "y": (sizes / 2**30).tolist(), "marker": {"color": color}}
        for (name, color), sizes in zip(_PART_COLORS.items(), held.T, strict=True)
        if sizes.any()
    ]
    capacity = result.model.device.memory_bytes / 2**30
    line = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": capacity, "y1": capacity}
    layout = {
        "barmode": "stack",
        "xaxis": {"title": {"text": "Stage"}, "dtick": max(1, len(held) // 16)},
        "yaxis": {"title": {"text": "GiB"}},
        "shapes": [line | {"line": {"color": "#1d2433", "width": 1, "dash": "dot"}}],
        "annotations": [{"text": "capacity", "xref": "paper", "x": 1, "y": capacity, "yshift": 9, "showarrow": False}],
        "legend": {"traceorder": "normal"},
    }
    return html.chart(bars, layout)


def pipeline_chart(result: Step) -> tuple[Markup, str]:
    """With what to say about it."""
    layout, schedules = result.lowered.target.layout, result.lowered.schedules
    seconds: dict[int, dict[str, float]] = {}
    for number, schedule in enumerate(schedules):
        if not schedule.updates:
            parts = result.by_phase(np.eye(len(schedules))[number])
            forward = parts["forward"] / (parts["forward"] + parts["backward"])
            each = sum(parts.values()) / layout.virtual_stages
            seconds |= dict.fromkeys(schedule.ranks, {"forward": each * forward, "backward": each * (1 - forward)})  # noqa: RUF024
    batches = min(layout.accumulate, layout.pp * max(1, _MOST_BARS // (2 * layout.virtual_stages * layout.pp**2)))
    bars: dict[str, dict[str, Any]] = {
        kind: {"type": "bar", "orientation": "h", "name": kind, "x": [], "y": [], "base": [], "customdata": []}
        | {"marker": {"color": color, "line": {"color": "white", "width": 0.4}}}
        | {"hovertemplate": f"{kind}, micro-batch %{{customdata}}<extra></extra>"}
        for kind, color in zip(("forward", "backward"), html.COLORS, strict=False)
    }
    for rank, (kind, batch, _), start in one_forward_one_backward(layout, batches, seconds):
        for name, value in (("x", seconds[rank][kind]), ("y", rank), ("base", start), ("customdata", batch + 1)):
            bars[kind][name].append(value)
    axes = {
        "barmode": "overlay",
        "xaxis": {"title": {"text": "Seconds"}},
        "yaxis": {"title": {"text": "Stage"}, "autorange": "reversed", "dtick": max(1, layout.pp // 16)},
    }
    about = "Gaps are the bubble. The optimizer's step follows."
    about += f" Drawn for {batches} of the {layout.accumulate} micro-batches." * (batches < layout.accumulate)
    return html.chart(list(bars.values()), axes, height=140 + min(22 * layout.pp, 500)), about


def one_forward_one_backward(
    layout: Layout, batches: int, seconds: dict[int, dict[str, float]]
) -> Iterator[tuple[int, Task, float]]:
    """Each stage's tasks with the times at which they start."""
    pp, chunks = layout.pp, layout.virtual_stages
    order = sorted(np.ndindex(batches, chunks), key=lambda each: (each[0] // pp, each[1], each[0]))
    queues: list[list[Task]] = []
    for rank in range(pp):
        ahead = min(len(order), pp - rank - 1 if chunks == 1 else 2 * (pp - rank - 1) + (chunks - 1) * pp)
        turns = [(at - ahead, 0, ("forward", batch, chunk)) for at, (batch, chunk) in enumerate(order)]
        turns += [(at, 1, ("backward", batch, chunks - 1 - chunk)) for at, (batch, chunk) in enumerate(order)]
        queues.append([task for *_, task in sorted(turns, reverse=True)])
    ends: dict[tuple[str, int, int], float] = {}  # by kind, micro-batch and depth in the model
    free, moved = [0.0] * pp, True
    while moved:
        moved = False
        for rank, queue in enumerate(queues):
            while queue:
                kind, batch, chunk = queue[-1]
                depth = chunk * pp + rank
                before = depth + (1 if kind == "backward" else -1)
                if 0 <= before < pp * chunks and (kind, batch, before) not in ends:
                    break
                start = max(free[rank], ends.get((kind, batch, before), 0))
                free[rank] = ends[kind, batch, depth] = start + seconds[rank][kind]
                moved = True
                yield rank, queue.pop(), start
