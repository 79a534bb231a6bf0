"""Predictions as one HTML file: the comparison, then a profile's three views for each device."""

from collections.abc import Iterator, Sequence

import numpy as np
from markupsafe import Markup

from runcast.jobs.planning.advice import Advice
from runcast.jobs.prediction.predictor import PricedJob
from runcast.jobs.prediction.result import Prediction
from runcast.runtimes.caching_allocator import HEADROOM
from runcast.runtimes.kernels import Collective, Convolution, Kernel, Matmul, MemoryBoundKernel
from runcast.step.costs.calibrated.features import features_of
from runcast.step.step import Step
from runcast.trace.describing import describe_options
from runcast.trace.summary import Summary
from runcast.views.pages import html
from runcast.views.pages.advice_section import advice_section
from runcast.views.pages.charts import Point, flame_chart, memory_chart, roofline_chart
from runcast.views.pages.pipeline_charts import pipeline_chart, stage_memory_chart
from runcast.views.roofline import roof_of
from runcast.views.terminal import prediction_view as text

_MOST_DEVICES_IN_DETAIL = 4
_ROLES = ("weight", "gradient", "optimizer", "activation", "kv_cache")  # in the order of memory.PARTS


def prediction_page(results: Sequence[PricedJob], advice: Sequence[Advice] = ()) -> str:
    """Each device is drawn from its own step. At least one of them has a time."""
    predictions = [each.prediction for each in results]
    priced = [each for each in results if not each.prediction.error]
    ran = [each.prediction for each in priced]
    columns = text.main_columns(ran[0]) | text.further_columns(ran)
    rows = [[each.device, *(cell(each) for cell in columns.values())] for each in ran]
    sections = [
        html.Section("Devices", html.table(["Device", *columns], rows), f"To fit, it must leave {HEADROOM}."),
        html.Section("What bounds the time", _bounds_chart(ran), "The whiskers are the 80% interval."),
    ]
    sections += map(advice_section, advice)
    if phases := text.phase_columns(ran):
        rows = [[each.device, *(cell(each) for cell in phases.values())] for each in ran]
        about = "Communication counts only where nothing hides it."
        sections.append(html.Section("Where a step goes", html.table(["Device", *phases], rows), about))
    for _, step, prediction in priced[:_MOST_DEVICES_IN_DETAIL]:
        assert step is not None
        sections += _device_sections(step, prediction)
    notes = [text.about(each.device, each.error) for each in predictions if each.error]
    if len(ran) > _MOST_DEVICES_IN_DETAIL:
        notes.append(f"Only the first {_MOST_DEVICES_IN_DETAIL} devices have charts of their own.")
    first = priced[0].job.trace
    subtitle = f"{describe_options(first)}, {text.describe_setup(ran[0])}"
    figures = [(each.device, text.time_text(each.seconds)) for each in ran[:_MOST_DEVICES_IN_DETAIL]]
    return html.page(first.name, sections, subtitle=subtitle, figures=figures, notes=notes + text.footnotes(ran))


def _bounds_chart(predictions: Sequence[Prediction]) -> Markup:
    names = [html.label(each.device) for each in predictions]
    bars = [
        {"type": "bar", "orientation": "h", "name": limit, "y": names, "x": times}
        for limit in predictions[0].bound_seconds
        if any(times := [each.bound_seconds[limit] for each in predictions])
    ]
    seconds, low, high = np.array([(each.seconds, each.low_seconds, each.high_seconds) for each in predictions]).T
    whiskers = {"array": (high - seconds).tolist(), "arrayminus": (seconds - low).tolist(), "thickness": 1.2}
    totals = {"x": seconds.tolist(), "y": names, "mode": "markers", "marker": {"color": "#1d2433"}, "error_x": whiskers}
    layout = {
        "barmode": "stack",
        "xaxis": {"title": {"text": "Seconds"}},
        "yaxis": {"autorange": "reversed", "type": "category"},
        "legend": {"traceorder": "normal"},
    }
    return html.chart([*bars, {**totals, "name": "total", "showlegend": False}], layout, height=100 + 30 * len(names))


def _device_sections(result: Step, prediction: Prediction) -> Iterator[html.Section]:
    name, trace = result.model.device.name, result.trace
    own_seconds = dict(zip(trace.modules, result.by_module().tolist(), strict=True))
    yield html.Section(
        f"Modules on {name}", flame_chart(Summary(trace), own_seconds), "Device time. Click a module to zoom."
    )
    if roof := roof_of(result.model.device, trace.options):
        about = "Predicted rates of the kernels. Area shows time."
        yield html.Section(f"Roofline on {name}", roofline_chart(_points(result), roof), about, half_width=True)
    stages = result.lowered.lifetimes
    fullest = max(stages, key=lambda each: each.live_bytes().sum(axis=0).max())
    own = [each for each in stages if each.ranks == fullest.ranks]
    shown = list(dict.fromkeys((own[0], fullest, own[-1]))) if trace.options.mode == "generate" else [fullest]
    live = np.concatenate([each.live_bytes() for each in shown], axis=1)
    phases = [phase for each in shown for phase in each.phases]
    chart = memory_chart(
        dict(zip(_ROLES, live.clip(0).tolist(), strict=True)), phases, result.model.device.memory_bytes
    )
    yield html.Section(f"Memory on {name}", chart, f"At the peak: {text.memory_text(prediction)}.", half_width=True)
    if prediction.pp > 1:
        yield html.Section(f"Memory of each stage on {name}", stage_memory_chart(result))
        if prediction.phase_seconds:
            yield html.Section(f"The pipeline on {name}", *pipeline_chart(result))


def _points(result: Step) -> Iterator[Point]:
    """One for each distinct kernel that does arithmetic."""
    kernels, line = result.lowered.kernels, result.timeline
    counts = np.bincount(line.kernel, result.path.repeats[line.schedule_of], len(kernels))
    seconds = np.bincount(line.kernel, result.launch_seconds(), len(kernels))
    for kernel, count, time in zip(kernels, counts.tolist(), seconds.tolist(), strict=True):
        if not isinstance(kernel, Collective):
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
