"""Peak memory, lowered for the CPU, against the peak that PyTorch's CPU allocator really reaches.

    python benchmarks/cpu_memory.py [--quick]

Each workload is built and run twice under torch's memory profiler. The real peak is that of the second step, with
weights, inputs and optimizer state included. Exits with 1 if a prediction is off by more than 5%.
"""

import argparse
import gc
import sys
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import nn

import runcast
from runcast.base.units import format_bytes
from runcast.runtimes.lower import lower
from runcast.runtimes.peak import total_bytes
from runcast.runtimes.target import Target
from runcast.sources.workloads.loading import load_workload
from runcast.sources.workloads.stepping import running
from runcast.trace.summary import trace_of
from runcast.trace.workload_options import Options

TOLERANCE = 0.05


class Tagger(nn.Module):
    def __init__(self, cell: type[nn.LSTM] | type[nn.GRU]) -> None:
        super().__init__()
        self.embedding, self.cell, self.head = nn.Embedding(2000, 128), cell(128, 256, 2), nn.Linear(256, 20)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.cell(self.embedding(tokens))[0])


def small_llama() -> tuple[Any, ...]:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 8, "num_key_value_heads": 2}
    return (LlamaForCausalLM(LlamaConfig(vocab_size=2000, num_hidden_layers=4, **sizes)),)


def small_gpt2() -> tuple[Any, ...]:
    from transformers import GPT2Config, GPT2LMHeadModel

    return (
        GPT2LMHeadModel(GPT2Config(vocab_size=2000, n_layer=2, n_embd=128, n_head=4, bos_token_id=0, eos_token_id=0)),
    )


BUILT = {
    "small gpt2": small_gpt2,
    "small llama": small_llama,
    "lstm": lambda: (Tagger(nn.LSTM), (torch.zeros(128, 32, dtype=torch.long),)),
    "gru": lambda: (Tagger(nn.GRU), (torch.zeros(128, 32, dtype=torch.long),)),
}
QUICK = [
    ("small llama", {"batch": 8, "seq": 256}),
    ("small llama", {"mode": "train", "batch": 4, "seq": 256}),
    ("small llama", {"mode": "train", "batch": 4, "seq": 256, "checkpointing": True}),
    ("small llama", {"mode": "generate", "batch": 16, "seq": 16, "new_tokens": 96}),
    ("small gpt2", {"mode": "train", "batch": 4, "seq": 512}),
    ("resnet-18", {"batch": 8, "image_size": 128}),
    ("resnet-18", {"mode": "train", "batch": 16, "image_size": 96, "optimizer": "sgd"}),
    ("lstm", {}),
    ("lstm", {"mode": "train"}),
    ("gru", {}),
    ("gru", {"mode": "train"}),
]
FULL = [
    *QUICK,
    ("resnet-50", {"batch": 8}),
    ("resnet-50", {"mode": "train", "batch": 4}),
    ("mobilenet-v2", {"batch": 16}),
    ("mobilenet-v2", {"mode": "train", "batch": 4, "channels_last": True}),
    ("vit-b-16", {"batch": 4}),
    ("distilbert", {"mode": "train", "batch": 2, "seq": 512, "optimizer": "sgd"}),
    ("distilgpt2", {"batch": 2, "seq": 256}),
    ("distilgpt2", {"mode": "train", "batch": 1, "seq": 128}),
    ("distilgpt2", {"mode": "train", "batch": 1, "seq": 1024, "lora_rank": 8}),
    ("distilgpt2", {"mode": "generate", "batch": 4, "seq": 256, "new_tokens": 8}),
    ("t5-small", {"mode": "train", "batch": 2, "seq": 256}),
    ("t5-small", {"mode": "generate", "batch": 4, "seq": 256, "new_tokens": 8}),
    ("whisper-tiny", {"mode": "generate", "batch": 2, "new_tokens": 8}),
]


def arguments(name: str) -> tuple[Any, ...]:
    return BUILT[name]() if name in BUILT else (name,)


def real_peak_bytes(name: str, options: dict[str, Any]) -> int:
    gc.collect()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profiler:
        workload = load_workload(*arguments(name), options=Options(**options), weights=True)
        with running(replace(workload, borrowed=False)) as step:  # a borrowed module would be copied
            step()
            gc.collect()
            with torch.profiler.record_function("second step"):
                step()
    events = profiler.profiler.kineto_results.events()
    start = next(event.start_ns() for event in events if event.name() == "second step")
    changes = sorted(((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]"), key=lambda pair: pair[0])
    levels = zip(changes, accumulate(size for _, size in changes), strict=True)
    return max(level for (at, _), level in levels if at >= start)


def predicted_peak_bytes(name: str, options: dict[str, Any]) -> int:
    trace = trace_of(runcast.profile(*arguments(name), weight_free=True, **options))
    avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return total_bytes(lower(trace, Target(cpu=True, threads=torch.get_num_threads(), avx512=avx512)).memory)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="only the small workloads")
    errors = []
    for name, options in QUICK if parser.parse_args().quick else FULL:
        real, predicted = real_peak_bytes(name, options), predicted_peak_bytes(name, options)
        errors.append(abs(predicted / real - 1))
        described = " ".join(f"{key}={value}" for key, value in options.items())
        sizes = f"real {format_bytes(real):>9}  predicted {format_bytes(predicted):>9}"
        print(f"{predicted / real - 1:+6.1%}  {sizes}  {name} {described}", flush=True)
    print(f"mean {sum(errors) / len(errors):.1%}, worst {max(errors):.1%} of {len(errors)} workloads")
    return int(max(errors) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
