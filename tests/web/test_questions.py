import html
import json
import re
import socket
from contextlib import closing
from functools import partial
from urllib.parse import urlencode

import pytest

import runcast
from runcast.base.units import format_money, format_seconds
from runcast.hardware.catalogue import find_device
from runcast.web import answer_queue
from runcast.web.answer_queue import AnswerQueue, TooBusy
from runcast.web.forecasts import forecast, forecast_question

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "dtype": "float16",
}


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(CONFIG, indent=1))
    return path


def test_pasted_config_is_answered_by_keyboard_on_a_phone_and_the_link_reopens_it(page, config):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto("/predict")

    def tab_to(selector):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"the keyboard does not reach {selector}")

    for name, text in (("on", "l4, H100"), ("batch", "4")):
        tab_to(f"[name={name}]")
        page.keyboard.type(text)
    tab_to("summary")
    page.keyboard.press("Enter")
    tab_to("textarea")
    page.keyboard.insert_text(config.read_text())
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    page.wait_for_selector(".chart .point", state="attached")
    expected = [format_seconds(each.seconds) for each in runcast.predict(config, batch=4, on=["l4", "h100-sxm"])]
    times = page.locator("table").first.locator("[data-label=Time]")
    assert times.all_inner_texts() == expected
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert re.search("batch 4.*on l4, h100-sxm", page.inner_text("header"))

    link = page.url
    page.fill("[name=on]", "t4")
    page.click("form > button")
    page.wait_for_selector("header:has-text('on t4')")
    page.go_back()
    page.wait_for_selector("header:has-text('on l4')")
    assert (page.url, page.input_value("[name=on]")) == (link, "l4, H100")
    assert page.input_value("textarea") == config.read_text()

    promised = page.inner_text("tr:has-text('Compiling') td >> nth=1")
    page.click("a:text-is('Compiling')")
    page.wait_for_selector("header:has-text('compiled engine')")
    assert times.first.inner_text() == promised


def test_prediction_gives_its_reasons_and_only_like_measurements(ask, server, result):
    def record(seconds, **options):
        stated = {"mode": "forward", "batch": 1, "seq": 64, "dtype": "fp32"} | options
        return result("distilgpt2", [seconds], source="other", device="Tesla T4", options=stated)

    server.add(record(111), record(222, seq=128), record(333, dtype="fp16"))
    asked = {"model": "distilgpt2", "on": "t4,rtx-a4500", "seq": "64"}
    text = ask("/predict", **asked).text
    t4, a4500 = server.http.get("/api/v1/answers/predict", params=asked).json()
    assert ([each["median_seconds"] for each in t4["measured"]], a4500["measured"]) == ([111], [])
    assert [format_seconds(seconds) in text for seconds in (111, 222, 333)] == [True, False, False]
    assert "To fit, it must leave" in text
    assert html.escape(runcast.predict("distilgpt2", on="rtx-a4500").basis)[:40] in text


def test_plan_names_a_gpu_and_a_price(ask, config):
    best = runcast.plan(config, max_latency_seconds=0.02, max_devices=1, on="l4,a40", prices={"l4": 0.1}).best
    text = ask(
        "/plan", config=config.read_text(), on="l4,a40", max_latency_seconds="20ms", max_devices="1", price="l4=0.1"
    ).text
    verdict = re.search(r'verdict">(.*?)</p>', text)[1]
    assert [each for each in (best.device, f"batch {best.batch}") if each not in verdict] == []
    assert f"{format_money(best.cost_per_million_tokens)}</td>" in text
    assert "--max-latency 20ms" in text


@pytest.mark.parametrize(
    ("path", "typed", "cause"),
    [
        ("/predict", {"batch": "8.5"}, "Batch"),
        ("/predict", {"seq": "1e3"}, 'cannot read Tokens "1e3"'),
        ("/predict", {"seq": "4096"}, "Tokens 4096 is past gpt2's limit"),
        ("/predict", {"batch": "5000"}, "limit of 4,096"),
        ("/predict", {"on": "t4", "dtype": "bf16"}, "Dtype fp16"),
        ("/predict", {"model": "<img src=x>"}, '"<img src=x>" is neither a preset nor'),
        ("/predict", {"seq": "8, 200000"}, "limit of 131,072"),
        ("/predict", {"price": "l4=1, L4=2"}, "Your prices: there are two for l4"),
        ("/predict", {"config": "{}"}, "not both"),
        ("/simulate", {"model": "", "config": "{,}", "rate": "1"}, "not valid JSON"),
        ("/plan", {"model": "", "config": "1" * 200_000}, "too large for a link"),
    ],
)
def test_refusal_keeps_the_form_as_typed_and_names_the_cause(ask, path, typed, cause):
    answer = ask(path, **{"model": "gpt2"} | typed)
    assert (answer.status_code, cause in answer.problem) == (422, True), answer.problem
    assert all(re.search(f'[">]{re.escape(html.escape(text))}["<]', answer.text) for text in typed.values() if text)
    assert "<img" not in answer.text


def test_filter_keeps_its_form_too(server):
    answer = server.http.get("/results", params={"batch": "1e3", "model": "net"})
    assert (answer.status_code, 'value="1e3"' in answer.text, 'value="net"' in answer.text) == (422, True, True)


def test_visitor_runs_no_code_and_reads_no_path(ask, config, tmp_path):
    (tmp_path / "model.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for model in (config, config.parent, f"{tmp_path}/model.py:make", "../config.json"):
        assert "neither a preset nor" in ask("/predict", model=str(model)).problem
    remote = {"model_type": "own", "auto_map": {"AutoConfig": f"{tmp_path}--model.Config"}}
    assert "defined by code" in ask("/predict", config=json.dumps(remote), trust_remote_code="yes").problem
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("command", ["predict", "plan", "simulate"])
def test_visitor_reads_no_profiler_trace_of_the_servers(visit, gpu_job, tmp_path, command):
    job = gpu_job()
    job.operator("aten::mm", "gemm_bf16", 600, [4096, 4096], [4096, 4096])
    trace = job.save(tmp_path / "trace.json")
    assert runcast.predict(trace, on="l4").seconds > 0
    for address in (f"/api/v1/answers/{command}", f"/{command}"):
        assert "neither a preset nor" in visit(f"{address}?{urlencode({'model': trace, 'on': 'l4', 'rate': 1})}").text
    # This trace is of another job, and no result of a load test, so reading it would be an error.
    asked = {"model": "qwen2.5-0.5b", "on": "l4"} | ({"rate": 1, "requests": 20} if command == "simulate" else {})
    plain = visit(f"/api/v1/answers/{command}?{urlencode(asked)}")
    naming = dict.fromkeys(("measured", "measured_trace", "measured_seconds"), f"l4={trace}")
    named = visit(f"/api/v1/answers/{command}?{urlencode(asked | naming)}")
    assert (named.status_code, named.json()) == (200, plain.json())


def test_confined_process_opens_no_file_or_connection_of_ours(config):
    from runcast.measure.campaign.worker import Worker, WorkerSpec

    def attempt(statement):
        code = f"from runcast.web.confining import confined\nwith confined():\n {statement}"
        return worker.run(("", code)).detail

    scratch = config.parent / "scratch"
    scratch.mkdir()
    worker = Worker(WorkerSpec("builtins:exec", 60, {"TMPDIR": str(scratch)}))
    with closing(worker), socket.create_server(("127.0.0.1", 0)) as listener:
        assert "opens no file" in attempt(f"open({str(config)!r})")
        assert "does not do" in attempt(f"import socket; socket.socket().connect({listener.getsockname()})")
        assert attempt("open('own', 'w').close()") == ""


def test_time_queue_and_rate_are_limited(monkeypatch):
    monkeypatch.setattr(answer_queue, "MAX_PER_MINUTE", 5)
    work = partial(forecast, forecast_question("gpt2", {}, find_device("t4"), "eager"))
    with closing(AnswerQueue(personal=False, max_seconds=0.001)) as queue:
        tickets = [queue.ask(number, work, "first") for number in range(5)]
        assert queue.ask(0, work, "first") is tickets[0]
        assert queue.status(tickets[2].id) == "Waiting for 2 other questions"
        with pytest.raises(TooBusy, match="5 new questions a minute"):
            queue.ask(5, work, "first")
        monkeypatch.setattr(answer_queue, "MAX_WAITING", 5)
        with pytest.raises(TooBusy, match="5 questions are waiting"):
            queue.ask(5, work, "second")
        with pytest.raises(runcast.RuncastError, match="limit of 1 ms"):
            queue.collect(tickets[0])


def test_load_is_simulated_and_planned_for(ask, config):
    load = {"rate": 5, "seq": 64, "new_tokens": 8}
    expected = runcast.simulate(config, on="l4", **load)
    assert (
        f">{format_seconds(expected.ttft_p99_seconds)}<"
        in ask("/simulate", config=config.read_text(), on="l4", **load).text
    )
    planned = ask("/plan", config=config.read_text(), on="l4", max_devices=1, max_prefill_seconds="1s", **load).text
    assert "vllm serve" in planned
    assert "--max-first-token 1s" in planned
