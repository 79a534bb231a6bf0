"""Check the commands that `runcast plan --rate` prints with the parsers of an engine and of its router.

    python benchmarks/serving_commands.py ENGINE_PYTHON ../shared/data/configs [--engine vllm|sglang]

ENGINE_PYTHON is the interpreter of an environment with the release that the plans name, and with its router. It needs
no GPU, so what an engine checks only once it has seen one is not covered. Exits with 1 if a command is refused.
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
from runcast.runtimes.commands.flags import DRAFT_MODEL
from runcast.sources.workloads.presets import CHECKPOINTS, PRESETS, UNSTRETCHED

LOAD = {"rate": 1, "on": "h100-sxm"}
CONVERSATIONS = {"rate": 40, "turns": 4, "routing": "prefix", "cpu_cache": "200GB"}
RACK = {"on": "gb200", "rate": 500, "new_tokens": 1024, "max_decode_step_seconds": 0.04}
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
    ("llama-3.1-8b", {"rate": 100, "routing": "least-loaded", "attention_backend": "triton"}),
    ("llama-3.1-8b", CONVERSATIONS),
    ("llama-3.1-8b", CONVERSATIONS | {"separate_prefill": True}),
    ("llama-3.1-8b", {"separate_prefill": True, "num_speculative_tokens": 3, "try_fp8_cache": True}),
    ("deepseek-v3", RACK),
    ("deepseek-v3", RACK | {"try_speculation": False, "max_decode_step_seconds": 0.03}),
    ("qwen3-235b-a22b", RACK | {"rate": 300, "seq": 2048, "routing": "prefix"}),
)


def local_config(preset: str, folder: Path) -> Path:
    """The preset's figures stand in for the config on the Hub, with the context that is stated there."""
    config = dict(PRESETS[preset])
    if preset in UNSTRETCHED:
        config["max_position_embeddings"], config["rope_theta"] = UNSTRETCHED[preset]
    (folder / preset).mkdir(exist_ok=True)
    (folder / preset / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return folder / preset


def draft_config(folder: Path) -> Path:
    """One layer of Llama 3.1 8B stands in for its EAGLE model."""
    config = {**PRESETS["llama-3.1-8b"], "num_hidden_layers": 1, "architectures": ["LlamaForCausalLM"]}
    (folder / "draft").mkdir(exist_ok=True)
    (folder / "draft" / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return folder / "draft"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", metavar="ENGINE_PYTHON")
    parser.add_argument("configs", type=Path)
    parser.add_argument("--engine", choices=("vllm", "sglang"), default="vllm")
    arguments = parser.parse_args()
    servers, routers = [], []
    with TemporaryDirectory() as folder:
        draft = str(draft_config(Path(folder)))
        for name, options in PLANS:
            model = name if name in PRESETS else arguments.configs / name
            best = runcast.plan(model, engine=arguments.engine, **LOAD | options).best
            commands = [best.command, *best.worker_commands, best.prefill_command, *best.prefill_worker_commands]
            for command in filter(None, commands):
                if name in PRESETS:
                    command = command.replace(CHECKPOINTS[name], shlex.quote(str(local_config(name, Path(folder)))))
                servers.append(command.replace(DRAFT_MODEL, draft))
            routers += filter(None, [best.router_command])
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "ERROR"}

        def refuses(checker: str, commands: list[str]) -> int:
            script = Path(__file__).with_name("serving_suite") / f"{checker}_check.py"
            return subprocess.run([arguments.python, script, *commands], env=environment, check=False).returncode

        return max(refuses(arguments.engine, servers), refuses("router", routers), key=abs)


if __name__ == "__main__":
    sys.exit(main())
