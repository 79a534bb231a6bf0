"""The images in a vision-language model's prompt."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import nn

from runcast.base.errors import RuncastError, describe
from runcast.sources.workloads.tensors import tensors_in
from runcast.sources.workloads.weightless import LargeOnMeta, autocast_as_on_cpu

MAX_IMAGES = 256
DEFAULT_SIDE = 448  # for a model that takes any size


class Pictures(NamedTuple):
    """Each request starts with `count` square images, each of them one tile."""

    module: Any
    count: int  # type: ignore[assignment]
    side: int
    tokens_each: int

    @property
    def tokens(self) -> int:
        return self.count * self.tokens_each

    def added_to(self, inputs: dict[str, Any], dtype: torch.dtype, device: str) -> dict[str, Any]:
        """The text's first tokens become the images' slots."""
        ids = inputs["input_ids"]
        place = inputs.get("attention_mask", torch.ones_like(ids)).cumsum(1) - 1
        # A token of text lies between two images.
        slots = (place >= 0) & (place < self.tokens + self.count) & (place % (self.tokens_each + 1) > 0)
        made = inputs | _pixels(self.module, len(ids), self.count, self.side, dtype, device)
        made["input_ids"] = ids.masked_fill(slots, self.module.config.image_token_id)
        if "labels" in inputs:
            made["labels"] = inputs["labels"].masked_fill(slots, -100)
        marks = {"token_type_ids", "mm_token_type_ids"} & inspect.signature(self.module.forward).parameters.keys()
        return made | {name: slots.long() for name in marks}


def takes_pictures(module: nn.Module) -> bool:
    config = getattr(module, "config", None)
    return isinstance(getattr(config, "image_token_id", None), int) and hasattr(config, "vision_config")


def pictures_for(module: Any, count: int, side: int | None) -> Pictures:
    """How many tokens an image becomes is in the config, or else is found by running the model's encoder on one."""
    if count > MAX_IMAGES:
        raise RuncastError(f"images is over the limit of {MAX_IMAGES}.")
    vision = module.config.vision_config
    own = getattr(vision, "image_size", None)
    side = side or (own if isinstance(own, int) else DEFAULT_SIDE)
    if tokens := getattr(module.base_model, "image_seq_len", None):
        return Pictures(module, count, side, tokens)
    if merged := getattr(vision if _has_grid(module) else module.config, "spatial_merge_size", None):
        cell = vision.patch_size * merged
        if side % cell:
            near = " or ".join(str(each) for each in (side - side % cell, side - side % cell + cell) if each)
            raise RuncastError(f"image_size must be a multiple of {cell} for this model, such as {near}.")
        return Pictures(module, count, side, (side // cell) ** 2)
    weight = next(module.parameters())
    try:
        pixels = _pixels(module, 1, 1, side, weight.dtype, weight.device.type)
        encode = getattr(module, "get_image_features", None) or module.base_model.get_image_features
        with torch.no_grad(), autocast_as_on_cpu("meta"), LargeOnMeta():
            output = encode(**pixels)
        features = tensors_in(getattr(output, "pooler_output", output))
    except Exception as error:  # the model's code can fail in any way
        raise RuncastError(
            f"cannot make images for {type(module).__name__} ({describe(error)}). "
            "Pass its processor's output as kwargs, or return that from a factory."
        ) from error
    return Pictures(module, count, side, sum(each.numel() // each.shape[-1] for each in features))


def _has_grid(module: nn.Module) -> bool:
    return "image_grid_thw" in inspect.signature(module.forward).parameters


def _pixels(module: Any, batch: int, count: int, side: int, dtype: torch.dtype, device: str) -> dict[str, Any]:
    vision, accepted = module.config.vision_config, inspect.signature(module.forward).parameters
    images, more = batch * count, {}
    shape: tuple[int, ...] = (images, 3, side, side)
    if _has_grid(module):  # all the images' patches, in one list
        patches = side // vision.patch_size
        shape = (images * patches**2, 3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2)
        more["image_grid_thw"] = torch.tensor([[1, patches, patches]] * images)
    elif "pixel_attention_mask" in accepted:  # by request
        shape = (batch, count, 3, side, side)
    elif "image_sizes" in accepted and hasattr(module.config, "spatial_merge_size"):
        more["image_sizes"] = torch.tensor([[side, side]] * images)
    return {"pixel_values": torch.ones(shape, dtype=dtype, device=device), **more}
