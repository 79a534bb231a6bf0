"""What training frameworks launch in place of the traced code, against figures worked out by hand."""

import json
from functools import cache

import pytest

import runcast
from runcast import RuncastError
from runcast.jobs.parsing import parse_jobs
from runcast.jobs.planning.framework_settings import settings_for
from runcast.jobs.planning.layout_space import LayoutSpace
from runcast.runtimes.kernels import Attention, Collective, ExpertExchange, Matmul, MemoryBoundKernel
from runcast.runtimes.layout import Layout
from runcast.runtimes.parallel.pipeline_parallel import chunk_layers
from runcast.step.costs.datasheet.parameters import shipped_parameters
from runcast.step.pricing import price

LAYERS, WIDTH, VOCABULARY, SEQ, EXPERTS = 7, 1024, 8192, 2048, 8
SIZES = {"num_hidden_layers": LAYERS, "hidden_size": WIDTH, "vocab_size": VOCABULARY, "intermediate_size": 2 * WIDTH}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 8, "max_position_embeddings": SEQ}
CONFIGS = {
    "dense": {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
    "drafting": {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_nextn_predict_layers": 1},
    "experts": {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "num_local_experts": EXPERTS},
}
BLOCK_WEIGHTS = (4 + 3 * 2) * WIDTH**2  # of the dense model
TOKENS = 2 * SEQ


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    @cache
    def written(kind):
        (path := tmp_path_factory.mktemp(kind) / "config.json").write_text(json.dumps(CONFIGS[kind] | SIZES))
        return path

    return written


@pytest.fixture(scope="module")
def profile(config):
    usual = {"mode": "train", "batch": 2, "seq": SEQ, "dtype": "bf16"}
    return cache(lambda kind="dense", **options: runcast.profile(config(kind), **usual | options))


def step_of(profile, on="h100-sxm", **options):
    return price(parse_jobs(profile, on, {"framework": "megatron"} | options)[0])


def launched(step, kind):
    """Those of one micro-batch on the first stage, as often as they run."""
    kernels = (step.lowered.kernels[number] for number in step.lowered.schedules[0].kernel)
    return [each for each in kernels if isinstance(each, kind)]


def macs(step):
    return sum(each.macs for each in launched(step, Matmul))


@pytest.mark.parametrize(
    ("chunks", "layers", "drafts", "expected"),
    [
        (8, 126, False, [15, *[16] * 6, 15]),  # Llama 3.1 405B, as in its paper
        (8, 94, False, [11, *[12] * 6, 11]),  # Qwen3 235B, where the embedding and the loss each count as a layer
        (16, 61, True, [3, *[4] * 14, 2]),  # DeepSeek V3 in Megatron Bridge: "Et*3|(t*4|)*14t*2mL"
        (4, 8, True, [2, 2, 2, 2]),
    ],
)
def test_layers_that_do_not_divide_leave_room_at_the_ends(chunks, layers, drafts, expected):
    assert chunk_layers(chunks, layers, drafts) == expected


def test_every_layer_is_on_one_stage_whatever_the_number_of_stages():
    for layers in range(1, 40):
        for chunks in range(1, layers + 3):
            for drafts in (False, True):
                sizes = chunk_layers(chunks, layers, drafts)
                assert (sum(sizes), len(sizes)) == (layers, chunks)
                assert min(sizes) >= 0


@pytest.mark.parametrize("layout", [{"pp": 4}, {"pp": 2, "virtual_stages": 4}, {"pp": 9}])
def test_the_stages_of_an_uneven_pipeline_hold_all_the_weights_between_them(profile, layout):
    stages = step_of(profile(), accumulate=9, **layout).lowered.lifetimes
    held = sum(len(each.ranks) * each.live_bytes()[0].max() for each in stages)
    assert held == pytest.approx(2 * profile().params, rel=0.001)


def test_a_plan_takes_an_uneven_pipeline_and_prints_its_layout(profile):
    job = parse_jobs(profile("drafting"), "h100-sxm", {"framework": "megatron", "pp": 2, "virtual_stages": 2})[0]
    assert '--pipeline-model-parallel-layout "Et*2|t*2|t*2|t*1mL"\n--mtp-num-layers 1' in settings_for(job, 2)
    layouts = LayoutSpace(job, global_batch=64, max_devices=8).layouts(Layout(), micro_batch=1)
    assert {each.pp for each in layouts} == {1, 2, 4}


def test_multi_token_prediction_adds_a_block_the_head_and_a_joining_product(profile):
    trained, plain = (step_of(profile("drafting"), multi_token_prediction=each) for each in (None, False))
    further_weights = BLOCK_WEIGHTS + WIDTH * VOCABULARY + 2 * WIDTH**2
    assert macs(trained) - macs(plain) == 3 * TOKENS * further_weights
    assert trained.memory.weights_bytes - plain.memory.weights_bytes == pytest.approx(2 * BLOCK_WEIGHTS, rel=0.001)
    assert any("multi-token prediction" in note for note in trained.lowered.notes)
    assert macs(step_of(profile("drafting"), framework="transformers")) == macs(plain)


def test_experts_run_as_grouped_products_between_a_dispatch_and_a_combine(profile):
    step = step_of(profile("experts"), dp=4, ep=4, dispatcher="deepep")
    grouped = [each for each in launched(step, Matmul) if each.grouped]
    assert {each.batch for each in grouped} == {EXPERTS // 4}
    assert sum(each.macs for each in grouped) == LAYERS * 3 * (2 * TOKENS) * (3 * 2 * WIDTH**2)
    exchanges = launched(step, ExpertExchange)
    assert [each.direction for each in exchanges] == ["dispatch", "combine"] * 2 * LAYERS
    assert {(each.tokens, each.chosen, each.hidden, each.devices) for each in exchanges} == {(TOKENS, 2, WIDTH, 4)}


@pytest.mark.parametrize(("framework", "exchanges"), [("megatron", 6), ("automodel", 5)])
def test_a_recomputation_that_stops_early_repeats_the_dispatch_and_not_the_combine(profile, framework, exchanges):
    step = step_of(profile("experts"), framework=framework, dp=4, ep=4, dispatcher="deepep", recompute="full")
    assert len(launched(step, ExpertExchange)) == exchanges * LAYERS


def test_ranks_of_tp_route_their_own_tokens_and_sum_nothing_after_the_experts(profile):
    step = step_of(profile("experts"), tp=2, dp=2, ep=4)
    collectives = launched(step, Collective)
    assert {each.size_bytes for each in collectives if each.kind == "all_to_all"} == {TOKENS // 2 * 2 * WIDTH * 2}
    gathers = [each for each in collectives if each.kind == "all_gather"]
    assert len(gathers) <= 2 * LAYERS + 2  # for attention in each direction, the embedding and the head


@pytest.mark.parametrize(("recompute", "passes"), [("none", 2), ("full", 3)])
def test_adapters_add_nothing_to_the_two_sums_of_a_block_under_tp(profile, recompute, passes):
    step = step_of(profile(lora_rank=8), framework="deepspeed", tp=2, recompute=recompute)
    large = [each for each in launched(step, Collective) if each.size_bytes > TOKENS * 8 * 2]
    assert {(each.kind, each.size_bytes) for each in large} == {("all_reduce", TOKENS * WIDTH * 2)}
    assert len(large) == pytest.approx(2 * passes * LAYERS, abs=2)  # and the embedding's and the head's


def test_a_device_updates_only_its_own_experts(profile):
    whole, spread = (step_of(profile("experts"), framework="pytorch", dp=8, ep=ep) for ep in (1, 8))
    share = spread.memory.weights_bytes / whole.memory.weights_bytes
    assert spread.by_phase()["optimizer"] == pytest.approx(share * whole.by_phase()["optimizer"], rel=0.1)


def test_exchanges_behind_another_micro_batch_are_not_waited_for(profile):
    layout = {"dp": 8, "ep": 8, "batch": 16}
    waited, hidden = (step_of(profile("experts"), overlap_experts=each, **layout) for each in (False, True))
    assert not any(each.kind == "all_to_all" for each in launched(hidden, Collective))
    assert 0 < hidden.by_phase()["communication"] < waited.by_phase()["communication"]


def test_cuda_graphs_take_the_host_out_of_a_small_step(profile):
    kinds = ("none", "layers", "full")
    none, layers, full = (step_of(profile("experts"), batch=1, accumulate=64, cuda_graphs=each) for each in kinds)
    assert none.by_limit()["host"] > 0.5 * none.seconds()
    assert full.by_limit()["host"] < 0.1 * full.seconds()
    assert none.seconds() > layers.seconds() > full.seconds()


def test_recomputed_norms_drop_their_results_and_repeat_no_product(profile):
    kept, again = (step_of(profile(), recompute_modules=each) for each in (None, "layernorm"))
    saved_bytes = kept.memory.activations_bytes - again.memory.activations_bytes
    assert saved_bytes >= LAYERS * 2 * TOKENS * WIDTH * 2
    assert macs(again) == macs(kept)


def test_a_recomputed_feed_forward_part_repeats_its_products_up_to_the_last(profile):
    kept, again = (step_of(profile(), recompute_modules=each) for each in (None, "mlp,moe_act"))
    assert macs(again) - macs(kept) == LAYERS * TOKENS * 2 * 2 * WIDTH**2
    assert "The model has no moe-act to recompute." in again.lowered.notes
    with pytest.raises(RuncastError, match="Choose from core-attn"):
        step_of(profile(), recompute_modules="everything")


@pytest.mark.parametrize(("quantize", "scaling"), [("fp8", "tensor"), ("fp8-block", "block"), ("mxfp8", "micro")])
def test_every_product_of_a_block_runs_in_the_fp8_that_was_asked_for(profile, quantize, scaling):
    step = step_of(profile(), on="b200", quantize=quantize)
    narrow = [each for each in launched(step, Matmul) if each.dtype == "fp8"]
    assert sum(each.macs for each in narrow) == 3 * LAYERS * TOKENS * BLOCK_WEIGHTS
    assert {(each.scaling, each.narrow_input) for each in narrow} == {(scaling, True)}
    assert step.memory.activations_bytes < step_of(profile(), on="b200").memory.activations_bytes


def test_torchtitan_narrows_every_weight_of_a_block_in_each_forward_pass(profile):
    step = step_of(profile(), framework="torchtitan", on="b200", quantize="mxfp8")
    casts = [each for each in launched(step, MemoryBoundKernel) if each.name == "quantize"]
    assert sum(each.elements for each in casts) == LAYERS * BLOCK_WEIGHTS


def test_weights_with_one_scale_are_gathered_in_8_bits(profile):
    def gathered_bytes(quantize):
        step = step_of(profile(), framework="megatron-bridge", dp=8, shard="zero1", quantize=quantize, on="b200")
        behind = (step.timeline.kernels[number] for number in step.timeline.behind_kernel)
        return sum(each.size_bytes for each in behind if each.kind == "all_gather")

    assert gathered_bytes("fp8") == pytest.approx(profile().params, rel=0.001)
    assert gathered_bytes("mxfp8") == pytest.approx(2 * profile().params, rel=0.001)


def test_unpacking_with_operators_costs_the_same_at_any_batch(profile):
    adapted = profile(lora_rank=8, quantize="int4")

    def added_seconds(batch):
        steps = (
            step_of(adapted, batch=batch, unpack_with_operators=each, cuda_graphs="full") for each in (False, True)
        )
        fused, plain = (each.seconds() for each in steps)
        return plain - fused

    least_seconds = 14 * LAYERS * BLOCK_WEIGHTS / 3.35e12 / 3  # a part of it stays in the cache
    assert added_seconds(1) > least_seconds
    assert added_seconds(2) == pytest.approx(added_seconds(1), rel=0.3)


def test_zero_3_keeps_the_host_busier_than_zero_2(profile):
    two, three = (step_of(profile(), framework="deepspeed", batch=1, dp=2, shard=each) for each in ("zero2", "zero3"))
    assert three.path.launch.sum() > 1.5 * two.path.launch.sum()


def test_sharded_mixed_precision_runs_a_16_bit_model_on_fp32_shards(config, profile):
    layout = {"on": "h100-sxm", "dp": 8, "shard": "fsdp"}
    mixed = runcast.predict(config("dense"), mode="train", batch=2, seq=SEQ, dtype="amp-bf16", **layout)
    narrow = runcast.predict(profile(), master_weights=True, **layout)
    assert (mixed.seconds, mixed.memory) == (narrow.seconds, narrow.memory)


def test_liger_is_fused_kernels_and_a_chunked_loss(profile):
    by_name = step_of(profile(), framework="transformers", liger=True)
    by_parts = step_of(profile(), framework="transformers", fused_kernels=True, loss_kernel="chunked")
    assert by_name.seconds() == by_parts.seconds() < step_of(profile(), framework="transformers").seconds()


@pytest.mark.parametrize(("framework", "library"), [("megatron", "cudnn"), ("composer-2023", "flash1")])
def test_a_framework_names_its_attention_library(profile, framework, library):
    assert {each.library for each in launched(step_of(profile(), framework=framework), Attention)} == {library}


def test_a_collective_that_is_waited_for_slows_nothing_on_top(profile):
    step = step_of(profile(), framework="pytorch", batch=1, dp=16, shard="fsdp", network="1GB/s")
    on_the_link = step.costs.seconds[step.timeline.behind_kernel].sum() + step.by_phase()["optimizer"]
    first_gather = max(step.costs.seconds)
    assert on_the_link < step.seconds() < 1.05 * on_the_link + first_gather


@pytest.mark.parametrize("wiring", [{}, {"interconnect": "NVL72"}, {"gpus_per_node": 64}])
def test_64_gpus_of_a_rack_need_no_network(profile, wiring):
    layout = {"on": "gb200", "dp": 64, "shard": "fsdp", **wiring}
    assert step_of(profile(), network="1GB/s", **layout).seconds() == step_of(profile(), **layout).seconds()


def test_a_smaller_nvlink_domain_needs_the_network_and_a_larger_one_than_exists_is_refused(profile):
    layout = {"dp": 64, "shard": "fsdp", "network": "1GB/s"}
    inside, across = (step_of(profile(), on="gb200", interconnect=each, **layout) for each in ("nvl72", "nvl36"))
    assert across.seconds() > 2 * inside.seconds()
    assert "NVLink joins 36 devices." in across.costs.notes[-1]
    with pytest.raises(RuncastError, match="at most 8 of h100-sxm"):
        step_of(profile(), interconnect="nvl72", **layout)


def test_no_framework_has_fitted_numbers_of_its_own():
    assert not [trait for trait in shipped_parameters().factors if trait.startswith(("framework=", "layers="))]
