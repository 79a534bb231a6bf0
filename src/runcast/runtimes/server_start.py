"""What a serving engine's file is told, to print the commands that start a deployment."""

from dataclasses import dataclass
from math import ceil
from typing import Literal, NamedTuple

from runcast.runtimes.layout import Layout
from runcast.runtimes.server_settings import ServerSettings
from runcast.trace.trace import Trace

Role = Literal["both", "prefill", "decode"]


class ServedCheckpoint(NamedTuple):
    name: str  # a folder or a Hugging Face id
    context: int | None = None  # that its config states, where YaRN must stretch that to the model's limit
    rope_theta: float | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ServerStart:
    """One server of a pool: a replica, or the replicas that share their experts."""

    role: Role
    servers: int  # in its pool
    checkpoint: ServedCheckpoint
    trace: Trace
    layout: Layout  # whose `dp` counts the replicas of this server
    settings: ServerSettings  # as the user gave them
    node_devices: int
    has_images: bool  # in the load's prompts
    # What the simulation ran with. The limits are those of each replica.
    max_num_seqs: int
    max_num_batched_tokens: int
    chunked_prefill: bool
    kv_cache_dtype: str
    memory_share: float | None  # where the engine works that out itself
    dispatches_tokens: bool  # straight to the devices of their experts
    redundant_experts: int
    longest_request: int  # of the load, with its answer
    longest_cached: int | None  # that the caches hold with room to spare, if the model's context is longer

    @property
    def nodes(self) -> int:
        """Each has the same number of the server's devices."""
        devices = self.layout.devices
        return next(nodes for nodes in range(ceil(devices / self.node_devices), devices + 1) if devices % nodes == 0)

    @property
    def cpu_cache_bytes(self) -> float | None:
        """Of each replica. Only a pool that prefills looks prefixes up."""
        return None if self.role == "decode" else self.settings.cpu_cache


class DeploymentStart(NamedTuple):
    decode: ServerStart  # it also prefills, if there is no other
    prefill: ServerStart | None
    routing: str

    @property
    def entry(self) -> ServerStart:
        """Of the pool that new requests go to."""
        return self.prefill or self.decode

    @property
    def routes_to_replicas(self) -> bool:
        """Whether the router must choose among the replicas inside a server, since each has its own prefixes."""
        return self.routing == "prefix" and self.entry.layout.dp > 1

    @property
    def needs_router(self) -> bool:
        return bool(self.prefill) or self.decode.servers > 1 or self.routes_to_replicas


class ServeCommands(NamedTuple):
    """A server has one command for each of its nodes."""

    decode: tuple[str, ...]
    prefill: tuple[str, ...]
    router: str | None
    notes: tuple[str, ...]
