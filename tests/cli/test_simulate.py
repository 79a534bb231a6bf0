import json

import pytest


@pytest.fixture(scope="module")
def saved(llama, tmp_path_factory):
    path = tmp_path_factory.mktemp("profile") / "run.json"
    llama(mode="generate", batch=2, seq=8, new_tokens=3).save(path)
    return path


def test_json_is_a_list_with_an_object_for_each_device(cli, saved):
    result = cli("simulate", saved, "--on", "l4,t4", "--rate", 5, "--seq", 100, "--new-tokens", 20, "--json")
    l4, t4 = json.loads(result.stdout)
    assert result.status == 0
    assert (l4["requests_per_second"], l4["output_tokens_per_second"]) == (5, 100)
    assert 0 < l4["tpot_seconds"] <= l4["tpot_p99_seconds"] < l4["ttft_seconds"] <= l4["ttft_p99_seconds"]
    assert "no bf16" in t4["error"]


def test_an_overload_is_shown_and_drawn(cli, saved, tmp_path):
    result = cli("simulate", saved, "--on", "l4", "--rate", "5k", "--seq", 2000, "--html", tmp_path / "load.html", "-v")
    assert "Overloaded. The highest rate that holds is" in result.stdout
    assert "Time to first token" not in result.stdout
    assert (tmp_path / "load.html").read_text().count("data-figure=") == 4


def test_a_file_is_replayed_at_its_own_times(cli, saved, tmp_path):
    (path := tmp_path / "trace.csv").write_text("arrival_s,input_tokens,output_tokens\n0,100,10\n60,300,30\n")
    (result,) = json.loads(cli("simulate", saved, "--on", "l4", "--requests", path, "--json").stdout)
    assert result["output_tokens_per_second"] == pytest.approx(40 / 60, rel=0.01)
    assert "2 requests" in cli("simulate", saved, "--on", "l4", "--requests", path).stdout


def test_a_load_that_no_device_can_serve_is_an_error(cli, saved):
    result = cli("simulate", saved, "--on", "l4", "--rate", 1, "--seq", 99999)
    assert (result.status, result.stdout) == (2, "")
    assert "longer than the model's context" in result.stderr


def test_a_plan_for_a_rate_prints_its_command_on_one_line(cli, saved, tmp_path):
    asked = ("plan", saved, "--on", "l4", "--rate", 50, "--seq", 512, "--new-tokens", 16, "--kv-cache-dtype", "fp8")
    command = json.loads(cli(*asked, "--max-first-token", "500ms", "--json").stdout)["best"]["command"]
    assert command in cli(*asked, "--max-first-token", "500ms", "--html", tmp_path / "plan.html").stdout.splitlines()
    assert "vllm serve" in (tmp_path / "plan.html").read_text()
    assert cli(*asked, "--engine", "sglang", "--max-first-token", "1ms", "--max-devices", 1).status == 1
