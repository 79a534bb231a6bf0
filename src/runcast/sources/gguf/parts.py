"""A model that is split over several files, as llama-gguf-split names them."""

import re
from collections.abc import Callable

import gguf

from runcast.base.errors import RuncastError
from runcast.sources.gguf.header import MAX_TENSORS, Header

MAX_PARTS = 2000

_PART_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_NEVER_THE_MODEL = ("mmproj", "imatrix", "mtp-", "eagle3-", "dflash-")  # llama.cpp's -hf passes over these too


def part_names(name: str) -> list[str]:
    """The names of all parts, from that of any one. A file that is not split is its only part."""
    part = _PART_NAME.fullmatch(name)
    if not part or not 1 <= int(part["number"]) <= int(part["count"]):
        return [name]
    count = int(part["count"])
    if count > MAX_PARTS:
        raise RuncastError(f"{name} is one of {count:,} parts, over the limit of {MAX_PARTS:,}.")
    return [f"{part['stem']}-{number:05}-of-{count:05}{part['suffix']}" for number in range(1, count + 1)]


def stem_of(name: str) -> str:
    """A file's name without its folders, its part's number and its suffix."""
    name = name.rpartition("/")[2]
    part = _PART_NAME.fullmatch(name)
    return part["stem"] if part else name[: -len(".gguf")]


def models_among(names: list[str]) -> list[str]:
    """The first part of each language model."""
    models = set()
    for name in names:
        own_name = name.rpartition("/")[2].lower()
        if own_name.endswith(".gguf") and not any(word in name.rpartition("/")[2] for word in _NEVER_THE_MODEL):
            models.add(part_names(name)[0])
    return sorted(models)


def check_all_there(names: list[str], exists: Callable[[str], bool]) -> None:
    if missing := [name for name in names if not exists(name)]:
        others = f", and so are {len(missing) - 1} more of them" if len(missing) > 1 else ""
        raise RuncastError(f"the model is split into {len(names)} files, and {missing[0]} is missing{others}.")


def joined(names: list[str], headers: list[Header]) -> Header:
    """The header that the model would have as one file. The first part holds the keys."""
    split, first = gguf.Keys.Split, headers[0]
    for index, (name, header) in enumerate(zip(names, headers, strict=True)):
        number, count = header.keys.get(split.LLM_KV_SPLIT_NO, 0), header.keys.get(split.LLM_KV_SPLIT_COUNT) or 1
        if type(number) is not int or type(count) is not int:
            raise RuncastError(f"the header of {name} is damaged: the number of its part is no whole number.")
        if (number, count) != (index, len(names)):
            raise RuncastError(
                f"{name} is part {number + 1} of {count} by its header, but not by its name. The parts of a model "
                f"lie in one folder, with names that end as in -{number + 1:05}-of-{count:05}.gguf."
            )
    tensors = tuple(tensor for header in headers for tensor in header.tensors)
    if len(tensors) > MAX_TENSORS:
        raise RuncastError(
            f"{names[0]} and its parts list {len(tensors):,} tensors, over the limit of {MAX_TENSORS:,}."
        )
    if len({tensor.name for tensor in tensors}) != len(tensors):
        raise RuncastError(f"the header of {names[0]} is damaged: two tensors have the same name.")
    if len(names) > 1 and (stated := first.keys.get(split.LLM_KV_SPLIT_TENSORS_COUNT)) != len(tensors):
        raise RuncastError(
            f"{names[0]} says that the model has {stated} tensors, and its parts hold {len(tensors)}. "
            "They may be parts of different files."
        )
    return Header(first.keys, tensors, sum(header.file_bytes for header in headers))
