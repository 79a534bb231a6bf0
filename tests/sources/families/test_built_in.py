"""The built-in traces are those that the tracer gives, at sizes that they were not made from."""

import json
import random
import subprocess
import sys
from collections import Counter
from math import prod

import pytest

from runcast.base.errors import RuncastError
from runcast.sources.families import built_in
from runcast.sources.inputs import ModelInputs
from runcast.sources.model import ModelSource
from runcast.sources.workloads.naming import find_published
from runcast.sources.workloads.presets import PRESETS
from runcast.trace.families.sizes import Size
from runcast.trace.families.span import with_size
from runcast.trace.trace_reading import own_trace_from
from runcast.trace.trace_writing import call_document
from runcast.trace.workload_options import SHORT_GENERATION, Options

_QUICK = Size(batch=11, seq=3000, new_tokens=300)
_WITHOUT_TORCH = (
    "import sys; from runcast.cli.main import main\ntry: main()\nfinally: assert 'torch' not in sys.modules"
)


def _shallowest_of_each_architecture():
    def depth(name):
        return prod(
            PRESETS[name].get(key, 1) for key in ("num_hidden_layers", "n_layer", "num_layers", "encoder_layers")
        )

    return sorted({PRESETS[name]["model_type"]: name for name in sorted(PRESETS, key=depth, reverse=True)}.values())


def _rotary_calls(trace):
    return [call_document(op.call) for op in trace.segments[0].ops if op.module.endswith("rotary_emb")]


def _in_any_order(trace):
    def work(segment):
        ops = Counter((op.module, op.phase, json.dumps(call_document(op.call))) for op in segment.ops)
        return ops, Counter((each.size_bytes, each.role, each.name) for each in segment.storages), segment.steps

    return [work(segment) for segment in trace.segments], trace.parameters, trace.options


@pytest.fixture
def check(differences):
    def one_of(preset, members):
        draw = random.Random(preset)
        listed = draw.choice(members)
        ranges = zip(listed.span.least, listed.span.most, _QUICK, strict=True)
        size = Size(*(draw.randint(least, max(least, min(most, quick))) for least, most, quick in ranges))
        workload = with_size(Options(**draw.choice(listed.workloads)), size)
        shipped = own_trace_from(built_in.built_in_document(find_published(preset), workload))
        traced = ModelSource(preset, ModelInputs()).traced(workload)
        stale = f"{workload}: run scripts/write_preset_traces.py {preset}"
        if _rotary_calls(shipped) == _rotary_calls(traced):
            assert not differences(shipped, traced), stale
        else:  # Gemma makes its rotary tables in the order of a set, which differs from process to process
            is_same_work = _in_any_order(shipped) == _in_any_order(traced)
            assert is_same_work, stale

    return one_of


@pytest.mark.parametrize("preset", PRESETS)
def test_every_presets_forward_pass_is_what_the_tracer_gives(check, preset):
    check(preset, [each for each in built_in.listing(preset) if {} in each.workloads])


@pytest.mark.parametrize("preset", _shallowest_of_each_architecture())
def test_each_architectures_training_and_generation_are_what_the_tracer_gives(check, preset):
    for mode in ("train", "generate"):
        if members := [each for each in built_in.listing(preset) if each.workloads[0].get("mode") == mode]:
            check(preset, members)
        else:
            with pytest.raises(RuncastError, match="generate"):
                ModelSource(preset, ModelInputs()).traced(Options(**SHORT_GENERATION))


def test_no_file_is_left_from_a_preset_that_is_gone():
    assert set(built_in.FOLDER.iterdir()) == set(map(built_in.path_of, PRESETS))


@pytest.mark.parametrize(
    "question",
    [
        "predict llama-3.1-8b --seq 777 --batch 3 --dtype bf16 --on l40s",
        "predict llama-3.1-8b --mode train --seq 2048 --on rtx-4090",
        "predict qwen3-8b --mode generate --new-tokens 100 --quantize int4 --on l4",
        "simulate qwen3-8b --rate 2 --on l40s",
        "profile resnet-50 --batch 64",
    ],
)
def test_first_question_about_a_preset_needs_no_torch(question):
    answer = subprocess.run([sys.executable, "-c", _WITHOUT_TORCH, *question.split()], capture_output=True, text=True)
    assert answer.returncode == 0, answer.stderr
    assert "Not tried" not in answer.stdout


def test_length_past_the_models_limit_is_still_refused(cli):
    assert "limit of 1024 positions" in cli("predict", "gpt2", "--seq", 1025, "--on", "l4").stderr


def test_config_in_a_folder_with_a_presets_name_is_its_own_model(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "gpt2").mkdir()
    config = {"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 10}
    (folder / "config.json").write_text(json.dumps(config))
    assert json.loads(cli("profile", "gpt2", "--json").stdout)["params"] < 10_000


def test_without_the_cache_a_preset_is_traced_here(cli, monkeypatch):
    traced = []
    monkeypatch.setattr(ModelSource, "traced", lambda *both, run=ModelSource.traced: traced.append(both) or run(*both))
    assert (cli("profile", "distilgpt2", "--json").status, len(traced)) == (0, 0)
    monkeypatch.setenv("RUNCAST_NO_CACHE", "1")
    assert (cli("profile", "distilgpt2", "--json").status, len(traced)) == (0, 1)
