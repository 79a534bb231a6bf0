import json
import shutil

import pytest
import torch
from torch import nn

import runcast
from runcast.trace.lifetimes import live_bytes, memory_of
from runcast.trace.summary import trace_of
from runcast.views.charts.memory import memory_plot
from runcast.views.chrome_trace import chrome_trace
from runcast.views.module_tree import module_tree

HOSTILE = "</script><img src=x onerror=alert(1)><b>[red]%{x}\x1b"


@pytest.fixture(scope="module")
def profile():
    model = nn.Sequential()
    model.add_module(HOSTILE, nn.Linear(64, 256, bias=False))
    model.add_module("head", nn.Sequential(nn.Tanh(), nn.Linear(256, 8, bias=False)))
    return runcast.profile(model, (torch.ones(32, 64),), mode="train")


def test_memory_at_the_peak_is_that_of_weights_input_and_two_outputs():
    model = nn.Sequential(nn.Linear(64, 256, bias=False), nn.Tanh(), nn.Linear(256, 8, bias=False))
    trace = trace_of(runcast.profile(model, (torch.ones(32, 64),)))
    memory, hidden = memory_of(trace), 4 * 32 * 256
    assert memory.modules == {"": 4 * 32 * 64, "0": 4 * 64 * 256 + hidden, "1": hidden, "2": 4 * 256 * 8}
    assert memory.peak_bytes == sum(memory.roles.values()) == sum(memory.modules.values())
    assert live_bytes(trace.segments[0])["activation"] == [hidden, 2 * hidden, hidden + 4 * 32 * 8]


def test_a_thinned_timeline_keeps_its_peak():
    sizes = [1] * 100_000
    sizes[54_321] = 999
    drawn = json.dumps(memory_plot({"activation": sizes}))
    assert "999.0" in drawn
    assert len(drawn) < 20_000


def test_chrome_trace_nests_operators_in_modules_and_holds_all_the_work(profile):
    events = json.loads(chrome_trace(profile))["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    operators = [span for span in spans if span["cat"] == "operator"]
    assert sum(span["args"]["macs"] for span in operators) == 32 * (2 * 64 * 256 + 3 * 256 * 8)
    tanh = next(span for span in operators if span["name"] == "tanh")
    middle = tanh["ts"] + tanh["dur"] / 2
    around = [span["name"] for span in spans if span["ts"] < middle < span["ts"] + span["dur"]]
    assert around == ["forward", "Sequential", "head", "head.0", "tanh"]
    assert "not measured" in events[0]["args"]["name"]


def test_names_stay_text_in_the_terminal_and_the_notebook(profile):
    assert "</script><img" in str(profile)
    assert "\x1b" not in str(profile)
    assert "&lt;/script&gt;&lt;img" in profile._repr_html_()
    assert "<img" not in profile._repr_html_()


def test_the_page_draws_its_three_charts_offline_and_names_stay_text(profile, tmp_path, need):
    need(shutil.which("chromium"), "Chromium")
    from playwright.sync_api import sync_playwright

    path = tmp_path / "report.html"
    profile.save_html(path)
    with sync_playwright() as driver:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        page = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
        page.set_default_timeout(300_000)
        seen = []
        page.on("request", lambda request: seen.append(request.url))
        page.on("pageerror", seen.append)
        page.goto(path.as_uri())
        page.get_by_role("button", name="Parameters").press("Enter")
        page.locator(".iciclelayer", has_text="16.4 k").wait_for()
        assert HOSTILE[:-1] in page.locator(".iciclelayer").first.text_content()
        assert page.locator(".chart").nth(1).locator(".scatterlayer .point").count() > 3
        assert page.locator(".chart").nth(2).locator(".scatterlayer .js-fill").count() > 2
        assert page.locator("img").count() == 0
        assert seen == [path.as_uri()]


def test_layers_that_alternate_fold_by_kind_and_plain_modules_keep_their_order():
    layers = [nn.Sequential(nn.Linear(8, 8), nn.Tanh() if number % 2 else nn.ReLU()) for number in range(6)]
    tree = module_tree(runcast.profile(nn.Sequential(*layers), (torch.ones(1, 8),)))
    assert [(node.name, node.figures.params) for node in tree.children] == [("0,2..4", 3 * 72), ("1,3..5", 3 * 72)]
    plain = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
    tree = module_tree(runcast.profile(plain, (torch.ones(1, 8),)))
    assert [node.name for node in tree.children] == ["0..1", "2", "3"]
