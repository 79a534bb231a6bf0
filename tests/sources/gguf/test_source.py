import json
import subprocess
import sys
from math import prod

import gguf
import pytest

import runcast
from runcast.base.errors import RuncastError
from runcast.sources.choosing import source_of
from runcast.sources.gguf.source import UNQUANTISED_NOTE, GgufSource
from runcast.sources.inputs import ModelInputs

PARAMS = 2 * 1000 * 256 + 256 + 2 * (2 * 256 + 2 * 256 * 256 + 2 * 128 * 256 + 3 * 512 * 256)
WITHOUT_TORCH = "import sys; from runcast.cli.main import main\ntry: main()\nfinally: assert 'torch' not in sys.modules"


def opened(model):
    return source_of(model, ModelInputs())


def without_torch(*arguments):
    return subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *map(str, arguments)], capture_output=True, text=True)


def test_file_is_described_by_its_header(llama_gguf):
    path = llama_gguf(keys={"general.file_type": int(gguf.LlamaFileType.MOSTLY_Q4_K_S)}, stored_as="q4_k")
    source = opened(str(path))
    assert isinstance(source, GgufSource)
    file = source.file
    assert (file.location, file.is_on_hub, file.architecture, file.quantize) == (str(path), False, "llama", "q4_k_s")
    assert (file.size_bytes, sum(tensor.elements for tensor in file.tensors)) == (path.stat().st_size, PARAMS)
    assert opened(llama_gguf(stored_as="q8_0")).file.quantize == "q8_0"


def test_trace_has_the_files_name_and_weights_and_is_made_once(llama_gguf):
    source = opened(llama_gguf("Tiny-Q8_0.GGUF"))
    workload = source.workload({"mode": "generate", "batch": 2, "seq": 8, "new_tokens": 3})
    assert source.at_hand(workload) is None
    trace = source.trace(workload)
    assert (trace.name, trace.max_context) == ("Tiny-Q8_0.GGUF", 4096)
    assert sum(prod(parameter.shape) for parameter in trace.parameters) == PARAMS
    assert source.trace(workload) is trace


def test_another_quantisation_of_a_model_loads_no_torch(cli, llama_gguf):
    first = cli("predict", llama_gguf("a.gguf"), "--on", "h100-sxm", "--engine", "eager", "--json")
    other = llama_gguf("b.gguf", stored_as="q4_0")
    second = without_torch("predict", other, "--on", "h100-sxm", "--engine", "eager", "--json")
    assert (second.returncode, second.stdout) == (0, first.stdout.replace("a.gguf", "b.gguf")), second.stderr
    assert second.stdout.count(UNQUANTISED_NOTE) == 1


def test_ollama_blob_is_known_by_its_first_bytes_and_named_by_its_header(llama_gguf):
    profile = runcast.profile(llama_gguf("blobs/sha256-6a0746a1", keys={"general.name": "Tiny Llama"}))
    assert (profile.name, profile.params) == ("Tiny Llama (GGUF)", PARAMS)


def test_any_part_of_a_split_file_or_its_folder_finds_all(llama_gguf):
    whole = opened(llama_gguf()).file
    first = llama_gguf("split/model.gguf", split_max_tensors=8)
    parts = sorted(first.parent.iterdir())
    llama_gguf("split/mmproj-f16.gguf", "clip")
    assert len(parts) == 3
    for given in (*parts, first.parent):
        file = opened(given).file
        assert (file.location, file.tensors) == (str(first), whole.tensors)
        assert file.size_bytes == sum(part.stat().st_size for part in parts)


def test_missing_or_renamed_part_is_named(llama_gguf):
    first = llama_gguf(split_max_tensors=8)
    renamed = first.with_name("model-00002-of-00003.gguf").rename(first.with_name("other.gguf"))
    with pytest.raises(RuncastError, match=r"model-00002-of-00003\.gguf is missing"):
        opened(first)
    with pytest.raises(RuncastError, match="part 2 of 3 by its header"):
        opened(renamed)
    with pytest.raises(RuncastError, match=r"holds 2 language models: model-00001-of-00003\.gguf, other\.gguf"):
        opened(first.parent)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architecture": "clip"}, "an mmproj file"),
        ({"keys": {"general.type": "adapter", "adapter.type": "lora"}}, "a LoRA adapter"),
        ({"architecture": "rwkv7"}, 'architecture "rwkv7", which runcast cannot build'),
        ({"keys": {"attention.head_count": None}}, 'gives no "llama.attention.head_count"'),
        ({"keys": {"embedding_length": "wide"}}, "must be a number"),
        ({"keys": {"embedding_length": 2.5}}, "must be a whole number"),
        ({"keys": {"block_count": 2**30}}, "holds no tensor of blk.2"),
        ({"keys": {"expert_count": 2, "expert_used_count": 4}}, "uses 4 of its 2 experts"),
        ({"shapes": {"token_embd.weight": None}}, 'no tensor "token_embd.weight"'),
    ],
)
def test_file_that_cannot_be_built_is_refused_before_tracing(llama_gguf, changes, cause):
    with pytest.raises(RuncastError, match=cause):
        opened(llama_gguf(**changes))


def test_refusal_loads_no_torch(llama_gguf, tmp_path):
    (cut := llama_gguf("cut.gguf")).write_bytes(cut.read_bytes()[:-1000])
    causes = {cut: "truncated", llama_gguf(architecture="bert"): '"bert"', tmp_path / "absent.gguf": "no such file"}
    for path, cause in causes.items():
        done = without_torch("profile", path)
        assert (done.returncode, cause in " ".join(done.stderr.split())) == (2, True), done.stderr


def test_weights_that_are_not_the_built_models_are_refused_even_from_the_cache(cli, llama_gguf):
    assert cli("profile", llama_gguf()).status == 0
    done = without_torch("profile", llama_gguf(shapes={"blk.1.ffn_gate.weight": None}))
    assert done.returncode == 2
    assert "in blk.1, the file has 458,752 and the model 589,824" in " ".join(done.stderr.split())


def test_small_difference_gets_a_note(llama_gguf):
    notes = runcast.profile(llama_gguf(shapes={"cls.output.weight": (2, 256)})).notes
    assert any("differ by 512 weights: outside the layers" in note for note in notes)


def test_adapters_and_other_heads_are_no_difference(llama_gguf):
    path = llama_gguf()
    assert runcast.profile(path, mode="train", lora_rank=16, quantize="int4").params > PARAMS
    assert runcast.profile(path, task="base").params == PARAMS - 1000 * 256


def test_draft_layers_and_encoders_are_not_run(llama_gguf):
    idle = {
        "blk.2.attn_q.weight": (256, 256),
        "blk.2.nextn.eh_proj.weight": (256, 512),
        "v.blk.0.attn_q.weight": (8, 64),
    }
    keys = {"block_count": 3, "nextn_predict_layers": 1}
    path = llama_gguf(keys=keys, shapes=idle)
    profile = runcast.profile(path)
    assert (profile.params, opened(path).idle_tensors) == (PARAMS, idle.keys())
    assert "The file holds 384 KiB of layers for multi-token prediction, which are not run." in profile.notes
    assert "The file holds 1 KiB of encoders of images or sound, which are not run." in profile.notes
    assert runcast.profile(llama_gguf("stripped.gguf", keys=keys)).params == PARAMS


def test_folder_with_a_config_stands_for_the_config(llama_gguf, tmp_path):
    llama_gguf()
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    assert not isinstance(opened(tmp_path), GgufSource)
