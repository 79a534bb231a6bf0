"""Takes llama.cpp's figures for one model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llama_cpp_check.architectures import Config, tensor_shapes
from llama_cpp_check.cases import LOADED_MIX, WRITTEN_MIXES, settings_for
from llama_cpp_check.running import LlamaCpp
from llama_cpp_check.writing import write_hollow, write_importance, write_random
from runcast.runtimes.local.quantize_names import LLAMA_CPP_MIXES

Row = dict[str, Any]


class ModelFiles:
    """A small model's weights are random, and really quantised and loaded. A large one's file is hollow."""

    def __init__(self, llama_cpp: LlamaCpp, scratch: Path, name: str, config: Config, *, is_small: bool) -> None:
        self.llama_cpp, self.name, self.config, self.is_small = llama_cpp, name, config, is_small
        self.source, self.quantized = scratch / "source.gguf", scratch / "quantized.gguf"
        self.importance = scratch / "importance.gguf"
        self.published_types = {}
        if "quantization_config" in config:
            self.published_types = {name: "mxfp4" for name, _ in tensor_shapes(config) if "_exps.weight" in name}
        write_importance(self.importance, config)
        if is_small:
            write_random(self.source, config)
        else:
            write_hollow(self.source, config, self.published_types)

    def size_rows(self) -> Iterator[Row]:
        """llama-quantize would widen experts that were published in MXFP4, so they have only their own mix."""
        for mix in ("mxfp4_moe",) if self.published_types else LLAMA_CPP_MIXES:
            if mix == "q1_0" and self.config.get("qk_nope_head_dim", 0) % 128:
                continue  # llama-quantize has no type to fall back to, and fails
            if self.is_small and mix in WRITTEN_MIXES:
                self.llama_cpp.quantize(self.source, self.quantized, mix, self.importance)
                yield {"model": self.name, "mix": mix, "of": "file", "bytes": self.quantized.stat().st_size}
            else:
                _, size_bytes = self.llama_cpp.quantize(self.source, None, mix, self.importance)
                yield {"model": self.name, "mix": mix, "of": "tensors", "bytes": size_bytes}

    def buffer_rows(self, *, has_gpus: bool) -> Iterator[Row]:
        mix = "mxfp4_moe" if self.published_types else LOADED_MIX
        if self.is_small:
            self.llama_cpp.quantize(self.source, self.quantized, mix, self.importance)
        else:
            types, _ = self.llama_cpp.quantize(self.source, None, mix, self.importance)
            write_hollow(self.quantized, self.config, types | self.published_types)
        for settings in settings_for(self.config, has_gpus=has_gpus):
            # Only a real load pins each norm to its layer's GPU, which changes what crosses between two.
            if self.is_small or (settings.gpus > 1 and settings.n_gpu_layers > self.config["num_hidden_layers"]):
                sizes = self.llama_cpp.loaded_buffers(self.quantized, settings)
            else:
                sizes = self.llama_cpp.planned_buffers(self.quantized, settings)
            for device in ("host", *(f"gpu{index}" for index in range(settings.gpus))):
                figures = {f"{kind}_mib": round(sizes[device, kind], 2) for kind in ("model", "cache", "compute")}
                yield {"model": self.name, "mix": mix, **settings._asdict(), "device": device, **figures}
