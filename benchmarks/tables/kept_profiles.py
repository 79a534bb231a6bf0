"""Profiles of a table's models, each traced once and kept in a folder."""

import hashlib
import json
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import runcast
from runcast.trace.workload_options import FP8_FORMATS, Options

_LIMITS = ("max_position_embeddings", "n_positions", "max_seq_len")
_TRACED_BATCH = 3  # no other axis has this size, so the trace can be rescaled to any batch


class KeptProfiles:
    def __init__(self, configs: dict[str, Any], folder: Path) -> None:
        self.configs, self.folder = configs, folder
        self.traced, self.profile = lru_cache(4)(self.traced), lru_cache(8)(self.profile)

    def config_file(self, model: str, seq: int | None) -> Path:
        """A run at a length past the config's limit had that limit raised."""
        if model not in self.configs:
            raise runcast.RuncastError(f"no config is given for {model}.")
        config = self.configs[model]
        limit = next((name for name in _LIMITS if name in config), _LIMITS[0])
        text = json.dumps(config | {limit: seq} if (config.get(limit) or 0) < (seq or 0) else config)
        path = self.folder / _digest(text) / "config.json"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        return path

    def profile(self, model: str, workload: Options) -> Any:
        # fp8 changes how a trace is priced, and not what is traced.
        quantize = "none" if workload.quantize in FP8_FORMATS else workload.quantize
        traced = self.traced(model, replace(workload, batch=_TRACED_BATCH, quantize=quantize))
        try:
            return runcast.profile(traced, batch=workload.batch, quantize=workload.quantize)
        except runcast.RuncastError:  # it cannot be rescaled
            return runcast.profile(self.traced(model, replace(workload, quantize=quantize)), quantize=workload.quantize)

    def traced(self, model: str, workload: Options) -> Any:
        config = self.config_file(model, None if workload.mode == "generate" else workload.seq)
        stated = {name: value for name, value in workload.to_dict().items() if value != getattr(Options, name)}
        path = config.with_name(f"{_digest(json.dumps(stated))}.json")
        if not path.exists():
            runcast.profile(config, **stated).save(path)
        return runcast.load(path)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]
