"""What each framework can run, and the settings that make it run a layout.

A template in `runtimes/known/settings/` asks `uses(name, *values)` about each choice that it can express. Every other
choice that the prediction rests on is then named in a remark, so none can be dropped unseen. `remark(text)` adds a step
for the user.
"""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from runcast.jobs.planning.folding import experts_of
from runcast.runtimes import known
from runcast.runtimes.catalogue import FRAMEWORKS
from runcast.runtimes.choosing import EngineChoice
from runcast.runtimes.parallel.pipeline_parallel import chunk_layers
from runcast.runtimes.passes.trained_experts import hides_expert_exchanges
from runcast.runtimes.recipe import Recipe
from runcast.runtimes.training_facts import Trainer
from runcast.step.job import Job
from runcast.trace.blocks import blocks_of
from runcast.trace.workload_options import Options

if TYPE_CHECKING:
    from jinja2 import Environment

_ALWAYS_STATED = ("dtype", "optimizer")


def trainer_of(recipe: Recipe) -> Trainer:
    trainer = FRAMEWORKS[recipe.framework].trainer
    assert trainer is not None
    return trainer


def settings_for(job: Job, batch: int) -> str | None:
    """What to paste into the framework, followed by remarks on what has to be set elsewhere."""
    layout, trace, options, trainer = job.layout, job.trace, job.trace.options, trainer_of(job.recipe)
    if trainer.template is None:
        return None
    chosen = _choices(job, options)
    usual = _choices(replace(job, choice=EngineChoice(), recipe=Recipe(framework=job.recipe.framework)), Options())
    unstated = {name: value for name, value in chosen.items() if name in _ALWAYS_STATED or value != usual[name]}
    if options.storage_dtype == "fp32":
        unstated.pop("master_weights", None)
        unstated.pop("fp32_gradients", None)
    layers = len(blocks_of(trace))
    remarks: list[str] = []

    def uses(name: str, *values: object) -> bool:
        """Without values: whether the choice is on."""
        matches = chosen[name] in values if values else bool(chosen[name])
        if matches:
            unstated.pop(name, None)
        return matches

    def remark(text: str) -> str:
        remarks.append(text)
        return ""

    template = _templates().get_template(f"{trainer.template}.jinja")
    text = template.render(
        vars(layout),
        uses=uses,
        remark=remark,
        chosen=chosen,
        framework=job.recipe.framework,
        devices=layout.devices,
        batch=batch,
        global_batch=batch * layout.dp * layout.accumulate,
        seq=max(options.lengths, default=None),
        compute_dtype=options.compute_dtype,
        layers=layers,
        chunk_layers=chunk_layers(layout.pp * layout.virtual_stages, layers, bool(chosen["multi_token_prediction"])),
        has_experts=experts_of(trace).most_in_a_layer > 1,
        shards=1 if layout.shard == "none" else layout.shard_group or layout.replicas,
    )
    if unstated:
        listed = ", ".join(_in_words(name, value) for name, value in unstated.items())
        remarks.append(f"The prediction also assumes what these settings cannot express: {listed}.")
    lines = [line for line in text.splitlines() if line.strip()]
    return "\n".join([*lines, *(trainer.remark_prefix + each for each in remarks)])


def _choices(job: Job, options: Options) -> dict[str, object]:
    """All that shapes a prediction beside the model and the layout, with the framework's own way for what is open."""
    layout, recipe = job.layout, job.recipe
    framework = job.runtime.training
    choices = {name: getattr(framework, name, value) for name, value in vars(recipe).items()}
    del choices["framework"], choices["offload"], choices["liger"]
    accumulates_shards = layout.shard == "fsdp" and layout.accumulate > 1
    return choices | {
        # Quantised layers and their adapters settle their own types.
        "dtype": options.compute_dtype if options.is_qlora else options.dtype or "fp32",
        "optimizer": options.optimizer,
        "quantize": None if options.quantize == "none" else options.quantize,
        "lora_rank": options.lora_rank,
        "lora_targets": options.lora_targets,
        "lora_dropout": options.lora_dropout,
        "eager_attention": options.attention == "eager" and not framework.flash_attention,
        "channels_last": options.channels_last,
        "compiled": job.runtime.compiled,
        "recompute": "full" if options.checkpointing else recipe.recompute,
        "offload_optimizer": framework.offloads("optimizer"),
        "offload_activations": framework.offloads("activations"),
        "fp32_gradients": bool(framework.fp32_gradients),
        "sequence_parallel": framework.sequence_parallel and layout.tp > 1,
        "overlap_tp": framework.overlap_tp and framework.sequence_parallel and layout.tp > 1,
        "overlap_experts": hides_expert_exchanges(layout, framework),
        "multi_token_prediction": framework.trains_draft_block(job.trace),
        "sync_each_batch": framework.sync_each_batch and accumulates_shards,
    }


def _in_words(name: str, value: object) -> str:
    label = name.replace("_", " ")
    if isinstance(value, bool):
        return label if value else f"no {label}"
    return f"{label} {','.join(value) if isinstance(value, tuple) else value}"


@cache
def _templates() -> "Environment":
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    return Environment(loader=FileSystemLoader(Path(known.__file__).with_name("settings")), undefined=StrictUndefined)
