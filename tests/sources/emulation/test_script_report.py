import html
import json
import re

import pytest

from runcast.base.units import format_bytes


def test_each_device_is_drawn_from_its_own_run_and_the_optimizer_is_named(project, cli):
    (project / "job.py").write_text("""
from head import *
optimizer = torch.optim.RMSprop(model.parameters())
for step in range(100):
    with torch.autocast("cuda", torch.bfloat16 if torch.cuda.is_bf16_supported() else torch.float16):
        logits = forward(2**16 if torch.cuda.is_bf16_supported() else 2**10)
    logits.mean().backward()
    optimizer.step()
""")
    large, small = json.loads(cli("run", "--on", "h100-sxm,t4", "--json", "--html", "job.html", "job.py").stdout)
    page = (project / "job.html").read_text()
    assert "amp-bf16, RMSprop, eager engine" in page
    assert "t4: The script runs differently on this device: train, batch 1024, amp-fp16, RMSprop." in page
    charts = [
        json.loads(html.unescape(each)) for each in re.findall(r'<div class="chart"[^>]*data-figure="(.*?)"', page)
    ]
    flames = [chart["data"][0] for chart in charts if chart["data"][0].get("type") == "icicle"]
    for flame, found in zip(flames, (large, small), strict=True):
        assert sum(flame["values"]) == pytest.approx(found["seconds"], rel=0.01)
    assert format_bytes(small["memory"]["activations_bytes"]) in page


def test_a_copy_to_the_host_is_a_part_of_its_phase(run_loop):
    found = run_loop("""
        for step in range(100):
            logits = forward()
            (logits - logits.detach().cpu().cuda()).mean().backward()
            optimizer.step()
        """)
    assert found.phase_seconds["communication"] == 0
    assert found.phase_seconds["forward"] > found.bound_seconds["link"] > 0


def test_mfu_counts_only_the_keys_in_a_window(run_loop):
    lines = """
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention
        fused = torch.randn(1, 16384, 3, 8, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        optimizer = torch.optim.SGD([fused])
        mask = create_block_mask(lambda b, h, q, k: (q >= k) & (q - k < 1024), None, None, 16384, 16384, device="cuda")
        for step in range(100):
            torch.compile(flex_attention)(*fused.permute(2, 0, 3, 1, 4), block_mask=mask).sum().backward()
            optimizer.step()
        """
    found = run_loop(lines, on="h100-sxm")
    flops = 2 * 6 * 8 * 16384 * 1024 * 128  # two products forward, and four backward
    assert found.mfu == pytest.approx(flops / found.seconds / 989.4e12, rel=0.1)


def test_convolutions_are_priced_without_tf32_where_the_script_turns_it_off(run_loop):
    lines = """
        torch.backends.cudnn.allow_tf32 = {}
        layer = torch.nn.Conv2d(1024, 1024, 1).cuda()
        optimizer = torch.optim.SGD(layer.parameters())
        for step in range(100):
            layer(torch.randn(64, 1024, 32, 32, device="cuda")).mean().backward()
            optimizer.step()
        """
    exact, fast = (run_loop(lines.format(allowed), on="a100-sxm-80gb") for allowed in (False, True))
    at_fp32_peak = 2 * 2 * 64 * 32 * 32 * 1024**2 / 19.5e12
    assert fast.seconds < at_fp32_peak < exact.seconds
