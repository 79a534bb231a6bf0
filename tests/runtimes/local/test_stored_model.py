"""`local_model`, `placement` and `buffers_of` on small models, where no figure of llama.cpp is needed."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runcast import RuncastError
from runcast.runtimes.local.buffers import buffers_of
from runcast.runtimes.local.building import HEADER_BYTES_PER_TOKEN, local_model
from runcast.runtimes.local.model import is_routed
from runcast.runtimes.local.placement import placement
from runcast.runtimes.local.setup import LocalSetup
from runcast.sources.choosing import source_of
from runcast.sources.inputs import ModelInputs
from runcast.trace.stored_weights import StoredTensor, WeightsFile
from runcast.trace.workload_options import Options

GROUPS = json.loads((Path(__file__).parent / "llama_cpp" / "configs.json").read_text())
CONFIGS = GROUPS["random"] | GROUPS["hollow"]
GPU = LocalSetup(backend="cuda")


@cache
def traced(name, **changes):
    with TemporaryDirectory() as folder:
        path = Path(folder) / "config.json"
        path.write_text(json.dumps(CONFIGS[name] | changes))
        return source_of(str(path), ModelInputs()).trace(Options(mode="generate", batch=2, seq=8, new_tokens=3))


def tensors_of(model):
    in_layers = (tensor for layer in model.layers for tensor in layer.tensors)
    return {each.name: each for each in (*model.inputs, *in_layers, *model.outputs)}


def test_experts_are_stacked_and_split_with_their_inputs_last():
    model = local_model(traced("experts"), "llama.cpp", None)
    tensors = tensors_of(model)
    assert (model.quantize, model.experts_per_token, model.hidden_size) == ("q4_k_m", 4, 512)
    assert tensors["blk.0.ffn_gate_exps.weight"][1:3] == ((16, 256, 512), "q4_k")
    assert tensors["blk.0.ffn_down_exps.weight"][1:3] == ((16, 512, 256), "q6_k")
    assert tensors["blk.0.ffn_gate_inp.weight"].format == "f32"


def test_attention_that_is_spelled_out_in_products_has_a_cache():
    model = local_model(traced("biased-experts-20b", num_hidden_layers=2), "llama.cpp", None)
    assert [(each.attention.window, each.attention.key_dim) for each in model.layers] == [(128, 64), (0, 64)]


@pytest.mark.parametrize(("engine", "mix", "expected"), [("llama.cpp", "q8_0", "mxfp4"), ("mlx", "8", "mlx-mxfp4")])
def test_experts_published_in_mxfp4_stay_so(engine, mix, expected):
    model = local_model(traced("biased-experts-20b", num_hidden_layers=2), engine, mix)
    assert tensors_of(model)["blk.1.ffn_up_exps.weight"].format == expected


def test_a_size_shows_experts_in_mxfp4_where_the_config_does_not():
    published = local_model(traced("biased-experts-20b", num_hidden_layers=2), "llama.cpp", "f16")
    silent = traced("biased-experts-20b", num_hidden_layers=2, quantization_config=None)
    assert tensors_of(local_model(silent, "llama.cpp", "f16", file_bytes=published.file_bytes)) == tensors_of(published)


def test_a_window_in_every_layer_is_ignored():
    model = local_model(traced("dense", model_type="mistral", sliding_window=512), "llama.cpp", None)
    assert {layer.attention.window for layer in model.layers} == {0}


def test_a_feed_forward_network_is_quantised_whatever_its_module_is_called():
    trace = traced("dense", model_type="falcon_h1", num_hidden_layers=2)
    model = local_model(trace, "llama.cpp", "q8_0")
    assert model.layers[0].attention
    assert model.layers[0].scan
    assert {tensors_of(model)[f"blk.0.ffn_{part}.weight"].format for part in ("gate", "up", "down")} == {"q8_0"}


@pytest.mark.parametrize(
    ("mix", "bits"), [("4", 4.5), ("4bit-g32", 5), ("3bit", 3.5), ("mxfp4", 4.25), ("nvfp4", 4.5), ("bf16", 16)]
)
def test_mlx_stores_the_embedding_with_its_scales_like_any_matrix(mix, bits):
    tensors = tensors_of(local_model(traced("dense"), "mlx", mix))
    assert tensors["token_embd.weight"].size_bytes == 4096 * 512 * bits / 8
    assert tensors["blk.0.ffn_up.weight"].size_bytes == 2048 * 512 * bits / 8
    assert tensors["output_norm.weight"].size_bytes == 512 * 2


def test_a_mixed_recipe_of_mlx_widens_the_head_and_some_layers():
    tensors = tensors_of(local_model(traced("dense"), "mlx", "mixed_3_6"))
    assert [tensors[f"blk.{index}.ffn_down.weight"].format[4] for index in range(8)] == list("63363366")
    assert tensors["output.weight"].format == "mlx-6bit"


def test_a_given_size_goes_into_the_routed_experts():
    plain = local_model(traced("experts"), "llama.cpp", "q4_k_m")
    sized = local_model(traced("experts"), "llama.cpp", "UD-Q4_K_XL", file_bytes=plain.file_bytes * 1.1)
    before, after = tensors_of(plain), tensors_of(sized)
    assert {name for name in before if before[name] != after[name]} == {n for n in before if is_routed(before[n])}
    stored_bytes = sum(each.size_bytes for each in after.values()) + HEADER_BYTES_PER_TOKEN * 4096
    assert stored_bytes == pytest.approx(plain.file_bytes * 1.1, abs=100)
    assert "routed experts" in sized.notes[0]


def test_a_size_alone_picks_the_nearest_mix():
    size_bytes = local_model(traced("dense"), "llama.cpp", "q6_k").file_bytes * 1.02
    assert local_model(traced("dense"), "llama.cpp", None, file_bytes=size_bytes).quantize == "q6_k"


@pytest.mark.parametrize("size_bytes", [17.3, 1e12, float("nan")])
def test_a_size_that_no_type_gives_is_refused(size_bytes):
    with pytest.raises(RuncastError, match="Check the size and its unit"):
        local_model(traced("dense"), "llama.cpp", None, file_bytes=size_bytes)


def test_a_publisher_s_mix_says_what_it_was_taken_for():
    model = local_model(traced("dense"), "llama.cpp", "Q4_K_L")
    assert tensors_of(model)["token_embd.weight"].format == "q8_0"
    assert "taken to be q4_k_m" in model.notes[0]


def file_of(tensors):
    return WeightsFile("model.gguf", False, "llama", "q5_0", tuple(tensors), 123_456_789)


def test_a_file_gives_its_own_tensors_without_its_draft_layers():
    own = tensors_of(local_model(traced("dense"), "llama.cpp", "q5_0"))
    draft = StoredTensor("blk.8.nextn.eh_proj.weight", (512, 1024), "f16", 2**20)
    model = local_model(traced("dense"), "llama.cpp", None, file_of([*own.values(), draft]))
    assert (tensors_of(model), model.quantize, model.file_bytes) == (own, "q5_0", 123_456_789)
    assert "draft" in model.notes[0]


def test_a_file_is_refused_by_mlx_or_when_it_lacks_a_layer():
    own = tensors_of(local_model(traced("dense"), "llama.cpp", "q5_0")).values()
    with pytest.raises(RuncastError, match="is a GGUF"):
        local_model(traced("dense"), "mlx", None, file_of(own))
    with pytest.raises(RuncastError, match="some of its 8 layers"):
        local_model(traced("dense"), "llama.cpp", None, file_of(each for each in own if "blk.7" not in each.name))


@pytest.mark.parametrize(
    ("changes", "layers", "output"),
    [
        ({"n_gpu_layers": 0}, [None] * 8, None),
        ({"n_gpu_layers": 1}, [None] * 8, 0),
        ({"n_gpu_layers": 8}, [None] + [0] * 7, 0),
        ({"gpus": 2}, [0] * 5 + [1] * 3, 1),
        ({"backend": "cpu", "gpus": 0}, [None] * 8, None),
    ],
)
def test_the_output_and_the_last_layers_go_to_the_gpus(changes, layers, output):
    placed = placement(local_model(traced("dense"), "llama.cpp", None), replace(GPU, **changes))
    assert (list(placed.layers), placed.output) == (layers, output)


def test_the_first_layers_experts_stay_on_the_host():
    placed = placement(local_model(traced("experts"), "llama.cpp", None), replace(GPU, n_cpu_moe=3))
    assert (placed.layers, placed.experts) == ((0,) * 8, (None,) * 3 + (0,) * 5)


def test_unified_memory_holds_a_tied_embedding_once():
    model = local_model(traced("sliding"), "llama.cpp", None)
    separate, unified = (buffers_of(model, replace(GPU, is_unified=each)) for each in (False, True))
    assert separate[0].model_bytes == model.inputs[0].size_bytes
    assert (unified[0].model_bytes, unified[1].model_bytes) == (0, separate[1].model_bytes)


def test_mlx_holds_everything_on_its_gpu_and_scores_only_without_its_fused_kernel():
    model, setup = local_model(traced("dense"), "mlx", None), LocalSetup(backend="metal", ubatch_size=2048)
    host, gpu = buffers_of(model, setup)
    assert host.total_bytes == 0
    assert gpu.model_bytes == model.file_bytes - HEADER_BYTES_PER_TOKEN * 4096
    assert gpu.cache_bytes == 8 * 4096 * 2 * 2 * 64 * 2
    scores_bytes = 8 * 2048 * 4096 * 2
    assert gpu.compute_bytes < scores_bytes < buffers_of(model, replace(setup, cache_type="q8_0"))[1].compute_bytes


@given(
    name=st.sampled_from(["dense", "experts", "hybrid", "sliding", "narrow-latent", "narrow-shared-caches"]),
    setup=st.builds(
        LocalSetup,
        backend=st.just("cuda"),
        is_unified=st.just(True),
        gpus=st.integers(1, 16),
        n_gpu_layers=st.integers(0, 24),
        n_cpu_moe=st.integers(0, 24),
        sequences=st.integers(1, 256),
        context=st.integers(1, 2**20),
        ubatch_size=st.integers(1, 4096),
        flash_attention=st.booleans(),
        cache_type=st.sampled_from(["f16", "q8_0"]),
    ),
)
def test_no_split_loses_or_doubles_weights_or_cache(name, setup):
    model = local_model(traced(name), "llama.cpp", None)
    (whole,), split = buffers_of(model, replace(setup, backend="cpu", gpus=0)), buffers_of(model, setup)
    assert [each.gpu for each in split] == [None, *range(setup.gpus)]
    assert sum(each.model_bytes for each in split) == whole.model_bytes
    assert sum(each.cache_bytes for each in split) == whole.cache_bytes
