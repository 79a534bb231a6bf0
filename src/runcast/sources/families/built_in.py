"""The presets' families, which `scripts/write_preset_traces.py` builds into the package.

A preset's file is compressed JSON lines. The first lists its members, and each of the others is one's packed template.
"""

import json
import lzma
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from runcast.sources.workloads.naming import Published
from runcast.sources.workloads.presets import PRESETS
from runcast.trace.families.packing import packed, unpacked
from runcast.trace.families.sizes import Size
from runcast.trace.families.span import SizeSpan, size_of, without_size
from runcast.trace.families.template import Template, document_at
from runcast.trace.workload_options import Options

FOLDER = Path(__file__).with_name("presets")


class Listed(NamedTuple):
    workloads: Sequence[Mapping[str, Any]]  # the ways to ask for it, without a size and without what is the default
    default: Size  # for what a workload leaves open; with a batch of 0, it must give its whole size
    span: SizeSpan


def built_in_document(model: Published, workload: Options) -> dict[str, Any] | None:
    for number, listed in _family(model, workload).items():
        if (size := size_of(workload, listed.default)) and listed.span.covers(size):
            return document_at(template_number(model.name, number), size)
    return None


def has_built_in_family(model: Published, workload: Options) -> bool:
    """Whether its sizes were searched, so that a size which no member covers has to be traced."""
    return any(listed.default.batch for listed in _family(model, workload).values())


def _family(model: Published, workload: Options) -> dict[int, Listed]:
    """By their numbers in the file."""
    if PRESETS.get(model.name) is not model.figures:
        return {}
    asked = given_options(workload)
    return {number: listed for number, listed in enumerate(listing(model.name)) if asked in listed.workloads}


def given_options(workload: Options) -> dict[str, Any]:
    defaults = Options().to_dict()
    return {name: value for name, value in without_size(workload).to_dict().items() if value != defaults[name]}


def path_of(preset: str) -> Path:
    return FOLDER / f"{preset}.jsonl.xz"


@cache
def listing(preset: str) -> list[Listed]:
    if not path_of(preset).exists():
        return []
    return [Listed(workloads, Size(*default), SizeSpan.of(span)) for workloads, default, span in _line(preset, 0)]


@lru_cache(maxsize=2)  # advice asks for other batches
def template_number(preset: str, number: int) -> Template:
    return unpacked(_line(preset, 1 + number))


def _line(preset: str, number: int) -> Any:
    with lzma.open(path_of(preset)) as file:
        return json.loads(next(islice(file, number, None)))


def file_bytes(members: Sequence[tuple[Listed, Template]]) -> bytes:
    lines = [[listed for listed, _ in members], *(packed(template) for _, template in members)]
    return lzma.compress("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines).encode())
