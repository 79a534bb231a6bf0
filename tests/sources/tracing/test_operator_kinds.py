"""Each kind of product, against a formula or against torch's own count of the unfused operators."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import runcast
from runcast.sources.workloads.losses import default_loss
from runcast.trace.summary import trace_of

pytestmark = pytest.mark.filterwarnings("ignore")


def learning(*shape):
    return randn(*shape, requires_grad=True)


def unfused_training_macs(module, *args):
    with (
        torch.backends.mkldnn.flags(enabled=False),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as count,
    ):
        default_loss(module(*args)).backward()
    return count.get_total_flops() // 2


def frozen(module, *prefixes):
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(not name.startswith(prefixes))
    return module


TRAINED = {
    "lstm": lambda: (nn.LSTM(6, 8, 2, bidirectional=True, batch_first=True), randn(3, 5, 6)),
    "lstm with projection and state": lambda: (
        nn.LSTM(6, 8, proj_size=4),
        learning(5, 3, 6),
        (learning(1, 3, 4), learning(1, 3, 8)),
    ),
    "gru without bias": lambda: (nn.GRU(6, 8, 3, bias=False), learning(5, 3, 6)),
    "gru with a frozen layer": lambda: (
        frozen(nn.GRU(6, 8, 2), "weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"),
        randn(5, 3, 6),
    ),
    "unbatched rnn": lambda: (nn.RNN(6, 8, nonlinearity="relu"), randn(5, 6)),
    "packed lstm": lambda: (nn.LSTM(6, 8), pack_padded_sequence(randn(5, 4, 6), [5, 3, 2, 1])),
    "lstm cell": lambda: (nn.LSTMCell(6, 8), randn(3, 6)),
    "transformer": lambda: (nn.Transformer(16, 2, 1, 1, 32, batch_first=True), randn(2, 7, 16), randn(2, 5, 16)),
    "frozen stem": lambda: (
        frozen(nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 6), nn.Linear(6, 7)), "0", "2"),
        randn(3, 4),
    ),
    "conv1d": lambda: (nn.Conv1d(3, 5, 3, dilation=2, padding="same"), learning(2, 3, 9)),
    "conv3d": lambda: (nn.Conv3d(2, 4, (1, 2, 3), stride=2), randn(2, 2, 4, 6, 8)),
    "transposed conv": lambda: (nn.ConvTranspose2d(4, 6, 3, stride=2), learning(2, 4, 5, 5)),
}


@pytest.mark.parametrize("name", TRAINED)
def test_training_counts_what_the_unfused_layer_runs(profile, name):
    module, *args = TRAINED[name]()
    result = profile(module, *args, mode="train")
    assert (result.macs, result.uncounted) == (unfused_training_macs(module, *args), [])


FORWARD = {
    "dot": (torch.dot, [(7,), (7,)], 7),
    "addmv": (torch.addmv, [(3,), (3, 5), (5,)], 15),
    "addr": (torch.addr, [(3, 5), (3,), (5,)], 15),
    "addbmm": (torch.addbmm, [(3, 4), (2, 3, 5), (2, 5, 4)], 2 * 3 * 5 * 4),
    "baddbmm in place": (lambda c, a, b: c.baddbmm_(a, b), [(2, 3, 4), (2, 3, 5), (2, 5, 4)], 2 * 3 * 5 * 4),
    "mm with out": (lambda a, b: torch.mm(a, b, out=a.new_empty(0)), [(3, 5), (5, 4)], 60),
    "tensordot": (lambda a, b: torch.tensordot(a, b, 2), [(3, 4, 5), (4, 5, 6)], 3 * 4 * 5 * 6),
    "multi_dot": (lambda *each: torch.linalg.multi_dot(each), [(2, 9), (9, 3), (3, 8)], 2 * 9 * 3 + 2 * 3 * 8),
    "bilinear": (F.bilinear, [(2, 3), (2, 4), (5, 3, 4)], 2 * 5 * (3 * 4 + 4)),
    "conv_tbc": (torch.conv_tbc, [(9, 2, 3), (3, 3, 5), (5,)], 2 * 7 * 5 * 3 * 3),
    "attention with narrow values": (
        F.scaled_dot_product_attention,
        [(2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 4)],
        6 * 35 * 12,
    ),
    "attention without heads": (F.scaled_dot_product_attention, [(5, 8), (7, 8), (7, 8)], 35 * 16),
    "attention with broadcast keys": (
        F.scaled_dot_product_attention,
        [(2, 3, 5, 8), (1, 1, 7, 8), (1, 1, 7, 8)],
        6 * 35 * 16,
    ),
    "vmap": (torch.vmap(torch.matmul), [(2, 3, 5), (2, 5, 4)], 120),
    "cond": (lambda x: torch.cond(x.square().sum() > 0, lambda y: y @ y, lambda y: y + 1, (x,)), [(4, 4)], 64),
    "an empty batch": (F.linear, [(0, 4), (3, 4)], 0),
}


@pytest.mark.parametrize("name", FORWARD)
def test_products_match_their_formula(profile, name):
    function, shapes, macs = FORWARD[name]
    result = profile(function, *(randn(shape) for shape in shapes))
    assert (result.macs, result.uncounted) == (macs, [])


@pytest.mark.parametrize(("needs", "products"), [("qkv", 6), ("q", 4), ("v", 3), ("kv", 5)])
def test_attention_backward_counts_only_the_gradients_that_are_needed(profile, needs, products):
    operands = [randn(2, 3, 5, 8, requires_grad=name in needs) for name in "qkv"]
    assert profile(F.scaled_dot_product_attention, *operands, mode="train").macs == products * 2 * 3 * 5 * 5 * 8


def test_grouped_products_count_each_row_once_forward_and_backward(profile):
    def grouped(rows, weights, offsets):
        return torch._grouped_mm(rows, weights, offs=offsets).square()

    offsets = torch.tensor([8, 16, 32], dtype=torch.int32)
    assert profile(grouped, learning(32, 16), learning(3, 16, 24), offsets, mode="train").macs == 3 * 32 * 16 * 24


def test_integer_and_weight_only_products_are_counted(profile):
    integers = torch.ones(32, 32, dtype=torch.int8)
    assert profile(torch._int_mm, integers, integers).macs == 32**3
    assert profile(torch._weight_int8pack_mm, randn(4, 32), integers, randn(32)).macs == 4 * 32 * 32


def test_flex_attention_trains_without_weights_under_a_block_mask():
    class Flex(nn.Module):
        def forward(self, q, kv):
            mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 128, 128, device=q.device)
            return flex_attention(q, kv, kv, block_mask=mask, enable_gqa=True)

    result = runcast.profile(Flex(), (learning(1, 4, 128, 16), learning(1, 2, 128, 16)), mode="train")
    assert (result.macs, result.uncounted) == (3 * 4 * 128 * 128 * 32, [])


@pytest.mark.parametrize(
    ("rule", "causal", "window"),
    [
        (lambda i, j: i >= j, True, 0),
        (lambda i, j: (i >= j) & (i - j < 512), True, 512),
        (lambda i, j: i != j, False, 0),
    ],
)
def test_flex_attention_is_as_causal_and_as_narrow_as_its_mask(rule, causal, window):
    class Flex(nn.Module):
        def forward(self, q):
            at = torch.arange(2048, device=q.device)
            mask = create_block_mask(lambda b, h, i, j: rule(at[i], j), None, None, 2048, 2048, device=q.device)
            return flex_attention(q, q, q, block_mask=mask)

    (segment,) = trace_of(runcast.profile(Flex(), (learning(1, 1, 2048, 16),), mode="train")).segments
    (call,) = (op.call for op in segment.ops if op.call.name == "attention")
    assert (call.args["causal"], call.args["window"]) == (causal, pytest.approx(window, rel=0.1))


@pytest.mark.parametrize(
    ("layer", "shape", "macs"),
    [
        (nn.LSTM(6, 8, 2, bidirectional=True), (5, 3, 6), 15 * 2 * 4 * 8 * (6 + 8 + 16 + 8)),
        (nn.GRU(6, 8), (5, 3, 6), 15 * 3 * 8 * 14),
        (nn.LSTMCell(6, 8), (3, 6), 3 * 4 * 8 * 14),
    ],
)
def test_dynamically_quantised_recurrent_layers_are_counted(layer, shape, macs):
    result = runcast.profile(torch.ao.quantization.quantize_dynamic(nn.Sequential(layer)), (randn(shape),))
    assert (result.macs, result.uncounted) == (macs, [])


def test_statically_quantised_convolutions_are_counted():
    quantized = torch.ao.nn.quantized
    model = nn.Sequential(
        quantized.Quantize(0.1, 0, torch.quint8), quantized.Conv2d(4, 6, 3, groups=2), quantized.DeQuantize()
    )
    result = runcast.profile(model, (randn(2, 4, 8, 8),))
    assert (result.macs, result.uncounted) == (2 * 6 * 36 * 2 * 9, [])


def test_fused_transformer_kernels_called_directly_match_the_layer():
    layer, x = nn.MultiheadAttention(16, 2, batch_first=True).eval(), randn(2, 5, 16)
    weights = (layer.in_proj_weight, layer.in_proj_bias, layer.out_proj.weight, layer.out_proj.bias)
    with torch.no_grad(), runcast.profiling(layer) as run:
        torch._native_multi_head_attention(x, x, x, 16, 2, *weights)
    assert run.profile.macs == 2 * (4 * 5 * 16 * 16 + 2 * 5 * 5 * 16)


def test_sequences_packed_inside_the_model_are_counted(profile):
    class Packing(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.lstm = nn.Embedding(500, 6), nn.LSTM(6, 8, batch_first=True)

        def forward(self, tokens, lengths):
            packed = pack_padded_sequence(self.table(tokens), lengths.cpu(), batch_first=True, enforce_sorted=False)
            return pad_packed_sequence(self.lstm(packed)[0])[0]

    inputs = (torch.ones(3, 5, dtype=torch.long), torch.tensor([2, 5, 3]))
    assert profile(Packing(), *inputs).macs == 10 * 4 * 8 * 14
    assert profile(Packing(), *inputs, mode="train").macs == 3 * 10 * 4 * 8 * 14 - 3 * 4 * 8 * 8


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_shown_apart(profile, reentrant):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

        def forward(self, x):
            return checkpoint(self.block, x, use_reentrant=reentrant)

    forward = 2 * (4 * 5 * 16 * 16 + 2 * 5 * 5 * 16 + 2 * 5 * 16 * 32)
    result = profile(Checkpointed(), learning(2, 5, 16), mode="train")
    assert (result.macs, result.recomputed_macs) == (4 * forward, forward)
    assert result.modules["block.linear1"].macs == 4 * 2 * 5 * 16 * 32


def test_compiled_and_scripted_modules_are_counted_under_their_own_paths(profile):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    assert profile(torch.compile(model), randn(3, 4)).modules["2"].macs == 48
    assert profile(torch.jit.script(model), randn(3, 4), mode="train").macs == 2 * 96 + 3 * 48
    assert all(parameter.grad is None and not parameter.is_meta for parameter in model.parameters())


def test_a_gradient_penalty_counts_its_second_backward_pass(profile):
    class Penalised(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 2))

        def forward(self, x):
            return torch.autograd.grad(self.net(x).sum(), x, create_graph=True)[0].square()

    result = profile(Penalised(), learning(3, 4), mode="train")
    # Forward and first backward, both gradients of the two backward products but the ones', and the first layer's.
    assert (result.macs, result.recomputed_macs) == (2 * (96 + 48) + 2 * 96 + 48 + 2 * 96, 0)


@torch.library.custom_op("runcast_tests::blend", mutates_args=())
def blend(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return left @ right


def test_an_unknown_operator_is_listed_until_it_has_a_formula(profile, monkeypatch, tmp_path):
    monkeypatch.setattr("runcast.sources.tracing.recorder.custom.REGISTERED", {})
    unknown = profile(blend, randn(3, 5), randn(5, 4))
    assert (unknown.macs, unknown.uncounted) == (0, ["runcast_tests::blend"])

    runcast.register_formula(blend, macs=lambda left, right: left.numel() * right.shape[1], flops=lambda *_: 7)
    profile(blend, randn(3, 5), randn(5, 4)).save(tmp_path / "run.json")
    monkeypatch.setattr("runcast.sources.tracing.recorder.custom.REGISTERED", {})
    known = runcast.load(tmp_path / "run.json")
    assert (known.macs, known.flops, known.uncounted) == (60, 127, [])


def test_a_formula_that_fails_is_named(profile, monkeypatch):
    monkeypatch.setattr("runcast.sources.tracing.recorder.custom.REGISTERED", {})
    runcast.register_formula("runcast_tests::blend", macs=lambda left, right: 1.5)
    with pytest.raises(runcast.RuncastError, match="runcast_tests::blend must return a whole number"):
        profile(blend, randn(3, 5), randn(5, 4))
    with pytest.raises(runcast.RuncastError, match="names no operator"):
        runcast.register_formula("blend", macs=len)


@pytest.mark.parametrize("mode", ["forward", "train"])
def test_attention_on_jagged_tensors_counts_each_sequence_at_its_own_length(profile, mode):
    class Attend(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)

        def forward(self, x):
            parts = (each.unflatten(-1, (2, 8)).transpose(1, 2) for each in self.qkv(x).chunk(3, -1))
            return self.out(nn.functional.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(-2))

    jagged = torch.nested.nested_tensor([torch.randn(length, 16) for length in (3, 5, 9)], layout=torch.jagged)
    result = profile(Attend(), jagged, mode=mode)
    attention = 2 * 16 * (9 + 25 + 81)
    assert result.phases["forward"].macs == 17 * 16 * 64 + attention
    assert result.macs == (17 * 16 * (2 * 48 + 3 * 16) + 3 * attention if mode == "train" else 17 * 16 * 64 + attention)
    assert not result.uncounted
