"""The fields of the forms that ask questions, from the same declared options as their flags."""

import dataclasses
from collections.abc import Sequence

from runcast.base.errors import RuncastError
from runcast.base.files.tables import parse_number
from runcast.base.options import options_of, typed
from runcast.hardware.catalogue import is_named, shipped_devices
from runcast.hardware.cluster import Wiring
from runcast.hardware.own_prices import currencies_in, parse_price
from runcast.jobs.parsing import STEP_OPTIONS
from runcast.jobs.planning.limits import Limits
from runcast.jobs.planning.serving_options import ServingSearch
from runcast.jobs.serving.deployment import NOT_DEPLOYED
from runcast.jobs.serving.traffic import Load, Targets
from runcast.jobs.simulate import SERVING_OPTIONS
from runcast.runtimes.catalogue import LOCAL_ENGINES
from runcast.runtimes.layout import Layout
from runcast.runtimes.local.preset_outlines import chat_presets
from runcast.runtimes.local.quantize_names import LLAMA_CPP_MIXES, MLX_MIXES
from runcast.runtimes.local.settings import LocalSettings
from runcast.runtimes.recipe import Recipe
from runcast.runtimes.server_settings import ServerSettings
from runcast.step.job import Terms
from runcast.trace.workload_options import Options
from runcast.web.forecasts import PRESET_NAMES
from runcast.web.web_forms import Field, whole

# What the tracer is told beside the options, by the name of its flag.
SETTINGS = {"steps": "num_inference_steps", "guidance": "guidance_scale", "images": "images"}

DEFAULT_DEVICE, DEFAULT_MACHINE = "h100-sxm", "m4-pro"

_NOT_FOR_VISITORS = ("trust_remote_code", "requests")  # code, and a file
_TITLES = {
    "seq": "Tokens",
    "quantize": "Quantisation",
    "tp": "Tensor parallel",
    "pp": "Pipeline stages",
    "dp": "Replicas",
    "ep": "Expert parallel",
    "cp": "Context parallel",
    "tokens": "Job tokens",
    "samples": "Job samples",
    "rate": "Requests per second",
    "max_latency_seconds": "Max latency",
    "max_prefill_seconds": "Max first token",
    "clock_mhz": "Clock in MHz",
    "max_decode_step_seconds": "Max per token",
    "max_memory_bytes": "Max memory",
    "max_job_seconds": "Deadline",
    "max_job_cost": "Budget",
    "gpus_per_node": "GPUs per node",
    "kv_cache_dtype": "KV cache dtype",
    "cpu_cache": "CPU cache",
    "pause_seconds": "Pause",
    "max_queue_delay_seconds": "Max queue delay",
    "lora_rank": "LoRA rank",
    "lora_targets": "LoRA targets",
    "lora_dropout": "LoRA dropout",
    "cuda_graphs": "CUDA graphs",
    "gpu_memory_utilization": "GPU memory share",
    "n_gpu_layers": "GPU layers",
    "n_cpu_moe": "CPU expert layers",
    "gpus": "GPUs",
    "ctx_size": "Context",
    "ubatch_size": "Micro-batch",
    "file_bytes": "File size",
}
_WORKLOAD, _PRICES = "Workload and engine", "Cluster and prices"
# In the order in which a form has them.
FOLDS = {
    _WORKLOAD: {},
    "Load": options_of(Load).keys() - options_of(Options),
    "Limits": options_of(Limits),
    "Parallelism": options_of(Layout),
    "Training": {*options_of(Recipe), "lora_rank", "lora_targets", "lora_dropout", "optimizer", "checkpointing"},
    "Server": options_of(ServerSettings, ServingSearch),
    "Engine settings": options_of(LocalSettings),
    _PRICES: options_of(Wiring, Terms),
}
CONFIG = Field("config", "config.json", "area", blank='{"model_type": "llama", ...}', fold="Paste a config.json")
_SERVED_IN_A_PLAN = ("rate", "length_spread", "prefix_tokens", "kv_cache_dtype", "max_model_len", "acceptance_rate")
_CONVERSATIONS = ("turns", "turn_tokens", "pause_seconds", "routing", "cpu_cache")
_LONGEST_BLANK = 15  # characters that a phone's field shows

Declared = dict[str, dataclasses.Field[object]]


def declared_for(command: str) -> Declared:
    if command == "local":
        shared = options_of(Options, Limits)
        found = {name: shared[name] for name in ("seq", "min_throughput", "new_tokens", "batch", "max_prefill_seconds")}
        found |= options_of(LocalSettings)
    elif command == "simulate":
        workload = options_of(Options)
        found = {name: each for name, each in options_of(*SERVING_OPTIONS, Targets).items() if name not in NOT_DEPLOYED}
        found |= {name: workload[name] for name in ("dtype", "quantize", "task", "image_size")}
    elif command == "plan":
        chosen = {*options_of(Layout), "clock_mhz"} - {"accumulate"}
        served = options_of(*SERVING_OPTIONS)
        found = {name: each for name, each in options_of(Options, Limits, *STEP_OPTIONS).items() if name not in chosen}
        found |= {name: served[name] for name in (*_SERVED_IN_A_PLAN, *_CONVERSATIONS)} | options_of(ServingSearch)
    else:
        found = options_of(Options, *STEP_OPTIONS)
    return {
        name: each
        for name, each in found.items()
        if each.metadata["about"] is not None and name not in _NOT_FOR_VISITORS
    }


def fields_for(command: str, devices: Sequence[str]) -> dict[str, Field]:
    """Every field that a page may have for that command, by name."""
    fields = [*_naming_fields(command, devices), *map(field_of, declared_for(command).values())]
    if command != "local":
        about = "US dollars for a device and hour: l4=0.70, h100-sxm=2.50."
        fields.append(Field("price", "Your prices", blank="the listed ones", parse=_prices, about=about, fold=_PRICES))
    if command in ("predict", "plan"):
        own = "the model's"
        fields += [
            Field("steps", "Diffusion steps", "number", blank=own, fold=_WORKLOAD),
            Field("guidance", "Guidance scale", "short", blank=own, parse=parse_number, fold=_WORKLOAD),
            Field("images", "Images per prompt", "number", blank="none", fold=_WORKLOAD),
        ]
    return {field.name: field for field in fields}


def _naming_fields(command: str, devices: Sequence[str]) -> list[Field]:
    """Those that say which model runs on what."""
    if command != "local":
        usual = "all with a price" if command == "plan" else DEFAULT_DEVICE
        return [
            Field("model", "Model", choices=PRESET_NAMES, blank="a preset or a Hugging Face id"),
            Field("on", "Devices", choices=devices, blank=usual, about="To compare several, put commas between them."),
            CONFIG,
        ]
    return [
        Field("on", "Machine", choices=devices, blank=DEFAULT_MACHINE, about="Its memory may follow: m4-pro-48gb."),
        Field("model", "Model", choices=chat_presets(), blank="all presets", about="A preset or a Hugging Face id."),
        Field("engine", "Engine", "select", choices=tuple(LOCAL_ENGINES), blank=None),
        Field(
            "quantize",
            "Quantisation",
            "short",
            choices=(*LLAMA_CPP_MIXES, *MLX_MIXES),
            blank="the best",
            about="Of those that fit.",
        ),
        Field("host", "Host CPU", choices=devices, blank="a usual one", about="Only beside a separate GPU."),
        CONFIG,
    ]


def field_of(declared: dataclasses.Field[object]) -> Field:
    name, kind = declared.name, typed(declared)
    blank, about = _blank_and_about(declared)
    field = Field(
        name,
        _TITLES.get(name) or name.replace("_", " ").capitalize(),
        kind="short",
        blank=blank,
        about=about,
        fold=next((title for title, names in FOLDS.items() if name in names), _WORKLOAD),
        flag=declared.metadata["flag"] or "",
    )
    if kind is None:
        return dataclasses.replace(field, kind="select", choices=("yes", "no"), parse=_switch)
    if kind.choices:
        choices = [each for each in kind.choices if each not in LOCAL_ENGINES]  # those have a page of their own
        return dataclasses.replace(field, kind="select", choices=choices)
    if kind.parse is int:
        return dataclasses.replace(field, parse=whole)
    return dataclasses.replace(field, parse=parse_number if kind.parse is float else kind.parse)


def _blank_and_about(declared: dataclasses.Field[object]) -> tuple[str, str]:
    """What an empty field stands for, and its help. A default that is too long for the field stays in the help."""
    about, default = declared.metadata["about"], declared.default
    if isinstance(default, bool):
        return "yes" if default else "no", about
    if default is not None:
        return f"{default:g}" if isinstance(default, float) else str(default), about
    purpose, has_default, stated = about.partition("Default: ")
    if has_default:
        stated = stated.removesuffix(".").removesuffix(" own")
        return (stated, purpose.strip()) if len(stated) <= _LONGEST_BLANK and "--" not in stated else ("", about)
    if declared.name in options_of(Limits):
        return "no limit", about
    if declared.name in options_of(Recipe):
        return "the framework's", about
    return "not set", about


def _prices(text: str) -> dict[str, float]:
    pairs = [pair.partition("=") for pair in text.split(",") if pair.strip()]
    if not all(sign for _, sign, _ in pairs) or set(currencies_in(text)) - {"USD"}:
        raise RuncastError("write them in US dollars, like l4=0.70, h100-sxm=2.50.")
    prices: dict[str, float] = {}
    for name, _, price in pairs:
        device = next((each.name for each in shipped_devices() if is_named(each, name.strip())), name.strip())
        if prices.setdefault(device, parse_price(price)) != parse_price(price):
            raise RuncastError(f"there are two for {device}. Keep one.")
    return prices


def _switch(text: str) -> bool:
    if text not in ("yes", "no"):
        raise RuncastError("choose yes or no.")
    return text == "yes"
