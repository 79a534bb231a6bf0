import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import runcast
from runcast.sources.model import ModelSource
from runcast.sources.workloads import trace_cache
from runcast.trace.summary import trace_of

CONFIG = {"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 2, "vocab_size": 100}


@pytest.fixture(autouse=True)
def without_families(monkeypatch):
    """A family would answer in place of the entries that these tests are about."""
    monkeypatch.setattr(ModelSource, "_family_entry", lambda *_: None)


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return path


@pytest.fixture
def entries(runcast_home):
    return lambda: sorted((runcast_home / "cache" / "traces").glob("*.json"))


@pytest.fixture
def macs(cli):
    return lambda *arguments: json.loads(cli("profile", *arguments, "--json").stdout)["macs"]


@pytest.mark.parametrize("mode", ["forward", "train", "generate"])
def test_second_question_gets_the_same_answer_without_torch(cli, config, mode):
    question = ["predict", str(config), "--mode", mode, "--on", "l4,h100-sxm", "--json"]
    first = cli(*question)
    code = "import sys; from runcast.cli.main import main\ntry: main()\nfinally: assert 'torch' not in sys.modules"
    second = subprocess.run([sys.executable, "-c", code, *question], capture_output=True, text=True)
    assert (second.returncode, second.stdout) == (0, first.stdout), second.stderr


def test_config_options_and_installation_are_in_the_key(macs, config, entries, monkeypatch):
    first = macs(config)
    assert macs(config, "--batch", 2) == 2 * first
    config.write_text(json.dumps(CONFIG | {"n_layer": 3}))
    assert macs(config) > first
    monkeypatch.setattr(trace_cache, "_installation", lambda: "another torch")
    macs(config)
    assert len(entries()) == 4


def test_users_code_is_never_kept(macs, config, tmp_path, entries):
    code = tmp_path / "own.py"
    source = "import torch\ndef make(): return torch.nn.Linear(8, {0}), torch.ones(1, 8)\n"
    source += "def loss(output): return (output.logits @ output.logits.new_ones(100, {0})).sum()\n"
    found = []
    for width in (2, 3):
        code.write_text(source.format(width))
        found.append((macs(f"{code}:make"), macs(config, "--mode", "train", "--loss", f"{code}:loss")))
    assert [each[0] for each in found] == [16, 24]
    assert found[1][1] - found[0][1] == 2 * 128 * 100
    runcast.profile(config)  # this program has loaded torch, and may have patched it
    assert not entries()


def test_edit_to_a_models_source_file_is_seen(config, tmp_path, monkeypatch):
    (source := tmp_path / "modeling_edited.py").write_text("class Layer: pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    trace_cache.write_entry(
        entry := tmp_path / "a" / "b.json", trace_of(runcast.profile(config)), [__import__(source.stem).Layer]
    )
    assert trace_cache.read_entry(entry) is not None
    source.write_text("class Layer: edited = True\n")
    assert trace_cache.read_entry(entry) is None


@pytest.mark.parametrize("damage", ["", '{"sources": {}}', "[]"])
def test_damaged_entry_is_traced_again(macs, config, entries, damage):
    first = macs(config)
    entries()[0].write_text(damage)
    assert macs(config) == first
    assert trace_cache.read_entry(entries()[0]) is not None


def test_cache_that_cannot_be_written_changes_no_answer(macs, config, runcast_home):
    (runcast_home / "cache").write_text("in the way")
    assert macs(config) == runcast.profile(config).macs


def test_least_recently_used_entry_goes_first(macs, config, entries, monkeypatch):
    macs(config, "--batch", 2)
    (old,) = entries()
    macs(config, "--batch", 3)
    (unused,) = set(entries()) - {old}
    for path, seconds in ((old, 1), (unused, 2)):
        os.utime(path, (seconds, seconds))
    macs(config, "--batch", 2)
    monkeypatch.setattr(trace_cache, "MAX_BYTES", 2.5 * old.stat().st_size)
    macs(config, "--batch", 4)
    assert (len(entries()), old.exists(), unused.exists()) == (2, True, False)


def test_readers_among_writers_see_a_whole_entry(config, tmp_path):
    trace, entry = trace_of(runcast.profile(config)), tmp_path / "cache" / "entry.json"

    def write_then_read(_):
        trace_cache.write_entry(entry, trace, [])
        return len(trace_cache.read_entry(entry).segments[0].ops)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_then_read, range(24))) == {len(trace.segments[0].ops)}
    assert list(entry.parent.iterdir()) == [entry]


def test_entry_with_a_changed_number_is_traced_again(macs, config, entries):
    first = macs(config)
    text = entries()[0].read_text()
    assert "192" in text
    entries()[0].write_text(text.replace("192", "193"))
    assert macs(config) == first


def test_a_librarys_environment_variable_changes_no_other_runs_answer():
    def operators(**variables):
        command = [sys.executable, "-m", "runcast", "profile", "timm:test_vit", "--json"]
        return json.loads(subprocess.check_output(command, env=os.environ | variables))["operators"]

    assert "attention" not in operators(TIMM_FUSED_ATTN="0")
    assert "attention" in operators()
