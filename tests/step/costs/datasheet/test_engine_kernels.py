from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runcast.hardware.catalogue import find_device, shipped_devices
from runcast.runtimes.kernels import (
    Attention,
    Collective,
    ExpertExchange,
    Experts,
    Indexer,
    Matmul,
    MemoryBoundKernel,
    Scan,
    keys_seen,
)
from runcast.step.costs.calibrated.features import features_of
from runcast.step.costs.choosing import cost_model_for
from runcast.step.costs.cost_model import BOUNDS

ENGINES = ("vllm", "sglang", "tensorrt-llm", "never-timed")
DEVICES = ("a100", "l40s", "h100", "h200", "b200", "gb300", "rtx-pro-6000-server", "rtx-4090", "mi300x", "mi355x")
engines, devices = st.sampled_from(ENGINES), st.sampled_from(DEVICES).map(find_device)
FORMATS = [
    {"dtype": "bf16"},
    {"dtype": "bf16", "weight_dtype": "int4"},
    {"dtype": "bf16", "weight_dtype": "mxfp4"},
    {"dtype": "fp8"},
    {"dtype": "fp8", "scaling": "block"},
    {"dtype": "fp8", "weight_dtype": "mxfp4"},
    {"dtype": "fp4", "weight_dtype": "nvfp4"},
]
WEIGHT_BYTES = {"bf16": 2, "fp8": 1, "int4": 0.5, "mxfp4": 0.5, "nvfp4": 0.5}


def costs(device, *kernels, engine="vllm"):
    device = find_device(device) if isinstance(device, str) else device
    return cost_model_for(device, traits=(f"engine={engine}",) if engine else ()).price(kernels)


def seconds(device, *kernels, engine="vllm"):
    return costs(device, *kernels, engine=engine).seconds


def latent(requests, heads=128, **fields):
    return Attention(requests, heads, 1, 544, "bf16", serving=True, key_bytes=1152, **fields)


@given(devices, engines, st.integers(1, 20000), st.integers(1, 256), st.integers(1, 32), st.sampled_from(FORMATS))
def test_experts_beat_neither_the_peak_nor_the_bandwidth(device, engine, tokens, held, width, weights):
    if not device.supports(weights["dtype"]):
        weights = FORMATS[0]
    reached = min(held, 4 * tokens)
    kernel = Experts(tokens, 4 * tokens, reached, 4096, 128 * width, **weights)
    each_expert = 3 * 4096 * 128 * width
    size = reached * each_expert * WEIGHT_BYTES[weights.get("weight_dtype", weights["dtype"])]
    taken, doubled = seconds(device, kernel, replace(kernel, tokens=2 * tokens, rows=8 * tokens), engine=engine)
    assert taken >= 2 * 4 * tokens * each_expert / device.flops_per_second[weights["dtype"]]
    assert taken >= size / device.memory_bytes_per_second
    assert doubled >= taken


def test_decoding_reads_only_the_experts_that_get_a_token():
    few, many = (Experts(64, 512, reached, 7168, 2048, "fp8") for reached in (32, 128))
    priced = costs("h200", few, many)
    added_bytes = 96 * 3 * 7168 * 2048
    assert 1 < (priced.seconds[1] - priced.seconds[0]) / (added_bytes / 4.8e12) < 1.3
    assert BOUNDS[priced.bound[1]] == "memory"


def test_an_expert_with_two_matrices_takes_two_thirds_of_the_time():
    gated = Experts(64, 512, 128, 4096, 4096, "bf16")
    three, two = seconds("h100", gated, replace(gated, gated=False))
    assert two / three == pytest.approx(2 / 3, rel=0.05)


def test_triton_s_experts_are_slower_than_blackwell_s_own_and_are_the_usual_ones_on_hopper():
    usual = Experts(16, 128, 80, 2048, 768, "bf16")
    kernels = usual, replace(usual, library="triton")
    own, portable = seconds("b200", *kernels, engine="sglang")
    assert 1.2 < portable / own < 2
    assert len(set(seconds("h100", *kernels, engine="sglang"))) == 1


def test_narrow_weights_with_wide_arithmetic_gain_in_decoding_and_not_in_prompts():
    for device in ("a100", "h100"):
        wide = [Matmul(1, rows, 28672, 8192, "bf16") for rows in (4, 8192)]
        decode, prefill = seconds(device, *(replace(each, weight_dtype="int4") for each in wide)) / seconds(
            device, *wide
        )
        assert 0.25 < decode < 0.45
        assert prefill >= 1


def test_scales_for_blocks_slow_a_large_fp8_product_on_hopper():
    plain = Matmul(1, 8192, 8192, 8192, "fp8", narrow_input=True)
    by_tensor, by_block, half = seconds(
        "h100", plain, replace(plain, scaling="block"), replace(plain, dtype="bf16"), engine=""
    )
    assert by_tensor < by_block < half


def test_absorbed_latent_attention_is_bound_by_arithmetic_with_all_heads_and_by_its_cache_with_few():
    requests = ((128, 1, 8192),)
    priced = costs("h200", latent(requests), latent(requests, heads=16))
    assert [BOUNDS[each] for each in priced.bound] == ["compute", "memory"]
    assert priced.seconds[0] >= 128 * 8192 * 128 * 2 * (576 + 512) / 989.4e12
    assert 1 < priced.seconds[1] / (128 * 8192 * 1152 / 4.8e12) < 1.6


def test_an_fp8_cache_speeds_up_long_decoding_by_less_than_twice():
    wide = Attention(((64, 1, 16384),), 32, 8, 128, "bf16", serving=True)
    for engine in ENGINES:
        half, narrow = seconds("b200", wide, replace(wide, key_bytes=256), engine=engine)
        assert 1.4 < half / narrow <= 2


def test_torch_s_attention_is_the_vendor_s_on_hopper_and_its_own_on_amd():
    kernel = Attention(((4, 8192, 8192),), 32, 8, 128, "bf16", causal=True)
    kernels = [replace(kernel, library=each) for each in ("sdpa", "cudnn", "", "flash2", "flash1")]
    chosen, tuned, built_in, second, first = seconds("h100", *kernels, engine="")
    assert chosen == tuned < built_in < second < first
    chosen, tuned, built_in, *_ = seconds("mi300x", *kernels, engine="")
    assert tuned < chosen == built_in


def test_checking_drafts_reads_the_cache_once():
    one, four = (Attention(((64, queries, 8192),), 32, 8, 128, "bf16", True, serving=True) for queries in (1, 4))
    decoding, checking = seconds("h100", one, four)
    assert decoding <= checking < 1.3 * decoding


def test_sparse_attention_stops_growing_with_the_context_and_its_indexer_does_not():
    shapes = [((64, 1, keys),) for keys in (4096, 131072)]
    short, long = seconds("b200", *(latent(each, selected=2048) for each in shapes))
    assert long == pytest.approx(short)
    short, long = seconds("b200", *(Indexer(each, 64, 128, 2048, "fp8") for each in shapes))
    assert long > 4 * short
    assert long >= 64 * 131072 * 128 / 7.7e12


@given(st.integers(50, 400), st.integers(0, 400), st.sampled_from([1, 4]), st.sampled_from([0, 20, 100]))
def test_the_keys_that_queries_see_are_their_mean(queries, past, compression, most):
    seen = [(past + position) / compression for position in range(1, queries + 1)]
    expected = sum(min(each, most or each) for each in seen) / queries
    assert keys_seen(queries, (past + queries) // compression, compression, most) == pytest.approx(expected, abs=1)


@given(devices, engines, st.sampled_from(["mamba", "mamba2", "gated_delta", "kda"]), st.integers(1, 512))
def test_a_decoding_step_reads_and_writes_every_state(device, engine, rule, sequences):
    (taken,) = seconds(device, Scan(rule, sequences, 1, 32, 16, 128, 128, "bf16"), engine=engine)
    least = 2 * sequences * 32 * 128 * 128 * 4 / device.memory_bytes_per_second
    assert least <= taken < 2.5 * least + 15e-6


def test_a_scan_grows_with_its_tokens_in_proportion_and_takes_longer_backward():
    short = Scan("gated_delta", 1, 8192, 32, 16, 128, 128, "bf16")
    first, longer, backward = seconds(
        "h100", short, replace(short, tokens=32768), replace(short, backward=True), engine=""
    )
    assert longer / first == pytest.approx(4, rel=0.1)
    assert 2 <= backward / first <= 4


def test_an_exchange_between_nodes_is_bound_by_the_network_and_one_in_a_rack_is_not():
    kernel = ExpertExchange("combine", 4096, 8, 7168, "bf16", 16)
    priced = costs("h100", kernel, replace(kernel, low_latency=True), engine="")
    once = 4096 * 7168 * 2 / 50e9  # nearly every token has an expert in the other node
    assert once < priced.seconds[0] < 2.5 * once
    assert 3.5 * once < priced.seconds[1] < 5 * once  # a copy for each of the four experts there
    assert {BOUNDS[each] for each in priced.bound} == {"link"}
    assert seconds("gb200", kernel, engine="")[0] < once


def test_an_engine_s_own_all_reduce_starts_sooner_than_a_ring_and_is_no_faster_than_its_links():
    small, large = (Collective("all_reduce", size, 8, serving=True) for size in (16384, 2**28))
    own, ring, long = seconds("h100", small, replace(small, serving=False), large)
    assert 2e-6 < own < min(ring / 2, 6e-6)
    assert long >= 2**28 / 450e9


def test_kernels_follow_each_other_more_closely_in_any_engine_s_graph():
    tiny = MemoryBoundKernel("fused", 8192, 8192, 4096, "bf16")
    in_graphs = {seconds("h100", tiny, engine=engine)[0] for engine in ENGINES}
    assert len(in_graphs) == 1
    assert 1e-6 < in_graphs.pop() < seconds("h100", tiny, engine="")[0]


@pytest.mark.filterwarnings("error")
def test_empty_and_huge_kernels_take_a_finite_time_on_every_device():
    kernels = []
    for size in (0, 1, 2**20):
        requests = ((1, size, size),) if size else ()
        kernels += [
            Experts(size, size, size, size, size, "fp16", chosen=8),
            Scan("kda", size, size, 4, 4, 64, 64, "fp16"),
            Indexer(requests, 4, 64, 2048, "fp16", compression=4),
            Attention(requests, 8, 1, 512, "fp16", True, serving=True, selected=64, compression=128),
            Attention(requests, 8, 8, 64, "fp16", True, window=128, serving=True, library="triton"),
            ExpertExchange("dispatch", size, 8, size, "fp8", 1),
            ExpertExchange("combine", size, 8, 4096, "bf16", 256, low_latency=True),
            Collective("all_reduce", size, 1, serving=True),
        ]
    for device in shipped_devices():
        assert all(0 < each < 1e9 for each in seconds(device, *kernels)), device.name


def test_notes_name_what_no_table_timed_and_what_only_another_vendor_s_did():
    scan = Scan("gated_delta", 1, 4096, 32, 16, 128, 128, "bf16")
    assert costs("h100", scan, Experts(8, 64, 50, 2048, 768, "fp8", scaling="block")).notes == ()
    (note,) = costs("h100", replace(scan, backward=True)).notes
    assert note == "No measurement on any GPU backs the cost of: gated delta net backward."
    (note,) = costs("mi300x", scan).notes
    assert "another vendor" in note
    assert "gated delta net scan" in note


def test_charts_and_calibrated_devices_know_the_work_of_each_kernel():
    assert features_of(Experts(8, 64, 50, 2048, 768, "bf16")).flops == 2 * 64 * 3 * 2048 * 768
    assert features_of(Indexer(((2, 1, 1000),), 64, 128, 512, "fp8")).flops == 2 * 2 * 1000 * 64 * 128
    assert features_of(Scan("mamba2", 4, 1, 8, 1, 128, 64, "bf16")).moved_bytes >= 2 * 4 * 8 * 128 * 64 * 4
