import subprocess
import sys

import torch
from torch import nn

import runcast
from runcast.sources.tracing.logical import autocast
from runcast.trace.summary import trace_of


def calls(profile, name):
    return [op.call for op in trace_of(profile).segments[0].ops if op.call.name == name]


def test_every_operator_that_cuda_autocasts_has_a_policy():
    listed = set(" ".join((autocast.LOWER, autocast.FP32, autocast.FP32_RESULT, autocast.WIDEST, "rms_norm")).split())
    registered = {
        name.removeprefix("aten::") for name in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    }
    # Other libraries' operators, kernels for real CUDA tensors only, and a loss that autocast refuses.
    apart = ("::", "cudnn", "_thnn", "_scaled_dot", "deprecated", "sqrth")
    assert {name for name in registered - listed if not any(word in name for word in apart)} == {"binary_cross_entropy"}


def test_products_run_in_half_precision_and_norms_and_gradients_in_full():
    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 16))
    result = runcast.profile(model, (torch.randn(4, 16),), mode="train", dtype="amp-bf16")
    assert {call.outputs[0].dtype for name in ("addmm", "mm") for call in calls(result, name)} == {"bf16"}
    assert [call.outputs[0].dtype for call in calls(result, "native_layer_norm")] == ["fp32"]
    assert {each.dtype for each in trace_of(result).segments[0].storages if each.role == "gradient"} == {"fp32"}
    assert not torch.is_autocast_enabled("cpu")


def test_a_shared_weight_is_cast_once_and_a_model_may_switch_autocast_off():
    class Mixed(nn.Linear):
        def forward(self, x):
            x = super().forward(super().forward(x))
            with torch.autocast(x.device.type, enabled=False):
                return super().forward(x.float())

    result = runcast.profile(Mixed(16, 16, bias=False), (torch.randn(4, 16),), dtype="amp-fp16")
    assert [call.outputs[0].dtype for call in calls(result, "mm")] == ["fp16", "fp16", "fp32"]
    assert sum(call.outputs[0].shape == (16, 16) for call in calls(result, "_to_copy")) == 1


def test_a_model_that_asks_about_autocast_gets_a_gpus_answer():
    class HalfNorm(nn.Module):
        def forward(self, x):
            if torch.is_autocast_enabled(x.device.type) and torch.is_autocast_enabled():
                x = x.to(torch.get_autocast_dtype(x.device.type))
            with torch.autocast(x.device.type, enabled=False):
                return nn.functional.layer_norm(x, (16,))

    for dtype, expected in (("amp-bf16", "bf16"), ("fp32", "fp32")):
        result = runcast.profile(HalfNorm(), (torch.randn(4, 16),), dtype=dtype, weight_free=True)
        assert [call.outputs[0].dtype for call in calls(result, "native_layer_norm")] == [expected]


def test_torch_compile_still_folds_questions_about_autocast_after_a_profile():
    script = (
        "import runcast, torch; runcast.profile('resnet-18');"
        "torch.compile(lambda x: x + torch.is_autocast_enabled('cpu'), fullgraph=True, backend='eager')(torch.ones(1))"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
