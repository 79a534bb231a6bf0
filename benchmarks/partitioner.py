"""What a compiled training step keeps for its backward pass: runcast's rules against torch's own partitioner.

    python benchmarks/partitioner.py [MODEL ...]

torch traces each model on fake tensors, with Inductor's decompositions, and nothing is compiled or run.
"""

import argparse
import sys
from collections.abc import Callable
from statistics import mean

import torch
import torch._inductor.lowering  # some decompositions use it
import transformers
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses import FakeTensorMode

import runcast
from runcast.jobs.parsing import parse_jobs
from runcast.runtimes.peak import PARTS
from runcast.step.pricing import price
from runcast.views.terminal.console import show, table

TEXT = ("llama", "qwen3", "gemma2", "gpt2", "gpt_neox", "phi3", "olmo2", "starcoder2", "opt", "cohere")
VISION = ("resnet50", "vit_base_patch16_224", "convnext_tiny", "efficientnet_b0", "mixer_b16_224", "regnety_032")
_SIZES = {"hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8, "vocab_size": 8192}
_MORE_SIZES = {"intermediate_size": 2048, "num_key_value_heads": 8, "head_dim": 64, "pad_token_id": 0}
_NO_DROPOUT = ("attn_pdrop", "attention_dropout")  # a CPU has no fused attention with it
_MOST_ERROR = 0.06


class Loss(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = self.model(inputs)
        logits = getattr(logits, "logits", logits)
        return torch.nn.functional.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())


def build(name: str) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    if name in transformers.CONFIG_MAPPING:
        config = transformers.AutoConfig.for_model(name, **_SIZES, **_MORE_SIZES, use_cache=False)
        config.update(dict.fromkeys(_NO_DROPOUT, 0.0))
        tokens = torch.zeros(4, 512, dtype=torch.long)
        return Loss(transformers.AutoModelForCausalLM.from_config(config)).bfloat16().train(), (tokens, tokens)
    import timm

    inputs = torch.zeros(32, 3, 224, 224, dtype=torch.bfloat16), torch.zeros(32, dtype=torch.long)
    return Loss(timm.create_model(name)).bfloat16().train(), inputs


class _Partitioned(BaseException):
    """Ends the compilation."""


def kept_by_torch(make: Callable[[], tuple[torch.nn.Module, tuple[torch.Tensor, ...]]]) -> int:
    """The bytes of the saved tensors, without the weights and the inputs."""

    def partition(*args, num_fwd_outputs: int, **kwargs):
        forward, _ = min_cut_rematerialization_partition(*args, num_fwd_outputs=num_fwd_outputs, **kwargs)

        def storages(nodes) -> dict[int, int]:
            values = (node.meta.get("val") for node in nodes)
            held = (each.untyped_storage() for each in values if isinstance(each, torch.Tensor))
            return {each._cdata: each.nbytes() for each in held}

        given = storages(forward.graph.find_nodes(op="placeholder"))
        saved = storages(forward.graph.find_nodes(op="output")[0].args[0][num_fwd_outputs:])
        raise _Partitioned(sum(size for key, size in saved.items() if key not in given))

    backend = aot_autograd(fw_compiler=None, partition_fn=partition, decompositions=select_decomp_table())
    torch._dynamo.reset()
    with torch.device("meta"):
        model, inputs = make()
    with FakeTensorMode(allow_non_fake_inputs=True):
        model.to_empty(device="cpu")
        fake_inputs = [torch.empty_like(each, device="cpu") for each in inputs]
        try:
            torch.compile(model, backend=backend, fullgraph=True)(*fake_inputs)
        except _Partitioned as found:
            return found.args[0]
    raise AssertionError("torch did not partition the model")


def kept_by_runcast(make: Callable[[], tuple[torch.nn.Module, tuple[torch.Tensor, ...]]], engine: str) -> int:
    with torch.device("meta"):
        model, inputs = make()
    profile = runcast.profile(model, inputs, mode="train", optimizer="none")
    (held,) = price(*parse_jobs(profile, "h100-sxm", {"engine": engine})).lowered.lifetimes
    backward = held.phases.index("backward")
    crosses = (held.born > 0) & (held.born < backward) & (held.freed >= backward)
    return round(held.size_bytes[crosses & (held.part == PARTS.index("activations"))].sum())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=TEXT + VISION, help="model types of transformers, or timm's names")
    shown, errors = table("Model", ">torch, MiB", ">runcast / torch", ">Eager / torch"), []
    for name in parser.parse_args().models:
        kept = kept_by_torch(lambda name=name: build(name))
        compiled, eager = (kept_by_runcast(lambda name=name: build(name), each) for each in ("compiled", "eager"))
        errors.append(abs(compiled / kept - 1))
        shown.add_row(name, f"{kept / 2**20:,.0f}", f"{compiled / kept:.2f}", f"{eager / kept:.2f}")
    show(shown, f"Mean error {mean(errors):.1%}, worst {max(errors):.1%}. The target is a mean of {_MOST_ERROR:.0%}.")
    return int(mean(errors) > _MOST_ERROR)


if __name__ == "__main__":
    sys.exit(main())
