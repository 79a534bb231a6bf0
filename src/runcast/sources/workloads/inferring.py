"""Inputs for a model that came without any: text, images or speech."""

import inspect
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from runcast.base.errors import RuncastError
from runcast.sources.workloads.pictures import Pictures
from runcast.sources.workloads.tensors import DTYPES
from runcast.sources.workloads.workload import Inputs
from runcast.trace.size_limits import check_size
from runcast.trace.workload_options import Options

DEFAULT_SEQ = 128
DEFAULT_NEW_TOKENS = 32
DEFAULT_IMAGE_SIZE = 224
DEFAULT_AUDIO_SAMPLES = 10 * 16_000
DEFAULT_AUDIO_FRAMES = 1000
_CHOICES = 4
_KINDS = ("input_ids", "pixel_values", "input_features", "input_values")
_SIZE_OPTIONS = ("seq", "image_size")


@dataclass(frozen=True, slots=True)
class InputMaker:
    """Makes a model's inputs at any size."""

    module: nn.Module
    main: str
    """The kind of its main input, by transformers' names."""
    config: Any
    """None for a plain module, which takes its one input by position."""
    accepted: frozenset[str]
    weights: bool
    pictures: Pictures | None = None

    @property
    def has_decoder(self) -> bool:
        return bool(getattr(self.config, "is_encoder_decoder", False)) and "decoder_input_ids" in self.accepted

    @property
    def pairs_text_and_image(self) -> bool:
        return "return_loss" in self.accepted and {"input_ids", "pixel_values"} <= self.accepted

    def resolve(self, options: Options) -> Options:
        """Fill in the sizes that were left open, and refuse those that the model has no use for."""
        defaults: dict[str, Any] = {"batch": 1}
        if self.main == "pixel_values" or self.pairs_text_and_image:
            size = _setting(self.config, "image_size", "vision_config", "encoder")
            size = size or getattr(self.module, "pretrained_cfg", {}).get("input_size", [DEFAULT_IMAGE_SIZE])[-1]
            defaults["image_size"] = size if isinstance(size, int) else size[0]
        limit = position_limit(self.module) or 2 * DEFAULT_SEQ
        if options.mode == "generate":
            defaults["new_tokens"] = max(1, min(DEFAULT_NEW_TOKENS, limit // 2))
        if self.main == "input_ids" or self.pairs_text_and_image or self.has_decoder:
            is_prompt = options.mode == "generate" and self.main != "input_ids"
            defaults["seq"] = 1 if is_prompt else min(DEFAULT_SEQ, limit - defaults.get("new_tokens", 0))
        elif self.main == "input_values" and not hasattr(self.config, "num_mel_bins"):
            defaults["seq"] = DEFAULT_AUDIO_SAMPLES
        if self.pictures:
            needed = self.pictures.tokens + self.pictures.count + 1
            defaults |= {
                "image_size": self.pictures.side,
                "seq": self.pictures.tokens + max(DEFAULT_SEQ, self.pictures.count + 1),
            }
            if min(options.lengths, default=needed) < needed:
                raise RuncastError(f"seq counts the images' tokens too, so it must be at least {needed:,} here.")
        for name in _SIZE_OPTIONS:
            if getattr(options, name) is not None and name not in defaults:
                raise RuncastError(f"{name} does not apply to a model whose input is {self.main}. Leave it out.")
        options = replace(options, **{name: getattr(options, name) or value for name, value in defaults.items()})
        check_size(options)
        return options

    def __call__(self, options: Options) -> Inputs:
        random = torch.Generator().manual_seed(0)
        batch = options.batch or 1
        kwargs: dict[str, Any] = {}
        if self.main == "input_ids" or self.pairs_text_and_image:
            kwargs = self._text(options, random)
        if self.main != "input_ids" or self.pairs_text_and_image:
            name = "pixel_values" if self.pairs_text_and_image else self.main
            kwargs[name] = self._floats((batch, *self._shape(name, options)), options, random)
        if self.config is None:
            return (kwargs[self.main],), {}
        built_for = _setting(self.config, "image_size", "vision_config", "encoder")
        if isinstance(built_for, int) and not self.pictures and options.image_size not in (None, built_for):
            kwargs |= {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in self.accepted else {}
        if self.has_decoder and (options.mode != "generate" or (self.main != "input_ids" and options.seq != 1)):
            kwargs["decoder_input_ids"] = self._tokens((batch, max(options.lengths)), random)
        if options.mode == "train":
            kwargs |= self._labels(kwargs, options, random)
            kwargs |= {"use_cache": False} if "use_cache" in self.accepted else {}
        elif options.mode == "generate":
            kwargs |= {"do_sample": False, "num_beams": 1, "pad_token_id": self._padding(), **exactly(options)}
            start = getattr(getattr(self.module, "generation_config", None), "decoder_start_token_id", 0)
            kwargs |= {"decoder_start_token_id": self._padding()} if self.has_decoder and start is None else {}
        if self.pictures:
            like = self._floats((1,), options, random)
            kwargs = self.pictures.added_to(kwargs, like.dtype, like.device.type)
        return (), kwargs

    def _shape(self, name: str, options: Options) -> tuple[int, ...]:
        config = self.config
        if name == "pixel_values":
            channels = _setting(config, "num_channels", "vision_config", "encoder") or self._channels()
            frames = not self._is("ImageClassification") and _setting(config, "num_frames")
            side = options.image_size or DEFAULT_IMAGE_SIZE
            return (frames, channels, side, side) if frames else (channels, side, side)
        if name == "input_values":
            if hasattr(config, "num_mel_bins"):
                return config.max_length, config.num_mel_bins
            return (DEFAULT_AUDIO_SAMPLES if self.has_decoder else max(options.lengths),)
        if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
            return config.num_mel_bins, 2 * config.max_source_positions  # the second convolution has stride 2
        for setting in ("input_feat_per_channel", "feature_projection_input_dim", "num_mel_bins"):
            if width := _setting(config, setting, "encoder_config"):
                return DEFAULT_AUDIO_FRAMES, width
        raise _cannot_infer(self.module)

    def _channels(self) -> int:
        """timm states them. Its first convolution may come after pixels were folded into channels."""
        if stated := getattr(self.module, "pretrained_cfg", {}).get("input_size"):
            return getattr(self.module, "in_chans", stated[0])
        return next((part.in_channels for part in self.module.modules() if isinstance(part, nn.Conv2d)), 3)

    def _floats(self, shape: tuple[int, ...], options: Options, random: torch.Generator) -> torch.Tensor:
        dtype = DTYPES[options.storage_dtype] if options.dtype else next(self.module.parameters()).dtype
        values = torch.empty(shape, dtype=dtype, device="cpu" if self.weights else "meta")
        if options.channels_last and len(shape) == 4:
            values = values.contiguous(memory_format=torch.channels_last)
        return values.normal_(generator=random) if self.weights else values

    def _padding(self) -> int:
        padding = _setting(self.config, "pad_token_id", "text_config", "decoder")
        return padding if isinstance(padding, int) and padding >= 0 else 0

    def _tokens(self, shape: tuple[int, ...], random: torch.Generator) -> torch.Tensor:
        """Ordinary tokens only: models treat padding, end marks and image slots specially."""
        table = next((part for part in self.module.modules() if isinstance(part, nn.Embedding)), None)
        vocabulary = _setting(self.config, "vocab_size", "text_config", "decoder") or getattr(
            table, "num_embeddings", 2
        )
        special = {value for key, value in _settings(self.config) if "token" in key and isinstance(value, int)}
        ordinary = [token for token in range(min(vocabulary, 4096)) if token not in special | {0}] or [0]
        return torch.tensor(ordinary)[torch.randint(len(ordinary), shape, generator=random)]

    def _text(self, options: Options, random: torch.Generator) -> dict[str, Any]:
        lengths = torch.tensor(options.lengths)[:, None]
        mask = torch.arange(max(options.lengths)) < lengths
        if options.mode == "generate" and not self.has_decoder:
            mask = mask.flip(1)  # a prompt must end where its continuation starts
        tokens = self._tokens(tuple(mask.shape), random).masked_fill(~mask, self._padding())
        end = _setting(self.config, "eos_token_id")
        if self.has_decoder and self._is("SequenceClassification") and isinstance(end, int):
            tokens.scatter_(1, lengths - 1, end)  # these heads read the state at the end mark
        inputs = {"input_ids": tokens}
        if "attention_mask" in self.accepted and (options.mode == "generate" or not mask.all()):
            inputs["attention_mask"] = mask.long()
        if self._is("MultipleChoice"):
            return {name: value[:, None].repeat(1, _CHOICES, 1) for name, value in inputs.items()}
        return inputs

    def _is(self, *heads: str) -> bool:
        return any(head in kind.__name__ for kind in type(self.module).__mro__ for head in heads)

    def _labels(self, inputs: dict[str, Any], options: Options, random: torch.Generator) -> dict[str, Any]:
        batch = options.batch or 1
        classes = torch.zeros(batch, dtype=torch.long)
        if self.pairs_text_and_image:
            return {"return_loss": True}
        if "start_positions" in self.accepted:
            return {"start_positions": classes, "end_positions": classes.clone()}
        if "labels" not in self.accepted:
            return {}
        if self._is("TokenClassification"):
            return {"labels": torch.zeros_like(inputs["input_ids"])}
        if self._is("Classification", "MultipleChoice"):
            if getattr(self.config, "problem_type", None) in ("regression", "multi_label_classification"):
                return {"labels": torch.zeros(batch, self.config.num_labels)}
            return {"labels": classes.float() if self.config.num_labels == 1 else classes}
        if self._is("SemanticSegmentation"):
            return {"labels": torch.zeros(batch, *inputs["pixel_values"].shape[-2:], dtype=torch.long)}
        if self._is("CTC"):
            return {"labels": self._tokens((batch, max(1, inputs[self.main].shape[-1] // 1600)), random)}
        tokens = inputs.get("decoder_input_ids", inputs.get("input_ids"))
        if tokens is None:
            return {}
        labels = tokens.masked_fill(inputs["attention_mask"] == 0, -100) if "attention_mask" in inputs else tokens
        sentence = self.accepted & {"next_sentence_label", "sentence_order_label"}
        return {"labels": labels} | dict.fromkeys(sentence, classes)


def input_maker(module: nn.Module, options: Options, *, weights: bool) -> InputMaker:
    inner = getattr(module, "_orig_mod", module)  # torch.compile's wrapper hides the signature
    accepted = frozenset(inspect.signature(inner.forward).parameters)
    main = getattr(inner, "main_input_name", None)
    if main is not None and hasattr(inner, "config"):
        kinds = [kind for kind in (main, *_KINDS) if kind in _KINDS and kind in accepted]
        if not kinds:
            raise _cannot_infer(module)
        return InputMaker(inner, kinds[0], inner.config, accepted, weights)
    first = next((part for part in inner.modules() if next(part.parameters(recurse=False), None) is not None), None)
    if hasattr(inner, "pretrained_cfg") or isinstance(first, nn.Conv2d) or options.image_size is not None:
        return InputMaker(inner, "pixel_values", None, accepted, weights)
    if isinstance(first, nn.Embedding):
        return InputMaker(inner, "input_ids", None, accepted, weights)
    raise _cannot_infer(module)


def _cannot_infer(module: nn.Module) -> RuncastError:
    return RuncastError(
        f"cannot infer inputs for {type(module).__name__}. Pass them as args or kwargs, or return them from a factory."
    )


def exactly(options: Options) -> dict[str, Any]:
    """generate() arguments under which no end mark stops it early."""
    return {"max_new_tokens": options.new_tokens, "min_new_tokens": options.new_tokens}


def _setting(config: Any, name: str, *parts: str) -> Any:
    """A setting of the config or, failing that, of one of its parts."""
    values = (getattr(place, name, None) for place in (config, *(getattr(config, part, None) for part in parts)))
    return next((value for value in values if value is not None), None)


def _settings(config: Any) -> list[tuple[str, Any]]:
    places = (config, getattr(config, "text_config", None))
    return [item for place in places for item in getattr(place, "__dict__", {}).items()]


def position_limit(module: nn.Module) -> int | None:
    """The most tokens that a transformers model takes."""
    config = getattr(module, "config", None)
    for name in ("max_target_positions", "max_position_embeddings"):
        limit = _setting(config, name, "text_config", "decoder")
        if isinstance(limit, int) and limit > 0:
            break
    else:
        return None
    rope = _setting(config, "rope_parameters", "text_config")
    if isinstance(rope, dict) and rope.get("rope_type") in ("yarn", "linear", "dynamic"):
        return max(limit, int((rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or limit)))
    table = getattr(getattr(getattr(module, "base_model", None), "embeddings", None), "position_embeddings", None)
    if isinstance(table, nn.Embedding) and table.padding_idx is not None:
        return min(limit, table.num_embeddings - table.padding_idx - 1)  # positions start after the padding's slot
    return limit


def check_length(name: str, module: nn.Module, options: Options) -> None:
    limit = position_limit(module)
    if limit is None or not options.lengths:
        return
    prompt, new = max(options.lengths), options.new_tokens or 0
    apart = getattr(module.config, "is_encoder_decoder", False) and module.main_input_name == "input_ids"
    # The last new token is never fed back.
    if (max(prompt, new) if apart else prompt + max(new - 1, 0)) > limit:
        asked = f"seq {prompt}" + (f" with {new} new tokens" if new else "")
        raise RuncastError(f"{asked} is past {name}'s limit of {limit} positions. Ask for a shorter sequence.")
