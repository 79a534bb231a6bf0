"""Expected values are from each engine's source, at the release that is named."""

import pytest

import runcast
from runcast import RuncastError

ALONE = {"concurrency": 1, "num_requests": 1, "seq": 64, "new_tokens": 2}
GIB = 2**30


def simulate(model, on="h100-sxm", **options):
    return runcast.simulate(model, on=on, **ALONE | options)


@pytest.mark.parametrize(
    ("engine", "version", "device", "tokens", "requests"),
    [
        ("vllm", None, "l40s", 2048, 256),
        ("vllm", None, "a100-sxm-80gb", 2048, 256),
        ("vllm", None, "a800", 8192, 1024),
        ("vllm", None, "h200", 8192, 1024),
        ("vllm", None, "b200", 16384, 1024),
        ("vllm", "0.28.0", "mi300x", 16384, 1024),
        ("vllm", "0.27.1", "b200", 8192, 1024),
        ("vllm", None, "gb10", 2048, 256),
        ("vllm", "0.32", "gb10", 8192, 1024),
        ("sglang", None, "rtx-4080", 2048, 2048),
        ("sglang", None, "rtx-4090", 4096, 2048),
        ("sglang", "0.5.9", "rtx-4090", 2048, 2048),
        ("sglang", "0.5.9", "l40s", 4096, 2048),
        ("sglang", None, "a100-sxm-80gb", 8192, 2048),
        ("sglang", "0.5.1.post1", "b200", 16384, 2048),
    ],
)
def test_a_steps_limits_go_by_the_release_and_the_gpu(dense, engine, version, device, tokens, requests):
    result = simulate(dense, device, engine=engine, engine_version=version)
    assert (result.max_num_batched_tokens, result.max_num_seqs) == (tokens, requests)


def test_an_answer_names_the_release_whose_defaults_it_took(dense):
    assert simulate(dense).engine_version == "0.36"
    assert simulate(dense, engine_version="v0.11.0").engine_version == "0.11.0"
    assert "The defaults are those of vllm 0.36." in simulate(dense, engine_version="0.40").notes


def test_vllms_share_of_memory_goes_by_its_release(dense):
    def cache(version, **options):
        return simulate(dense, engine_version=version, **options).kv_cache_bytes

    assert cache("0.19.1") == cache("0.19.1", gpu_memory_utilization=0.9)
    assert cache("0.20") == cache("0.33") == cache("0.20", gpu_memory_utilization=0.92)
    assert 0.3 * GIB < cache("0.19.1") - cache("0.20", gpu_memory_utilization=0.9) < GIB  # the graphs count
    assert cache("0.36", gpu_memory_utilization=0.92) == cache("0.33")
    # All but the driver's context and a margin of 1 GiB.
    assert cache("0.33", gpu_memory_utilization=1) - cache(None) == pytest.approx(1.6 * GIB)


def test_llama_70b_on_two_h100s_has_all_the_memory_but_a_margin():
    # vLLM reports 1.97 GiB of activations, 2.07 outside torch and 1.66 of graphs for such layouts.
    expected_gib = 79.1 - 0.6 - 65.7 - 1.75 * 1.97 - 2.07 - 1.66
    assert simulate("llama-3.1-70b", tp=2).kv_cache_bytes / GIB == pytest.approx(expected_gib, abs=0.6)


def test_sglangs_fraction_covers_only_the_weights_and_the_cache(dense):
    def static_gib(device, **options):
        result = simulate(dense, device, engine="sglang", **options)
        return (result.weights_bytes + result.kv_cache_bytes) / GIB

    assert static_gib("h100-sxm", gpu_memory_utilization=0.8) == pytest.approx(0.8 * 79.1, rel=0.01)
    reserved_mib = 512 + 1.5 * 8192 + 128 + 2 * 256 + 8 * 58
    assert static_gib("h100-sxm") == pytest.approx(79.1 - reserved_mib / 1024, rel=0.01)
    assert static_gib("mi300x", gpu_memory_utilization=0.8) == pytest.approx(0.85 * 0.8 * 191.69, rel=0.01)


def test_a_batch_past_the_largest_graph_waits_for_the_host(dense):
    def gap(**options):
        return simulate(dense, "rtx-4080", engine="sglang", concurrency=9, num_requests=9, **options).itl_median_seconds

    assert gap() == gap(enforce_eager=True) > gap(max_cudagraph_capture_size=16)


@pytest.mark.parametrize(
    ("engine", "version", "shared"), [("vllm", None, 64), ("vllm", "0.33", 96), ("sglang", None, 100)]
)
def test_a_prefix_is_shared_in_whole_pages(dense, engine, version, shared):
    load = {"seq": 200, "prefix_tokens": 100, "num_requests": 2}
    assert simulate(dense, engine=engine, engine_version=version, **load).prefix_hit_share == shared / 400


def test_a_prompt_that_is_longer_than_tensorrt_llms_step_gets_the_setting_that_it_needs(dense):
    def first_note(**options):
        return simulate(dense, engine="tensorrt-llm", seq=9000, **options).notes[0]

    assert "max_num_batched_tokens of 9,000" in first_note()
    assert "with chunked prefill" in first_note(max_num_batched_tokens=4096)
    with pytest.raises(RuncastError, match=r"longer than a step of 8,192 tokens.*max_num_batched_tokens to 9,000"):
        first_note(enable_chunked_prefill=False)


def test_a_model_that_only_a_larger_share_of_memory_holds_gets_that_share(small):
    model = small("llama", hidden_size=8192, intermediate_size=370_000)  # 69 GiB
    assert "gpu_memory_utilization of 0.95" in simulate(model, engine="sglang").notes[0]
    with pytest.raises(RuncastError, match="no room"):
        simulate(model, engine="sglang", gpu_memory_utilization=0.85)


def test_tensorrt_llm_takes_fp8_weights_to_come_with_an_fp8_cache(dense):
    def token_bytes(**options):
        result = simulate(dense, engine="tensorrt-llm", **options)
        return result.kv_cache_bytes / result.kv_cache_tokens

    whole = 3 * 2 * 4 * 128 * 2
    assert token_bytes(quantize="fp8") == pytest.approx(whole / 2, rel=0.01)
    assert token_bytes(quantize="fp8-block") == pytest.approx(whole, rel=0.01)
    assert token_bytes(quantize="fp8", kv_cache_dtype="bf16") == pytest.approx(whole, rel=0.01)


def test_without_chunks_a_step_of_vllm_holds_the_whole_context(dense):
    assert simulate(dense, enable_chunked_prefill=False).max_num_batched_tokens == 16384
    with pytest.raises(RuncastError, match="longer than a step of 2,048 tokens"):
        simulate(dense, enable_chunked_prefill=False, max_num_batched_tokens=2048, seq=4096)
    with pytest.raises(RuncastError, match="max_num_batched_tokens of at least max_model_len"):
        simulate(dense, enable_chunked_prefill=False, max_num_batched_tokens=2048, max_model_len=4096)


FP8_CACHES = [
    {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"},
    {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8, "type": "float", "dynamic": False}},
]


@pytest.mark.parametrize("scheme", FP8_CACHES)
def test_the_cache_has_the_type_that_the_checkpoint_asks_for(small, scheme):
    def token_bytes(**options):
        result = simulate(small("llama", quantization_config=scheme), **options)
        return round(result.kv_cache_bytes / result.kv_cache_tokens)

    elements = 4 * 2 * 4 * 128
    assert token_bytes() == token_bytes(engine="tensorrt-llm") == elements
    assert token_bytes(kv_cache_dtype="bf16") == token_bytes(engine_version="0.13") == 2 * elements


def test_predict_takes_the_checkpoints_cache_too_under_a_serving_engine(small):
    def cache(engine, scheme):
        prediction = runcast.predict(small("llama", quantization_config=scheme), on="l4", engine=engine)
        return prediction.memory.kv_cache_bytes

    plain = {"quant_method": "modelopt", "quant_algo": "FP8"}
    assert cache("serving", FP8_CACHES[0]) == pytest.approx(cache("serving", plain) / 2, rel=0.02)
    assert cache("eager", FP8_CACHES[0]) == cache("eager", plain)


def test_more_scales_make_weights_larger_and_slower_and_unread_keys_are_named(small):
    fine, coarse = (
        simulate(small("llama", quantization_config={"quant_method": "awq", "bits": 4, **keys}), "l4")
        for keys in ({"group_size": 32, "sparse": True}, {"group_size": 128})
    )
    weights = 4 * (2 * 1024 * 1024 + 2 * 1024 * 512 + 3 * 1024 * 2048)
    assert fine.weights_bytes - coarse.weights_bytes == pytest.approx(weights * 2.5 * (1 / 32 - 1 / 128), rel=0.01)
    assert fine.tpot_seconds > coarse.tpot_seconds
    assert any("not taken into account: sparse" in note for note in fine.notes)
