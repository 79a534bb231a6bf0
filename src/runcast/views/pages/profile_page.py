"""A profile as one HTML file, and in a notebook."""

from collections import defaultdict

from markupsafe import Markup

from runcast.trace.counting import work_of
from runcast.trace.describing import describe_options
from runcast.trace.lifetimes import live_bytes
from runcast.trace.steps import call_at
from runcast.trace.summary import Summary, trace_of
from runcast.trace.trace import ROLES, Call, Trace
from runcast.views import profile_figures as figures
from runcast.views.pages import html
from runcast.views.pages.charts import Point, flame_chart, memory_chart, roofline_chart
from runcast.views.roofline import REFERENCE_DEVICE, Roof, reference_roof

_PAGE_DEPTH = 6
_PAGE_TOP = 20


def profile_page(summary: Summary, depth: int | None = None, top: int | None = None) -> str:
    trace = trace_of(summary)
    headline = figures.headline(summary)
    details = {name: detail for name, _, detail in headline}
    points = _points(trace)
    if roof := _best_seen(points):
        about_roof = "Measured rates. The line joins the best arithmetic and memory rates seen in this run."
    else:
        roof = reference_roof(trace.options)
        about_roof = f"Not measured: each operator sits at its limit on {REFERENCE_DEVICE}. Area shows time."
    about_memory = f"At the peak: {details.pop('Peak memory') or 'nothing'}."
    if len(trace.segments) > 1:
        about_memory += " Decoding is shown at its last step."
    remarks = [f"{name}: {detail}" for name, detail in details.items() if detail]
    tables = _tables(summary, _PAGE_DEPTH if depth is None else depth, top or _PAGE_TOP)
    sections = [
        html.Section("Modules", flame_chart(summary), "Identical layers are folded into one. Click a module to zoom."),
        html.Section("Roofline", roofline_chart(points, roof), about_roof, half_width=True),
        html.Section("Memory", _memory_timeline(trace), about_memory, half_width=True),
        *(html.Section(f"By {title.lower()}", table) for title, table in tables.items()),
    ]
    return html.page(
        summary.name,
        sections,
        subtitle=" · ".join((describe_options(trace), *remarks)),
        figures=[(name, value) for name, value, _ in headline],
        notes=figures.notes_of(summary),
    )


def notebook_view(summary: Summary) -> str:
    """Tables alone: they keep a notebook small, take its theme, and show where scripts are not allowed."""
    return str(
        html.render(
            "notebook.html",
            title=summary.name,
            subtitle=describe_options(trace_of(summary)),
            headline=figures.headline(summary),
            notes=figures.notes_of(summary),
            tables=_tables(summary, figures.DEFAULT_DEPTH, figures.DEFAULT_TOP),
        )
    )


def _tables(summary: Summary, depth: int, top: int) -> dict[str, Markup]:
    groups = {
        "Phase": figures.phase_rows(summary),
        "Module": figures.module_rows(summary, depth, top),
        "Operator": figures.operator_rows(summary, top),
    }
    tables = {}
    for title, rows in groups.items():
        columns = figures.columns_of(summary, wide=True, of_modules=title == "Module")
        name_cell = Markup('<span class="tree">{}</span>')
        cells = [[name_cell.format(name), *(show(row) for show in columns.values())] for name, row in rows]
        if cells:
            tables[title] = html.table([title, *columns], cells)
    return tables


def _points(trace: Trace) -> list[Point]:
    """One for each distinct call. A call that grows while decoding is taken at its middle step."""
    runs: dict[tuple[Call | None, Call, int], list[float | None]] = defaultdict(list)
    for segment in trace.segments:
        for op in segment.ops:
            runs[op.first_call, op.call, segment.steps].append(op.seconds)
    points = []
    for (first, last, steps), times in runs.items():
        call = call_at(first or last, last, steps // 2, steps)
        work, count = work_of(call), steps * len(times)
        shapes = ", ".join(str(list(tensor.shape)) for tensor in call.inputs[:3])
        seconds = steps * sum(filter(None, times))
        moved = work.read_bytes + work.written_bytes
        points.append(Point(f"{call.name} {shapes}", work.family, count * work.flops, count * moved, seconds or None))
    return points


def _best_seen(points: list[Point]) -> Roof | None:
    rates = [(p.flops / p.seconds, p.bytes_moved / p.seconds) for p in points if p.seconds and p.flops * p.bytes_moved]
    return Roof("best seen", *map(max, zip(*rates, strict=True))) if rates else None


def _memory_timeline(trace: Trace) -> Markup:
    segments = trace.segments[:1] + trace.segments[1:][-1:]
    by_segment = [live_bytes(segment) for segment in segments]
    series = {role: [size for live in by_segment for size in live[role]] for role in ROLES}
    return memory_chart(series, [op.phase for segment in segments for op in segment.ops])
