import json
import time
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from runcast.base.errors import RuncastError
from runcast.compat import deepspeed
from runcast.compat.deepspeed import DeepSpeedFlopsProfilerConfig, FlopsProfiler, attach_profiler, get_model_profile

QUIET = {"print_profile": False, "as_string": False}


class Call(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, *args):
        return self.function(self, *args)


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))


MLP_MACS = 8 * 16 + 16 * 4


def summary_of(report):
    pairs = (line.split(":  ", 1) for line in report.split("Aggregated")[0].splitlines() if ":  " in line)
    return {label.split(" = ")[0]: value.strip() for label, value in pairs}


def test_strings_match_deepspeeds():
    assert get_model_profile(nn.Linear(1000, 1234), (1, 1000), print_profile=False) == (
        "2.47 M",
        "1.23 MMACs",
        "1.24 M",
    )


@pytest.mark.parametrize(
    ("helper", "arguments", "text"),
    [
        ("number_to_string", (0,), "0 "),
        ("number_to_string", (1500, "M", 4), "0.0015 M"),
        ("flops_to_string", (2e12,), "2 TFLOPS"),
        ("macs_to_string", (1234,), "1.23 KMACs"),
        ("params_to_string", (7.1e9,), "7.1 B"),
        ("params_to_string", (5e8, "B"), "0.5 B"),
        ("params_to_string", (12,), "12"),
        ("duration_to_string", (0.0125,), "12.5 ms"),
        ("duration_to_string", (3e-5,), "30 us"),
        ("bytes_to_string", (2.5e9,), "2.5 GB"),
    ],
)
def test_helpers_spell_numbers_as_deepspeed_does(helper, arguments, text):
    assert getattr(deepspeed, helper)(*arguments) == text


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_generate_mode_counts_every_step(device):
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=100, bos_token_id=1, eos_token_id=1)
    kwargs = {"input_ids": torch.full((1, 4), 5), "max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    with torch.device(device):
        model = transformers.GPT2LMHeadModel(config)
    assert get_model_profile(model, kwargs=kwargs, mode="generate", **QUIET)[1] == 85_056


@pytest.mark.parametrize(
    ("model", "shape", "macs"),
    [
        (nn.Conv2d(3, 4, 3), (3, 8, 8), 3888),
        (Call(lambda _, x: F.conv2d(x, torch.ones(4, 3, 3, 3), stride=[2, 2])), (1, 3, 8, 8), 972),
        (Call(lambda _, q: F.scaled_dot_product_attention(q, q, q)), (1, 2, 8, 4), 1024),
        (nn.LSTM(10, 20), (5, 3, 10), 36_000),
        (nn.Sequential(*map(nn.Sequential, [nn.Linear(100, 100)] * 3)), (1, 100), 30_000),
    ],
)
def test_counts_are_right_and_the_same_each_time(model, shape, macs):
    assert [get_model_profile(model, shape, **QUIET)[1] for _ in range(2)] == [macs, macs]


def test_ignored_modules_leave_the_total():
    model = nn.Sequential(nn.Linear(4, 4))
    assert get_model_profile(model, (1, 4), ignore_modules=[nn.Linear], **QUIET) == (0, 0, 20)


def test_a_failed_profile_leaves_nothing_behind():
    model = nn.Linear(4, 4).eval()
    before = set(vars(model))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        get_model_profile(model, (1, 5), warm_up=0)
    assert set(vars(model)) == before
    assert not model._forward_hooks
    assert get_model_profile(nn.Linear(4, 4), (1, 4), **QUIET)[1] == 16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "gpt2"}, "must be a torch.nn.Module"),
        ({"model": mlp()}, "needs inputs"),
        ({"model": mlp(), "input_shape": [1, 8]}, "must be a tuple"),
        ({"model": mlp(), "input_shape": (1, 8), "mode": "train"}, "mode must be"),
    ],
)
def test_bad_calls_fail_an_assertion_that_names_the_cause(arguments, message):
    with pytest.raises(AssertionError, match=message):
        get_model_profile(**arguments)


def test_only_the_models_forward_pass_is_counted_and_training_goes_on():
    model, teacher = Call(lambda self, x: checkpoint(self.body, x, use_reentrant=False), body=mlp()), mlp()
    profiler = FlopsProfiler(model)
    profiler.start_profile()
    x = torch.ones(2, 8)
    (model(x) @ teacher(x).T).sum().backward()
    assert profiler.get_total_macs() == 2 * MLP_MACS
    assert model.body[0].weight.grad.any()
    assert (model.body[0].__macs__, deepspeed.get_module_macs(model.body)) == (2 * 8 * 16, 2 * MLP_MACS)
    profiler.reset_profile()
    model(x[:1])
    profiler.stop_profile()
    model(x)
    assert profiler.get_total_macs() == MLP_MACS
    assert profiler.get_total_params(as_string=True) == "212"
    profiler.end_profile()
    assert not hasattr(model, "__flops__")
    with pytest.raises(RuncastError, match="between start_profile"):
        profiler.get_total_flops()


def test_a_profile_that_was_never_ended_does_not_double_the_next():
    from runcast.compat.deepspeed.profiler import get_model_profile

    model = mlp()
    FlopsProfiler(model).start_profile()
    assert get_model_profile(model, (1, 8), **QUIET)[1] == MLP_MACS
    assert model(torch.ones(1, 8)).shape == (1, 4)


def test_a_part_called_on_its_own_is_in_the_models_latency(monkeypatch):
    now = SimpleNamespace(seconds=0.0)

    def taking(seconds):
        return Call(lambda _: setattr(now, "seconds", now.seconds + seconds))

    model = Call(lambda self: self.decoder(), encoder=taking(5), decoder=taking(2))
    monkeypatch.setattr(time, "perf_counter", lambda: now.seconds)
    profiler = FlopsProfiler(model)
    profiler.start_profile()
    model.encoder()
    model()
    assert profiler.get_total_duration() == 7
    assert deepspeed.get_module_duration(model.decoder) == 2
    profiler.end_profile()


def test_the_report_has_deepspeeds_sections_and_labels(tmp_path, capsys):
    path = tmp_path / "new" / "report.txt"
    get_model_profile(mlp(), (1, 8), output_file=path, top_modules=2, warm_up=3)
    report = path.read_text()
    assert capsys.readouterr().out == ""
    assert "Profile Summary at step 3:" in report
    assert f"{'fwd MACs per GPU: ':<70}  192 MACs" in report
    assert "    MACs        - {'Linear': '192 MACs', 'ReLU': '0 MACs'}" in report
    assert "(0): Linear(144 = 67.92% Params, 128 MACs = 66.67% MACs, " in report
    assert "in_features=8, out_features=16, bias=True)" in report


def test_an_engines_sizes_and_timers_reach_the_report(capsys):
    engine = SimpleNamespace(world_size=8, dp_world_size=4, mp_world_size=2, train_micro_batch_size_per_gpu=lambda: 3)
    engine.wall_clock_breakdown = lambda: True
    engine.timers = lambda name: SimpleNamespace(elapsed=lambda reset: {"fwd": 100, "bwd": 300, "step": 100}[name])
    profiler = FlopsProfiler(mlp(), engine)
    profiler.start_profile()
    profiler.model(torch.ones(3, 8))
    profiler.print_model_profile(detailed=False)
    report = capsys.readouterr().out
    figures = summary_of(report)
    assert (figures["params of model"], figures["iter latency"], figures["samples/second"]) == ("424", "500 ms", "24.0")
    assert "Detailed Profile" not in report
    assert profiler.macs == 3 * MLP_MACS


def test_the_config_object_profiles_its_step_and_no_other(tmp_path, capsys):
    (tmp_path / "ds.json").write_text(json.dumps({"fp16": {}, "flops_profiler": {"enabled": True, "profile_step": 2}}))
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    attach_profiler(model, optimizer, tmp_path / "ds.json")
    printed = []
    for step in range(4):
        with torch.no_grad():
            model(torch.ones(50, 8))
        model(torch.ones(step + 1, 8)).sum().backward()
        optimizer.step()
        printed.append(capsys.readouterr().out)
    assert [bool(text) for text in printed] == [False, False, True, False]
    figures = summary_of(printed[2])
    assert (figures["batch size per GPU"], figures["fwd MACs per GPU"]) == ("3", f"{3 * MLP_MACS} MACs")
    assert figures["bwd latency"] != "0 s"
    assert not model._forward_hooks


def test_config_defaults_and_mistakes():
    config = DeepSpeedFlopsProfilerConfig({"train_batch_size": 8})
    assert (config.enabled, config.profile_step, config.module_depth, config.detailed) == (False, 1, -1, True)
    with pytest.raises(RuncastError, match="Did you mean profile_step"):
        DeepSpeedFlopsProfilerConfig({"flops_profiler": {"profile_steps": 2}})
    with pytest.raises(RuncastError, match=r"enabled.*valid boolean"):
        DeepSpeedFlopsProfilerConfig({"enabled": "yes"})
