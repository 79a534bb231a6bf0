"""DeepSpeed's JSON config, read by DeepSpeed's own rules."""

import base64
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

_TRUTHS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
_DTYPES = {
    **dict.fromkeys(("fp32", "float32", "float"), torch.float32),
    **dict.fromkeys(("fp16", "float16", "half"), torch.float16),
    **dict.fromkeys(("bf16", "bfloat16", "bfloat"), torch.bfloat16),
}
_ENCODED_OBJECT = re.compile(r"e[w-z][\w=-]{14,}")  # base64 that begins with a brace
_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


class DeepSpeedConfigError(ValueError):
    """DeepSpeed would not start with this config."""


class BatchSizes(NamedTuple):
    train_batch: int
    micro_batch: int
    accumulate: int


@dataclass(frozen=True, slots=True)
class DeepSpeedConfig:
    """A setting is named by its path, such as "zero_optimization.stage". One that is "auto" has its default."""

    settings: Mapping[str, Any]

    def get(self, path: str, default: Any = None) -> Any:
        value: Any = self.settings
        for key in path.split("."):
            value = value.get(key) if isinstance(value, Mapping) else None
        return default if value in (None, "auto") else value

    def is_on(self, path: str, default: bool = False) -> bool:
        value = self.get(path, default)
        if str(value).lower() not in _TRUTHS:
            raise DeepSpeedConfigError(f"{path} in DeepSpeed's config must be true or false, not {value!r}.")
        return _TRUTHS[str(value).lower()]

    def count(self, path: str, default: int) -> int:
        """Sizes are often written as 5e8."""
        value = self.get(path, default)
        try:
            return int(float(value))
        except (TypeError, ValueError, OverflowError):
            raise DeepSpeedConfigError(f"{path} in DeepSpeed's config must be a number, not {value!r}.") from None

    def dtype(self, path: str) -> torch.dtype | None:
        value = self.get(path)
        name = str(value).lower().removeprefix("torch.")
        if value is not None and name not in _DTYPES:
            raise DeepSpeedConfigError(f"{path} in DeepSpeed's config must be fp32, fp16 or bf16, not {value!r}.")
        return _DTYPES.get(name)

    @property
    def stage(self) -> int:
        if isinstance(old_form := self.get("zero_optimization"), bool):
            return int(old_form)
        stage = self.count("zero_optimization.stage", 0)
        if not 0 <= stage <= 3:
            raise DeepSpeedConfigError(f"zero_optimization.stage in DeepSpeed's config must be 0 to 3, not {stage}.")
        return stage

    @property
    def weight_dtype(self) -> torch.dtype | None:
        """What the engine casts the model to. None leaves it as it is."""
        bf16, fp16 = self.is_on("bf16.enabled") or self.is_on("bfloat16.enabled"), self.is_on("fp16.enabled")
        if bf16 and fp16:
            raise DeepSpeedConfigError("DeepSpeed's config enables both bf16 and fp16. Choose one.")
        if bf16:
            return torch.bfloat16
        return torch.float16 if fp16 else None

    @property
    def optimizer_place(self) -> str:
        """ "none" for the GPU, or else "cpu" or "nvme"."""
        return self._place("offload_optimizer", old_switch="cpu_offload") if self.stage else "none"

    @property
    def parameter_place(self) -> str:
        return self._place("offload_param", old_switch="cpu_offload_param") if self.stage == 3 else "none"

    def _place(self, section: str, old_switch: str) -> str:
        if self.is_on(f"zero_optimization.{old_switch}"):
            return "cpu"
        path = f"zero_optimization.{section}.device"
        if (place := self.get(path, "none")) not in ("none", "cpu", "nvme"):
            raise DeepSpeedConfigError(f'{path} in DeepSpeed\'s config must be "none", "cpu" or "nvme", not {place!r}.')
        return str(place)

    def batch_sizes(self, gpus: int) -> BatchSizes:
        """Any two of them settle the third. With one of the first two alone, nothing is accumulated."""
        for key in _BATCH_KEYS:
            if self.settings.get(key) == "auto":
                raise DeepSpeedConfigError(f'{key} is "auto", which only the Trainer and accelerate fill in.')
            if self.count(key, 1) < 1:
                raise DeepSpeedConfigError(f"{key} in DeepSpeed's config must be 1 or more.")
        train_batch, micro_batch, accumulate = (self.count(key, 0) for key in _BATCH_KEYS)
        if not train_batch and not micro_batch:
            raise DeepSpeedConfigError(f"DeepSpeed's config needs {_BATCH_KEYS[0]} or {_BATCH_KEYS[1]}.")
        if not accumulate:
            accumulate = max(1, train_batch // (micro_batch * gpus)) if micro_batch else 1
        micro_batch = micro_batch or max(1, train_batch // (accumulate * gpus))
        total = micro_batch * accumulate * gpus
        if train_batch not in (0, total):
            raise DeepSpeedConfigError(
                f"train_batch_size is {train_batch}, but a micro-batch of {micro_batch}, accumulated {accumulate} "
                f"times on {gpus} GPUs, makes {total}. Change the config, or --gpus."
            )
        return BatchSizes(total, micro_batch, accumulate)


def read_config(given: Any) -> DeepSpeedConfig:
    """From a dictionary, the path of a file, or JSON in base64, as DeepSpeed's launcher hands it on."""
    if isinstance(given, Mapping):
        return DeepSpeedConfig(given)
    if not isinstance(given, str | os.PathLike):
        raise DeepSpeedConfigError("DeepSpeed needs a config: a dictionary, or the path of a JSON file.")
    # DeepSpeed reads Hjson, which is JSON with comments and loose commas, and brings that package with it.
    parser = import_module("hjson") if find_spec("hjson") else json
    is_encoded = not os.path.isfile(given) and _ENCODED_OBJECT.fullmatch(str(given))
    try:
        settings = parser.loads(base64.urlsafe_b64decode(str(given)) if is_encoded else Path(given).read_bytes())
    except OSError as error:
        raise DeepSpeedConfigError(f"DeepSpeed's config {given} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        hint = " For comments or loose commas, install hjson, as DeepSpeed does." if parser is json else ""
        raise DeepSpeedConfigError(f"DeepSpeed's config {given} is not valid JSON: {error}.{hint}") from None
    if not isinstance(settings, Mapping):
        raise DeepSpeedConfigError(f"DeepSpeed's config {given} must be a JSON object.")
    return DeepSpeedConfig(settings)
