"""benchmarks/serving_commands.py gives such commands to vLLM itself."""

import json
import shlex

import pytest

import runcast
from runcast import RuncastError

CONFIG = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 2, "dtype": "bfloat16"}


def plan(model, on="h100-sxm", **options):
    return runcast.plan(model, on=on, rate=0.1, **options)


def test_a_hybrid_takes_no_more_requests_than_its_cache_has_states_for(small, flags_of):
    layers = ["linear_attention"] * 3 + ["full_attention"]
    model = small("qwen3_5_text", layer_types=layers, linear_num_value_heads=256, linear_num_key_heads=16)
    best = plan(model, gpu_memory_utilization=0.2).best
    state_bytes = 256 * 128 * 128 * 4  # of one layer in fp32, which is what one of vLLM's blocks holds here
    assert 16 < int(flags_of(best.command)["max-num-seqs"]) <= best.kv_cache_bytes / state_bytes < 1024
    with pytest.raises(RuncastError, match="does not start with max_num_seqs of 1,024"):
        runcast.simulate(model, on="h100-sxm", rate=0.1, gpu_memory_utilization=0.2, max_num_seqs=1024)


def test_qwen_instruct_is_asked_for_more_than_its_config_states_only_with_yarn(flags_of):
    assert int(flags_of(plan("qwen2.5-7b", "l4").best.command).get("max-model-len", 32768)) <= 32768
    flags = flags_of(plan("qwen2.5-7b", seq=40000).best.command)
    rope = json.loads(flags["hf-overrides"])["rope_parameters"]
    assert 40128 <= int(flags["max-model-len"]) <= rope["factor"] * rope["original_max_position_embeddings"] == 131072


@pytest.mark.parametrize("options", [{}, {"seq": 10000}, {"max_model_len": 12000}, {"max_num_batched_tokens": 2048}])
def test_without_chunks_a_step_holds_the_longest_request_that_the_server_allows(dense, options, flags_of):
    flags = flags_of(plan(dense, enable_chunked_prefill=False, **options).best.command)
    assert flags["no-enable-chunked-prefill"]
    assert options.get("seq", 1024) < int(flags["max-model-len"]) <= int(flags["max-num-batched-tokens"])


def test_a_plan_gives_tensorrt_llm_a_step_that_holds_the_prompts(dense):
    result = plan(dense, engine="tensorrt-llm", seq=12000)
    assert result.best.max_num_batched_tokens >= 12000
    assert any(f"{result.best.max_num_batched_tokens:,} tokens" in note for note in result.notes)


def test_a_replica_across_nodes_has_a_command_for_each(flags_of):
    best = plan("llama-3.1-70b", gpus_per_node=1).best
    first, second = map(flags_of, (best.command, *best.worker_commands))
    assert (best.tp * best.pp, first["nnodes"], first["node-rank"]) == (2, "2", "0")
    assert second == first | {"node-rank": "1", "headless": True}


def test_the_command_names_a_folder_and_never_a_config_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("config.json", "other.json"):
        (tmp_path / name).write_text(json.dumps(CONFIG))
    runcast.profile("config.json", mode="generate", seq=8, new_tokens=3).save("saved.json")
    served = {name: shlex.split(plan(name).best.command)[2] for name in ("config.json", "saved.json", "other.json")}
    assert served == {"config.json": ".", "saved.json": ".", "other.json": "CHECKPOINT"}
    assert any("needs the weights" in note for note in plan("config.json").notes)


def test_the_checkpoints_cache_is_spelled_out_and_can_be_overruled(small, flags_of):
    model = small("llama", quantization_config={"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"})
    assert flags_of(plan(model).best.command)["kv-cache-dtype"] == "fp8"
    assert flags_of(plan(model, kv_cache_dtype="bf16").best.command)["kv-cache-dtype"] == "bfloat16"


@pytest.mark.parametrize(("figures", "method"), [({}, "eagle3"), ({"num_nextn_predict_layers": 1}, "mtp")])
def test_only_a_checkpoint_with_layers_that_draft_is_told_to_use_them(small, figures, method, flags_of):
    best = plan(small("llama", **figures), num_speculative_tokens=2, acceptance_rate=0.7).best
    assert json.loads(flags_of(best.command)["speculative-config"])["method"] == method
