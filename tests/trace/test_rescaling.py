"""A rescaled profile agrees with a direct trace, or is refused."""

import json
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.nn import functional

import runcast
from runcast.trace.rescaling import NotRescalable

TEXT = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 500,
}
DECODER = TEXT | {"num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
CONFIGS = {
    "llama": DECODER,
    "mixtral": DECODER | {"num_local_experts": 8},
    "gpt2": {"n_layer": 2, "n_embd": 128, "n_head": 4, "vocab_size": 500, "bos_token_id": 1, "eos_token_id": 2},
    "bert": TEXT,
    "t5": {"d_model": 128, "d_ff": 256, "d_kv": 32, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
    "vit": TEXT | {"image_size": 64},
    "resnet": {"depths": [1, 1], "hidden_sizes": [32, 64], "embedding_size": 16},
}
NAMED = [
    *(("llama", {"mode": mode, "seq": 24}) for mode in ("forward", "train", "generate")),
    *(("mixtral", {"mode": mode, "seq": 24}) for mode in ("train", "generate")),
    ("gpt2", {"mode": "train", "seq": 24, "attention": "eager"}),
    ("bert", {"mode": "train", "seq": 24}),
    *(("t5", {"mode": mode, "seq": 24}) for mode in ("train", "generate")),
    *((name, {"mode": "train"}) for name in ("vit", "resnet")),
]


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.left, self.right, self.body = nn.Linear(48, 64), nn.Linear(48, 64), body
        self.deep = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
        self.experts = nn.ModuleList(nn.Linear(64, 64) for _ in range(32))
        self.queries = nn.Parameter(torch.randn(1, 7, 64))
        self.lstm = nn.LSTM(64, 64, batch_first=True)
        self.layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)

    def forward(self, x):
        return self.body(self, self.left(x), self.right(x))


def contrastive(net, a, b):
    return functional.cross_entropy(a.mean(1) @ b.mean(1).T, torch.arange(len(a), device=a.device))


def two_views(net, a, b):
    views = torch.cat([a.mean(1), b.mean(1)])
    return (views @ views.T).masked_fill(torch.eye(len(views), device=a.device).bool(), -9).logsumexp(1)


def routed(net, a, b):
    rows, result = a[:, 0], torch.zeros_like(a[:, 0])
    choice = b[:, 0, :32].argmax(1)
    for expert in choice.unique().tolist():
        chosen = (choice == expert).nonzero()[:, 0]
        result = result.index_add(0, chosen, net.experts[expert](rows[chosen]))
    return result


ORDINARY = {
    "mlp": lambda net, a, b: net.deep(a + b),
    "lstm": lambda net, a, b: net.lstm(a + b)[0],
    "encoder": lambda net, a, b: net.layer(a + b),
}
UNUSUAL = {
    "contrastive": contrastive,
    "two_views": two_views,
    "routed": routed,
    "distances": lambda net, a, b: torch.cdist(a[:, 0], b[:, 0]),
    "differences": lambda net, a, b: (a[:, None, 0] - b[None, :, 0]).abs().sum(-1),
    "einsum": lambda net, a, b: torch.einsum("asd,btd->abst", a, b).amax(-1).sum(-1),
    "relations": lambda net, a, b: net.deep(a[:, 0].repeat(len(a), 1) * b[:, 0].repeat_interleave(len(a), 0)),
    "loop": lambda net, a, b: torch.stack([net.deep(each) for each in a + b]),
    "noise": lambda net, a, b: net.deep(torch.randn(len(a), 6, 64, device=a.device)) + a + b,
    "queries": lambda net, a, b: net.deep(net.queries.expand(len(a), -1, -1)) @ (a + b).transpose(1, 2),
    "scratch": lambda net, a, b: torch.zeros(len(a), 4096, device=a.device).exp().sum() * a * b,
}


def assert_agrees(small, large, batch, tmp_path):
    small.save(tmp_path / "small.json")
    rescaled = runcast.profile(tmp_path / "small.json", batch=batch)
    assert rescaled.macs == pytest.approx(large.macs, rel=0.01)
    assert rescaled.bytes_moved == pytest.approx(large.bytes_moved, rel=0.04)
    assert rescaled.peak_memory_bytes == pytest.approx(large.peak_memory_bytes, rel=0.04)
    ours, theirs = (runcast.predict(each, on="a100-sxm-80gb") for each in (rescaled, large))
    assert ours.seconds == pytest.approx(theirs.seconds, rel=0.05)


@pytest.mark.parametrize(("name", "options"), NAMED)
def test_published_architectures_rescale_from_any_batch(name, options, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": name} | CONFIGS[name]))
    options = options | ({"new_tokens": 3} if options["mode"] == "generate" else {})
    large = runcast.profile(tmp_path, batch=96, **options)
    for batch in (1, 2, 3):
        assert_agrees(runcast.profile(tmp_path, batch=batch, **options), large, 96, tmp_path)


@pytest.mark.parametrize("mode", ["forward", "train"])
@pytest.mark.parametrize("name", ORDINARY | UNUSUAL)
def test_any_model_rescales_rightly_or_is_refused(name, mode, tmp_path):
    with torch.device("meta"):
        net = Net((ORDINARY | UNUSUAL)[name])
    target = 60 if name == "loop" else 2000
    large, *smaller = (
        runcast.profile(net, torch.empty(batch, 6, 48, device="meta"), mode=mode) for batch in (target, 1, 2, 3, 16)
    )
    for small in smaller:
        with suppress(*[NotRescalable] * (name in UNUSUAL)):
            assert_agrees(small, large, target, tmp_path)


def test_a_batch_or_an_image_past_the_limit_is_refused_at_once():
    profile = runcast.profile(nn.Embedding(9, 4), torch.ones(2, 8, dtype=torch.long))
    with pytest.raises(runcast.RuncastError, match="over the limit"):
        runcast.predict(profile, on="t4", batch=10**9)
    with pytest.raises(runcast.RuncastError, match="image_size is over the limit"):
        runcast.profile("vit-b-16", image_size=10**9)
