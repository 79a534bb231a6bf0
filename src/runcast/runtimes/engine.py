"""A serving engine as it is started: one release on one kind of GPU, with the user's settings over its defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from runcast.hardware.device import Device
from runcast.runtimes.server_settings import ServerSettings
from runcast.runtimes.serving_facts import Release, Server, ServingFacts
from runcast.runtimes.serving_fit import ServingFit


@dataclass(frozen=True, eq=False)
class Engine:
    server: Server
    release: Release
    facts: ServingFacts
    traits: tuple[str, ...]  # what its fitted numbers go by
    fit: ServingFit

    @cached_property
    def fitted(self) -> Mapping[str, float]:
        return self.fit.resolve(self.traits)

    @property
    def is_fitted(self) -> bool:
        """On runs of its own."""
        return self.traits[0] in self.fit.factors

    @property
    def version(self) -> str | None:
        """Whose defaults it has."""
        return str(self.release) or self.server.newest_release

    @property
    def is_newer_than_known(self) -> bool:
        newest = Release.named(self.server.newest_release).numbers
        return bool(newest) and self.release.numbers[:2] > newest


def start_engine(
    name: str, server: Server, release: Release, device: Device, tp: int, settings: ServerSettings, fit: ServingFit
) -> Engine:
    defaults = server.defaults(release, device, tp)
    graph_tokens = 0 if settings.enforce_eager else settings.max_cudagraph_capture_size
    asked: dict[str, Any] = {
        "gpu_memory_utilization": settings.gpu_memory_utilization,
        "chunked_prefill": settings.enable_chunked_prefill,
        "prefix_caching": settings.enable_prefix_caching,
        "async_scheduling": settings.async_scheduling,
        "decode_graph_tokens": graph_tokens,
    }
    if defaults.prompt_graph_tokens:
        asked["prompt_graph_tokens"] = graph_tokens
    if settings.enable_chunked_prefill and defaults.mixes_chunks:
        asked["mixed_batches"] = True
    facts = replace(defaults, **{name: value for name, value in asked.items() if value is not None})
    return Engine(server, release, facts, (f"engine={name}", f"vendor={device.vendor}"), fit)
