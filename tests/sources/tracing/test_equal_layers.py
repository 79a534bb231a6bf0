import json

import pytest
import torch

from runcast.sources.tracing.equal_layers import trace_equal_layers
from runcast.sources.tracing.workload_trace import trace_workload
from runcast.sources.workloads.loading import load_workload
from runcast.sources.workloads.naming import Published
from runcast.trace.trace_writing import write_trace
from runcast.trace.workload_options import Options

SMALL = {"num_hidden_layers": 14, "hidden_size": 64, "num_attention_heads": 4, "vocab_size": 100}
ROTARY = {"num_key_value_heads": 2, "intermediate_size": 96, "head_dim": 16}


def workload(model_type, kwargs=None, **figures):
    published = Published(model_type, {"model_type": model_type, **SMALL, **figures})
    return load_workload(published, kwargs=kwargs, options=Options(seq=(9, 5)))


def saved(trace, path):
    write_trace(trace, path, {})
    return json.loads(path.read_text())


@pytest.mark.parametrize(
    ("model_type", "figures"),
    [
        ("llama", ROTARY),
        ("llama", ROTARY | {"kwargs": {"use_cache": False}}),
        ("gpt2", {}),
        ("bert", {"intermediate_size": 96}),
        ("mixtral", ROTARY),
        ("qwen3_moe", ROTARY | {"mlp_only_layers": [0, 1], "num_experts": 8, "moe_intermediate_size": 32}),
    ],
)
def test_trace_is_the_one_that_running_every_layer_gives(model_type, figures, tmp_path):
    model = workload(model_type, **figures)
    assert saved(trace_equal_layers(model), tmp_path / "a") == saved(trace_workload(model), tmp_path / "b")


def test_layers_that_differ_are_all_traced():
    model = workload("llama", **ROTARY)
    layer = model.module.model.layers[7]
    with layer.mlp.register_forward_hook(lambda _, args, output: output @ output.mT @ output):
        assert trace_equal_layers(model) is None
    assert trace_equal_layers(model) is not None
    layer.mlp.act_fn = torch.nn.Identity()
    assert trace_equal_layers(model) is None


@pytest.mark.parametrize("use", [lambda number: number == 7, lambda number: [*[0] * 7, 1, *[0] * 6][number]])
def test_layer_that_looks_at_its_number_is_not_passed_over(use, monkeypatch):
    model = workload("llama", **ROTARY)
    kind = type(model.module.model.layers[0].self_attn)
    forward = kind.forward

    def with_more_work(self, hidden_states, **kwargs):
        return forward(self, self.q_proj(hidden_states) if use(self.layer_idx) else hidden_states, **kwargs)

    monkeypatch.setattr(kind, "forward", with_more_work)
    assert trace_equal_layers(model) is None


@pytest.mark.parametrize("change", ["input", "argument", "afterwards"])
def test_loop_that_treats_one_layer_differently_is_traced_whole(change, monkeypatch):
    model = workload("llama", **ROTARY)
    inner = model.module.model

    def forward(self, input_ids, **_):
        hidden, kept = self.embed_tokens(input_ids), []
        angles = self.rotary_emb(hidden, torch.arange(9, device=hidden.device)[None])
        for number, layer in enumerate(self.layers):
            odd = number == 7
            hidden = layer(
                hidden * 2 if odd and change == "input" else hidden,
                position_embeddings=angles,
                is_causal=not (odd and change == "argument"),
            )
            kept += [hidden] * (change == "afterwards")
        return type("Output", (), {"__getattr__": lambda *_: None, "last_hidden_state": sum(kept, hidden)})()

    monkeypatch.setattr(type(inner), "forward", forward)
    assert trace_workload(model).segments
    assert trace_equal_layers(model) is None
