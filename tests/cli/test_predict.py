import json
import subprocess
import sys

import pytest

import runcast

HOSTILE = "<img src=x onerror=alert(1)>[bold]"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("profile") / "run.json"
    runcast.profile("distilgpt2", mode="generate", batch=2, seq=64, new_tokens=8, dtype="bf16").save(path)
    return path


def test_preset_prints_every_figure_within_80_columns(cli):
    workload = ("--mode", "train", "--batch", 8, "--dtype", "amp-fp16")
    result = cli("predict", "distilgpt2", *workload, "--on", "t4,h100-sxm", "--verbose")
    assert result.status == 0
    for expected in ("80% interval", "Tokens/s", "Fits", "Bound", "lm_head", "optimizer state", "h100-sxm"):
        assert expected in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 80


def test_json_is_a_list_with_pythons_names_and_an_error_for_a_missing_dtype(cli, saved):
    result = cli("predict", saved, "--on", "t4", "--on", "L4", "--engine", "serving", "--tp", 2, "--json")
    t4, l4 = json.loads(result.stdout)
    assert result.status == 0
    assert t4["seconds"] is None
    assert "bf16" in t4["error"]
    assert l4 == runcast.predict(saved, on="l4", engine="serving", tp=2).to_dict() | {"measured": []}


def test_status_is_2_only_when_no_device_can_run_it(cli, saved):
    assert "t4 has no bf16" in cli("predict", saved, "--on", "t4,l4").stdout
    result = cli("predict", saved, "--on", "t4,v100-pcie-32gb", "--json")
    assert result.status == 2
    assert [each["seconds"] for each in json.loads(result.stdout)] == [None, None]
    assert "bf16" in result.stderr


def test_flags_take_units_and_decimal_commas(cli, saved):
    flags = ("--measured", "l4=50ms", "--price", "l4=0,50,h100-sxm=3", "--tokens", "1.6M")
    l4, h100 = json.loads(cli("predict", saved, "--on", "l4,h100-sxm", *flags, "--json").stdout)
    assert l4["seconds"] == pytest.approx(0.05)
    assert l4["job_cost"] == pytest.approx(100_000 * 0.05 / 3600 * 0.5)
    assert h100["job_cost"] == pytest.approx(3 * h100["job_hours"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("gpt2", "--on", "h10"), 'unknown device "h10"'),
        (("gpt2", "--on", "t4", "--batch", 0), "batch must be"),
        (("gpt2", "--on", "t4", "--seq", 5000), "1,024|1024"),
        (("gpt2", "--on", "t4", "--measured", "212ms"), "rtx-3090=212ms"),
        (("gpt2", "--on", "t4", "--measured", "l4=fast"), "as a time"),
        (("gpt2", "--on", "t4", "--price", "l4=1,l4=2"), "two values for l4"),
        (("gpt2", "--on", "t4", "--prices", "absent.csv"), "absent.csv"),
        (("absent.json", "--on", "t4"), "absent.json"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_cause(cli, arguments, message):
    result = cli("predict", *arguments)
    assert (result.status, result.stdout) == (2, "")
    assert any(each in result.stderr for each in message.split("|"))


@pytest.mark.parametrize("command", [("predict", "--on", "all", "-v"), ("plan", "--on", "l4", "--max-devices", "1")])
def test_saved_profile_never_imports_torch_or_what_draws_a_page(saved, command):
    barred = ["torch", "plotly", "runcast.views.html", "runcast.views.charts"]
    code = f"import sys; sys.modules.update(dict.fromkeys({barred})); from runcast.cli.main import main; main()"
    result = subprocess.run([sys.executable, "-c", code, *command, saved], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "l4" in result.stdout


@pytest.mark.parametrize(("command", "charts"), [("predict", 4), ("plan", 1)])
def test_page_has_its_charts_keeps_names_as_text_and_spares_an_old_file(cli, saved, tmp_path, command, charts):
    named, page = tmp_path / "named.json", tmp_path / "page.html"
    named.write_text(json.dumps(json.loads(saved.read_text()) | {"name": HOSTILE}))
    arguments = (command, named, "--on", "l4,t4", "--batch", 2, "--html", page)
    assert HOSTILE in cli(*arguments).stdout
    html = page.read_text()
    assert html.count('<div class="chart"') == charts
    assert "<img src=x" not in html
    assert "--overwrite" in cli(*arguments).stderr


def test_plan_prints_the_best_and_exits_with_1_without_one(cli, saved, tmp_path):
    prices = tmp_path / "prices.csv"
    prices.write_text(cli("plan", "--prices-template").stdout.replace("\nl4,\n", "\nl4,0.7\n"))
    common = ("plan", saved, "--on", "l4", "--prices", prices, "--max-devices", 1)
    found = cli(*common, "--max-latency", "100ms", "--max-memory", "8GB", "--verbose")
    assert found.status == 0
    for expected in ("is l4 at batch", "Cost/M tokens", "Max batch", "Max context"):
        assert expected in found.stdout
    missed = cli(*common, "--max-latency", "1ms", "--json")
    assert missed.status == 1
    assert json.loads(missed.stdout)["closest"]["batch"] == 1
    assert "the latency limit of 1 ms" in missed.stderr


def test_a_price_that_would_overflow_is_refused(cli):
    result = cli("predict", "gpt2", "--on", "t4", "--price", "t4=1e308", "--tokens", "300B", "--json")
    assert (result.status, "the price of t4 is out of range" in result.stderr) == (2, True)
