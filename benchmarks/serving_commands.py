"""Check the commands that `runcast plan --rate` prints with vLLM's own parser and its checks of a configuration.

    python benchmarks/serving_commands.py VLLM_PYTHON ../shared/data/configs

VLLM_PYTHON is the interpreter of an environment that has the release which the plans name. It needs no GPU, so what
vLLM checks only once it has measured a GPU's memory is not covered. Exits with 1 if a command is refused.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import runcast
from runcast.sources.workloads.presets import PRESETS, UNSTRETCHED

LOAD = {"rate": 1, "on": "h100-sxm"}
PLANS = (
    ("llama-3.1-8b", {}),
    ("llama-3.1-8b", {"enable_chunked_prefill": False, "seq": 20000}),
    ("llama-3.1-8b", {"enable_chunked_prefill": False, "max_model_len": 32000, "enable_prefix_caching": False}),
    ("llama-3.1-8b", {"quantize": "fp8", "kv_cache_dtype": "fp8-e5m2", "async_scheduling": False}),
    ("llama-3.1-8b", {"on": "l4", "gpu_memory_utilization": 0.9, "max_cudagraph_capture_size": 64}),
    ("llama-3.1-405b", {"enforce_eager": True}),
    ("qwen2.5-14b", {"on": "a100-sxm-40gb"}),
    ("qwen2.5-7b", {"seq": 60000}),
    ("deepseek-v3", {"on": "h200", "num_speculative_tokens": 1, "acceptance_rate": 0.8}),
    ("Qwen--Qwen3.5-27B", {}),
    ("nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", {}),
    ("nvidia--Llama-3.1-70B-Instruct-FP8", {}),
    ("nvidia--Llama-3.1-70B-Instruct-FP8", {"kv_cache_dtype": "bf16"}),
    ("google--gemma-4-26B-A4B", {"max_num_batched_tokens": 2048}),
)


def with_local_config(command: str, preset: str, folder: Path) -> str:
    """The preset's figures stand in for the config on the Hub, with the context that is stated there."""
    config = dict(PRESETS[preset])
    if preset in UNSTRETCHED:
        config["max_position_embeddings"], config["rope_theta"] = UNSTRETCHED[preset]
    (folder / preset).mkdir(exist_ok=True)
    (folder / preset / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return shlex.join(["vllm", "serve", str(folder / preset), *shlex.split(command)[3:]])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", metavar="VLLM_PYTHON")
    parser.add_argument("configs", type=Path)
    arguments = parser.parse_args()
    commands = []
    with TemporaryDirectory() as folder:
        for name, options in PLANS:
            best = runcast.plan(name if name in PRESETS else arguments.configs / name, **LOAD | options).best
            for command in (best.command, *best.worker_commands):
                commands.append(with_local_config(command, name, Path(folder)) if name in PRESETS else command)
        checker = Path(__file__).with_name("serving_suite") / "vllm_check.py"
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
        return subprocess.run([arguments.python, checker, *commands], env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
