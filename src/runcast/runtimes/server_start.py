"""What a serving engine's file is told, to print the commands that start one replica."""

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from runcast.runtimes.layout import Layout
from runcast.runtimes.server_settings import ServerSettings
from runcast.trace.trace import Trace


class ServedCheckpoint(NamedTuple):
    name: str  # a folder or a Hugging Face id
    context: int | None = None  # that its config states, where YaRN must stretch that to the model's limit
    rope_theta: float | None = None
    notes: tuple[str, ...] = ()


class ServeCommands(NamedTuple):
    first: str
    others: tuple[str, ...]  # one for each further node
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class ServerStart:
    checkpoint: ServedCheckpoint
    trace: Trace
    layout: Layout
    settings: ServerSettings  # as the user gave them
    node_devices: int
    # What the simulation ran with.
    max_num_seqs: int
    max_num_batched_tokens: int
    chunked_prefill: bool
    kv_cache_dtype: str
    longest_request: int  # of the load, with its answer
    longest_cached: int | None  # that the cache holds with room to spare, if the model's context is longer

    @property
    def nodes(self) -> int:
        """Each has the same number of the replica's devices."""
        devices = self.layout.tp * self.layout.pp
        return next(nodes for nodes in range(ceil(devices / self.node_devices), devices + 1) if devices % nodes == 0)
