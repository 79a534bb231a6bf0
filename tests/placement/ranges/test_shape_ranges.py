"""One plan for a range of shapes answers as the model does."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from runcast.base.errors import RuncastError
from runcast.placement.placing import place
from runcast.placement.ranges.shape_range import Axis, infer_range, nearest

pytestmark = pytest.mark.filterwarnings("ignore:runcast. inputs with other shapes")


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(20, 8), nn.Linear(8, 8)

    def forward(self, ids, mask, pick):
        x = self.linear(self.table(ids))[:, None]
        y = functional.scaled_dot_product_attention(x, x, x, mask[:, None, None, :])[:, 0]
        picked = y[torch.arange(ids.shape[0]), pick]
        return {"all": y.transpose(1, 2), "picked": picked, "unit": y / (y.abs().sum(-1, keepdim=True) + 1e-9)}


class Convolves(nn.Module):
    def __init__(self, after=lambda y: y):
        super().__init__()
        self.conv, self.after = nn.Conv2d(3, 4, 3), after

    def forward(self, x):
        return self.after(self.conv(x).relu())


def text(batch, length):
    return torch.randint(20, (batch, length)), torch.rand(batch, length) < 0.8, torch.randint(-2, 2, (batch,))


def images(batch):
    return torch.randn(batch, 3, 6, 6)


def test_axes_with_the_same_sizes_in_every_example_are_one():
    found = infer_range([[(2, 5, 8), (5, 2)], [(4, 9, 8), (9, 4)]], None, None)
    assert found.axes == (Axis("batch", 2, 4), Axis("length", 5, 9))
    assert found.sizes_of([(3, 6, 8), (6, 3)]) == (3, 6)
    assert [found.sizes_of([first, (6, 3)]) for first in [(3, 7, 8), (3, 6, 9), (3, 6)]] == [None] * 3
    assert found.sizes_of([(5, 6, 8), (6, 5)]) is None


def test_an_inferred_range_stops_short_of_a_corner_far_above_every_example():
    found = infer_range([[(64, 8)], [(1, 4096)]], None, None)
    assert (found.sizes_of([(64, 4096)]), found.sizes_of([(4, 4096)])) == (None, (4, 4096))
    assert max(batch * length for batch, length in found.probes()) <= 4 * 4096


def test_the_nearest_probe_is_by_ratio():
    assert nearest([(1,), (4,), (16,)], (9,)) == (16,)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_a_text_model_keeps_torchs_rules_across_its_range(backend, whole_on, served):
    model = Attends().eval()
    fast = whole_on(backend, model, text(2, 5), batches=(1, 4), lengths=(2, 12))
    calls = [text(batch, length) for batch in (1, 3, 4) for length in (2, 7, 12)]
    calls[-1][1][0] = False  # a row that attends to nothing
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda call: fast(*call), calls))
    assert_close(answers, [model(*call) for call in calls])
    assert answers[-1]["all"].stride() == model(*calls[-1])["all"].stride()
    assert served == [backend] * 9
    for position, bad in [(0, 20), (0, -1), (0, 2**32), (2, 7), (2, -8)]:
        call = text(3, 7)
        call[position][1] = bad
        with pytest.raises(IndexError):
            fast(*call)
    served.clear()
    beyond = text(5, 7)
    assert_close([fast(*beyond), fast(*calls[0])], [model(*beyond), model(*calls[0])])
    assert served == [backend]


def test_a_range_follows_from_examples_and_yields_to_nan_gradients_autocast_and_new_weights(whole_on, served):
    model, x = Convolves(lambda y: y.view(y.shape[0], -1)).eval(), images(3)
    fast = whole_on("channels-last", model, images(1), examples=[images(5)])
    assert fast.report.ranges[0].axes == {"batch": (1, 5)}
    assert "batch 1 to 5" in str(fast.report)
    assert_close(fast(x), model(x))
    assert served == ["channels-last"]
    assert fast(x * torch.nan).isnan().all()
    assert fast(x.clone().requires_grad_()).requires_grad
    with torch.autocast("cpu", torch.bfloat16):
        assert fast(x).dtype == torch.bfloat16
    model.conv.weight.data.mul_(2)
    assert_close(fast(x), model(x))
    assert served == ["channels-last"]
    fast.refresh()
    served.clear()
    assert_close(fast(x), model(x))
    assert served == ["channels-last"]


@pytest.mark.parametrize(
    "after",
    [
        lambda y: -y if y.shape[0] == 7 else y,
        lambda y: -y if y.shape[0] % 7 == 0 else y,
        lambda y: -y if 5 < y.shape[0] < 8 else y,
        lambda y: y / len(y),
        lambda y: -y if y.sum() < 0 else y,
    ],
)
def test_a_path_that_no_probe_takes_is_still_taken(after, whole_on):
    model, x = Convolves(after).eval(), images(7)
    fast = whole_on("channels-last", model, images(2), batches=(1, 16))
    assert_close(fast(x), model(x))
    assert any("does not run as one graph" in note for note in fast.report.notes)


def test_a_path_for_a_batch_of_one_is_left_out_of_the_range(whole_on, served):
    model = Convolves(lambda y: -y if y.shape[0] == 1 and y.shape[2] == 5 else y).eval()
    fast = whole_on("channels-last", model, images(2), examples=[torch.randn(1, 3, 4, 6), torch.randn(4, 3, 30, 6)])
    inputs = [torch.randn(1, 3, 7, 6), torch.randn(3, 3, 7, 6)]
    assert_close([fast(x) for x in inputs], [model(x) for x in inputs])
    assert served == ["channels-last"]


@pytest.mark.filterwarnings("ignore:runcast. part of the plan")
def test_a_product_that_may_need_64_bits_stays_off_openvino(whole_on):
    class Hashes(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids * 100_003 % 7)

    model, large = Hashes(7, 2), torch.arange(50_000, 50_003)
    fast = whole_on("openvino", model, torch.arange(3), batches=(2, 4))
    assert_close([fast(large), fast(large[:2])], [model(large), model(large[:2])])
    assert "32 bits" in fast.report.ranges[0].contenders[0].reason


def test_a_bypass_keeps_a_model_from_running_whole(served):
    fast = place(Convolves().eval(), images(2), batches=(1, 4), backends="channels-last", bypass="relu")
    fast(images(3))
    assert not served
    assert any("a pin or a bypass" in note for note in fast.report.notes)


def test_whichever_wins_the_answers_are_the_models():
    model, inputs = Convolves().eval(), [images(batch) for batch in range(1, 6)]
    fast = place(model, images(3), batches=(1, 4), backends="channels-last")
    assert_close([fast(x) for x in inputs], [model(x) for x in inputs])
    assert [probe.sizes["batch"] for probe in fast.report.ranges[0].probes] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batches": (4, 1)}, "least and the greatest"),
        ({"batches": 4}, "least and the greatest"),
        ({"lengths": (1, 8)}, "fails at length 1"),
        ({"precision": "int4"}, "bf16 or int8"),
        ({"examples": torch.ones(1)}, "list of further inputs"),
    ],
)
def test_a_bad_request_names_its_cause(options, message):
    with pytest.raises(RuncastError, match=message):
        place(Convolves().eval(), images(2), backends="eager", **options)
