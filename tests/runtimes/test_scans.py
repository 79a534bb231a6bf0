"""Linear attention and state-space layers: one operator in the trace, and the kernels that a GPU has for it."""

import json
from functools import cache

import pytest
import torch
import transformers

import runcast
from runcast.jobs.simulate import parse_serving_jobs
from runcast.runtimes.kernels import Collective, Convolution, Scan
from runcast.step.serving import serving_of
from runcast.trace.counting import work_of
from runcast.trace.summary import trace_of

SMALL = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 512, "num_hidden_layers": 2, "dtype": "bfloat16"}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 2**18}
HYBRID = SMALL | HEADS | {"layer_types": ["linear_attention", "full_attention"]}
CONFIGS = {
    "gated_delta": HYBRID
    | {"model_type": "qwen3_5_text", "linear_num_key_heads": 4, "linear_num_value_heads": 8}
    | {"linear_key_head_dim": 32, "linear_value_head_dim": 64},
    "kda": SMALL
    | {"model_type": "kimi_linear", "layer_types": HYBRID["layer_types"], "mlp_layer_types": ["dense", "dense"]}
    | {"linear_num_heads": 8, "linear_head_dim": 32, "num_attention_heads": 8, "num_key_value_heads": 8}
    | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    "mamba2": SMALL
    | HEADS
    | {"model_type": "nemotron_h", "hybrid_override_pattern": "M*", "mamba_num_heads": 8, "mamba_head_dim": 64}
    | {"ssm_state_size": 32, "n_groups": 4},
    "mamba": SMALL | {"model_type": "mamba", "num_hidden_layers": 1, "state_size": 16},
}
# Heads, key heads, and the two sides of a head's state.
SHAPES = {"gated_delta": (8, 4, 32, 64), "kda": (8, 8, 32, 32), "mamba2": (8, 4, 32, 64), "mamba": (512, 1, 16, 1)}


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    @cache
    def make(rule, **options):
        path = tmp_path_factory.mktemp("model") / "config.json"
        path.write_text(json.dumps(CONFIGS[rule]))
        return runcast.profile(path, task="causal-lm", **options)

    return make


def short_generation(profile, rule):
    return profile(rule, mode="generate", batch=2, seq=8, new_tokens=3)


def calls(profile, name):
    return [op.call for segment in trace_of(profile).segments for op in segment.ops if op.call.name == name]


@pytest.mark.parametrize("rule", CONFIGS)
def test_a_layer_trains_as_one_scan_in_each_direction(profile, launches, rule):
    trained = profile(rule, mode="train", batch=2, seq=300)
    forward, backward = (Scan(rule, 2, 300, *SHAPES[rule], "bf16", backward=each) for each in (False, True))
    assert launches(trained, Scan) == {forward: 1, backward: 1}
    assert not launches(trained, Convolution)
    heads, _, key_dim, value_dim = SHAPES[rule]
    (call,) = calls(trained, "scan")
    assert work_of(call).macs == 2 * 300 * heads * key_dim * value_dim * (2 if "mamba" in rule else 3)
    assert any("mamba-ssm" in note for note in runcast.predict(trained, on="h100-sxm").notes)


@pytest.mark.parametrize("rule", CONFIGS)
def test_an_engine_scans_each_prompt_and_updates_each_state_once(profile, launches, rule):
    generated = short_generation(profile, rule)
    assert set(launches(generated, Scan, engine="serving")) == {Scan(rule, 2, 8, *SHAPES[rule], "bf16")}
    assert set(launches(generated, Scan, step=-1, engine="serving")) == {Scan(rule, 2, 1, *SHAPES[rule], "bf16")}
    notes = runcast.simulate(generated, on="h100-sxm", concurrency=1, num_requests=2).notes
    assert not any("own code" in note for note in notes)


@pytest.mark.parametrize("rule", ["gated_delta", "mamba2"])
def test_tp_divides_the_heads_and_their_states_and_gathers_nothing(profile, launches, rule):
    generated = short_generation(profile, rule)
    (scan,) = launches(generated, Scan, step=-1, engine="serving", tp=4)
    assert (scan.heads, scan.key_heads) == (2, 1)
    exchanges = launches(generated, Collective, step=-1, engine="serving", tp=4)
    assert sum(count for each, count in exchanges.items() if each.kind == "all_gather") == 1  # of the logits
    (job,), _ = parse_serving_jobs(generated, "h100-sxm", {"tp": 4, "concurrency": 1})
    model = serving_of(job).model
    state_bytes, convolved_bytes = 4 * 8 * 32 * 64, 2 * 4 * (2 * 4 * 32 + 8 * 64)
    assert model.state_bytes == (state_bytes + convolved_bytes) / 4
    assert sum(block.token_bytes for block in model.blocks) == 2 * 32 * 2  # the one key head is on every device


def test_a_scans_memory_grows_in_line_with_the_batch_and_leaves_nothing_behind(profile):
    two = profile("mamba2", mode="train", batch=2, seq=300)
    rescaled, traced = runcast.predict(two, on="h100-sxm", batch=6), profile("mamba2", mode="train", batch=6, seq=300)
    assert rescaled.peak_memory_bytes == pytest.approx(runcast.predict(traced, on="h100-sxm").peak_memory_bytes, 0.01)
    (segment,) = trace_of(two).segments
    made = [segment.storages[index] for op in segment.ops if op.call.name == "scan" for index in op.writes]
    assert max(each.freed for each in made) < len(segment.ops) - 1


@pytest.mark.parametrize("rule", CONFIGS)
def test_real_weights_give_the_same_scans_and_the_library_is_left_as_it_was(profile, rule):
    figures = dict(CONFIGS[rule])
    config = transformers.AutoConfig.for_model(figures.pop("model_type"), **figures)
    model = transformers.AutoModelForCausalLM.from_config(config)
    code = type(model).__init__.__globals__
    before = dict(code)
    tokens = torch.ones(2, 5, dtype=torch.long)
    real, named = (
        runcast.profile(model, kwargs={"input_ids": tokens, "labels": tokens}, mode="train", weight_free=each)
        for each in (False, True)
    )
    for name in ("scan", "scan_backward", "short_convolution", "short_convolution_backward"):
        assert [work_of(call).macs for call in calls(real, name)] == [work_of(calls(named, name)[0]).macs]
    assert all(code[name] is value for name, value in before.items())


def test_a_recurrent_layer_with_no_known_kernel_says_so_and_widens_the_interval(profile, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(HYBRID | {"model_type": "minimax", "num_local_experts": 2}))
    unknown, known = (
        runcast.predict(each, on="h100-sxm")
        for each in (runcast.profile(tmp_path, task="causal-lm", seq=300), profile("gated_delta", seq=300))
    )
    assert [any("own code" in note for note in each.notes) for each in (unknown, known)] == [True, False]
    assert unknown.high_seconds / unknown.low_seconds > 1.2 * known.high_seconds / known.low_seconds
    served = runcast.simulate(tmp_path, task="causal-lm", on="h100-sxm", concurrency=1, num_requests=2)
    assert any("MiniMaxLightningAttention, so it is priced as the model's own code" in note for note in served.notes)


def test_the_cache_of_a_hybrid_is_reported_as_what_it_holds(profile):
    result = runcast.simulate(
        short_generation(profile, "mamba2"), on="h100-sxm", concurrency=1, num_requests=2, seq=1000, new_tokens=24
    )
    token_bytes, state_bytes = 2 * 32 * 2, 4 * 8 * 32 * 64 + 2 * 4 * (2 * 4 * 32 + 8 * 64)
    assert result.kv_cache_tokens == pytest.approx(result.kv_cache_bytes / token_bytes, rel=0.005)
    assert result.kv_cache_requests == pytest.approx(result.kv_cache_bytes / (state_bytes + 1024 * token_bytes), 0.02)
    assert result.kv_cache_logged_tokens == pytest.approx(result.kv_cache_tokens / 2, rel=0.005)


def test_drafts_take_a_layer_of_cache_and_a_state_for_each_token(profile):
    load = {"concurrency": 1, "num_requests": 2, "seq": 1000, "new_tokens": 24}
    drafts = {"num_speculative_tokens": 3, "acceptance_rate": 0.5}
    result = runcast.simulate(short_generation(profile, "mamba2"), on="h100-sxm", **load, **drafts)
    request_bytes = 4 * (4 * 8 * 32 * 64 + 2 * 4 * (2 * 4 * 32 + 8 * 64)) + 1024 * 2 * (2 * 32 * 2)
    assert result.kv_cache_requests == pytest.approx(result.kv_cache_bytes / request_bytes, rel=0.02)


def test_a_prompt_needs_no_memory_for_the_spelled_out_scan(profile):
    """Per token, the engine holds the projections, the result and a share of a chunk's state."""
    (job,), _ = parse_serving_jobs(short_generation(profile, "mamba2"), "h100-sxm", {"concurrency": 1})
    projected_bytes = 2 * (2 * 8 * 64 + 2 * 4 * 32 + 8)
    assert projected_bytes < serving_of(job).model.activation_bytes < 4 * projected_bytes


def test_tp_cuts_the_experts_of_a_latent_mixture_along_their_inner_axis(tmp_path, launches):
    experts = {"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1024, "moe_latent_size": 192}
    config = CONFIGS["mamba2"] | experts | {"hybrid_override_pattern": "*E", "moe_shared_expert_intermediate_size": 512}
    (tmp_path / "config.json").write_text(json.dumps(config))
    generated = runcast.profile(tmp_path, task="causal-lm", mode="generate", batch=2, seq=8, new_tokens=3)
    (job,), _ = parse_serving_jobs(generated, "h100-sxm", {"tp": 4, "concurrency": 1})
    assert sum(block.experts_bytes for block in serving_of(job).model.blocks) == 64 * 2 * 1024 * 192 * 2 / 4
    exchanges = launches(generated, Collective, step=-1, engine="serving", tp=4)
    assert sum(count for each, count in exchanges.items() if each.kind == "all_reduce") == 2  # one for each layer


def test_a_cpu_runs_no_fused_scan(profile, launches):
    assert not launches(profile("mamba2", mode="train", batch=2, seq=300), Scan, cpu=True)
