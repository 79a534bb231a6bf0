"""From what a user gives to the jobs of a local engine."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from runcast.base.errors import RuncastError
from runcast.base.options import choose, options_of, refuse_unknown, take
from runcast.hardware.catalogue import find_device, listed_devices
from runcast.hardware.device import Device
from runcast.hardware.machines import this_cpu, this_machine
from runcast.jobs.parsing import STEP_OPTIONS, Devices, find_machines
from runcast.runtimes.catalogue import ENGINES, LOCAL_ENGINES
from runcast.runtimes.local.quantize_names import quantize_name
from runcast.runtimes.local.settings import MAX_SEQUENCES, MAX_TOKENS, LocalSettings
from runcast.sources.choosing import source_of
from runcast.sources.gguf.source import GgufSource
from runcast.sources.inputs import ModelInputs
from runcast.sources.kinds import gguf_file
from runcast.sources.mlx_checkpoint import mlx_quantize_of
from runcast.sources.model import ModelSource
from runcast.sources.workloads.naming import Published
from runcast.sources.workloads.presets import PRESETS
from runcast.step.job import PARTS, Job, LocalWeights
from runcast.trace.source import Source
from runcast.trace.workload_options import CHOICES, Options

LLAMA_CPP, MLX = "llama.cpp", "mlx"
LOCAL_OPTIONS = (*options_of(LocalSettings), "host")
# The other options that a local engine takes.
SHARED_OPTIONS = ("batch", "seq", "new_tokens", "quantize", "engine", "engine_version", "trust_remote_code")

_PASSED_ON = ("mode", "prices", "tokens")
_ONLY_LLAMA_CPP = ("n_gpu_layers", "n_cpu_moe", "gpus", "threads", "flash_attn", "file_bytes", "host")
_MLX_CACHES = (None, "f16", "bf16", "q8_0", "q4_0")
_INSTEAD = {
    "flash_attention": "flash_attn",
    "tp": "gpus",
    "pp": "gpus",
    "dtype": "quantize",
    "kv_cache_dtype": "cache_type",
    "max_model_len": "ctx_size",
}


def parse_local_jobs(model: Any, on: Devices, options: Mapping[str, Any]) -> list[Job] | None:
    """A job for each device, or None if the question is not about llama.cpp or MLX."""
    given = {name: value for name, value in options.items() if value is not None and value != {}}
    named = choose("engine", given["engine"], tuple(ENGINES)) if "engine" in given else None
    if named and named not in LOCAL_ENGINES:
        if own := [name for name in LOCAL_OPTIONS if name in given]:
            raise RuncastError(f'{own[0]} is for llama.cpp or MLX, and the engine is "{named}".')
        return None
    gguf = gguf_file.recognise(model, ModelInputs())
    if not (engine := named or _implied_engine(given, is_gguf=gguf is not None)):
        return None
    given["engine"] = engine
    _check_options(given)
    devices, host = find_machines(on, listed_devices, _machine), _host(given.pop("host", None))
    if host and all(each.processor for each in devices):
        raise RuncastError(f"{devices[0].name} has a CPU of its own. A host is for a separate GPU, so leave it out.")
    quantize = quantize_name(engine, str(given.pop("quantize"))) if "quantize" in given else None
    given["mode"] = "generate"
    parts: dict[str, Any] = {part: take(cls, dict(given)) for part, cls in PARTS.items()}
    _check_sizes(parts["workload"], parts["local"], engine)
    source = gguf or source_of(model, ModelInputs())
    weights = _weights_of(model, source, engine, quantize)
    if weights.file and parts["local"].file_bytes:
        raise RuncastError("the GGUF says how large it is. Leave its size out.")
    return [Job(source=source, device=each, host=_host_for(each, host), weights=weights, **parts) for each in devices]


def _implied_engine(given: Mapping[str, Any], *, is_gguf: bool) -> str | None:
    """Some weights and settings are only such an engine's."""
    quantize = str(given.get("quantize", "none")).strip().lower().replace("_", "-")
    if quantize not in CHOICES["quantize"]:
        for engine in (LLAMA_CPP, MLX):
            with suppress(RuncastError):
                quantize_name(engine, quantize)
                return engine
    generates = str(given.get("mode", "generate")).lower() == "generate"
    return LLAMA_CPP if (is_gguf and generates) or not given.keys().isdisjoint(LOCAL_OPTIONS) else None


def _check_sizes(workload: Options, settings: LocalSettings, engine: str) -> None:
    if (workload.batch or 1) > MAX_SEQUENCES:
        raise RuncastError(f"batch is {workload.batch:,}, over the limit of {MAX_SEQUENCES} sequences.")
    if max((*workload.lengths, workload.new_tokens or 0)) > MAX_TOKENS:
        raise RuncastError(f"a sequence is over the limit of {MAX_TOKENS:,} tokens.")
    if engine == MLX and settings.cache_type not in _MLX_CACHES:
        raise RuncastError("MLX's cache has 16, 8 or 4 bits. Make cache_type f16, q8_0 or q4_0.")


def _check_options(given: Mapping[str, Any]) -> None:
    engine = given["engine"]
    refuse_unknown(given, Options, *STEP_OPTIONS, LocalSettings, also=("host", "measure", *ModelInputs._fields))
    if (mode := str(given.get("mode", "generate")).lower()) != "generate":
        raise RuncastError(f'{engine} generates text, so it has no mode "{mode}". Leave mode out.')
    for name in given:
        if name == "measured_seconds":
            raise RuncastError(f"{engine} is corrected by llama-bench's JSON, and not by a time. Give that file.")
        if name not in (*LOCAL_OPTIONS, *SHARED_OPTIONS, *_PASSED_ON):
            instead = f"Give {_INSTEAD[name]} instead." if name in _INSTEAD else "Leave it out."
            raise RuncastError(f"{engine} takes no {name}. {instead}")
        if engine == MLX and name in _ONLY_LLAMA_CPP:
            raise RuncastError(f"{name} is for llama.cpp. MLX runs the whole model on the GPU.")


def _weights_of(model: Any, source: Source, engine: str, quantize: str | None) -> LocalWeights:
    """A file or a checkpoint in another quantisation only says which model it is."""
    if isinstance(source, GgufSource):
        is_own = engine == LLAMA_CPP and quantize in (None, source.file.quantize)
        if not is_own:
            return LocalWeights(quantize)
        loaded = tuple(each for each in source.file.tensors if each.name not in source.idle_tensors)
        return LocalWeights(file=replace(source.file, tensors=loaded))
    if engine == MLX and (own := mlx_quantize_of(source)) and quantize in (None, own):
        return LocalWeights(own, checkpoint=model.name if isinstance(model, Published) else str(model))
    return LocalWeights(quantize, preset=_preset_of(source))


def _preset_of(source: Source) -> str | None:
    published = source.model if isinstance(source, ModelSource) else None
    if isinstance(published, Published) and published.figures == PRESETS.get(published.name):
        return published.name
    return None


def _is_local(name: object) -> bool:
    return isinstance(name, str) and name.strip().lower() == "local"


def _machine(name: str) -> Device:
    """A calibration times PyTorch, so "local" is this machine as it describes itself."""
    return replace(this_machine(), name="local") if _is_local(name) else find_device(name)


def _host(given: str | Device | None) -> Device | None:
    if given is None:
        return None
    hosts = [this_cpu()] if _is_local(given) else find_machines(given, list)
    if len(hosts) > 1 or hosts[0].processor is None:
        raise RuncastError(f'the host is one CPU, such as ryzen-9-7950x, and "{hosts[-1].name}" is none or not alone.')
    return hosts[0]


def _host_for(device: Device, host: Device | None) -> Device | None:
    """Among several devices, the host is that of the separate GPUs."""
    if device.processor is not None:
        return None
    return host or (this_cpu() if device.name == "local" else None)
