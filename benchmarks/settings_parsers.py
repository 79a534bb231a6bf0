"""Whether a framework's own parser accepts the settings that `plan` prints, over many layouts and choices.

    python benchmarks/settings_parsers.py transformers|torchtitan|megatron|deepspeed|torchtune

The framework must be installed, in the release that the settings name. No GPU is needed: what the parsers ask about
one is answered as for an H100. The exit status is 1 if any settings are refused, or are read as another layout.
"""

import argparse
import contextlib
import io
import json
import os
import shlex
import sys
import tempfile
from collections.abc import Iterator
from importlib import resources
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import runcast
from runcast.jobs.parsing import parse_jobs
from runcast.jobs.planning.framework_settings import settings_for
from runcast.runtimes.catalogue import FRAMEWORKS
from runcast.runtimes.layout import Layout

LAYERS, BATCH, SEQ = 32, 2, 4096
DENSE = {"model_type": "llama", "num_hidden_layers": LAYERS, "max_position_embeddings": SEQ, "dtype": "bfloat16"}
MIXTURE = DENSE | {"model_type": "mixtral"}
WORKLOADS: list[dict[str, Any]] = [
    {},
    {"dtype": "fp16"},
    {"dtype": "amp-bf16", "optimizer": "sgd"},
    {"quantize": "fp8", "optimizer": "adamw-8bit"},
    {"quantize": "mxfp8"},
    {"lora_rank": 8, "lora_targets": "q_proj,v_proj"},
]
RECIPES: list[dict[str, Any]] = [
    {"sync_each_batch": True},
    {"overlap_tp": True, "dispatcher": "deepep", "cuda_graphs": "layers", "recompute_modules": "layernorm"},
    {"overlap_gradients": False, "cuda_graphs": "full", "multi_token_prediction": True},
    {"offload": "both", "recompute": "full", "loss_kernel": "chunked", "fused_kernels": True, "engine": "compiled"},
    {"offload": "activations", "master_weights": False, "loss_kernel": "plain", "sequence_parallel": False},
]
LAYOUTS: list[dict[str, int]] = [{}, {"dp": 8}, {"dp": 4, "tp": 2}, {"dp": 2, "cp": 2}, {"dp": 2, "pp": 4}]
LAYOUTS += [
    {"dp": 2, "pp": 3},
    {"dp": 4, "pp": 2, "virtual_stages": 17},
    {"dp": 4, "pp": 3, "virtual_stages": 2, "ep": 4},
]
LAYOUTS += [{"dp": 2, "pp": 4, "virtual_stages": 4}, {"dp": 4, "tp": 2, "ep": 8}, {"dp": 2, "tp": 8, "ep": 4}]


def flags_of(settings: str) -> list[str]:
    return shlex.split(settings, comments=True)


def parse_transformers(settings: str, layout: Layout, mixture: bool) -> None:
    from transformers import HfArgumentParser, TrainingArguments

    (read,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses([*flags_of(settings), "--use_cpu"])
    assert (read.per_device_train_batch_size, read.gradient_accumulation_steps) == (BATCH, layout.accumulate)
    assert bool(read.fsdp) == (layout.shard == "fsdp")


def parse_torchtitan(settings: str, layout: Layout, mixture: bool) -> None:
    from torchtitan.config import ConfigManager
    from torchtitan.distributed import ParallelDims
    from torchtitan.distributed.pipeline_parallel import _get_pipeline_metadata

    read = ConfigManager().parse_args(["--module", "llama3", "--config", "llama3_8b", *flags_of(settings)])
    dims = ParallelDims.from_config(read.parallelism, layout.devices)
    if layout.pp > 1:
        stages, *_ = _get_pipeline_metadata(dims, read.parallelism, read.model_spec.model)
        assert stages == layout.pp * layout.virtual_stages


def parse_megatron(settings: str, layout: Layout, mixture: bool) -> None:
    from megatron.training import arguments

    model = f"--num-layers {LAYERS} --hidden-size 4096 --num-attention-heads 32 --max-position-embeddings {SEQ}"
    model += " --disable-bias-linear --swiglu --position-embedding-type rope" + (" --num-experts 8" if mixture else "")
    environment = {"WORLD_SIZE": str(layout.devices)}
    if "CUDA_DEVICE_MAX_CONNECTIONS=1" in settings:
        environment["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    with (
        patch.object(sys, "argv", ["pretrain_gpt.py", *model.split(), *flags_of(settings)]),
        patch.dict(os.environ, environment),
        patch.object(arguments, "get_device_arch_version", return_value=9),
        patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        patch.object(arguments, "is_te_min_version", return_value=True),
    ):
        read = arguments.validate_args(arguments.parse_args())
    assert (read.data_parallel_size, read.virtual_pipeline_model_parallel_size or 1) == (
        layout.dp,
        layout.virtual_stages,
    )
    assert layout.devices % (read.expert_tensor_parallel_size * read.expert_model_parallel_size * layout.pp) == 0


def parse_deepspeed(settings: str, layout: Layout, mixture: bool) -> None:
    from deepspeed.runtime import config

    with (
        patch.object(config.dist, "get_rank", return_value=0),
        patch.object(config.dist, "get_world_size", return_value=layout.devices),
    ):
        read = config.DeepSpeedConfig(json.loads(settings.partition("\nAlso")[0]))
    assert read.zero_config.overlap_comm or layout.shard == "none"


def parse_torchtune(settings: str, layout: Layout, mixture: bool) -> None:
    from torchtune.config._parse import TuneRecipeArgumentParser
    from torchtune.config._utils import _get_component_from_path, _merge_yaml_and_cli_args

    name = ("8B_lora" if "lora_rank" in settings else "8B_full") + ("" if layout.devices > 1 else "_single_device")
    path = Path(str(resources.files("torchtune"))).parent / "recipes" / "configs" / "llama3_1" / f"{name}.yaml"
    parsed = TuneRecipeArgumentParser().parse_known_args(["--config", str(path), *flags_of(settings)])
    read = _merge_yaml_and_cli_args(*parsed)
    _get_component_from_path(read.loss._component_)
    if layout.tp > 1:
        assert _get_component_from_path(read.tensor_parallel_plan._component_)()
        assert not read.optimizer.get("fused")


PARSERS = {
    "transformers": parse_transformers,
    "torchtitan": parse_torchtitan,
    "megatron": parse_megatron,
    "deepspeed": parse_deepspeed,
    "torchtune": parse_torchtune,
}


def cases(framework: str, folder: Path) -> Iterator[tuple[str, Layout, bool]]:
    trainer = FRAMEWORKS[framework].trainer
    for config, workload in [*product([DENSE], WORKLOADS), (MIXTURE, {})]:
        (folder / "config.json").write_text(json.dumps(config))
        profile = runcast.profile(folder, mode="train", task="causal-lm", batch=BATCH, seq=SEQ, **workload)
        for axes, recipe in product(LAYOUTS, RECIPES):
            if ("ep" in axes and config is DENSE) or not axes.keys() <= {"dp", "virtual_stages", *trainer.axes}:
                continue
            if "tp" in axes and "lora_rank" in workload and not trainer.splits_adapters:
                continue
            for shard in sorted({*trainer.shards} - {"hybrid"}) if axes else ["none"]:
                options = {"framework": framework, "accumulate": 8, "shard": shard, **axes, **recipe}
                (job,) = parse_jobs(profile, "h100-sxm", options)
                yield settings_for(job, BATCH), job.layout, config is MIXTURE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("framework", choices=list(PARSERS))
    framework, accepted, refused = parser.parse_args().framework, 0, 0
    with tempfile.TemporaryDirectory() as folder:
        for settings, layout, mixture in cases(framework, Path(folder)):
            try:
                with contextlib.redirect_stdout(io.StringIO()):
                    PARSERS[framework](settings, layout, mixture)
            except (Exception, SystemExit) as error:
                refused += 1
                print(f"{settings}\nREFUSED: {error!r}\n")
            else:
                accepted += 1
    print(f"{FRAMEWORKS[framework].trainer.title}: {accepted} accepted, {refused} refused")
    return 1 if refused else 0


if __name__ == "__main__":
    sys.exit(main())
