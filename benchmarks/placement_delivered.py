"""The speed-up that `place` reports from one example, and what a caller then gets at that shape and at others.

    python benchmarks/placement_delivered.py

The text model is loaded with `from_pretrained`, so its weights start out mapped from a file. Ratios are medians of
interleaved calls on one thread. The exit status is 1 if the caller gets a fifth less than was reported, or if a shape
is over 5% slower than eager.
"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch import Tensor, nn

import runcast
from runcast.base.timing.sampling import Budget, race
from runcast.views.terminal.console import show, table

BUDGET = Budget(seconds=1, min_samples=11, max_samples=101, uncertainty=0)

Inputs = dict[str, Tensor]


def minilm(folder: str) -> nn.Module:
    from transformers import BertConfig, BertModel

    config = BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
    BertModel(config).save_pretrained(folder)
    return BertModel.from_pretrained(folder)


def resnet(folder: str) -> nn.Module:
    import timm

    return timm.create_model("resnet18")


def text(batch: int, length: int) -> Inputs:
    return {"input_ids": torch.randint(1000, (batch, length)), "attention_mask": torch.ones(batch, length).long()}


def images(batch: int) -> Inputs:
    return {"x": torch.randn(batch, 3, 128, 128)}


# The first shape is the example.
CASES: dict[str, tuple[Callable[[str], nn.Module], Callable[..., Inputs], list[tuple[int, ...]]]] = {
    "MiniLM-L6": (minilm, text, [(1, 8), (3, 8), (1, 40), (8, 128)]),
    "ResNet-18": (resnet, images, [(1,), (2,), (7,)]),
}


@torch.no_grad()
def delivered(model: nn.Module, fast: nn.Module, inputs: Inputs) -> float:
    samples = race({"eager": partial(model, **inputs), "placed": partial(fast, **inputs)}, budget=BUDGET)
    return median(a / b for a, b in zip(samples["eager"].seconds, samples["placed"].seconds, strict=True))


def main() -> int:
    torch.set_num_threads(1)
    shown, is_met = table("Model", "Sizes", ">Reported", ">Delivered", ">Planning"), True
    for name, (build, make_inputs, (example, *others)) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            model = build(folder).eval()
            fast = runcast.place(model, make_inputs(*example), replan=True)
            report, speedup = fast.report, delivered(model, fast, make_inputs(*example))
            shown.add_row(
                name, str(example), f"{report.speedup:.2f}", f"{speedup:.2f}", f"{report.planning_seconds:.0f} s"
            )
            is_met &= speedup >= 0.8 * report.speedup
            for sizes in others:
                speedup = delivered(model, fast, make_inputs(*sizes))
                shown.add_row(name, str(sizes), "", f"{speedup:.2f}", "")
                is_met &= speedup >= 0.95
    show(shown)
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
