"""How often a prefix cache hits, and what that saves."""

from dataclasses import replace
from typing import Any

import numpy as np

from runcast.jobs.serving.drawn_requests import column
from runcast.jobs.serving.fleet import STABLE_SHARE, Served
from runcast.jobs.serving.replica import Replica
from runcast.jobs.serving.saturation import saturation_rate
from runcast.jobs.serving.traffic import Traffic
from runcast.jobs.serving.workers import host_seconds_per_byte

_SAMPLED_REQUESTS = 1000


def prefix_figures(replica: Replica, traffic: Traffic, served: Served) -> dict[str, Any]:
    """As fields of a `Simulation`."""
    prompt, cached, loaded = (column(served.requests, name) for name in ("prompt", "cached_tokens", "loaded_tokens"))
    figures = {"prefix_hit_share": float(cached.sum() / prompt.sum())}
    if replica.job.server.cpu_cache:
        figures["cpu_cache_hit_share"] = float(loaded.sum() / prompt.sum())
    if not cached.any():
        return figures
    entry = replica.prefill or replica
    sample = np.random.default_rng(0).permutation(len(prompt))[:_SAMPLED_REQUESTS]
    saved = [
        _prefill_seconds(entry, tokens, 0) - _prefill_seconds(entry, tokens, found)
        for tokens, found in zip(prompt[sample].astype(int).tolist(), cached[sample].astype(int).tolist(), strict=True)
    ]
    copied_bytes = [entry.cache.bytes_of(tokens) if tokens else 0.0 for tokens in loaded[sample].tolist()]
    figures["prefix_saved_seconds"] = float(np.mean(saved) - np.mean(copied_bytes) * host_seconds_per_byte(entry))
    if traffic.offered_rate:
        figures["uncached_max_requests_per_second"] = STABLE_SHARE * saturation_rate(_uncached(replica), traffic)
    return figures


def _prefill_seconds(replica: Replica, prompt: int, cached: int) -> float:
    """On an idle replica."""
    chunk = replica.policy.max_tokens if replica.policy.chunked else prompt
    starts = range(cached, prompt, chunk)
    return sum(replica.step_seconds(0, 0, ((min(chunk, prompt - start), start),)) for start in starts)


def _uncached(replica: Replica) -> Replica:
    policy = replica.policy._replace(prefix_caching=False)
    return replace(replica, policy=policy, prefill=replica.prefill and _uncached(replica.prefill))
