"""The workloads of the calibration benchmark."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from runcast.sources.workloads.loading import load_workload
from runcast.sources.workloads.workload import Workload
from runcast.trace.workload_options import Options

_HERE = Path(__file__)

WORKLOADS: dict[str, tuple[str, dict[str, Any]]] = {
    "MobileNetV2": ("mobilenet-v2", {}),
    "AlexNet": ("alexnet", {}),
    "ResNet-18": ("resnet-18", {}),
    "MobileNetV2, batch 8": ("mobilenet-v2", {"batch": 8}),
    "ResNet-50, batch 4": ("resnet-50", {"batch": 4}),
    "ResNet-18 training, batch 4": ("resnet-18", {"mode": "train", "batch": 4, "image_size": 160}),
    "DistilBERT, 128 tokens": ("distilbert", {"seq": 128}),
    "ViT-B/16": ("vit-b-16", {}),
    "DistilGPT2 training, 2 x 96": ("distilgpt2", {"mode": "train", "batch": 2, "seq": 96}),
    "GPT-2 generation, 32 + 12": ("gpt2", {"mode": "generate", "seq": 32, "new_tokens": 12}),
    "T5-small generation, 64 + 16": ("t5-small", {"mode": "generate", "seq": 64, "new_tokens": 16}),
    "LSTM, 20 x 35": (f"{_HERE}:language_model", {}),
    "LSTM training, 20 x 35": (f"{_HERE}:language_model", {"mode": "train"}),
    "MobileNetV3-small": ("timm:mobilenetv3_small_100", {}),
    "EfficientNet-B0, batch 2": ("timm:efficientnet_b0", {"batch": 2}),
    "ConvNeXt-T": ("timm:convnext_tiny", {}),
    "DeiT-tiny training, batch 4": ("timm:deit_tiny_patch16_224", {"mode": "train", "batch": 4}),
    "BERT-base, 2 x 256": ("bert-base", {"batch": 2, "seq": 256, "task": "base"}),
    "Whisper-tiny generation, 16": ("whisper-tiny", {"mode": "generate", "new_tokens": 16}),
    "Llama 135M generation, 48 + 8": (f"{_HERE}:small_llama", {"mode": "generate", "seq": 48, "new_tokens": 8}),
}
# The sizes at which each model is recorded. None of them is scored.
RECORDED_AT: dict[str, dict[str, int]] = {
    "MobileNetV2": {"batch": 3},
    "AlexNet": {"batch": 2},
    "ResNet-18": {"batch": 2},
    "MobileNetV2, batch 8": {"batch": 3},
    "ResNet-50, batch 4": {"batch": 2},
    "ResNet-18 training, batch 4": {"batch": 2},
    "DistilBERT, 128 tokens": {"seq": 256},
    "ViT-B/16": {"batch": 2},
    "DistilGPT2 training, 2 x 96": {"batch": 1, "seq": 64},
    "GPT-2 generation, 32 + 12": {"seq": 64, "new_tokens": 6},
    "T5-small generation, 64 + 16": {"seq": 32, "new_tokens": 8},
    "LSTM, 20 x 35": {"batch": 40, "seq": 24},
    "LSTM training, 20 x 35": {"batch": 10, "seq": 48},
    "MobileNetV3-small": {"batch": 2},
    "EfficientNet-B0, batch 2": {"batch": 4},
    "ConvNeXt-T": {"batch": 2},
    "DeiT-tiny training, batch 4": {"batch": 2},
    "BERT-base, 2 x 256": {"batch": 1, "seq": 160},
    "Whisper-tiny generation, 16": {"batch": 2, "new_tokens": 8},
    "Llama 135M generation, 48 + 8": {"seq": 24, "new_tokens": 4},
}


class _LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(10_000, 650)
        self.lstm = nn.LSTM(650, 650, 2, batch_first=True)
        self.head = nn.Linear(650, 10_000)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.lstm(self.embedding(tokens))[0])
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def language_model(batch: int = 20, seq: int = 35) -> tuple[nn.Module, tuple[torch.Tensor], dict[str, Any]]:
    return _LanguageModel(), (torch.randint(10_000, (batch, seq)),), {}


def small_llama() -> tuple[nn.Module, tuple[()], dict[str, Any]]:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
    config = LlamaConfig(**sizes, num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
    return LlamaForCausalLM(config), (), {}


def workload(label: str, *, weights: bool) -> Workload:
    model, options = WORKLOADS[label]
    return load_workload(model, options=Options(**options), weights=weights)


def recorded_as(label: str) -> tuple[str, dict[str, Any]]:
    model, options = WORKLOADS[label]
    return model, options | RECORDED_AT[label]
