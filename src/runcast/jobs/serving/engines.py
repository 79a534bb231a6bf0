"""Serving engines as data: how each schedules and sizes its cache, and what its host and its kernels cost."""

import json
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, Literal

from runcast.base.errors import RuncastError
from runcast.hardware.device import ARCHITECTURES, Device

_FOLDER = files("runcast.jobs.serving")
GENERATIONS: dict[str, list[dict[str, Any]]] = tomllib.loads(_FOLDER.joinpath("engines.toml").read_text("utf-8"))
_CONDITIONS = ("from_gib", "from_tp", "vendor", "architecture", "unless_named")

# "values" has what all engines share under "", and an engine's own under its label. "intervals" has pairs of factors,
# by label.
EngineFit = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Engine:
    """One release, with its defaults for one GPU."""

    label: str  # of its fitted costs, such as "vllm<0.8"
    release: str | None = None
    fitted: Mapping[str, float]

    max_num_batched_tokens: int
    max_num_seqs: int
    chunked_prefill: bool
    budget_covers_context: bool = False  # without chunks, it starts only if a step can hold the longest request
    refuses_long_prompts: bool = False  # without chunks, those that a step cannot hold
    needs_state_blocks: bool = False  # it starts only with a block of recurrent state for each of max_num_seqs
    prefix_caching: bool
    mixes: bool  # prompts share a step with decoding requests; otherwise those wait
    reserves: bool  # a request is admitted only if its whole answer fits, so none is preempted
    overlaps: bool  # a step is scheduled while the one before it runs, so it misses what arrives meanwhile
    pads_decodes: bool = False  # under FlashAttention 2, a step with prompts gives every request a prompt's kernel
    patience_steps: int = 0  # how long it may hold prompts back, to prefill more of them together

    # The largest steps that are replayed from a CUDA graph.
    decode_graph_tokens: float
    prompt_graph_tokens: float
    graph_context: int = 0  # the longest requests that such a step may hold, if there is a limit

    # engine_memory.py says what each rule makes of these.
    memory_rule: Literal["measured", "share-of-device", "share-of-free", "static-fraction"]
    gpu_memory_utilization: float | None = None
    counts_graphs: bool = False  # their memory is part of that share
    reserved_gib: float = 0.0
    reserved_gib_per_device: float = 0.0
    least_reserved_gib: float = 0.0
    reserves_for_steps: bool = False
    long_context_share: float = 1.0
    page_tokens: int
    reads_cache_dtype: bool = False  # it takes the type that the checkpoint asks for

    def replays(self, tokens: float, context: float, has_prompts: bool) -> bool:
        if 0 < self.graph_context < context:
            return False
        return tokens <= (self.prompt_graph_tokens if has_prompts else self.decode_graph_tokens)


@cache
def shipped_fit() -> EngineFit:
    return json.loads(_FOLDER.joinpath("engine_fit.json").read_text("utf-8"))


def newest_release(name: str) -> str | None:
    """Whose source was read."""
    return GENERATIONS[name][0].get("release")


def engine_named(name: str, version: str | None, fit: EngineFit, device: Device, tp: int = 1) -> Engine:
    table: dict[str, Any] = {}
    for generation in GENERATIONS[name]:
        if "before" not in generation or is_before(version, generation["before"]):
            table |= generation
    facts = {key: value for key, value in table.items() if key != "before" and not isinstance(value, list)}
    for entries in (value for value in table.values() if isinstance(value, list)):
        for entry in entries:
            if _applies(entry, device, tp):
                facts |= {key: value for key, value in entry.items() if key not in _CONDITIONS}
    if version:
        facts["release"] = ".".join(map(str, _numbers(version)))
    return Engine(**facts, fitted=fit["values"][""] | fit["values"].get(facts["label"], {}))


def _applies(entry: Mapping[str, Any], device: Device, tp: int) -> bool:
    vendor, names = ARCHITECTURES[device.architecture][0], f"{device.name} {device.title}".lower()
    return (
        device.memory_bytes >= entry.get("from_gib", 0) * 2**30
        and tp >= entry.get("from_tp", 1)
        and entry.get("vendor", vendor) == vendor
        and entry.get("architecture", device.architecture) == device.architecture
        and not any(name in names for name in entry.get("unless_named", ()))
    )


def is_before(version: str | None, other: str) -> bool:
    """No version stands for the newest."""
    return bool(version) and (*_numbers(version or ""), 0)[:3] < (*_numbers(other), 0)[:3]


def is_newer_than_known(name: str, version: str | None) -> bool:
    newest = newest_release(name)
    return bool(version and newest) and _numbers(version or "")[:2] > _numbers(newest or "")


def _numbers(version: str) -> tuple[int, ...]:
    if not (match := re.match(r"v?(\d{1,9})\.(\d{1,9})(?:\.(\d{1,9}))?", version.strip().lower())):
        raise RuncastError(f'cannot read engine_version "{version}". Write it like 0.11.0.')
    return tuple(int(number) for number in match.groups() if number)
