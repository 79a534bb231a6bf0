"""A page, its JSON and the command that it prints give the same figures."""

import html
import json
import re
import shlex
from pathlib import Path

import pytest
import typer

from runcast.base.units import format_bytes, format_money, format_seconds
from runcast.cli.command_tree import build_app
from runcast.web.question_fields import declared_for

CONFIG = json.loads(Path(__file__).with_name("small_llama.json").read_text())
LOAD = {"seq": "64", "new_tokens": "8", "rate": "5", "length_spread": "0,25"}


def cells_of(page):
    """The text of each cell of the page's tables, but for those of a prediction's advice."""
    cards = [card for card in page.split("<section")[1:] if 'data-label="Add"' not in card]
    cells = re.findall(r"<td data-label=[^>]*>(.*?)</td>", "".join(cards), re.DOTALL)
    return [html.unescape(cell) for cell in cells]


@pytest.mark.parametrize(
    ("command", "fields", "shown"),
    [
        (
            "predict",
            {"on": "L4, h100", "mode": "train", "seq": "256", "tokens": "1.5M", "checkpointing": "yes"}
            | {"price": "l4=$0.70, H100=2.5", "clock_mhz": "1200,5", "channels_last": "no"},
            lambda found: [format_seconds(found[1]["seconds"]), format_money(found[0]["job_cost"])],
        ),
        (
            "predict",
            {"mode": "generate", "seq": "8, 192", "new_tokens": "4", "engine": "serving", "tp": "2"},
            lambda found: [format_seconds(found[0][key]) for key in ("prefill_seconds", "decode_step_seconds")],
        ),
        (
            "simulate",
            LOAD | {"on": "l4,a40", "max_prefill_seconds": "1s"},
            lambda found: [format_seconds(found[1]["ttft_p99_seconds"]), f"{found[0]['kv_cache_tokens']:,}"],
        ),
        (
            "plan",
            {"on": "l4,a40", "max_latency_seconds": "20ms", "max_devices": "1", "price": "l4=0.1"},
            lambda found: [format_money(found["best"]["cost_per_million_tokens"])],
        ),
        (
            "plan",
            {"on": "h100-sxm", "mode": "train", "global_batch": "8", "tokens": "1B", "max_devices": "2"},
            lambda found: [format_money(found["best"]["job_cost"]), format_seconds(found["best"]["seconds"])],
        ),
        (
            "plan",
            LOAD | {"model": "distilgpt2", "on": "l4", "max_devices": "1", "max_prefill_seconds": "1s"},
            lambda found: [format_seconds(found["best"]["ttft_p99_seconds"])],
        ),
        (
            "local",
            {"on": "rtx-3060", "host": "ryzen-9-7950x-64gb", "n_gpu_layers": "1", "min_throughput": "2.5"},
            lambda found: [found["best"]["quantize"], format_bytes(found["best"]["file_bytes"])],
        ),
    ],
    ids=["predict training", "predict serving", "simulate", "plan", "plan training", "plan a rate", "local"],
)
def test_a_page_its_json_and_its_command_agree(server, ask, cli, tmp_path, monkeypatch, command, fields, shown):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    page = ask(f"/{command}", config="" if "model" in fields else json.dumps(CONFIG), **fields)
    assert page.status_code == 200, page.problem
    words = shlex.split(html.unescape(re.search(r">runcast (.*?)</pre>", page.text)[1]))
    address = html.unescape(re.search(r'href="([^"]*)">This answer as JSON', page.text)[1])

    served, printed = server.http.get(address).json(), cli(*words, "--json")
    assert printed.status == 0, printed.stderr
    if command == "predict":  # a page always has advice, and --json only if it is asked for
        advised = json.loads(cli(*words, "--json", "--advice").stdout)
        assert served[0].pop("advice") == advised[0]["advice"]
    assert served == json.loads(printed.stdout)

    cells, terminal = cells_of(page.text), cli(*words, "--verbose").stdout
    assert set(shown(served)) <= set(cells)
    if command not in ("plan", "local"):  # whose terminal has only some rows of a long table
        assert [cell for cell in cells if cell not in terminal] == []
    assert [figure for figure in shown(served) if figure not in terminal] == []


@pytest.mark.parametrize("command", ["predict", "plan", "simulate", "local"])
def test_each_field_of_a_form_is_a_flag_of_its_command(command):
    parameters = typer.main.get_command(build_app()).commands[command.replace("local", "plan")].params
    flags = {flag for parameter in parameters for flag in parameter.opts}
    fields = declared_for(command)
    assert {field.metadata["flag"] or f"--{name.replace('_', '-')}" for name, field in fields.items()} <= flags
