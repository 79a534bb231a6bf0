"""The pages on a phone: what comes first, what a finger does, and whether every label can be read."""

import threading
from pathlib import Path
from urllib.parse import urlencode

import pytest

from runcast.results.importers.scan import Scan
from runcast.web.config_links import pack_config

WIDTH, HEIGHT = 390, 800
SMALL = {"config": pack_config(Path(__file__).with_name("small_llama.json").read_text())}
SIX = "rtx-pro-6000-server,a100-sxm-80gb,l4,l40s,a40,h100-sxm"
ANSWERS = {
    "pipeline": ("/fine-tune", {"on": "rtx-pro-6000-server", "pp": 2, "accumulate": 4}, "runcast predict"),
    "serving": ("/serve", {"on": SIX, "rate": 2, "seq": 64, "new_tokens": 8, "max_devices": 1}, "vllm serve"),
    "training": ("/pre-train", {"on": SIX, "global_batch": 4, "tokens": "1B", "max_devices": 2}, "batch"),
    "local": ("/local", {"on": "rtx-3060"}, "llama-server"),
}
# The labels of each chart that leave it or the screen, or that lie on one another.
UNREADABLE = """() => [...document.querySelectorAll(".plot")].flatMap(plot => {
  const frame = plot.getBoundingClientRect();
  const labels = [...plot.querySelectorAll("svg text, .rows li")]
    .filter(each => each.textContent.trim() && each.checkVisibility({visibilityProperty: true}))
    .map(each => ({text: each.textContent, box: each.getBoundingClientRect()}))
    .filter(({box}) => box.width > 0);
  const isCut = ({box}) => box.left < frame.left - 1 || box.right > Math.min(frame.right, innerWidth) + 1
    || box.top < frame.top - 1 || box.bottom > frame.bottom + 1;
  const overlap = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 1;
  const overprinted = labels.flatMap((one, at) =>
    labels.slice(0, at).filter(other => overlap(one.box, other.box)).map(other => `${one.text} on ${other.text}`));
  const ticks = [...plot.querySelectorAll(".xtick text")];
  const shownTicks = ticks.filter(each => each.checkVisibility({visibilityProperty: true}));
  const bare = ticks.length > 1 && shownTicks.length < 2 ? ["an axis without a scale"] : [];
  return [...labels.filter(isCut).map(({text}) => `${text} is cut off`), ...overprinted, ...bare];
})"""


@pytest.fixture
def screen():
    return {"viewport": {"width": WIDTH, "height": HEIGHT}, "has_touch": True, "is_mobile": True}


def open_drawn(page, address):
    page.goto(address)
    page.wait_for_selector(".waiting", state="detached")
    page.wait_for_function("() => !document.querySelector('.chart:not(.drawn)')")


def check_that_a_swipe_scrolls(page, chart):
    chart.evaluate("chart => { document.body.style.paddingBottom = '100vh'; chart.scrollIntoView(); }")
    box, before = chart.bounding_box(), page.evaluate("scrollY")
    x, y = box["x"] + 0.6 * box["width"], box["y"] + min(0.55 * box["height"], 400)
    touch = page.context.new_cdp_session(page)
    touch.send("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [{"x": x, "y": y}]})
    for moved in (20, 40):
        touch.send("Input.dispatchTouchEvent", {"type": "touchMove", "touchPoints": [{"x": x, "y": y - moved}]})
    page.wait_for_function("before => scrollY > before + 10", arg=before, timeout=20_000)
    touch.send("Input.dispatchTouchEvent", {"type": "touchCancel", "touchPoints": []})


def check_charts(page):
    assert page.evaluate("document.documentElement.scrollWidth") == WIDTH
    assert page.evaluate(UNREADABLE) == []
    for chart in page.locator(".chart").all():
        check_that_a_swipe_scrolls(page, chart)


@pytest.mark.parametrize("name", ANSWERS)
def test_an_answer_opens_with_its_verdict_and_its_command_and_its_charts_can_be_read(page, name):
    path, query, command = ANSWERS[name]
    open_drawn(page, f"{path}?{urlencode(SMALL | query)}")
    verdict, table, code, form = (
        page.locator(selector).first.bounding_box() for selector in (".verdict", "table", "pre", "form")
    )
    assert command in page.inner_text("pre")
    assert page.evaluate("scrollY") == 0
    assert verdict["y"] + verdict["height"] < min(table["y"], HEIGHT)
    assert table["y"] < code["y"] < min(form["y"], 2 * HEIGHT - 100)
    assert page.locator("#answer .chart").count() == 0
    assert name == "local" or page.locator("#details .chart").count() > 0
    check_charts(page)


def test_a_long_table_has_its_other_rows_behind_a_button(page):
    open_drawn(page, f"/run?{urlencode(SMALL | {'on': SIX})}")
    rows = page.locator("table").first.locator("tbody tr:visible")
    assert rows.count() == 3
    page.get_by_role("button", name="Show all 6 rows").tap()
    assert rows.count() == 6


def test_the_charts_of_real_results_can_be_read(page, server, shared_data, result):
    server.add(*Scan().records([shared_data / "results"]))
    long_name = "A machine with a long name, 8 x NVIDIA H100 80GB HBM3"
    days = [
        result("dated", [0.07 + day / 100] * 2, device=long_name, measured_at=f"2026-0{day}-01") for day in (1, 5, 9)
    ]
    server.add(*days)
    for address in (
        "/devices?model=resnet50",
        "/pareto?model=resnet50",
        "/history?model=dated",
        f"/results/{days[0].id}",
    ):
        open_drawn(page, address)
        assert page.locator(".chart").count() > 0
        check_charts(page)


def test_the_charts_of_offline_reports_can_be_read(browser, screen, cli, shared_data, tmp_path):
    trace = shared_data / "traces" / "tracelens" / "mi300x-bert-small.json.gz"
    with browser.new_context(**screen) as context:
        page = context.new_page()
        page.set_default_timeout(200_000)
        for command in (("profile", "distilgpt2", "--mode", "train"), ("explain", trace)):
            file = tmp_path / f"{command[0]}.html"
            assert cli(*command, "--html", file).status == 0
            open_drawn(page, file.as_uri())
            assert page.locator(".chart").count() > 1
            check_charts(page)


def test_typing_survives_an_arriving_answer(page, answers):
    turn = threading.Event()
    answers.ask("a slow question", lambda run_task: turn.wait(200), "someone else")
    try:
        page.goto(f"/run?{urlencode(SMALL | {'on': 'l4', 'batch': 3})}")
        page.wait_for_selector(".waiting")
        page.get_by_label("Devices").fill("")
        page.keyboard.type("h100")
        before = page.get_by_label("Devices").bounding_box()["y"]
    finally:
        turn.set()
    page.wait_for_selector(".chart.drawn")
    assert page.get_by_label("Devices").bounding_box()["y"] == pytest.approx(before, abs=2)
    page.keyboard.type("-sxm")
    assert page.get_by_label("Devices").input_value() == "h100-sxm"
    assert "l4" in page.inner_text(".verdict")
