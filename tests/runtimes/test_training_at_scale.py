"""Each kind of parallelism and of training state, against figures worked out by hand."""

import json

import pytest
import torch

import runcast
from runcast import RuncastError
from runcast.jobs.parsing import parse_jobs
from runcast.runtimes.kernels import Attention, Collective
from runcast.runtimes.lower import lower
from runcast.step.pricing import target_of
from runcast.trace.summary import trace_of

LAYERS, WIDTH, VOCABULARY, SEQ = 8, 2048, 8192, 2048
DENSE = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "intermediate_size": 4 * WIDTH}
EXPERTS = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "intermediate_size": WIDTH}


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    def trace(kind=DENSE, *, config=None, **options):
        path = tmp_path_factory.mktemp("model") / "config.json"
        sizes = {"num_hidden_layers": LAYERS, "hidden_size": WIDTH, "vocab_size": VOCABULARY}
        heads = {"num_attention_heads": 16, "num_key_value_heads": 16, "max_position_embeddings": 4 * SEQ}
        path.write_text(json.dumps(kind | sizes | heads | (config or {})))
        return runcast.profile(path, **{"mode": "train", "batch": 2, "seq": SEQ, "dtype": "bf16"} | options)

    return trace


@pytest.fixture(scope="module")
def dense(traced):
    return traced()


def predict(profile, **options):
    return runcast.predict(profile, **{"on": "h100-sxm"} | options)


def lowered(profile, **options):
    return lower(trace_of(profile), target_of(parse_jobs(profile, "h100-sxm", options)[0]))


def state_bytes(profile, **options):
    return lowered(profile, **options).lifetimes[0].live_bytes()[:3].max(axis=1).sum()


@pytest.mark.parametrize(
    ("options", "per_parameter"),
    [
        ({}, 2 + 2 + 4),
        ({"framework": "deepspeed"}, 2 + 2 + 12),
        ({"framework": "megatron"}, 2 + 4 + 12),
        ({"dp": 4, "shard": "zero1"}, 2 + 2 + 12 / 4),
        ({"dp": 4, "shard": "zero2"}, 2 + (2 + 12) / 4),
        ({"dp": 4, "shard": "zero1", "framework": "megatron"}, 2 + 4 + 12 / 4),
        ({"dp": 8, "shard": "zero1", "shard_group": 2}, 2 + 2 + 12 / 2),
        ({"framework": "deepspeed", "offload": "optimizer"}, 2 + 2),
    ],
)
def test_bytes_per_parameter_are_those_that_each_framework_documents(dense, options, per_parameter):
    assert state_bytes(dense, **options) == pytest.approx(per_parameter * dense.params, rel=0.001)


def test_the_phases_add_up_to_the_step(dense):
    found = predict(dense, batch=32, tp=2, pp=2, dp=4, accumulate=8, shard="zero1", framework="megatron")
    assert sum(found.phase_seconds.values()) == pytest.approx(found.seconds)
    assert min(found.phase_seconds.values()) > 0
    assert 1.7 < found.phase_seconds["backward"] / found.phase_seconds["forward"] < 2.6


def test_mfu_counts_the_model_once_whatever_is_recomputed(dense):
    for options in ({}, {"recompute": "full"}):
        found = predict(dense, dp=2, accumulate=3, **options)
        assert found.mfu == pytest.approx(3 * 2 * dense.macs / found.seconds / 989.4e12, rel=0.01)


@pytest.mark.parametrize(("device", "peak"), [("a100-sxm-80gb", 156e12), ("t4", 8.1e12), ("mi250x", 47.9e12)])
def test_mfu_holds_fp32_convolutions_against_the_unit_that_runs_them(device, peak):
    layer, images = torch.nn.Conv2d(256, 256, 3, device="meta"), torch.empty(32, 256, 64, 64, device="meta")
    found = predict(runcast.profile(layer, (images,), mode="train"), on=device)
    flops = 2 * 2 * 32 * 62 * 62 * 256 * 256 * 9  # forward, and the gradient of the weights
    assert found.mfu == pytest.approx(flops / found.seconds / peak, rel=0.01)
    assert found.mfu < 1


@pytest.mark.parametrize("chunks", [1, 2])
def test_the_bubble_is_the_stages_less_one_over_the_micro_batches(dense, chunks):
    phases = predict(dense, pp=4, accumulate=16, virtual_stages=chunks, on="a100-sxm-80gb").phase_seconds
    work = phases["forward"] + phases["backward"] + phases["communication"]
    # The last stage also has the output head, so it is a little slower than those that it waits for.
    assert 0.8 < phases["bubble"] / work / (3 / 16 / chunks) <= 1


def test_the_first_stage_holds_as_many_micro_batches_as_there_are_stages(dense):
    one, two, four, many = (
        lowered(dense, pp=4, accumulate=count).lifetimes[0].live_bytes()[3].max() for count in (1, 2, 4, 64)
    )
    assert four - one == pytest.approx(3 * (two - one), rel=0.02)
    assert many == four > 2.5 * one


def test_recomputing_a_saved_profile_matches_a_trace_with_checkpointing(traced):
    options = {"lora_rank": 8, "lora_dropout": 0.1}
    real, derived = predict(traced(checkpointing=True, **options)), predict(traced(**options), recompute="full")
    assert derived.seconds == pytest.approx(real.seconds, rel=0.03)
    assert derived.peak_memory_bytes == pytest.approx(real.peak_memory_bytes, rel=0.06)


def test_fused_kernels_never_add_memory_to_a_recomputed_step(dense):
    plain, fused = (predict(dense, recompute="full", batch=32, fused_kernels=each) for each in (False, True))
    assert fused.peak_memory_bytes <= plain.peak_memory_bytes


def test_a_chunked_loss_never_holds_the_logits(traced):
    profile = traced(config={"vocab_size": 131072}, batch=8)
    plain, chunked = (predict(profile, recompute="full", loss_kernel=kind) for kind in ("plain", "chunked"))
    logits = 8 * SEQ * 131072
    assert plain.memory.activations_bytes > 10 * logits
    assert chunked.memory.activations_bytes < 2 * logits


def test_context_parallelism_holds_what_a_shorter_sequence_would(traced, dense):
    long = traced(seq=4 * SEQ)
    assert predict(long, cp=4).memory.activations_bytes == pytest.approx(
        predict(dense).memory.activations_bytes, rel=0.05
    )


def test_sequence_parallelism_divides_all_the_activations(dense):
    whole, split = (lowered(dense, tp=tp, sequence_parallel=True).lifetimes[0].live_bytes()[3].max() for tp in (1, 4))
    assert split == pytest.approx(whole / 4, rel=0.05)


def test_each_device_holds_its_own_experts_and_sends_each_token_to_two(traced):
    profile = traced(EXPERTS)
    experts = LAYERS * 8 * 3 * WIDTH * WIDTH
    spread = lowered(profile, dp=8, ep=8)
    assert spread.memory.weights_bytes == pytest.approx(2 * (profile.params - experts * 7 / 8), rel=0.001)
    sent = {each.size_bytes for each in spread.kernels if isinstance(each, Collective) and each.kind == "all_to_all"}
    assert sent == {2 * SEQ * 2 * WIDTH * 2}


def test_a_job_on_two_small_nodes_has_the_interval_of_one_on_two_usual_nodes(dense):
    def spread(**options):
        found = predict(dense, framework="megatron", **options)
        return found.high_seconds / found.seconds

    assert spread(dp=8, gpus_per_node=4) == pytest.approx(spread(dp=16))
    assert spread(dp=16, gpus_per_node=16) == pytest.approx(spread(dp=8))
    assert spread(dp=16) >= spread(dp=8)


def test_flash_attention_is_one_causal_kernel_however_attention_was_traced(traced, dense):
    parts = traced(attention="eager")
    kernels = [each for each in lowered(parts, flash_attention=True).kernels if isinstance(each, Attention)]
    assert {(each.causal, each.backward) for each in kernels} == {(True, False), (True, True)}
    joined, fused = predict(parts, flash_attention=True), predict(dense)
    assert joined.seconds == pytest.approx(fused.seconds, rel=0.1)
    assert joined.peak_memory_bytes == pytest.approx(fused.peak_memory_bytes, rel=0.1)
    assert predict(parts).peak_memory_bytes > 1.5 * fused.peak_memory_bytes


def test_past_one_node_the_network_sets_the_pace(dense):
    inside, across = (predict(dense, batch=1, dp=64, shard="fsdp", **link) for link in ({"interconnect": "nvlink"}, {}))
    slow = predict(dense, batch=1, dp=64, shard="fsdp", network="10GB/s")
    assert inside.seconds < across.seconds < slow.seconds
    # Two gathers and a scatter of every weight leave each node.
    assert slow.seconds > 3 * 2 * dense.params * 7 / 8 / 10e9 * 0.9


def test_a_prediction_lowers_no_more_for_thousands_of_devices(dense):
    few, many = (lowered(dense, tp=2, pp=2, dp=dp, accumulate=4, shard="zero1") for dp in (2, 4096))
    assert [len(each.kernel) for each in few.schedules] == [len(each.kernel) for each in many.schedules]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pp": 3, "framework": "megatron-lm"}, "does not divide the 8 layers. The nearest that can are 1, 2, 4, 8"),
        ({"pp": 11}, "too many for 8 layers. The nearest that can are 9, 10"),
        ({"pp": 4, "virtual_stages": 3, "accumulate": 4}, "too many for 8 layers. The nearest that can are 1, 2"),
        ({"tp": 3}, "16 attention heads. Choose from 1, 2, 4, 8, 16"),
        ({"cp": 3}, "2,048 tokens of a sequence. The nearest that can are 1, 2, 4, 8"),
        ({"pp": 4, "virtual_stages": 2, "accumulate": 3}, "Set accumulate to 4 or more, not 3"),
        ({"dp": 2, "ep": 2}, "has none"),
        ({"dp": 6, "shard": "fsdp", "shard_group": 4}, "6 replicas. The nearest that can are 2, 3, 6"),
    ],
)
def test_a_layout_that_cannot_exist_is_refused_with_those_that_can(dense, options, message):
    with pytest.raises(RuncastError, match=message):
        predict(dense, **options)
