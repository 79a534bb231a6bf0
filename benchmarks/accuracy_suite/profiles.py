"""Profiles of the tables' workloads, traced once and kept on disk."""

import hashlib
import json
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import runcast
from runcast.base.progress import progress
from runcast.trace.rescaling import NotRescalable

from .cases import Case, Workload

_TRACED_BATCH = 3


def _path(cache: Path, workload: Workload) -> Path:
    return cache / f"{hashlib.sha256(repr(workload).encode()).hexdigest()[:20]}.json"


def _trace(cache: Path, workload: Workload, batch: int = _TRACED_BATCH) -> Any:
    model, options = workload.model, dict(workload.options)
    if not isinstance(options.get("seq"), tuple):
        options["batch"] = batch
    if model.startswith(("timm:", "reparameterized:")):
        from timm.layers import set_fast_norm

        set_fast_norm(options.pop("fast_norm", False))
    if model.startswith("torchvision:"):
        import torch
        import torchvision

        with torch.device("meta"):
            module = torchvision.models.get_model(model.removeprefix("torchvision:"))
        loss = {"loss": _cross_entropy} if options.get("mode") == "train" else {}
        return runcast.profile(module, (torch.zeros(batch, 3, 224, 224),), **options, **loss)
    if model.startswith("reparameterized:"):
        import timm
        import torch
        from timm.utils import reparameterize_model

        name, size = model.removeprefix("reparameterized:"), options.pop("image_size")
        module = reparameterize_model(timm.create_model(name).eval(), inplace=True)
        return runcast.profile(module, (torch.zeros(batch, 3, size, size),), **options)
    if model.startswith("{"):
        config = cache / json.loads(model)["model_type"] / "config.json"
        config.parent.mkdir(exist_ok=True)
        config.write_text(model)
        model = str(config)
    return runcast.profile(model, **options)


def _cross_entropy(logits: Any) -> Any:
    import torch

    return torch.nn.functional.cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.int64))


def trace_missing(cache: Path, cases: Iterable[Case]) -> dict[Workload, str]:
    """Returns the workloads that could not be traced, with the reason."""
    cache.mkdir(parents=True, exist_ok=True)
    missing = [each for each in dict.fromkeys(case.workload for case in cases) if not _path(cache, each).exists()]
    failed = {}
    with progress("tracing", len(missing)) as advance:
        for workload in missing:
            try:
                _trace(cache, workload).save(_path(cache, workload))
            except runcast.RuncastError as error:
                failed[workload] = str(error)
            advance(1)
    return failed


@lru_cache(maxsize=4)
def _stored(cache: Path, workload: Workload) -> Any:
    return runcast.load(_path(cache, workload))


@lru_cache(maxsize=4)
def profile_of(cache: Path, workload: Workload, batch: int) -> Any:
    """Ask in the order of the workloads, so that each file is read once."""
    try:
        return runcast.profile(_stored(cache, workload), batch=batch)
    except NotRescalable:
        if not (path := _path(cache, workload).with_suffix(f".{batch}.json")).exists():
            _trace(cache, workload, batch).save(path)
        return runcast.load(path)
