"""Whether the settings that `plan` prints run what it predicted.

    python benchmarks/training_settings.py transformers
    python benchmarks/training_settings.py torchtitan

Each case's settings go through the framework's own parser and trainer, under `runcast run`. The exit status is 1 if
the time or the memory of any differs from the plan's by over 5%. The framework must be installed, in the release that
the settings name.
"""

import argparse
import json
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

import runcast
from runcast.jobs.parsing import parse_jobs
from runcast.jobs.planning.framework_settings import settings_for
from runcast.views.terminal.console import show, table

DEVICE, TOLERANCE = "h100-sxm", 0.05

# The Trainer's models are given as a config, and torchtitan's are its own.
LLAMA_8B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "dtype": "bfloat16",
}
FSDP = {"dp": 8, "shard": "fsdp"}
CASES: dict[str, list[dict[str, Any]]] = {
    "transformers": [
        FSDP | {"batch": 1, "seq": 4096},
        FSDP | {"batch": 2, "seq": 2048, "master_weights": False},
        FSDP | {"batch": 2, "seq": 4096, "accumulate": 4, "recompute": "full", "sync_each_batch": True},
        FSDP | {"batch": 2, "seq": 4096, "accumulate": 4, "recompute": "full"},
        FSDP | {"batch": 1, "seq": 4096, "dp": 32, "accumulate": 2, "sync_each_batch": True},
        {"dp": 8, "batch": 1, "seq": 2048, "accumulate": 2, "recompute": "full", "optimizer": "sgd"},
    ],
    "torchtitan": [
        FSDP | {"batch": 2, "seq": 4096},
        FSDP | {"batch": 1, "seq": 8192, "accumulate": 4},
        FSDP | {"batch": 4, "seq": 4096, "recompute": "full"},
        FSDP | {"batch": 1, "seq": 4096, "master_weights": False},
        FSDP | {"batch": 2, "seq": 4096, "dp": 32, "shard_group": 8, "accumulate": 2},
        FSDP | {"batch": 2, "seq": 4096, "dp": 4, "tp": 2},
        {"batch": 2, "seq": 4096, "tp": 8},
        {"batch": 2, "seq": 4096, "tp": 4, "dp": 2, "accumulate": 2},
        FSDP | {"batch": 2, "seq": 4096, "engine": "compiled"},
        FSDP | {"batch": 1, "seq": 4096, "dp": 2, "tp": 4},
    ],
}

TRAINER_SCRIPT = """
import sys

import torch
from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments

folder, seq, *settings = sys.argv[1:]
(arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(settings)
ids = torch.ones(int(seq), dtype=torch.long)
samples = [{"input_ids": ids, "labels": ids}] * 4096
Trainer(AutoModelForCausalLM.from_pretrained(folder), arguments, train_dataset=samples).train()
"""


def run_trainer(folder: Path, settings: list[str], seq: int, gpus: int) -> Any:
    (folder / "train.py").write_text(TRAINER_SCRIPT)
    return runcast.run(folder / "train.py", [str(folder), str(seq), *settings], on=DEVICE, gpus=gpus, steps=2)


def run_torchtitan(folder: Path, settings: list[str], seq: int, gpus: int) -> Any:
    """Each document is longer than a sample, so attention is as dense as in the prediction."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "word": 2}, unk_token="word"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    (folder / "data").mkdir(exist_ok=True)
    (folder / "data" / "train.txt").write_text(("word " * 32 * seq + "\n") * gpus)
    own = ["--module", "llama3", "--config", "llama3_8b", "--hf_assets_path", str(folder)]
    own += ["--dataloader.dataset", "c4_test", "--dataloader.dataset_path", str(folder / "data")]
    own += ["--profiler.no-enable-profiling", "--metrics.no-enable-tensorboard"]
    return runcast.run("torchtitan.train", [*own, *settings], module=True, on=DEVICE, gpus=gpus, steps=2)


RUNNERS = {"transformers": run_trainer, "torchtitan": run_torchtitan}


def compare(framework: str, case: dict[str, Any], folder: Path) -> tuple[Any, Any]:
    """The prediction, and the run of its settings."""
    question = dict(case)
    workload = {name: question.pop(name) for name in ("batch", "seq", "optimizer") if name in question}
    profile = runcast.profile(folder, mode="train", **workload)
    planned = runcast.predict(profile, on=DEVICE, framework=framework, **question)
    (job,) = parse_jobs(profile, DEVICE, {"framework": framework, **question})
    settings = shlex.split(settings_for(job, planned.batch), comments=True)
    return planned, RUNNERS[framework](folder, settings, case["seq"], planned.layout.devices)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("framework", choices=list(CASES))
    framework = parser.parse_args().framework
    shown, worst = table("Case", ">Planned", ">Run", ">Ratio", ">Planned", ">Run", ">Ratio"), 0.0
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_8B))
        for case in CASES[framework]:
            planned, ran = compare(framework, case, Path(folder))
            time_ratio, memory_ratio = ran.seconds / planned.seconds, ran.peak_memory_bytes / planned.peak_memory_bytes
            worst = max(worst, abs(time_ratio - 1), abs(memory_ratio - 1))
            shown.add_row(
                ", ".join(f"{name} {value}" for name, value in case.items()),
                *(f"{each.seconds:.3f} s" for each in (planned, ran)),
                f"{time_ratio:.3f}",
                *(f"{each.peak_memory_bytes / 2**30:.1f} GiB" for each in (planned, ran)),
                f"{memory_ratio:.3f}",
            )
    show(shown)
    return 1 if worst > TOLERANCE else 0


if __name__ == "__main__":
    sys.exit(main())
