import runpy
from pathlib import Path

import torch

from runcast.placement.ranges import range_planner
from runcast.placement.ranges.contenders import Contender


def test_speed_up_a_cpu_model(capsys, monkeypatch):
    # Whether a backend beats eager depends on the machine. Here one always does, so that its answers are checked.
    monkeypatch.setattr(range_planner, "beats_eager", lambda samples, name: True)
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "speed_up_a_cpu_model.py"))
    fast, model, served, call = names["fast"], names["model"], [], Contender.__call__
    monkeypatch.setattr(Contender, "__call__", lambda self, tensors: served.append(self.name) or call(self, tensors))
    images = torch.randn(5, 3, 64, 64)
    torch.testing.assert_close(fast(images), model(images), rtol=1e-4, atol=1e-4)
    assert len(served) == 1
    assert not [backend for backend in fast.report.backends if backend.status == "dropped"]
    printed = capsys.readouterr().out
    assert "As one graph, for batch 1 to 1024" in printed
    assert f"After refresh: {fast.report.speedup:.1f}x eager" in printed
