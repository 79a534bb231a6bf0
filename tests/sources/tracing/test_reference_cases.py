"""Reference workloads whose matmul/conv/attention MAC counts are known by formula.

Only multiply-accumulates inside matrix products, convolutions and attention count.
Bias, norms, activations, softmax and rotary tables do not. Attention is dense: a causal
mask does not halve it.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import (
    BertConfig,
    BertModel,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    MixtralConfig,
    MixtralForCausalLM,
    ResNetConfig,
    ResNetForImageClassification,
    T5Config,
    T5ForConditionalGeneration,
)

import runcast
from runcast.sources.workloads.tensors import like, map_tensors

CASES = {}


def case(macs, definition, formula):
    def register(fn):
        def build():
            torch.manual_seed(0)
            module, args, kwargs, mode = fn()
            return module.train(mode == "train"), args, kwargs, mode

        CASES[fn.__name__] = (build, macs, f"{definition}: {formula}")
        return fn

    return register


class Call(nn.Module):
    """A plain function as a module. The unused parameter gives it a device and dtype."""

    def __init__(self, fn):
        super().__init__()
        self.fn = fn
        self.unused = nn.Parameter(torch.zeros(1))

    def forward(self, *args):
        return self.fn(*args)


def ids(batch, length):
    return torch.randint(5, 500, (batch, length))


def gen_kwargs(batch, length, new, beams=1):
    return {
        "input_ids": ids(batch, length),
        "attention_mask": torch.ones(batch, length, dtype=torch.long),
        "max_new_tokens": new,
        "min_new_tokens": new,
        "num_beams": beams,
        "do_sample": False,
        "use_cache": True,
        "pad_token_id": 0,
    }


# ---- single layers and operators ----


@case(4 * 10 * 64 * 32, "Linear(64, 32) on (4, 10, 64)", "4*10*64*32")
def linear():
    return nn.Linear(64, 32), (torch.randn(4, 10, 64),), {}, "forward"


@case(
    2 * 8 * 8 * 32 * 4 * 9 + 2 * 8 * 8 * 32 * 9,
    "Conv2d(16, 32, 3, stride 2, pad 1, groups 4), then depthwise Conv2d(32, 32, 3, pad 1), on (2, 16, 16, 16)",
    "N*Ho*Wo*Cout*(Cin/g)*k*k per layer: 2*8*8*32*4*9 + 2*8*8*32*1*9",
)
def conv_grouped_depthwise():
    net = nn.Sequential(nn.Conv2d(16, 32, 3, 2, 1, groups=4), nn.Conv2d(32, 32, 3, 1, 1, groups=32))
    return net, (torch.randn(2, 16, 16, 16),), {}, "forward"


@case(
    2 * 8 * 8 * 16 * 4 * 16,
    "ConvTranspose2d(16, 8, 4, stride 2, pad 1, groups 2) on (2, 16, 8, 8)",
    "N*Hin*Win*Cin*(Cout/g)*k*k = 2*8*8*16*4*16 (products cropped by the padding are included)",
)
def conv_transpose():
    return nn.ConvTranspose2d(16, 8, 4, 2, 1, groups=2), (torch.randn(2, 16, 8, 8),), {}, "forward"


@case(
    2 * 10 * 2 * 4 * 64 * ((32 + 64) + (128 + 64)),
    "LSTM(32, 64, 2 layers, bidirectional, batch_first) on (2, 10, 32)",
    "B*T*directions*4*H*sum(in_l + H) = 2*10*2*4*64*((32+64) + (128+64))",
)
def lstm():
    return nn.LSTM(32, 64, 2, batch_first=True, bidirectional=True), (torch.randn(2, 10, 32),), {}, "forward"


@case(2 * 10 * 3 * 64 * (32 + 64), "GRU(32, 64, batch_first) on (2, 10, 32)", "B*T*3*H*(in + H) = 2*10*3*64*96")
def gru():
    return nn.GRU(32, 64, batch_first=True), (torch.randn(2, 10, 32),), {}, "forward"


MHA = 2 * (4 * 32 * 64 * 64 + 2 * 32 * 32 * 64)


@case(
    MHA,
    "MultiheadAttention(64, 4, batch_first) in eval, self-attention on (2, 32, 64); fused path under no_grad",
    "B*(4*S*d*d + 2*S*S*d) = 2*(4*32*64*64 + 2*32*32*64)",
)
def mha_eval():
    x = torch.randn(2, 32, 64)
    return nn.MultiheadAttention(64, 4, batch_first=True), (x, x, x), {}, "forward"


@case(
    MHA + 2 * 32 * 2 * 64 * 128,
    "TransformerEncoderLayer(64, 4, 128, batch_first) in eval on (2, 32, 64); fused path under no_grad",
    "mha_eval + B*S*2*d*f = mha_eval + 2*32*2*64*128",
)
def encoder_layer_eval():
    return nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), (torch.randn(2, 32, 64),), {}, "forward"


@case(
    2 * 2 * 8 * 32 * 32 * 16,
    "scaled_dot_product_attention, q = k = v shape (2, 8, 32, 16)",
    "2*B*H*Sq*Sk*D = 2*2*8*32*32*16",
)
def sdpa():
    qkv = tuple(torch.randn(2, 8, 32, 16) for _ in range(3))
    return Call(lambda q, k, v: F.scaled_dot_product_attention(q, k, v)), qkv, {}, "forward"


@case(
    2 * 2 * 8 * 32 * 48 * 16,
    "scaled_dot_product_attention, enable_gqa, q (2, 8, 32, 16), k and v (2, 2, 48, 16)",
    "2*B*Hq*Sq*Sk*D = 2*2*8*32*48*16",
)
def sdpa_gqa():
    qkv = (torch.randn(2, 8, 32, 16), torch.randn(2, 2, 48, 16), torch.randn(2, 2, 48, 16))
    return Call(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, enable_gqa=True)), qkv, {}, "forward"


@case(4 * 16 * 32 * 8, "(4, 16, 32) @ (4, 32, 8)", "4*16*32*8")
def matmul_operator():
    return Call(lambda a, b: a @ b), (torch.randn(4, 16, 32), torch.randn(4, 32, 8)), {}, "forward"


@case(4 * 16 * 32 * 8, "(16, 32) @ (4, 32, 8): the left side is broadcast", "4*16*32*8")
def matmul_broadcast():
    return Call(lambda a, b: a @ b), (torch.randn(16, 32), torch.randn(4, 32, 8)), {}, "forward"


@case(16 * 32, "(16, 32) @ (32,)", "16*32")
def matvec():
    return Call(lambda a, b: a @ b), (torch.randn(16, 32), torch.randn(32)), {}, "forward"


@case(2 * 4 * 16 * 24 * 8, "einsum('bhqd,bhkd->bhqk') on (2, 4, 16, 8) and (2, 4, 24, 8)", "2*4*16*24*8")
def einsum():
    operands = (torch.randn(2, 4, 16, 8), torch.randn(2, 4, 24, 8))
    return Call(lambda q, k: torch.einsum("bhqd,bhkd->bhqk", q, k)), operands, {}, "forward"


@case(3 * 4 * 32 * 32, "one Linear(32, 32) placed in three parent modules, on (4, 32); 1,056 parameters", "3*4*32*32")
def shared_weights():
    layer = nn.Linear(32, 32)
    return nn.Sequential(*(nn.Sequential(layer) for _ in range(3))), (torch.randn(4, 32),), {}, "forward"


# ---- whole models ----


@case(
    12 * (128 * 12 * 768**2 + 2 * 128**2 * 768) + 768**2,
    "BertModel(BertConfig()), 1 x 128 tokens, with pooler",
    "L*(S*12*d*d + 2*S*S*d) + d*d, with L=12, d=768, S=128",
)
def bert_base():
    return BertModel(BertConfig()), (), {"input_ids": ids(1, 128)}, "forward"


def resnet50_macs():
    total, cin, side = 112**2 * 64 * 3 * 49, 64, 56
    for mid, blocks, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for block in range(blocks):
            out = side // stride if block == 0 else side
            total += side**2 * cin * mid + out**2 * (9 * mid * mid + 4 * mid * mid)
            if block == 0:
                total += out**2 * cin * 4 * mid
            cin, side = 4 * mid, out
    return total + 2048 * 1000


@case(
    resnet50_macs(),
    "ResNet-50 v1.5 (stride in the 3x3), 1000 classes, on (1, 3, 224, 224)",
    "112*112*64*3*49 + sum over 16 blocks of (Hin^2*Cin*m + Hout^2*13*m*m) + 4 shortcuts of Hout^2*Cin*4m + 2048*1000",
)
def resnet50():
    return ResNetForImageClassification(ResNetConfig(num_labels=1000)), (torch.randn(1, 3, 224, 224),), {}, "forward"


def gpt2_generate_macs(prompt, new, layers=12, d=768, vocab=50257):
    pairs = prompt**2 + sum(prompt + i for i in range(1, new))
    return layers * ((prompt + new - 1) * 12 * d * d + 2 * pairs * d) + new * d * vocab


@case(
    gpt2_generate_macs(16, 8),
    "GPT-2 small, greedy, KV cache, 16 prompt + 8 new tokens",
    "L*((P+N-1)*12*d*d + 2*d*(P*P + sum(P+i, i=1..N-1))) + N*d*V, with L=12, d=768, V=50257, P=16, N=8; "
    "the prompt pass computes logits for its last position only",
)
def gpt2_generate():
    return GPT2LMHeadModel(GPT2Config()), (), gen_kwargs(1, 16, 8), "generate"


@case(
    4 * gpt2_generate_macs(16, 8),
    "as gpt2_generate with 4 beams",
    "4 * gpt2_generate (the prompt is expanded to 4 rows before the first pass)",
)
def gpt2_beam4():
    return GPT2LMHeadModel(GPT2Config()), (), gen_kwargs(1, 16, 8, beams=4), "generate"


def t5_generate_macs(s, n, layers=6, d=512, f=2048, vocab=32128):
    encoder = layers * (s * (4 * d * d + 2 * d * f) + 2 * s * s * d)
    cross_kv = layers * s * 2 * d * d
    decoder = sum(layers * (6 * d * d + 2 * d * f + 2 * d * (t + s)) + d * vocab for t in range(1, n + 1))
    return encoder + cross_kv + decoder


@case(
    t5_generate_macs(16, 8),
    "T5-small, greedy, KV cache, 16 source + 8 new tokens",
    "L*(S*(4dd+2df) + 2SSd) + L*S*2dd + sum(L*(6dd + 2df + 2d(t+S)) + dV, t=1..N), "
    "with L=6, d=512, f=2048, V=32128, S=16, N=8",
)
def t5_generate():
    return T5ForConditionalGeneration(T5Config(decoder_start_token_id=0)), (), gen_kwargs(1, 16, 8), "generate"


SMALL = {
    "vocab_size": 1000,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
PROJ = 2 * 128 * 128 + 2 * 128 * 32
MIXTRAL = 2 * (32 * (PROJ + 128 * 8 + 2 * 3 * 128 * 256) + 2 * 32 * 32 * 128) + 32 * 128 * 1000


def mixtral(**extra):
    config = MixtralConfig(**SMALL, num_local_experts=8, num_experts_per_tok=2, **extra)
    return MixtralForCausalLM(config), (), {"input_ids": ids(1, 32)}, "forward"


@case(
    MIXTRAL,
    "Mixtral: 2 layers, d=128, f=256, 8 heads, 2 KV heads, 8 experts, top 2, V=1000, 1 x 32 tokens; "
    "default expert implementation",
    "L*(S*(2dd + 2d*dkv + dE + k*3df) + 2SSd) + SdV, with dkv=32; independent of the routing",
)
def mixtral_moe():
    return mixtral()


@case(MIXTRAL, "as mixtral_moe with the per-expert Python loop", "as mixtral_moe")
def mixtral_moe_loop():
    return mixtral(experts_implementation="eager")


# ---- training ----


class MLP(nn.Module):
    def __init__(self, recompute=False):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU())
        self.head = nn.Linear(128, 10)
        self.recompute = recompute

    def forward(self, x):
        return self.head(checkpoint(self.body, x, use_reentrant=False) if self.recompute else self.body(x))


MLP_STEP = 8 * (2 * 64 * 128 + 3 * 128 * 128 + 3 * 128 * 10)


@case(
    MLP_STEP,
    "MLP 64-128-128-10 with ReLU, batch 8, forward + backward",
    "8*(2*64*128 + 3*128*128 + 3*128*10); the input needs no gradient",
)
def train_mlp():
    return MLP(), (torch.randn(8, 64),), {}, "train"


@case(
    MLP_STEP + 8 * (64 * 128 + 128 * 128),
    "as train_mlp, first two layers under a non-reentrant checkpoint",
    "train_mlp + 8*(64*128 + 128*128); the region ends in a ReLU, so both products are recomputed",
)
def train_checkpoint():
    return MLP(recompute=True), (torch.randn(8, 64),), {}, "train"


@case(
    3 * 2 * 8 * 8 * 32 * 9,
    "depthwise Conv2d(32, 32, 3, pad 1) on (2, 32, 8, 8) needing a gradient, forward + backward",
    "3 * 2*8*8*32*9",
)
def train_depthwise():
    return nn.Conv2d(32, 32, 3, 1, 1, groups=32), (torch.randn(2, 32, 8, 8, requires_grad=True),), {}, "train"


@case(
    3 * (2 * (32 * (PROJ + 3 * 128 * 256) + 2 * 32 * 32 * 128) + 32 * 128 * 1000),
    "Llama: 2 layers, d=128, f=256, 8 heads, 2 KV heads, V=1000, 1 x 32 tokens, eager attention, forward + backward",
    "3*(L*(S*(2dd + 2d*dkv + 3df) + 2SSd) + SdV)",
)
def train_llama():
    x = ids(1, 32)
    model = LlamaForCausalLM(LlamaConfig(**SMALL, attn_implementation="eager"))
    return model, (), {"input_ids": x, "labels": x, "use_cache": False}, "train"


@pytest.mark.parametrize("name", CASES)
def test_macs_are_exact_with_real_tensors_and_without_weights(name):
    build, macs, why = CASES[name]
    module, args, kwargs, mode = build()
    real = runcast.profile(module, args, kwargs, mode=mode, weight_free=False)
    args, kwargs = map_tensors(lambda tensor: like(tensor, tensor.to("meta")), (args, kwargs))
    weightless = runcast.profile(module.to("meta"), args, kwargs, mode=mode)
    assert real.macs == weightless.macs == macs, why
    assert real.uncounted == weightless.uncounted == []
