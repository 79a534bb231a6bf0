"""A chart shows the figures of the tables, and each of its points is in a table of its own."""

import json
import re

import pytest

import runcast
from runcast.base.units import format_bytes, format_seconds
from runcast.jobs.parsing import parse_jobs
from runcast.jobs.prediction.predictor import predict_job
from runcast.views.charts.points import points_table
from runcast.views.html import html_file, made_sections
from runcast.views.report import Chart, Code, Later, Report, Table, Text, table
from runcast.views.reports.plan import plan_report
from runcast.views.reports.prediction import prediction_report
from runcast.views.reports.simulation import simulation_report

CONFIG = {"model_type": "llama", "num_hidden_layers": 8, "hidden_size": 1024, "num_attention_heads": 16}
TRAIN = {"mode": "train", "seq": 256, "dtype": "bf16"}
PIPELINES = {
    "plain": {"pp": 4, "accumulate": 8},
    "uneven": {"pp": 3, "accumulate": 2},
    "interleaved": {"pp": 2, "accumulate": 4, "virtual_stages": 2},
    "long": {"pp": 4, "accumulate": 512},
}
JOBS = {
    "waits for the host": {"seq": 8},
    "quantised and divided": {"mode": "generate", "new_tokens": 4, "dtype": "bf16", "quantize": "int4", "tp": 2},
    "sharded": TRAIN | {"dp": 4, "shard": "fsdp"},
    "a pipeline": TRAIN | PIPELINES["plain"],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    (path := tmp_path_factory.mktemp("model") / "config.json").write_text(json.dumps(CONFIG))
    return path


def predicted(model, options):
    (job,) = parse_jobs(model, "h100-sxm", options)
    result = predict_job(job)
    return result.prediction, made_sections(prediction_report([result]))


def chart_named(sections, start):
    return next(each for each in sections if isinstance(each, Chart) and each.title.startswith(start))


def traces_of(chart):
    return {trace["name"]: trace for trace in chart.plot["data"]}


@pytest.mark.parametrize("name", JOBS)
def test_a_module_has_one_time_and_one_share_in_the_chart_and_in_the_table(model, name):
    prediction, sections = predicted(model, JOBS[name])
    chart = chart_named(sections, "Modules")
    assert sum(chart.plot["data"][0]["values"]) == pytest.approx(prediction.seconds)
    listed = next(each for each in sections if isinstance(each, Table) and "module" in each.title.lower())
    drawn = points_table(chart.plot).rows
    assert listed.rows
    for *_, module, time, share in listed.rows:
        own = "the model" if "top level" in module else module.split()[0]
        cells = [row[1] for row in drawn if re.match(rf"{re.escape(own)}[, ]", row[0])]
        assert cells[-1] == f"{time} · {share}"  # the last is that of its own operators, if it has parts


@pytest.mark.parametrize("name", JOBS)
def test_the_drawn_memory_is_the_predicted_one(model, name):
    prediction, sections = predicted(model, JOBS[name])
    plot = chart_named(sections, "Memory on").plot
    *parts, peak = plot["data"]
    unit = {"GiB": 2**30, "MiB": 2**20}[plot["layout"]["yaxis"]["title"]["text"]]
    highest = max(map(sum, zip(*(part["y"] for part in parts), strict=True)))
    assert [highest * unit, peak["y"][0] * unit] == pytest.approx([prediction.peak_memory_bytes] * 2)
    assert format_bytes(prediction.peak_memory_bytes) in peak["name"]


def test_the_modules_bytes_follow_quantisation_and_their_flops_the_layout(model):
    def whole(view, **options):
        plot = chart_named(predicted(model, {"seq": 1, "dtype": "bf16", **options})[1], "Modules").plot
        views = {button["label"]: button["args"][0] for button in plot["layout"]["updatemenus"][0]["buttons"]}
        assert "Memory" not in views  # a prediction does not know it by module, and has a chart of it by role
        return sum(views[view]["values"][0])

    assert whole("Bytes moved", quantize="int4") < 0.5 * whole("Bytes moved")
    assert whole("FLOPs", tp=2) == pytest.approx(whole("FLOPs") / 2, rel=0.02)


@pytest.mark.parametrize("name", PIPELINES)
def test_the_drawn_pipeline_has_the_stated_bubble_and_ends_with_the_step(model, name):
    prediction, sections = predicted(model, TRAIN | PIPELINES[name])
    chart, bubble_seconds = chart_named(sections, "The pipeline"), prediction.phase_seconds["bubble"]
    traces = traces_of(chart)
    (slowest,) = set(traces["bubble"]["y"])
    bars = [
        (stage, start, start + seconds)
        for trace in traces.values()
        for stage, start, seconds in zip(trace["y"], trace["base"], trace["x"], strict=True)
    ]
    assert sum(traces["bubble"]["x"]) == pytest.approx(bubble_seconds)
    assert format_seconds(bubble_seconds) in chart.caption
    assert max(end for _, _, end in bars) == pytest.approx(prediction.seconds)
    assert sum(end - start for stage, start, end in bars if stage == slowest) == pytest.approx(prediction.seconds)
    stages = traces_of(chart_named(sections, "Memory of each stage")).values()
    fullest = max(map(sum, zip(*(part["y"] for part in stages), strict=True)))
    assert fullest * 2**30 == pytest.approx(prediction.peak_memory_bytes)


def test_the_latency_chart_has_the_simulations_own_figures(model):
    simulation = runcast.simulate(model, on="l4", rate=5, seq=64, new_tokens=8)
    chart = chart_named(made_sections(simulation_report([simulation])), "Time to first token against")
    dots = [trace["y"][0] / 1000 for trace in chart.plot["data"] if trace["mode"] == "markers"]
    assert dots == pytest.approx([simulation.ttft_median_seconds, simulation.ttft_p99_seconds])


def test_a_plan_draws_no_chart_of_a_single_point(model):
    def charts(on):
        plan = runcast.plan(model, on=on, batch=1, max_devices=1)
        return [each for each in made_sections(plan_report(plan)) if isinstance(each, Chart)]

    assert (len(charts("l4")), len(charts("l4,a40"))) == (0, 1)


def test_every_point_is_in_the_charts_table(model):
    simulated = simulation_report([runcast.simulate(model, on="l4", rate=5, seq=64, new_tokens=8)])
    planned = plan_report(runcast.plan(model, on="l4,a40", max_devices=1))
    sections = [*predicted(model, JOBS["a pipeline"])[1], *made_sections(simulated), *made_sections(planned)]
    charts = [each for each in sections if isinstance(each, Chart) and each.plot["data"][0].get("type") != "icicle"]
    assert len(charts) == 10
    for chart in charts:
        listed = points_table(chart.plot)
        assert all(column.header for column in listed.columns), chart.title
        rows = [
            [float(cell.replace(",", "")) for cell in row if re.fullmatch(r"[\d,.]+(e[+-]\d+)?", cell)]
            for row in listed.rows
        ]
        for trace in (each for each in chart.plot["data"] if each.get("hoverinfo") != "skip"):
            for point in zip(trace["x"], trace["y"], strict=True):
                wanted = [value for value in point if isinstance(value, int | float)]
                assert any(
                    all(any(abs(cell - value) <= 1e-3 * value for cell in row) for value in wanted) for row in rows
                ), (chart.title, point)


def test_a_page_has_the_answer_first_and_the_details_last():
    report = Report(
        verdict="part 1",
        sections=[
            Later(lambda: [Text(lines=["part 6"])], is_detail=True),
            table(["Device"], [["part 2"]]),
            Text(lines=["part 7"], is_detail=True),
            Code(text="part 3"),
        ],
        next_steps=["part 4"],
        notes=["part 5, `runcast <x>`"],
        detail_notes=["part 8"],
    )
    page = html_file(report).split("</main>")[0]
    assert re.findall(r"part (\d)", page) == list("12345678")
    assert "<code>runcast &lt;x&gt;</code>" in page
