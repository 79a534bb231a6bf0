import pytest

import runcast

# Just enough of each heavy package for a script to start it.
MOCKS = {
    "ray/__init__.py": "def init(): pass",
    "horovod/torch/__init__.py": "def init(): pass",
    "vllm/__init__.py": "from vllm.entrypoints.llm import LLM",
    "vllm/entrypoints/llm.py": "class LLM:\n    def __init__(self, model): pass",
    "transformer_engine/pytorch/__init__.py": """
from transformer_engine.pytorch.module.base import TransformerEngineBaseModule
class Linear(TransformerEngineBaseModule): pass""",
    "transformer_engine/pytorch/module/base.py": "class TransformerEngineBaseModule:\n    def __init__(self): pass",
}
PIPELINE = """
from torch.distributed.pipelining import PipelineStage
PipelineStage(model, 0, 2, torch.device("cuda"))"""
ON_THE_HOST = """
weights = torch.nn.Linear(2048, 2048)
optimizer = torch.optim.AdamW(weights.parameters())
torch.ones(8, 2048, device="cuda").matmul(weights.weight.cuda()).mean().backward()
optimizer.step()"""
IN_A_THREAD = """
import threading
(worker := threading.Thread(target=train)).start()
worker.join()"""


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("import ray; ray.init()", "Ray's workers"),
        ("import horovod.torch as hvd; hvd.init()", "Horovod"),
        ("from vllm import LLM; LLM('gpt2')", "vLLM. `runcast simulate`"),
        ("import transformer_engine.pytorch as te; te.Linear()", "Transformer Engine"),
        ("from torch.utils.cpp_extension import load_inline; load_inline('add', '')", "a C\\+\\+ or CUDA extension"),
        ("torch.ones(1, device='cuda:1')", r"one process that drives several GPUs \(cuda:0 and cuda:1\)"),
        ("torch.nn.DataParallel(model)(torch.ones(8, 512))", "nn.DataParallel over several GPUs"),
        ("from flash_attn.layers.rotary import RotaryEmbedding; RotaryEmbedding(64)", "flash_attn.layers.rotary"),
        (PIPELINE, "pipeline parallelism"),
        (ON_THE_HOST, "an optimizer that runs on the host"),
        (IN_A_THREAD, "a model that runs outside the main thread"),
    ],
    ids=lambda value: value.strip()[:24],
)
def test_what_cannot_be_followed_ends_the_run_by_name(project, run_loop, lines, words):
    for name, source in MOCKS.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(source)
    with pytest.raises(runcast.RuncastError, match=rf"cannot stand in for at \w+\.py:\d+: {words}"):
        run_loop(f"\n{lines}", gpus=2)
