import runpy
from pathlib import Path

import torch

from runcast.placement.ranges import winners
from runcast.placement.ranges.contenders import Contender


def test_speed_up_a_cpu_model(capsys, monkeypatch):
    # Whether a backend beats eager depends on the machine. Here one always does, so that its answers are checked.
    monkeypatch.setattr(winners, "beats_eager", lambda samples, name: True)
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "speed_up_a_cpu_model.py"))
    fast, model, served, call = names["fast"], names["model"], [], Contender.__call__
    monkeypatch.setattr(Contender, "__call__", lambda self, tensors: served.append(self.name) or call(self, tensors))
    images = torch.randn(5, 3, 64, 64)
    torch.testing.assert_close(fast(images), model(images), rtol=1e-4, atol=1e-4)
    assert len(served) == 1  # so it has compiled the new weights, unasked
    contenders = {each.name: each for each in fast.report.ranges[0].contenders}
    assert contenders[served[0]].status == "used"
    for name in ("onnxruntime", "openvino"):  # each of them ran the whole model, and was right
        assert contenders[name].relative_error < 1e-4, contenders[name].reason
    assert not [backend for backend in fast.report.backends if backend.status == "dropped"]
    assert not any("forward" in vars(module) for module in model.modules())  # the user's model is as it was

    before = fast(images)
    with torch.no_grad():
        model[-1].bias += 1
    torch.testing.assert_close(fast(images), before + 1, rtol=1e-4, atol=1e-4)

    printed = capsys.readouterr().out
    assert "As one graph, for batch 1 to 1024" in printed
    seconds = fast.report.race_seconds
    assert f"With the new weights: {seconds['eager'] / seconds[fast.report.winner]:.1f}x eager" in printed
