"""How long questions take against `import torch`, each as a whole process, in turns.

    python benchmarks/answer_speed.py [--rounds 3]

Each question starts with an empty cache, and only those listed before it are asked first. Exits with 1 if the median of
a kind of question is over its target.
"""

import argparse
import compileall
import json
import os
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from process_usage import usage_of

import runcast

IMPORT_TORCH = [sys.executable, "-c", "import torch"]
# No preset has this architecture.
CONFIG = {"model_type": "olmo2", "architectures": ["Olmo2ForCausalLM"], "dtype": "bfloat16", "num_hidden_layers": 32}
CONFIG |= {"hidden_size": 4096, "num_attention_heads": 32, "intermediate_size": 11008, "max_position_embeddings": 4096}


class Kind(NamedTuple):
    name: str
    target: float | None  # times `import torch`
    questions: list[tuple[str, ...]]  # the last command of each is timed


def then(first: str, change: str = "") -> tuple[str, str]:
    return first, f"{first} {change}"


FIRST = [
    "predict mistral-7b --on l40s",
    "predict vit-l-16 --batch 64 --on a10g",
    "predict qwen2.5-14b --mode generate --seq 900 --new-tokens 200 --on h100-sxm",
    "predict llama-3.2-3b --mode train --seq 2048 --on h200",
    "predict gemma-4-31b --seq 3000 --on b200",
]
CHANGES = ["--seq 1500", "--batch 200", "--seq 2500 --batch 4", "--batch 2", "--seq 7000"]
OWN_CONFIG = ["predict CONFIG --on l40s", "predict CONFIG --mode train --seq 1024 --on b200"]
TRAINING_PLAN = "--mode train --seq 4096 --global-batch 1024 --tokens 1T --max-devices 512"
HYBRID = "predict qwen3-next-80b-a3b --mode train --on h100-sxm"
KINDS = [
    Kind("The first about a preset", 1.5, [(each,) for each in FIRST]),
    Kind("The same at another length or batch", 0.3, list(map(then, FIRST, CHANGES))),
    Kind("The same question again", 0.2, list(map(then, FIRST))),
    Kind("The same question again, as JSON", 0.2, [then(each, "--json") for each in FIRST]),
    Kind("The first about a config.json", None, [(each,) for each in OWN_CONFIG]),
    Kind("That config at another length", 0.3, [then(each, "--seq 1500") for each in OWN_CONFIG]),
    Kind(
        "plan --rate over every priced GPU",
        1.5,
        [
            ("plan qwen3-32b --rate 20 --max-first-token 1s",),
            ("plan mistral-7b --rate 50 --max-per-token 40ms",),
            ("plan qwen2.5-14b --rate 5 --seq 2000 --max-first-token 2s",),
        ],
    ),
    Kind(
        "plan --global-batch for 70B",
        2.5,
        [(f"plan llama-3.3-70b {TRAINING_PLAN}",), (f"plan qwen2.5-72b {TRAINING_PLAN}",)],
    ),
    Kind(
        "Training an 80B hybrid of experts",
        3,
        [
            (HYBRID,),
            (f"{HYBRID} --seq 4096 --dp 64 --ep 8 --shard fsdp",),
            (f"{HYBRID} --seq 5000 --batch 2 --dp 64 --ep 8 --shard fsdp",),  # no built-in trace has this size
        ],
    ),
]


def seconds_of(commands: tuple[str, ...]) -> float:
    with tempfile.TemporaryDirectory() as home:
        (config := Path(home) / "config.json").write_text(json.dumps(CONFIG))
        for command in commands:
            words = [config if word == "CONFIG" else word for word in command.split()]
            usage = usage_of([sys.executable, "-m", "runcast", *words], os.environ | {"RUNCAST_HOME": home})
    return usage.wall_seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    compileall.compile_dir(runcast.__path__[0], quiet=1)  # as pip does when it installs
    missed = False
    for kind in KINDS:
        torch_runs, runs = [], []
        for _ in range(rounds):
            torch_runs.append(usage_of(IMPORT_TORCH).wall_seconds)
            runs.append([seconds_of(question) for question in kind.questions])
            torch_runs.append(usage_of(IMPORT_TORCH).wall_seconds)
        torch_seconds = median(torch_runs)
        ratios = [median(column) / torch_seconds for column in zip(*runs, strict=True)]
        misses = kind.target is not None and median(ratios) > kind.target
        missed |= misses
        target = f", target {kind.target}{': MISSED' * misses}" if kind.target else ""
        print(f"{kind.name}: {median(ratios):.2f} of `import torch` ({torch_seconds:.2f} s){target}")
        for question, ratio in zip(kind.questions, ratios, strict=True):
            print(f"  {ratio:5.2f}  {question[-1]}", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
