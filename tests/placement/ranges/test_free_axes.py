"""From one example, a plan holds for other batch sizes and lengths."""

from importlib.util import find_spec

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from runcast.placement.placing import load_placed

pytestmark = pytest.mark.filterwarnings("ignore:runcast. inputs with other shapes")


def text(batch, length):
    from transformers import BatchEncoding

    mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
    return BatchEncoding({"input_ids": torch.randint(20, (batch, length)), "attention_mask": mask.long()})


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.positions = nn.Embedding(20, 8), nn.Parameter(torch.randn(1, 50, 8))
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)

    def forward(self, ids):
        return self.layer(self.table(ids) + self.positions[:, : ids.shape[1]])


class Convolves(nn.Module):
    def __init__(self, after=lambda y: y):
        super().__init__()
        self.conv, self.after = nn.Conv2d(3, 4, 3), after

    def forward(self, x):
        return self.after(self.conv(x))


def images(batch):
    return torch.randn(batch, 3, 6, 6)


def test_a_tokenizers_output_gives_a_plan_for_every_batch_and_length_that_the_model_takes(whole_on, served, tmp_path):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = BertModel(BertConfig(vocab_size=20, max_position_embeddings=100, **sizes)).eval()
    fast, inputs = whole_on("onnxruntime", model, text(1, 8)), [text(5, 3), text(1, 100), text(37, 41)]
    assert_close([fast(**each)[0] for each in inputs], [model(**each)[0] for each in inputs])
    assert served == ["onnxruntime"] * 3
    assert fast.report.ranges[0].axes["length"][1] == 100
    with pytest.raises(RuntimeError, match="size"):
        fast(**text(1, 101))
    fast.save(tmp_path / "model.placed")
    assert_close(load_placed(tmp_path / "model.placed")(**inputs[2])[0], model(**inputs[2])[0])


def test_torchs_own_short_cuts_at_a_size_of_one_stay_in_the_range(whole_on, served):
    model, inputs = Encoder().eval(), [torch.randint(20, shape) for shape in ((1, 50), (1, 1), (3, 1), (3, 7))]
    fast = whole_on("onnxruntime", model, torch.randint(20, (1, 8)))
    assert_close([fast(ids) for ids in inputs], [model(ids) for ids in inputs])
    assert served == ["onnxruntime"] * 4


@pytest.mark.parametrize(
    ("after", "batches"),
    [
        (lambda y: y, (1, 1024)),
        (lambda y: -y if y.shape[0] > 20 else y, (1, 20)),
        (lambda y: -y if y.shape[0] == 7 else y, (1, 6)),
        (lambda y: -y if y.shape[0] == 1 else y, (2, 1024)),
        (lambda y: y.squeeze(), (2, 1024)),
    ],
)
def test_a_free_axis_ends_where_the_model_takes_another_path(whole_on, after, batches):
    model, inputs = Convolves(after).eval(), [images(batch) for batch in (1, 2, 6, 7, 20, 21)]
    fast = whole_on("channels-last", model, images(3))
    assert fast.report.ranges[0].axes == {"batch": batches}
    assert_close([fast(x) for x in inputs], [model(x) for x in inputs])


def test_a_timm_model_has_a_free_batch(whole_on, served, need):
    need(find_spec("timm"), "timm")
    import timm

    model, x = timm.create_model("test_vit", img_size=32, depth=1).eval(), torch.randn(3, 3, 32, 32)
    assert_close(whole_on("channels-last", model, torch.randn(1, 3, 32, 32))(x), model(x))
    assert served == ["channels-last"]


def test_a_model_that_fixes_its_batch_says_so_and_still_answers(whole_on):
    model, x = Convolves(lambda y: y / len(y)).eval(), images(5)
    fast = whole_on("channels-last", model, images(3))
    assert "Other batch sizes and lengths run on eager: its code fixes those sizes." in fast.report.notes
    assert_close(fast(x), model(x))


def test_the_axis_that_was_not_given_is_free_and_one_size_fixes_an_axis(whole_on):
    ids = torch.randint(20, (2, 8))
    given = whole_on("onnxruntime", Encoder().eval(), ids, lengths=(4, 12))
    assert given.report.ranges[0].axes == {"length": (4, 12), "batch": (1, 1024)}
    fixed = whole_on("channels-last", Convolves().eval(), images(2), batches=(2, 2))
    assert fixed.report.ranges[0].axes == {}
