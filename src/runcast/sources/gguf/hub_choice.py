"""Which of a repository's GGUFs a name stands for."""

import re

from runcast.base.errors import RuncastError
from runcast.sources.gguf.hub_names import HubName
from runcast.sources.gguf.parts import models_among, part_names, stem_of

_USUAL_TAGS = ("Q4_K_M", "Q8_0")  # what llama.cpp's -hf looks for, before it takes the first file
_TYPE_AT_END = re.compile(r"(?<![a-z0-9])(UD-)?([IT]?Q\d|B?F(16|32)|(MX|NV)FP4)\w*$", re.IGNORECASE)
_MOST_NAMED = 30


def chosen_file(name: HubName, files: list[str]) -> str:
    """The first part of that model."""
    models = models_among(files)
    if name.file in files:
        return part_names(name.file)[0]
    if not models:
        raise RuncastError(f"{name.repository} holds no language model as a GGUF.")
    if not name.file:
        for tag in [name.tag] if name.tag else _USUAL_TAGS:
            if tagged := _with_tag(tag, models):
                return tagged[0]
        if not name.tag:
            return models[0]
    tags = [tag_of(model, files) for model in models[:_MOST_NAMED]]
    raise RuncastError(f'{name.repository} has no GGUF for "{name.file or name.tag}". It has {", ".join(tags)}.')


def tag_of(file: str, files: list[str]) -> str:
    """A tag for which llama.cpp's -hf takes this file: its type if that finds it first, and else its whole name."""
    stem = stem_of(file)
    if ending := _TYPE_AT_END.search(stem):
        pattern = _tag_pattern(ending[0])
        if next((model for model in models_among(files) if re.search(pattern, model)), None) == file:
            return ending[0]
    return stem


def _with_tag(tag: str, models: list[str]) -> list[str]:
    """A tag is a whole word of the name, so F16 does not stand for BF16. Ollama also takes a file's name."""
    pattern = _tag_pattern(tag.removesuffix(".gguf"))
    matches = ((re.search(pattern, model), model) for model in models)
    return [model for match, model in matches if match and not model[: match.start()][-1:].isalnum()]


def _tag_pattern(tag: str) -> str:
    return f"(?i){re.escape(tag)}[.-]"
