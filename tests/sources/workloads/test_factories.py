import pytest
import torch

from runcast.base.errors import RuncastError
from runcast.sources.workloads import factories
from runcast.sources.workloads.loading import load_workload
from runcast.trace.workload_options import Options


@pytest.fixture
def load(tmp_path):
    def from_source(body, name="make", weights=False, **options):
        (tmp_path / "model.py").write_text(f"import torch\nfrom torch import nn\n{body}\n")
        return load_workload(f"{tmp_path / 'model.py'}:{name}", options=Options(**options), weights=weights)

    return from_source


def test_a_small_model_keeps_its_weights_and_its_prints_leave_stdout(load, capsys):
    workload = load("def make():\n print('hello')\n return nn.Linear(4, 2), (torch.ones(3, 4),), {}")
    assert not workload.module.weight.is_meta
    assert workload.options.batch == 3
    assert capsys.readouterr().out == ""


def test_a_model_too_large_for_the_machine_is_built_without_weights(load):
    workload = load(
        "def make():\n"
        " rates = torch.linspace(0, 0.5, 3).tolist()\n"
        " model = nn.Sequential(nn.Linear(8, 2**20), nn.Linear(2**20, 2**20), nn.Dropout(rates[1]))\n"
        " return model.to('cpu', torch.float16), (torch.ones(1, 8).half(),), {}"
    )
    assert all(weight.is_meta and weight.dtype == torch.float16 for weight in workload.module.parameters())
    assert workload.module[2].p == 0.25


def test_a_factory_that_reads_its_weights_gets_real_ones(load, monkeypatch):
    monkeypatch.setattr(factories, "REAL_BYTES", 0)
    workload = load("def make():\n m = nn.Linear(256, 256)\n m.weight.std().item()\n return m, torch.ones(1, 256)")
    assert not workload.module.weight.is_meta


def test_sizes_reach_a_factory_that_takes_them(load):
    workload = load("def make(batch=1):\n return nn.Linear(batch, 2), (torch.ones(batch, batch),), {}", batch=5)
    assert workload.module.in_features == 5
    assert workload.notes == ()


def test_other_factories_have_their_inputs_repeated_with_a_note(load):
    workload = load("def make():\n return nn.Linear(4, 2), (torch.ones(2, 4),), {}", batch=7)
    assert workload.args[0].shape == (7, 4)
    assert "batch 7" in workload.notes[0]


@pytest.mark.parametrize(
    ("body", "name", "message"),
    [
        ("def make():\n raise KeyError('boom')", "make", "failed at line 4: KeyError: 'boom'"),
        ("def make():\n raise SystemExit(0)", "make", "failed at line 4: SystemExit"),
        ("def make(:", "make", "importing .*SyntaxError"),
        ("def make():\n return 1, 2", "make", r"must return \(module, args, kwargs\), but returned \(int, int\)"),
        ("def make():\n pass", "mkae", "Did you mean make"),
    ],
)
def test_a_bad_factory_names_the_cause(load, body, name, message):
    with pytest.raises(RuncastError, match=message):
        load(body, name)


def test_command_line_takes_a_loss_by_name(cli, tmp_path):
    (path := tmp_path / "own.py").write_text("import torch\ndef make(): return torch.nn.Linear(8, 4), torch.ones(2, 8)")
    train = ("profile", f"{path}:make", "--mode", "train", "--top", 50, "--loss")
    assert "nll_loss" in cli(*train, "Cross_Entropy", "-v").stdout
    assert "mse_loss" in cli(*train, "mse", "-v").stdout
    assert "Choose from cross-entropy, mse" in cli(*train, "hinge").stderr
    assert "--loss needs --mode train" in cli("predict", f"{path}:make", "--on", "l4", "--loss", "mse").stderr
