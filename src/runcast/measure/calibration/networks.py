"""Small networks of random shape. Calibration runs them whole, to learn what time passes between operators."""

import random
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from runcast.sources.workloads.architectures import build_architecture
from runcast.sources.workloads.loading import load_workload
from runcast.sources.workloads.weightless import build_weightless
from runcast.sources.workloads.workload import Workload
from runcast.trace.workload_options import Options

# Each kind and mode appears once with layers so small that the host's work is all there is, and once with layers
# large enough to push the host's own code out of the caches. A short calibration gets only the first few.
NETWORKS = (
    *(("llama", "generate", False), ("bert", "forward", True), ("resnet", "train", False), ("gpt2", "generate", True)),
    *(("mobilenet", "forward", True), ("gpt2", "train", False), ("lstm", "train", True), ("llama", "generate", True)),
    *(("bert", "forward", False), ("resnet", "forward", True), ("t5", "generate", False), ("bert", "train", True)),
    *(
        ("mobilenet", "forward", False),
        ("llama", "forward", True),
        ("gpt2", "generate", False),
        ("resnet", "train", True),
    ),
    *(("vit", "forward", True), ("llama", "train", False), ("t5", "generate", True), ("mobilenet", "train", True)),
    *(("resnet", "forward", False), ("gpt2", "train", True), ("t5", "forward", False), ("lstm", "forward", True)),
)


class _Tagger(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(1500, width)
        self.lstm = nn.LSTM(width, width, 2, batch_first=True)
        self.head = nn.Linear(width, 90)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.embedding(tokens))[0]).log_softmax(-1)


def draw_network(number: int, generator: random.Random) -> dict[str, Any]:
    kind, mode, large = NETWORKS[number % len(NETWORKS)]
    # Widths are odd multiples of 32, which real models avoid.
    heads = generator.choice({"generate": (15, 17, 19), "forward": (9, 11, 13), "train": (7, 9)}[mode]) if large else 1
    tokens = generator.randrange(5, 12) if mode == "generate" or not large else generator.randrange(40, 90)
    return {"kind": kind, "mode": mode, "heads": heads, "layers": 6 if mode == "generate" else 4, "tokens": tokens}


def network_workload(drawn: Mapping[str, Any], *, weights: bool) -> Workload:
    kind, mode, heads, layers = drawn["kind"], drawn["mode"], drawn["heads"], drawn["layers"]
    if kind == "lstm":
        build, inputs = partial(_Tagger, 32 * heads), (torch.ones(3, drawn["tokens"], dtype=torch.long),)
        return load_workload(
            build() if weights else build_weightless(build), inputs, options=Options(mode=mode), weights=weights
        )
    config = _config(kind, heads, layers)
    if kind in ("resnet", "mobilenet", "vit"):
        options = Options(mode=mode, batch=2 if mode == "train" else 1, image_size=config["image_size"])
    else:
        options = Options(mode=mode, seq=drawn["tokens"], new_tokens=6 if mode == "generate" else None)
    build_model = partial(build_architecture, kind, config, options)
    return load_workload(build_model() if weights else build_weightless(build_model), options=options, weights=weights)


def _config(kind: str, heads: int, layers: int) -> dict[str, Any]:
    width, large = 32 * heads, heads > 1
    text = {"vocab_size": 9 * width, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    blocks = {
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_hidden_layers": layers,
        "intermediate_size": 3 * width,
    }
    image = {"image_size": 16 * heads if large else 48, "num_labels": 90}
    widths = [8 * heads * factor for factor in (1, 2, 3, 5)]
    configs: dict[str, tuple[str, str, Mapping[str, Any]]] = {
        "llama": ("llama", "LlamaForCausalLM", {**text, **blocks}),
        "bert": ("bert", "BertForMaskedLM", {**text, **blocks}),
        "gpt2": ("gpt2", "GPT2LMHeadModel", {**text, "n_embd": width, "n_head": heads, "n_layer": layers}),
        "t5": (
            "t5",
            "T5ForConditionalGeneration",
            {
                **text,
                "d_model": width,
                "d_kv": 32,
                "num_heads": heads,
                "d_ff": 3 * width,
                "num_layers": layers - 2,
                "decoder_start_token_id": 0,
            },
        ),
        "vit": ("vit", "ViTForImageClassification", {**image, **blocks}),
        "resnet": (
            "resnet",
            "ResNetForImageClassification",
            {
                **image,
                "embedding_size": widths[0] // 2,
                "hidden_sizes": widths,
                "depths": [2] * 4,
                "layer_type": "basic",
            },
        ),
        "mobilenet": (
            "mobilenet_v2",
            "MobileNetV2ForImageClassification",
            {
                **image,
                "depth_multiplier": heads / 16 if large else 0.15,
                "tf_padding": False,
                "finegrained_output": False,
            },
        ),
    }
    model_type, architecture, figures = configs[kind]
    return {"model_type": model_type, "architectures": [architecture], **figures}
