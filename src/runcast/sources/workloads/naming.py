"""What a model's name stands for. Telling that needs no torch."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from runcast.sources.workloads.configs import INDEX, SCHEME_KEYS, read_config
from runcast.sources.workloads.mlx_configs import mlx_scheme
from runcast.sources.workloads.pipeline_presets import PIPELINES
from runcast.sources.workloads.presets import PRESETS, preset_name


class Published(NamedTuple):
    """A model that a library builds from figures alone."""

    name: str  # to show
    figures: Mapping[str, Any]

    @property
    def is_pipeline(self) -> bool:
        return "model_type" not in self.figures and "pipeline" in self.figures

    @property
    def is_quantized(self) -> bool:
        if mlx_scheme(self.figures):
            return False
        places = (self.figures, *(part for part in self.figures.values() if isinstance(part, Mapping)))
        return any(place.get(key) for place in places for key in (*SCHEME_KEYS, "expert_dtype"))


def is_factory(model: str) -> bool:
    return model.lower().endswith(".py") or model.rpartition(":")[0].lower().endswith(".py")


def find_published(name: str) -> Published:
    """A timm model, a preset, a config or its folder, or a Hugging Face id."""
    if name.lower().startswith("timm:"):
        return Published(name, {"architecture": name[len("timm:") :]})
    is_file = any(map(os.path.isfile, (name, os.path.join(name, "config.json"), os.path.join(name, INDEX))))
    return (None if is_file else find_preset(name)) or Published(name, read_config(name))


def find_preset(name: str) -> Published | None:
    if preset := preset_name(name):
        return Published(preset, PRESETS[preset])
    return next((Published(*each) for each in PIPELINES.items() if _letters(each[0]) == _letters(name)), None)


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))
