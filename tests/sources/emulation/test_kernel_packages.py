import json

import pytest

import runcast
from runcast.trace.summary import trace_of

MISTRAL = {
    **{"model_type": "mistral", "architectures": ["MistralForCausalLM"], "dtype": "bfloat16", "vocab_size": 512},
    **{"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 4},
    **{"num_hidden_layers": 1, "sliding_window": None},
}
ATTEND = """
for _ in range(100):
    q = forward(512)[:, :1024].bfloat16().view(1, 512, 8, 128)
    attend(q, q, q, causal=True).mean().backward()
    optimizer.step()
"""
# The script's libraries see no package `kernels`, as if it were not installed.
HIDDEN = """
import importlib.machinery as machinery
find = machinery.PathFinder.find_spec
machinery.PathFinder.find_spec = lambda name, *args: None if name == "kernels" else find(name, *args)
"""


def calls_of(prediction, name):
    return {op.call for segment in trace_of(prediction.profile).segments for op in segment.ops if op.call.name == name}


@pytest.mark.parametrize("is_installed", [True, False])
def test_the_hubs_flash_attention_needs_no_download_and_any_other_kernel_gets_a_note(
    project, run_loop, monkeypatch, is_installed
):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    if not is_installed:
        (project / "site").mkdir()
        (project / "site/sitecustomize.py").write_text(HIDDEN)
        monkeypatch.setenv("PYTHONPATH", str(project / "site"), prepend=":")
    lines = f"""
import kernels
assert hasattr(kernels, "kernelize") is {is_installed}
try:
    kernels.get_kernel("kernels-community/activation", version=1)
except Exception:
    pass
assert kernels.has_kernel("kernels-community/flash-attn2")
attend = kernels.get_kernel("varunneal/flash-attention-3").flash_attn_interface.flash_attn_func
"""
    ran = run_loop(lines + ATTEND, on="h100-sxm")
    (attention,) = calls_of(ran, "attention")
    assert (attention.args["causal"], attention.args["kernel"]) == (True, "flash3")
    assert [note for note in ran.notes if "hub's kernel" in note] == [
        "The hub's kernel kernels-community/activation did not load here. The step is priced as the script runs "
        "without it."
    ]


def test_a_kernel_package_that_the_script_does_without_is_named(project, run_loop):
    (project / "apex").mkdir()
    (project / "apex/__init__.py").write_text("raise ImportError('libcuda.so.1')")
    (project / "natten").mkdir()
    (project / "natten/__init__.py").touch()
    ran = run_loop("""
        import importlib.util, natten
        assert importlib.util.find_spec("sageattention") is None
        try:
            import apex
        except ImportError:
            pass
        for _ in range(100):
            train(8)
    """)
    assert [note.split()[0] for note in ran.notes if "could not be imported" in note] == ["sageattention", "apex"]


def test_a_state_space_model_is_priced_with_its_kernels_and_says_so(run_loop):
    ran = run_loop("""
        from transformers import MambaConfig, MambaForCausalLM
        mamba = MambaForCausalLM(MambaConfig(vocab_size=64, hidden_size=32, num_hidden_layers=1)).cuda()
        optimizer = torch.optim.AdamW(mamba.parameters())
        tokens = torch.ones(2, 16, dtype=torch.long, device="cuda")
        for _ in range(100):
            mamba(tokens, labels=tokens).loss.backward()
            optimizer.step()
    """)
    names = {op.call.name for segment in trace_of(ran.profile).segments for op in segment.ops}
    assert {"scan", "scan_backward", "short_convolution", "short_convolution_backward"} <= names
    assert not [note for note in ran.notes if "could not be imported" in note]


@pytest.mark.parametrize(
    ("implementation", "kernel"), [("flash_attention_2", "flash2"), ("kernels-community/vllm-flash-attn3", "flash3")]
)
def test_transformers_flash_attention_leaves_out_the_padding(project, monkeypatch, implementation, kernel):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (project / "model").mkdir()
    (project / "model/config.json").write_text(json.dumps(MISTRAL))
    (project / "job.py").write_text(f"""
import torch
from transformers import AutoModelForCausalLM
from transformers.utils import is_flash_attn_2_available
assert is_flash_attn_2_available()
model = AutoModelForCausalLM.from_pretrained("model", dtype="auto", attn_implementation="{implementation}").cuda()
optimizer = torch.optim.AdamW(model.parameters())
tokens = torch.ones(2, 256, dtype=torch.long, device="cuda")
mask = (torch.arange(256) < torch.tensor([[256], [64]])).long().cuda()
for _ in range(100):
    model(tokens, attention_mask=mask, labels=tokens).loss.backward()
    optimizer.step()
""")
    (attention,) = calls_of(runcast.run("job.py", on="h100-sxm"), "attention")
    assert (attention.args["query"].shape, attention.args["kernel"]) == ((1, 4, 256 + 64, 64), kernel)


def test_padded_prompts_generate_under_flash_attention(project):
    (project / "model").mkdir()
    (project / "model/config.json").write_text(json.dumps(MISTRAL))
    (project / "job.py").write_text("""
import torch
from transformers import AutoModelForCausalLM
model = AutoModelForCausalLM.from_pretrained("model", dtype="auto", attn_implementation="flash_attention_2").cuda()
mask = (torch.arange(64) >= torch.tensor([[0], [20]])).long().cuda()
model.generate(torch.ones_like(mask), attention_mask=mask, max_new_tokens=100)
""")
    ran = runcast.run("job.py", on="h100-sxm")
    assert ran.tokens_per_second == pytest.approx(2 * 100 / ran.seconds)
    assert any("In generate(), flash-attn is priced as" in note for note in ran.notes)
