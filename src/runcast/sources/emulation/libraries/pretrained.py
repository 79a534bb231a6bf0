"""`from_pretrained` in transformers, diffusers and peft, from the config alone."""

import copy
import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from importlib import import_module
from typing import Any

import torch
from torch import nn

from runcast.sources.emulation.cuda.device_queries import EmulatedGpu
from runcast.sources.emulation.libraries.quantized import move_quantized, quantize
from runcast.sources.emulation.patching import around, assign, nothing, on_import

_WHERE = ("cache_dir", "force_download", "local_files_only", "token", "revision", "subfolder")


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _dtype(*choices: Any) -> torch.dtype:
    chosen = next((each for each in choices if each not in (None, "auto") and not isinstance(each, dict)), "float32")
    return getattr(torch, chosen) if isinstance(chosen, str) else chosen


def _place(gpu: EmulatedGpu, model: nn.Module, device_map: Any, *, quantized: bool) -> None:
    if device_map is None and not quantized:
        return
    places = set(map(str, device_map.values())) if isinstance(device_map, dict) else {str(device_map or 0)}
    spreads = places <= {"auto", "balanced", "balanced_low_0", "sequential"}
    if len(places) > 1 or (spreads and gpu.job.node_gpus > 1):
        gpu.refuse("a device_map that spreads one model over several devices. Give --gpus 1 to try it on one")
    place = "cuda" if spreads else places.pop()
    device = torch.device(f"cuda:{place}" if place.isdigit() else place)
    if device.type == "cuda":
        gpu.named(device)
        move_quantized(gpu, model)
    model.to(device)
    if device_map is not None:
        assign(model, hf_device_map={"": "cpu" if place == "cpu" else gpu.device.index})


def stand_in_for_pretrained(gpu: EmulatedGpu) -> None:
    @on_import("transformers.modeling_utils")
    def transformers(module: Any) -> None:
        base = module.PreTrainedModel

        @around(base, "from_pretrained")
        def from_pretrained(original: Any, cls: Any, *args: Any, **kwargs: Any) -> Any:
            name = args[0] if args else kwargs.pop("pretrained_model_name_or_path")
            return _transformers_model(gpu, cls, name, args[1:], kwargs, inspect.signature(original))

        def save_pretrained(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> None:
            model.config.architectures = [type(model).__name__.removeprefix("FSDP")]
            model.config.dtype = model.dtype
            model.config.save_pretrained(save_directory)

        assign(base, save_pretrained=save_pretrained, initialize_weights=nothing)

    @on_import("diffusers.models.modeling_utils")
    def diffusers(module: Any) -> None:
        def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:
            where = {key: kwargs[key] for key in _WHERE if kwargs.get(key) is not None}
            config = cls.load_config(pretrained_model_name_or_path, **where)
            with _default_dtype(_dtype(kwargs.get("torch_dtype"), kwargs.get("dtype"))):
                model = cls.from_config(config, **{key: kwargs[key] for key in kwargs.keys() & config.keys()})
            quantized = quantize(gpu, model, kwargs.get("quantization_config") or config.get("quantization_config"))
            _place(gpu, model, kwargs.get("device_map"), quantized=quantized)
            model.register_to_config(_name_or_path=str(pretrained_model_name_or_path))
            return model.eval()

        def save_pretrained(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> None:
            model.save_config(save_directory)

        assign(module.ModelMixin, from_pretrained=classmethod(from_pretrained), save_pretrained=save_pretrained)

    @on_import("peft.peft_model")
    def peft(module: Any) -> None:
        assign(module, load_peft_weights=lambda *args, **kwargs: {})


def _transformers_model(
    gpu: EmulatedGpu, cls: Any, name: Any, args: Any, kwargs: dict[str, Any], signature: inspect.Signature
) -> Any:
    where = {key: kwargs[key] for key in _WHERE if kwargs.get(key) is not None}
    loading = {key: kwargs.pop(key, None) for key in (*signature.parameters, *_LOADING)}
    if loading["tp_plan"] or loading["distributed_config"] or loading["gguf_file"]:
        gpu.refuse("from_pretrained with tp_plan, distributed_config or gguf_file")
    if loading["use_kernels"] or loading["kernel_config"]:
        gpu.note("use_kernels is not followed. The layers are priced as they run without the hub's kernels.")
    if isinstance(config := loading["config"], str | os.PathLike | None):
        config, kwargs = cls.config_class.from_pretrained(config or name, return_unused_kwargs=True, **where, **kwargs)
    config = copy.deepcopy(config)
    for key in ("attn_implementation", "experts_implementation"):
        if loading[key] is not None:
            setattr(config, f"_{key}", loading[key])
    asked = loading["dtype"], loading["torch_dtype"]
    follows_config = "auto" in asked or not sys.modules["transformers"].__version__.startswith("4.")  # 4 loads fp32
    dtype = _dtype(*asked, config.dtype if follows_config else None)
    for part in (config, *filter(None, (getattr(config, key, None) for key in config.sub_configs))):
        part.dtype = dtype
    config.name_or_path = name
    scheme = loading["quantization_config"] or getattr(config, "quantization_config", None)
    with _default_dtype(dtype), nullcontext() if scheme else _zero_init():
        model = cls(
            config, *args, **{key: value for key, value in kwargs.items() if key not in ("name_or_path", *where)}
        )
    model.tie_weights()
    _place(gpu, model, loading["device_map"], quantized=quantize(gpu, model, scheme))
    if loading["generation_config"] is not None:
        model.generation_config = copy.deepcopy(loading["generation_config"])
    elif model.can_generate() and name is not None:
        with suppress(OSError):
            model.generation_config = type(model.generation_config).from_pretrained(name, **where)
    report: dict[str, list[str]] = {
        key: [] for key in ("missing_keys", "unexpected_keys", "mismatched_keys", "error_msgs")
    }
    return (model.eval(), report) if loading["output_loading_info"] else model.eval()


def _zero_init() -> AbstractContextManager[Any]:
    """Under a config for ZeRO 3, transformers builds its models partitioned."""
    integration = import_module("transformers.integrations.deepspeed")
    if not integration.is_deepspeed_zero3_enabled():
        return nullcontext()
    return import_module("deepspeed").zero.Init(config_dict_or_path=integration.deepspeed_config())


_LOADING = """state_dict proxies tqdm_class output_loading_info _from_pipeline _from_auto dtype torch_dtype device_map
    max_memory offload_folder offload_buffers offload_state_dict quantization_config subfolder _commit_hash variant
    adapter_kwargs adapter_name generation_config gguf_file distributed_config device_mesh tp_plan tp_size
    trust_remote_code allow_all_kernels use_kernels kernel_config kernels_mode key_mapping mirror _fast_init
    low_cpu_mem_usage from_tf from_flax attn_implementation experts_implementation""".split()  # noqa: SIM905
