"""A placed module is saved, and runs again without its model."""

import json
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from runcast.base.errors import RuncastError
from runcast.placement.placing import load_placed, place


def test_a_hugging_face_model_comes_back_across_its_range(whole_on, tmp_path):
    from transformers import DistilBertConfig, DistilBertModel

    def text(batch, length):
        mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
        return {"attention_mask": mask.long(), "input_ids": torch.randint(20, (batch, length))}

    model = DistilBertModel(DistilBertConfig(n_layers=1, dim=8, n_heads=2, hidden_dim=8, vocab_size=20)).eval()
    whole_on("onnxruntime", model, (), text(1, 4), examples=[text(3, 9)]).save(tmp_path / "model.placed")
    loaded, inputs = load_placed(tmp_path / "model.placed"), text(2, 6)
    expected = model(**inputs).last_hidden_state
    assert_close(loaded(**inputs).last_hidden_state, expected)
    assert_close(loaded(inputs["input_ids"], inputs["attention_mask"])[0], expected)
    assert loaded.report.ranges[0].axes == {"batch": (1, 3), "length": (4, 9)}
    assert b".py" not in (tmp_path / "model.placed").read_bytes()
    for bad, message in [
        (text(2, 10), "length 4 to 9"),
        ({"input_ids": inputs["input_ids"]}, "saved for the inputs"),
        (inputs | {"input_ids": inputs["input_ids"] + 20}, "index is out of range"),
    ]:
        with pytest.raises(RuncastError, match=message):
            loaded(**bad)


def test_the_file_holds_the_weights_that_the_model_has_when_it_is_saved(whole_on, tmp_path):
    model, x, path = nn.Linear(4, 4), torch.randn(2, 4), tmp_path / "model.placed"
    fast = whole_on("openvino", model, x)
    for _ in range(2):
        model.weight.data.add_(1)
        fast.save(path)
        assert_close(load_placed(path)(x), model(x))
    with pytest.raises(RuncastError, match="NaN"):
        load_placed(path)(x * torch.nan)
    path.write_bytes(path.read_bytes().replace(model.weight.detach().numpy().tobytes()[:4], b"\0" * 4))
    with pytest.raises(RuncastError, match="damaged"):
        load_placed(path)


def test_a_module_that_was_saved_in_version_1_still_runs(need_backend):
    need_backend("onnxruntime")
    loaded = load_placed(Path(__file__).parents[2] / "stored" / "runcast-placed-module-v1" / "linear.placed")
    assert loaded(torch.ones(3, 4)).tolist() == [[0 + 1 + 2 + 3 + 1, 4 + 5 + 6 + 7 - 1]] * 3
    assert loaded.report.ranges[0].axes == {"batch": (1, 3)}


class Branches(nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else x


def hooked():
    model = nn.Linear(4, 4)
    model.register_forward_hook(lambda module, args, output: output * 2)
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [(Branches(4, 4), "depend on the data"), (hooked(), "hook"), (nn.Linear(4, 4), "onnxruntime or openvino")],
)
def test_what_needs_the_models_code_is_not_saved(model, message, tmp_path):
    with pytest.raises(RuncastError, match=message):
        place(model, torch.ones(2, 4), backends="eager").save(tmp_path / "model.placed")
    assert not (tmp_path / "model.placed").exists()


def test_a_missing_foreign_or_newer_file_is_named(tmp_path):
    (tmp_path / "text").write_text("weights")
    with zipfile.ZipFile(tmp_path / "newer", "w") as archive:
        archive.writestr("module.json", json.dumps({"format": "runcast-placed-module", "version": 2}))
    for name, message in [("absent", "cannot read"), ("text", "not a saved placed module"), ("newer", "Upgrade")]:
        with pytest.raises(RuncastError, match=message):
            load_placed(tmp_path / name)
