"""Trace the presets, and write their families of traces into the package.

python scripts/write_preset_traces.py [--missing] [PRESET...]

All of them take about an hour of one core. tests/sources/families/test_built_in.py names those that are out of date.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from math import prod

import torch

from runcast import RuncastError
from runcast.base.files.writing import atomic_path
from runcast.sources.families import built_in
from runcast.sources.families.built_in import Listed, given_options
from runcast.sources.families.finding import FamilyFinder
from runcast.sources.inputs import ModelInputs
from runcast.sources.model import ModelSource
from runcast.sources.workloads.presets import PRESETS
from runcast.trace.families.sizes import Size
from runcast.trace.families.span import size_of
from runcast.trace.families.template import Template
from runcast.trace.trace import Trace
from runcast.trace.workload_options import SHORT_GENERATION, Options

_LORA_RANK = 16  # as advice tries it
_TUNED_PARAMETERS = (10**9, 90 * 10**9)  # the models that are given adapters to fit on one GPU


def plain_workloads(_: Trace) -> Iterator[Options]:
    yield from (Options(), Options(**SHORT_GENERATION), Options(mode="train"))


def generations(_: Trace) -> Iterator[Options]:
    yield Options(mode="generate")


def advised_workloads(plain: Trace) -> Iterator[Options]:
    """The changes that advice tries and that need a trace of their own."""
    if plain.options.dtype == "fp32":
        yield from (Options(mode=mode, dtype=dtype) for mode in ("forward", "generate") for dtype in ("bf16", "fp16"))
        yield from (Options(mode=mode, dtype="tf32") for mode in ("forward", "generate", "train"))
        yield from (Options(mode="train", dtype=dtype) for dtype in ("amp-bf16", "amp-fp16", "bf16"))
    if _TUNED_PARAMETERS[0] < sum(prod(each.shape) for each in plain.parameters) < _TUNED_PARAMETERS[1]:
        yield Options(mode="train", lora_rank=_LORA_RANK)
        if plain.options.quantize is None:
            yield Options(mode="train", lora_rank=_LORA_RANK, quantize="int4")


def members_of(source: ModelSource, workload: Options) -> list[tuple[Listed, Template]]:
    try:
        known = source.traced(workload)
    except RuncastError:  # such as a generation by a model that classifies
        return []
    finder = FamilyFinder(source.traced, workload, known)
    members = [finder.known_member()] if workload.seq or is_slow_to_search(known) else finder.every_member()
    default = Size(0) if workload.seq else size_of(known.options)
    workloads = [given_options(each) for each in (workload, *spelled_out(source, workload))]
    return [(Listed(workloads, default, member.span), member.template) for member in members]


def is_slow_to_search(trace: Trace) -> bool:
    """Sparse attention is traced on real indices, and a compressed cache grows in jumps that no formula follows."""
    sparse = [window.sparsity for window in trace.windows.values() if window.sparsity]
    return any(trace.options.mode != "forward" or each.compression > 1 for each in sparse)


def spelled_out(source: ModelSource, workload: Options) -> Iterator[Options]:
    """The same workload with its own dtype named, where that makes no difference."""
    if workload.dtype is None:
        own = source.load(workload, weights=False)
        named = replace(workload, dtype=own.options.dtype)
        loaded = source.load(named, weights=False)
        if (loaded.options, loaded.notes) == (own.options, own.notes):
            yield named


def add(preset: str, workloads_for: Callable[[Trace], Iterator[Options]]) -> None:
    source = ModelSource(preset, ModelInputs())
    members = [(listed, built_in.template_number(preset, at)) for at, listed in enumerate(built_in.listing(preset))]
    for workload in workloads_for(source.trace(Options())):
        asked, is_sized = given_options(workload), bool(workload.seq)
        if any(asked in each.workloads and (not each.default.batch) == is_sized for each, _ in members):
            continue
        found = members_of(source, workload)
        print(preset, asked, *(f"{tuple(each.span.least)}-{tuple(each.span.most)}" for each, _ in found), flush=True)
        if found:
            members += found
            with atomic_path(built_in.path_of(preset)) as path:
                path.write_bytes(built_in.file_bytes(members))
            built_in.listing.cache_clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("presets", nargs="*", metavar="PRESET", help="Default: all.")
    parser.add_argument("--missing", action="store_true", help="Keep what is there, as after an interruption.")
    arguments = parser.parse_args()
    presets = arguments.presets or list(PRESETS)
    if unknown := [name for name in presets if name not in PRESETS]:
        parser.error(f"there is no preset {unknown[0]}")
    torch.set_num_threads(1)
    for preset in () if arguments.missing else presets:
        built_in.path_of(preset).unlink(missing_ok=True)
    for workloads_for in (plain_workloads, generations, advised_workloads):
        for preset in presets:
            add(preset, workloads_for)


if __name__ == "__main__":
    main()
