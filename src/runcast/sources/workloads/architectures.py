"""A transformers model from its configuration."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils.hooks import RemovableHandle

from runcast.base.errors import RuncastError, did_you_mean
from runcast.sources.workloads.checkpoints import stated
from runcast.sources.workloads.tensors import DTYPES
from runcast.trace.workload_options import Options

MAX_MODULES = 200_000  # 10,000 layers of twenty

TASKS = {
    "base": "AutoModel",
    "causal-lm": "AutoModelForCausalLM",
    "masked-lm": "AutoModelForMaskedLM",
    "seq2seq-lm": "AutoModelForSeq2SeqLM",
    "pretraining": "AutoModelForPreTraining",
    "sequence-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "question-answering": "AutoModelForQuestionAnswering",
    "multiple-choice": "AutoModelForMultipleChoice",
    "image-classification": "AutoModelForImageClassification",
    "semantic-segmentation": "AutoModelForSemanticSegmentation",
    "object-detection": "AutoModelForObjectDetection",
    "image-text-to-text": "AutoModelForImageTextToText",
    "speech-seq2seq": "AutoModelForSpeechSeq2Seq",
    "ctc": "AutoModelForCTC",
    "audio-classification": "AutoModelForAudioClassification",
}
# The names that the Hub and pipelines use for the same heads.
_OTHER_NAMES = {
    "feature-extraction": "base",
    "text-generation": "causal-lm",
    "fill-mask": "masked-lm",
    "seq2seq": "seq2seq-lm",
    "text2text-generation": "seq2seq-lm",
    "translation": "seq2seq-lm",
    "summarization": "seq2seq-lm",
    "text-classification": "sequence-classification",
    "automatic-speech-recognition": "speech-seq2seq",
}
# With use_mtp, generate() would draft tokens with layers that the model's class does not have.
_LEFT_OUT = ("auto_map", "quantization_config", "compression_config", "use_mtp")
_BUILT_IN = ("eager", "sdpa", "grouped_mm", "batched_mm")
# Tried in order when a config names no class.
_USUAL_TASKS = (
    "speech-seq2seq",
    "seq2seq-lm",
    "masked-lm",
    "causal-lm",
    "image-classification",
    "image-text-to-text",
    "base",
)

# For a model type that transformers has, whose class it has renamed.
_TASKS_BY_ENDING = {
    "ForCausalLM": ("causal-lm", "image-text-to-text"),
    "ForConditionalGeneration": ("image-text-to-text", "speech-seq2seq", "seq2seq-lm"),
}


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers' advice on tokenizers and checkpoints does not apply to a model without weights."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)


def _few_enough_modules(source: str) -> RemovableHandle:
    """The last guard against a config that asks for endless layers or experts, whatever it calls them."""
    built = count()

    def check(*_: Any) -> None:
        if next(built) > MAX_MODULES:
            raise RuncastError(f"{source} has too many layers: it is over the limit of {MAX_MODULES:,} modules.")

    return register_module_module_registration_hook(check)


def build_architecture(source: str, figures: Mapping[str, Any], options: Options) -> nn.Module:
    """`source` is the name or path that the figures came from."""
    with _quiet():
        config = _parse(source, figures, options)
        if options.image_size is not None:
            for part in (config, getattr(config, "vision_config", None), getattr(config, "encoder", None)):
                if isinstance(getattr(part, "image_size", None), int):
                    part.image_size = options.image_size  # type: ignore[union-attr]
        named = str(stated(figures, "dtype", "torch_dtype")).removeprefix("torch.")
        own = next((dtype for dtype in DTYPES.values() if str(dtype) == f"torch.{named}"), torch.float32)
        settings = {"dtype": DTYPES[options.storage_dtype] if options.dtype else own}
        if options.attention:
            config._attn_implementation = options.attention
        head = _head(source, config, options)
        with _few_enough_modules(source):
            if hasattr(head, "_from_config"):
                model = head._from_config(config, **settings)
            else:
                model = head.from_config(config, trust_remote_code=options.trust_remote_code, **settings)
    # What a user's own script would set, since the published config leaves it open.
    if type(model).__name__.endswith("SequenceClassification") and getattr(config, "pad_token_id", 0) is None:
        model.config.pad_token_id = 0
    if getattr(model, "loss_type", "") is None:
        model.loss_type = "ForCausalLM"
    return model


def _parse(source: str, figures: Mapping[str, Any], options: Options) -> Any:
    model_type = figures["model_type"]
    if "auto_map" in figures and options.trust_remote_code:
        path = Path(source).expanduser()
        place = str(path.parent if path.is_file() else path) if path.exists() else source
        return transformers.AutoConfig.from_pretrained(place, trust_remote_code=True)
    if model_type not in transformers.CONFIG_MAPPING and (head := _named_class(figures.get("architectures"))):
        # A known architecture under a name of its own, as Kimi K2 is DeepSeek V3's. Engines go by the class too.
        figures = {**figures, "model_type": head.config_class.model_type}
    elif model_type not in transformers.CONFIG_MAPPING:
        if "auto_map" in figures:
            raise _needs_trust(source)
        raise RuncastError(
            f'{source}: transformers {transformers.__version__} has no model type "{model_type}".'
            f"{did_you_mean(model_type, transformers.CONFIG_MAPPING.keys())} A newer release may have it."
        )
    # Only from a file does transformers apply all its rules for older configs. This one is plain UTF-8.
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_without_outside_code(figures)), encoding="utf-8")
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _without_outside_code(figures: Mapping[str, Any]) -> dict[str, Any]:
    """A config can name a kernel package as its attention or experts, which transformers would download and run."""
    return {
        key: _without_outside_code(value) if isinstance(value, dict) else value
        for key, value in figures.items()
        if key not in _LEFT_OUT and ("_implementation" not in key or value in _BUILT_IN)
    }


def _needs_trust(source: str) -> RuncastError:
    return RuncastError(f"{source} is defined by code that comes with it. To run that code, pass --trust-remote-code.")


def _named_class(names: Any) -> Any:
    for name in names if isinstance(names, list) else [names]:
        head = getattr(transformers, str(name), None)
        if isinstance(head, type) and issubclass(head, transformers.PreTrainedModel):
            return head
    return None


def _head(source: str, config: Any, options: Options) -> Any:
    remote = getattr(config, "auto_map", None) or {}
    names = [config.architectures] if isinstance(config.architectures, str) else config.architectures or []
    config.architectures = names  # a task with several classes looks here, and fails on None

    def offered(task: str) -> bool:
        return TASKS[task] in remote or type(config) in getattr(transformers, TASKS[task])._model_mapping

    if options.task is not None:
        spelled = options.task.strip().lower().replace("_", "-").replace(" ", "-")
        task = _OTHER_NAMES.get(spelled, spelled)
        if task not in TASKS or not offered(task):
            problem = f"{source} has no head for the" if task in TASKS else "unknown"
            raise RuncastError(f'{problem} task "{options.task}". Choose from {", ".join(filter(offered, TASKS))}.')
        return getattr(transformers, TASKS[task])
    for name in names:
        for auto, reference in remote.items():
            if auto.startswith("AutoModel") and str(reference).endswith(f".{name}"):
                return getattr(transformers, auto)
        if head := _named_class(name):
            return head
    for ending, tasks in _TASKS_BY_ENDING.items():
        if any(name.endswith(ending) for name in names) and (task_named := next(filter(offered, tasks), None)):
            return getattr(transformers, TASKS[task_named])
    if not names and (usual := next(filter(offered, _USUAL_TASKS), None)):
        generates = options.mode == "generate" and usual == "masked-lm" and offered("causal-lm")
        return getattr(transformers, TASKS["causal-lm" if generates else usual])
    raise RuncastError(
        f'{source}: "architectures" names no class that transformers has ({names}). '
        f"Pass --task, one of {', '.join(filter(offered, TASKS))}."
    )
