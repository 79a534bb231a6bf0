"""The charts of predictions: what bounds each, and then a profile's three views for each device."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from runcast.base.units import format_bytes, format_count, format_seconds
from runcast.jobs.prediction.predictor import PricedJob
from runcast.jobs.prediction.result import Prediction
from runcast.runtimes.kernels import Convolution, Kernel, Matmul, MemoryBoundKernel, Transfer
from runcast.step.costs.calibrated.features import features_of
from runcast.step.step import Step
from runcast.trace.summary import Summary
from runcast.views.charts.flame import PARAMETERS, Metric, flame_plot, summed
from runcast.views.charts.memory import memory_plot
from runcast.views.charts.pipeline import pipeline_chart, stage_memory_chart
from runcast.views.charts.plots import INK, LINE_BREAK, plot, wrapped_label
from runcast.views.charts.roofline import Point, roofline_plot
from runcast.views.module_tree import TreeNode
from runcast.views.prediction_text import memory_text
from runcast.views.report import Chart, Plot
from runcast.views.roofline import roof_of

_MOST_DEVICES_IN_DETAIL = 4
_ROLES = ("weight", "gradient", "optimizer", "activation", "kv_cache")  # in the order of peak.PARTS


def prediction_charts(priced: Sequence[PricedJob]) -> Iterator[Chart]:
    """Each device is drawn from its own step, which all of these have."""
    caption = "The whiskers are the 80% interval."
    if len(priced) > _MOST_DEVICES_IN_DETAIL:
        caption += f" Only the first {_MOST_DEVICES_IN_DETAIL} devices have charts of their own."
    yield Chart(title="What bounds the time", caption=caption, plot=_bounds_plot([each.prediction for each in priced]))
    for each in priced[:_MOST_DEVICES_IN_DETAIL]:
        assert each.step is not None
        yield from _device_charts(each.step, each.prediction)


def _bounds_plot(predictions: Sequence[Prediction]) -> Plot:
    names = [wrapped_label(each.device, 14) for each in predictions]
    bars = [
        {"type": "bar", "orientation": "h", "name": limit, "y": names, "x": times}
        for limit in predictions[0].bound_seconds
        if any(times := [each.bound_seconds[limit] for each in predictions])
    ]
    seconds, low, high = np.array([(each.seconds, each.low_seconds, each.high_seconds) for each in predictions]).T
    whiskers = {"array": (high - seconds).tolist(), "arrayminus": (seconds - low).tolist(), "thickness": 1.2}
    totals = {"x": seconds.tolist(), "y": names, "mode": "markers", "marker": {"color": INK}, "error_x": whiskers}
    layout = {
        "barmode": "stack",
        "xaxis": {"title": {"text": "Seconds"}},
        "yaxis": {"autorange": "reversed", "type": "category", "name": "Device"},
        "legend": {"traceorder": "normal"},
    }
    row_height = 14 + 18 * max(name.count(LINE_BREAK) + 1 for name in names)
    return plot([*bars, {**totals, "name": "total", "showlegend": False}], layout, height=110 + row_height * len(names))


def _device_charts(step: Step, prediction: Prediction) -> Iterator[Chart]:
    name, trace = prediction.device, step.trace
    yield Chart(
        title=f"Modules on {name}",
        caption="Each module includes those below it, and shares are of the whole step. Click a module to zoom.",
        plot=flame_plot(Summary(trace), _module_metrics(step)),
    )
    if roof := roof_of(step.model.device, trace.options):
        yield Chart(
            title=f"Roofline on {name}",
            caption="Predicted rates of the kernels. Area shows time.",
            plot=roofline_plot(_points(step), roof),
            half_width=True,
        )
    yield Chart(
        title=f"Memory on {name}",
        caption=f"At the peak: {memory_text(prediction)}.",
        plot=_memory_plot(step),
        half_width=True,
    )
    if prediction.pp > 1:
        yield stage_memory_chart(step)
        if prediction.phase_seconds:
            yield pipeline_chart(step)


def _module_metrics(step: Step) -> list[Metric]:
    """They are of the kernels that one device launches, so they follow its layout and its quantisation."""
    paths, kernels, line = step.trace.modules, step.lowered.kernels, step.timeline
    module_of_launch = np.concatenate([schedule.module for schedule in step.lowered.schedules])
    work = [None if isinstance(kernel, Transfer) else features_of(kernel) for kernel in kernels]

    def counted(of_each_kernel: list[float]) -> Callable[[TreeNode], float]:
        totals = np.bincount(module_of_launch, np.array(of_each_kernel)[line.kernel] * step.launch_counts(), len(paths))
        return summed(dict(zip(paths, totals.tolist(), strict=True)))

    seconds = step.by_module().tolist()
    waiting_seconds = max(step.seconds() - sum(seconds), 0.0)
    return [
        Metric("Time", summed(dict(zip(paths, seconds, strict=True))), format_seconds, waiting_seconds),
        Metric("FLOPs", counted([each.flops if each else 0 for each in work]), format_count),
        Metric("Bytes moved", counted([each.moved_bytes if each else 0 for each in work]), format_bytes),
        PARAMETERS,
    ]


def _memory_plot(step: Step) -> Plot:
    """The memory of the fullest device. Generation is shown at its first, its fullest and its last step."""
    lifetimes = step.lowered.lifetimes
    fullest = max(lifetimes, key=lambda each: each.live_bytes().sum(axis=0).max())
    shown = [fullest]
    if step.trace.options.mode == "generate":
        own = [each for each in lifetimes if each.ranks == fullest.ranks]
        shown = list(dict.fromkeys((own[0], fullest, own[-1])))
    live = np.concatenate([each.live_bytes() for each in shown], axis=1)
    phases = [phase for each in shown for phase in each.phases]
    return memory_plot(dict(zip(_ROLES, live.clip(0).tolist(), strict=True)), phases, step.model.device.memory_bytes)


def _points(step: Step) -> Iterator[Point]:
    """A point for each distinct kernel that does arithmetic."""
    kernels, line = step.lowered.kernels, step.timeline
    counts = np.bincount(line.kernel, step.launch_counts(), len(kernels))
    seconds = np.bincount(line.kernel, step.launch_seconds(), len(kernels))
    for kernel, count, time in zip(kernels, counts.tolist(), seconds.tolist(), strict=True):
        if count and not isinstance(kernel, Transfer):
            work, family = features_of(kernel), type(kernel).__name__.lower()
            yield Point(_describe(kernel), family, count * work.flops, count * work.moved_bytes, time)


def _describe(kernel: Kernel) -> str:
    if isinstance(kernel, Matmul):
        return f"{kernel.batch} x [{kernel.m}, {kernel.k}] by [{kernel.k}, {kernel.n}]"
    if isinstance(kernel, Convolution):
        return f"{kernel.which}: {kernel.in_channels} to {kernel.out_channels} channels, {list(kernel.window)}"
    if isinstance(kernel, MemoryBoundKernel):
        return f"{kernel.name}, {kernel.elements:,} elements"
    return type(kernel).__name__.lower()
