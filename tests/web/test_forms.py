"""The front page's forms: their fields, their defaults, their words and the links of their advice."""

import html
import json
import re
from pathlib import Path
from urllib.parse import urlencode

import pytest

from runcast.jobs.plan import parse_plan
from runcast.web.question_forms import BY_PURPOSE, FORMS
from runcast.web.relabelling import Labels

CONFIG = json.loads(Path(__file__).with_name("small_llama.json").read_text())
SMALL = {"config": json.dumps(CONFIG), "on": "l4"}
QUESTIONS = {
    "/run": SMALL | {"mode": "generate"},
    "/fine-tune": SMALL,
    "/pre-train": SMALL | {"global_batch": "2"},
    "/serve": SMALL | {"rate": "0.5"},
    "/local": {"config": json.dumps(CONFIG)},
    "/simulate": SMALL | {"rate": "0.5"},
}


def without_commands(page):
    """What a visitor reads, but for text to paste."""
    main = re.search(r"<main>(.*)</main>", page, re.DOTALL)[1]
    return html.unescape(re.sub(r"<(pre|code|script)\b.*?</\1>|<[^>]*>", " ", main, flags=re.DOTALL))


def json_of(server, page):
    assert page.status_code == 200, page.problem
    return server.http.get(html.unescape(re.search(r'href="([^"]*)">This answer as JSON', page.text)[1])).json()


def shown_defaults(server, path):
    """What stands in each empty field, where that is a number or one of the field's choices."""
    page = server.http.get(path).text
    shown = dict(re.findall(r'<input id="field-(\w+)"[^>]* placeholder="([\d.]+s?)"', page))
    chosen = dict(re.findall(r'<select id="field-(\w+)"[^>]*>\s*<option value="">([^<]*)', page))
    choices = {field.name: field.choices for field in FORMS[path].fields()}
    return shown | {name: text for name, text in chosen.items() if text in choices[name]}


def test_the_front_page_leads_to_five_short_forms(page):
    page.goto("/")
    links = page.eval_on_selector_all(".purposes a", "all => all.map(link => link.pathname)")
    assert links == ["/run", "/fine-tune", "/pre-train", "/serve", "/local"]
    fields = {}
    for link in links:
        page.goto(link)
        assert page.locator("form :is(input, select):visible").count() <= 8
        fields[link] = set(page.eval_on_selector_all("form [name]", "all => all.map(each => each.name)"))
    assert [link for link in links if "rate" in fields[link]] == ["/serve"]
    assert [link for link in links if "optimizer" in fields[link]] == ["/fine-tune", "/pre-train"]
    assert [link for link in links if "n_gpu_layers" in fields[link]] == ["/local"]
    page.goto("/pre-train")
    assert page.get_by_label("Job tokens").is_visible()
    assert re.search("global batch brings the settings", page.inner_text("header"))


@pytest.mark.parametrize("path", QUESTIONS)
def test_typing_the_defaults_that_a_form_shows_changes_no_answer(server, ask, path):
    shown = shown_defaults(server, path)
    assert "seq" in shown
    for only_with_another in ("pause_seconds", "acceptance_rate"):  # they need turns, and speculation
        shown.pop(only_with_another, None)
    left_empty = ask(path, **QUESTIONS[path])
    assert json_of(server, ask(path, **shown | QUESTIONS[path])) == json_of(server, left_empty)
    assert re.findall(r"(?<!\w)--\w\S*|`", without_commands(left_empty.text)) == []


def test_the_plan_forms_show_the_defaults_that_each_kind_of_plan_takes(server, tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps(CONFIG))
    plain, served, trained = (
        parse_plan(config, "l4", options) for options in ({}, {"rate": 1}, {"mode": "train", "global_batch": 2})
    )
    assert shown_defaults(server, "/serve")["max_devices"] == str(served.limits.max_devices)
    assert shown_defaults(server, "/pre-train")["max_devices"] == str(trained.limits.max_devices)
    assert {"max_devices", "seq", "new_tokens", "mode", "engine"}.isdisjoint(shown_defaults(server, "/plan"))
    helps = dict(re.findall(r'id="about-(\w+)">([^<]*)', server.http.get("/plan").text))
    taken = {
        "max_devices": [plain.limits.max_devices, served.limits.max_devices],
        "seq": [plain.jobs[0].trace.options.seq, served.traffic.listed.prompts[0], trained.jobs[0].trace.options.seq],
    }
    assert {name: list(map(int, re.findall(r"\d+", helps[name]))) for name in taken} == taken


@pytest.mark.parametrize("path", FORMS)
def test_a_forms_help_names_no_flag(server, path):
    assert re.findall(r"(?<!\w)--\w\S*|`", without_commands(server.http.get(path).text)) == []


@pytest.mark.parametrize("form", BY_PURPOSE, ids=lambda form: form.path)
def test_a_short_form_has_no_field_that_its_json_would_pass_over(form):
    every_option = {field.name for field in FORMS[f"/{form.command}"].fields()}
    assert {field.name for field in form.fields()} | set(form.implied) <= every_option


@pytest.mark.parametrize(
    ("path", "typed"),
    [
        ("/run", {"model": "gpt2", "on": "t4", "mode": "generate", "new_tokens": "4", "attention": "eager"}),
        ("/run", {"config": json.dumps(CONFIG | {"hidden_size": 16384, "intermediate_size": 131072}), "on": "t4"}),
        ("/fine-tune", {"config": json.dumps(CONFIG), "on": "t4,l4", "batch": "16", "seq": "4096"}),
        ("/predict", {"config": json.dumps(CONFIG | {"hidden_size": 8192}), "on": "t4", "mode": "train"}),
    ],
)
def test_each_link_of_the_advice_gives_the_time_that_it_promises(server, ask, visit, path, typed):
    rows = re.findall(r'<a href="(\?[^"]*)">.*?</td><td[^>]*>(.*?)</td>', ask(path, **typed).text)
    assert rows
    for link, time in rows[:6]:
        followed = visit(path + html.unescape(link))
        assert followed.status_code == 200
        assert re.search(rf'data-label="Time"[^>]*>{re.escape(time)}<', followed.text.split("</table>")[0]), link


def test_advice_past_the_servers_limits_is_given_without_a_link(ask, visit):
    tiny = CONFIG | {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64, "num_attention_heads": 2}
    page = ask("/run", config=json.dumps(tiny), batch="4096", seq="1").text
    (batch,) = re.findall(r"Batch: (\d+)", page)
    assert visit(f"/run?{urlencode({'model': 'gpt2', 'batch': batch})}").status_code == 422
    assert [link for link in re.findall(r'href="(\?[^"]*)"', page) if "batch=4096" not in link] == []


@pytest.mark.parametrize(
    ("path", "typed", "cause"),
    [
        ("/run", {"model": ""}, "name a model"),
        ("/serve", {}, "fill in Requests per second."),
        ("/pre-train", {}, "fill in Global batch."),
        ("/simulate", {}, "fill in Requests per second or Concurrency."),
        ("/serve", {"rate": "1", "seq": "many"}, "Prompt tokens"),
        ("/serve", {"rate": "1", "max_prefill_seconds": "soon"}, "Max first token"),
        ("/serve", {"rate": "1", "pause_seconds": "1s"}, "Give Turns"),
        ("/fine-tune", {"lora_dropout": "0.1"}, "LoRA rank"),
        ("/fine-tune", {"seq": "1M"}, "Sample tokens is over this server's limit"),
        ("/pre-train", {"global_batch": "4", "max_job_seconds": "1d"}, "Job tokens or Job samples"),
        ("/local", {"model": "t5-small"}, 'page "Run"'),
    ],
)
def test_a_refusal_names_the_forms_own_field(ask, path, typed, cause):
    problem = ask(path, **{"model": "gpt2"} | typed).problem
    assert cause in problem
    assert re.findall(r"--\w+|\w+_\w+", problem) == []


@pytest.mark.parametrize(
    ("path", "message", "shown"),
    [
        ("/serve", "It is too slow. Name it with --on.", "It is too slow. Name it with Devices."),
        ("/local", "It is too slow. Name it with --on.", "It is too slow. Name it with Machine."),
        ("/run", "It has code. To run it, pass --trust-remote-code.", "It has code."),
        ("/run", "It is slow; --verbose says why.", "It is slow."),
        ("/run", "It does not fit. Give lora_rank.", "It does not fit."),
        ("/run", "The max_model_len is too long.", "The max model len is too long."),
        ("/plan", "--max-first-token and `--no-master-weights`", 'Max first token and Master weights "no"'),
        (
            "/run",
            'unknown "a. --on b". `runcast plan --rate 2` does.',
            'unknown "a. --on b". `runcast plan --rate 2` does.',
        ),
    ],
)
def test_a_message_has_labels_for_flags_and_no_way_out_that_the_form_lacks(path, message, shown):
    assert Labels(FORMS[path].fields()).message(message) == shown
