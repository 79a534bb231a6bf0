import json
import subprocess
import sys

import pytest

FACTORY = """
import torch
from torch import nn

class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(100, hidden, bias=False), nn.Linear(hidden, 100, bias=False)

    def forward(self, x):
        return self.down(self.up(x))

def make(last=100):
    return nn.Sequential(Block(100), Block(100), Block(100), Block(last)), (torch.ones(2, 100),), {}

def wider():
    return make(120)

@torch.library.custom_op("profile_command::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x + 1

mystery.register_fake(torch.empty_like)

class Mystery(nn.Module):
    def forward(self, x):
        return mystery(x)

def unknown():
    return Mystery(), (torch.ones(2, 2),), {}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(FACTORY)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    return tmp_path


def test_the_tree_folds_identical_layers_and_fits_80_columns(cli):
    lines = cli("profile", "model.py:wider", "--mode", "train", "--verbose").stdout.splitlines()
    folded = next(line for line in lines if "0..2 Block" in line or "1..2 Block" in line)
    assert folded.split()[3:5] == ["40", "k"]
    assert any("3 Block" in line for line in lines)
    assert {"forward", "backward", "optimizer"} <= {line.split()[0] for line in lines if line.strip()}
    assert max(map(len, lines)) <= 80


def test_depth_and_top_limit_the_rows(cli):
    text = cli("profile", "model.py:wider", "--depth", 1, "--top", 1).stdout
    assert "1 more" in text
    assert "down" not in text
    document = json.loads(cli("profile", "model.py:make", "--depth", 1, "--json").stdout)
    assert list(document["modules"]) == ["", "0", "1", "2", "3"]
    assert document["macs"] == 2 * 8 * 100 * 100


def test_a_saved_profile_prints_the_same_without_torch(cli):
    fresh = cli("profile", "model.py:make", "-o", "run.json", "--json").stdout
    code = "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules)); import runcast.cli.main as m; "
    command = [sys.executable, "-c", code + "m.main()", "profile", "run.json", "--json", "--html", "run.html"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == fresh + "False\n"


def test_strict_fails_on_an_operator_without_a_formula(cli):
    lenient, strict = cli("profile", "model.py:unknown"), cli("profile", "model.py:unknown", "--strict")
    assert (lenient.status, strict.status) == (0, 1)
    assert "profile_command::mystery" in lenient.stdout
    assert "profile_command::mystery" in strict.stderr


@pytest.mark.parametrize("saved", [True, False])
def test_growth_past_the_limit_fails_and_names_the_modules(cli, folder, saved):
    printed = cli("profile", "model.py:make", "-o", "old.json", "--json").stdout
    if not saved:
        (folder / "old.json").write_text(printed, encoding="utf-16")  # as PowerShell redirects it
    against = ("profile", "model.py:wider", "--against", "old.json", "--max-increase")
    assert cli(*against, "5%").status == 0  # MACs grew by exactly 5%
    failed = cli(*against, "4%")
    assert failed.status == 1
    assert "3.up" in failed.stdout.split("Where it grew")[1]
    grown = json.loads(cli(*against, "4%", "--json").stdout)["against"]["grown"]
    assert {change["module"] for change in grown if change["figure"] == "macs"} == {"3.up", "3.down"}


def test_measure_shows_times_and_rates(cli):
    text = cli("profile", "model.py:make", "--mode", "train", "--measure", "--verbose").stdout
    assert all(word in text for word in ("Measured time", "Backward", "FLOP/s"))
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--batch", "0"), "batch must be"),
        (("--seq", "1,024"), "cannot read --seq"),
        (("--dtype", "fp7"), "unknown dtype"),
        (("--new-tokens", "3"), "--new-tokens needs --mode generate"),
        (("--max-increase", "5%"), "Add --against"),
        (("--against", "old.json", "--max-increase", "5"), "like 5%"),
        (("--against", "model.py"), "not valid JSON"),
        (("-o", "model.py"), "already exists"),
        (("-o", "a", "--html", "./a"), "a file of its own"),
    ],
)
def test_bad_input_names_the_cause(cli, folder, arguments, message):
    result = cli("profile", "model.py:make", *arguments)
    assert result.status == 2
    assert message in result.stderr
    assert (folder / "model.py").read_text() == FACTORY


@pytest.mark.parametrize("baseline", ["saved.json", "printed.json"])
def test_losing_quantisation_fails_the_budget(cli, folder, baseline):
    printed = cli("profile", "model.py:make", "--quantize", "int8", "-o", "saved.json", "--json").stdout
    (folder / "printed.json").write_text(printed)
    against = ("profile", "model.py:make", "--against", baseline, "--max-increase", "5%")
    assert cli(*against, "--quantize", "int8").status == 0
    lost = cli(*against)
    assert lost.status == 1
    assert "Failed: Stored weights grew" in lost.stdout


def test_a_budget_cannot_pass_on_operators_that_were_not_counted(cli):
    cli("profile", "model.py:unknown", "-o", "old.json")
    result = cli("profile", "model.py:unknown", "--against", "old.json")
    assert result.status == 1
    assert "without a formula" in " ".join(result.stdout.split("Failed:")[1].split())
