"""The forms of the pages that answer questions, from the same declared options as their flags."""

import dataclasses
from collections.abc import Iterator, Sequence

from runcast.base.errors import RuncastError
from runcast.base.files.tables import parse_number
from runcast.base.options import options_of, typed
from runcast.hardware.catalogue import is_named, shipped_devices
from runcast.hardware.own_prices import currencies_in, parse_price
from runcast.jobs.parsing import STEP_OPTIONS
from runcast.jobs.planning.limits import Limits
from runcast.jobs.planning.serving_options import ServingSearch
from runcast.jobs.serving.deployment import NOT_DEPLOYED
from runcast.jobs.serving.traffic import Targets
from runcast.jobs.simulate import SERVING_OPTIONS
from runcast.runtimes.catalogue import LOCAL_ENGINES
from runcast.runtimes.layout import Layout
from runcast.runtimes.local.generation import USUAL_PROMPT_TOKENS
from runcast.runtimes.local.preset_outlines import chat_presets
from runcast.runtimes.local.quantize_names import LLAMA_CPP_MIXES, MLX_MIXES
from runcast.runtimes.local.settings import LocalSettings
from runcast.trace.workload_options import Options
from runcast.web.web_forms import Field

# What the tracer is told beside the options, by the name of its flag.
SETTINGS = {"steps": "num_inference_steps", "guidance": "guidance_scale", "images": "images"}

DEFAULT_DEVICE, DEFAULT_MACHINE = "h100-sxm", "m4-pro"

_NOT_FOR_VISITORS = ("trust_remote_code", "requests")  # code, and a file
_MORE = "More options"
_TITLES = {
    "seq": "Tokens",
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
    "gpu_memory_utilization": "GPU memory share",
    "n_gpu_layers": "GPU layers",
    "n_cpu_moe": "CPU expert layers",
    "gpus": "GPUs",
    "ctx_size": "Context",
    "ubatch_size": "Micro-batch",
    "file_bytes": "File size",
}
_EXAMPLES = {"TIME": "e.g. 200ms", "SIZE": "e.g. 24GB"}
_SHAPE = ("mode", "batch", "seq", "new_tokens", "dtype")
_FIRST = {
    "predict": (*_SHAPE, "engine", "tp"),
    "plan": (*_SHAPE, "rate", "max_latency_seconds", "max_prefill_seconds", "max_decode_step_seconds", "max_devices"),
    "simulate": ("rate", "concurrency", "seq", "new_tokens", "engine", "tp", "quantize"),
}
_LOCAL_FIRST = ("seq", "min_throughput")
_CONFIG = Field("config", "config.json", "area", blank='{"model_type": "llama", ...}', fold="Paste a config.json")
_SERVED_IN_A_PLAN = ("rate", "length_spread", "prefix_tokens", "kv_cache_dtype", "max_model_len")
_CONVERSATIONS = ("turns", "turn_tokens", "pause_seconds", "routing", "cpu_cache")

Declared = dict[str, dataclasses.Field[object]]


def declared_for(command: str) -> Declared:
    if command == "local":
        shared = options_of(Options, Limits)
        found = {name: shared[name] for name in (*_LOCAL_FIRST, "new_tokens", "batch", "max_prefill_seconds")}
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


def fields_for(command: str, presets: Sequence[str], devices: Sequence[str]) -> list[Field]:
    declared = declared_for(command)
    if command == "local":
        return _local_fields(declared, devices)
    first = [_field(declared.pop(name), "", command) for name in _FIRST[command]]
    several = "Names with commas between them."
    return [
        Field("model", "Model", choices=presets, blank="a preset or a Hugging Face id"),
        Field(
            "on",
            "Devices",
            choices=devices,
            blank="all with a price" if command == "plan" else DEFAULT_DEVICE,
            about=several,
        ),
        *first,
        _CONFIG,
        Field(
            "price",
            "Your prices",
            blank="l4=0.70, h100-sxm=2.50",
            parse=_prices,
            about="Per device and hour.",
            fold=_MORE,
        ),
        *(_field(each, _MORE, command) for each in declared.values()),
        *(() if command == "simulate" else _settings()),
    ]


def _local_fields(declared: Declared, devices: Sequence[str]) -> list[Field]:
    seq, speed = (_field(declared.pop(name), "", "local") for name in _LOCAL_FIRST)
    return [
        Field("on", "Machine", choices=devices, blank=DEFAULT_MACHINE, about="Its memory may follow: m4-pro-48gb."),
        Field("model", "Model", choices=chat_presets(), blank="all presets", about="A preset or a Hugging Face id."),
        Field("engine", "Engine", "select", choices=tuple(LOCAL_ENGINES), blank=None),
        Field("quantize", "Quantisation", choices=(*LLAMA_CPP_MIXES, *MLX_MIXES), blank="the best that fits"),
        dataclasses.replace(seq, title="Prompt tokens", blank=str(USUAL_PROMPT_TOKENS), about=""),
        dataclasses.replace(speed, title="Min tokens/s", blank="any", about="Of generation."),
        Field("host", "Host CPU", choices=devices, blank="a usual one", about="Beside a separate GPU."),
        _CONFIG,
        *(_field(each, _MORE, "local") for each in declared.values()),
    ]


def _settings() -> Iterator[Field]:
    yield Field("steps", "Diffusion steps", "number", blank="default", fold=_MORE)
    yield Field("guidance", "Guidance scale", "short", blank="default", parse=parse_number, fold=_MORE)
    yield Field("images", "Images per prompt", "number", blank="default", fold=_MORE)


def _field(declared: dataclasses.Field[object], fold: str, command: str) -> Field:
    name, kind = declared.name, typed(declared)
    default = "default" if declared.default is None else str(declared.default)
    title = _TITLES.get(name) or name.replace("_", " ").capitalize()
    field = Field(name, title, kind="short", blank=default, about=declared.metadata["about"], fold=fold)
    if kind is None:
        return dataclasses.replace(field, kind="select", choices=("yes", "no"), blank="default", parse=_switch)
    choices = [each for each in kind.choices if each not in LOCAL_ENGINES]  # those have a page of their own
    if (command, name) == ("plan", "engine"):
        return dataclasses.replace(field, kind="select", choices=choices, blank="default")
    if choices:
        return dataclasses.replace(field, kind="select", choices=[each for each in choices if each != default])
    if kind.parse is int:
        return dataclasses.replace(field, kind="number")
    parse = parse_number if kind.parse is float else kind.parse
    return dataclasses.replace(field, parse=parse, blank=_EXAMPLES.get(kind.metavar, default))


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
