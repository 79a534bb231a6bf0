"""What a serving engine does by default: how it schedules, which steps it replays, and how it sizes its cache."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from runcast.base.errors import RuncastError
from runcast.hardware.device import Device
from runcast.runtimes.server_start import DeploymentStart, ServeCommands

GIB, MIB = 2**30, 2**20
# The driver's context is there before an engine first looks at the free memory.
CONTEXT_BYTES = 0.6 * GIB


class Release(NamedTuple):
    """An engine's version. No numbers stand for the newest."""

    numbers: tuple[int, ...] = ()

    @classmethod
    def named(cls, version: str | None) -> "Release":
        if not version:
            return cls()
        match = re.match(r"v?(\d{1,9})\.(\d{1,9})(?:\.(\d{1,9}))?", version.strip().lower())
        if not match:
            raise RuncastError(f'cannot read engine_version "{version}". Write it like 0.11.0.')
        return cls(tuple(int(number) for number in match.groups() if number))

    def is_before(self, version: str) -> bool:
        return bool(self.numbers) and (*self.numbers, 0)[:3] < (*Release.named(version).numbers, 0)[:3]

    def __str__(self) -> str:
        return ".".join(map(str, self.numbers))


class ExpertsLibraries(NamedTuple):
    """Whose kernels run experts, by their weights. A blank is the GPU's fastest, or for fp8 its usual one."""

    half_precision: str = ""
    mxfp4: str = ""  # in 16-bit arithmetic
    fp8_block: str = ""


FASTEST_LIBRARIES = ExpertsLibraries()


class MemoryNeeds(NamedTuple):
    """What one device holds beside the cache, and the settings that an engine estimates that from."""

    device: Device
    release: Release
    weights_bytes: float
    step_bytes: float  # at the peak of the largest step
    runtime_bytes: float  # outside torch, such as the buffers for collectives
    graph_bytes: float
    step_tokens: int
    replica_devices: int
    context: int | None
    is_multimodal: bool

    @property
    def profiled_bytes(self) -> float:
        """What an engine finds in use when it runs its largest step, before it captures any graph."""
        return self.weights_bytes + self.step_bytes + self.runtime_bytes


@dataclass(frozen=True, kw_only=True)
class ServingFacts:
    """Of one release on one GPU."""

    max_num_batched_tokens: int
    max_num_seqs: int
    chunked_prefill: bool
    budget_covers_context: bool = False  # without chunks, it starts only if a step can hold the longest request
    refuses_long_prompts: bool = False  # without chunks, those that a step cannot hold
    needs_state_blocks: bool = False  # it starts only with a block of recurrent state for each of max_num_seqs
    needs_room_for_context: bool = False  # it starts only if its cache holds a request of max_model_len
    prefix_caching: bool
    mixed_batches: bool  # prompts share a step with decoding requests; otherwise those wait
    mixes_chunks: bool = False  # turning chunked prefill on also turns mixed batches on
    reserve_full_kv: bool  # a request is admitted only if its whole answer fits, so none is preempted
    async_scheduling: bool  # a step is scheduled while the one before it runs, so it misses what arrives meanwhile
    pads_decodes: bool = False  # under FlashAttention 2, a step with prompts gives every request a prompt's kernel
    experts_libraries: ExpertsLibraries = FASTEST_LIBRARIES
    samples_in_python: bool = False  # it prepares and samples each request by itself, as the first engines did
    launches_per_request: int = 0  # small kernels that it launches for each request by itself
    pages_cache: bool = True  # otherwise each step copies the whole cache, to make room for its tokens
    serves_at_scale: bool = True  # a plan may give it separate pools, data-parallel attention and drafts
    max_waiting_steps: int = 0  # how long it may hold prompts back, to prefill more of them together

    # The largest steps that are replayed from a CUDA graph.
    decode_graph_tokens: float
    prompt_graph_tokens: float
    graph_context: int = 0  # the longest requests that such a step may hold, if there is a limit

    gpu_memory_utilization: float | None = None
    page_tokens: int
    frees_windows: bool = True  # a layer with a window gives back the pages that it no longer reads
    reads_cache_dtype: bool = False  # it takes the type that the checkpoint asks for
    fp8_cache_formats: tuple[str, ...] = ()  # weights that a what-if puts in these formats come with an fp8 cache

    def replays(self, tokens: float, context: float, has_prompts: bool) -> bool:
        """Whether a step of this size runs from a CUDA graph."""
        if 0 < self.graph_context < context:
            return False
        return tokens <= (self.prompt_graph_tokens if has_prompts else self.decode_graph_tokens)


def share_of_device(facts: ServingFacts, needs: MemoryNeeds) -> float:
    """The usual size of a cache: what is left of the engine's share of the device."""
    return needs.device.memory_bytes * (facts.gpu_memory_utilization or 1) - needs.profiled_bytes


@dataclass(frozen=True, kw_only=True)
class Server:
    """What makes a runtime a serving engine."""

    defaults: Callable[[Release, Device, int], ServingFacts]  # the number is tp
    newest_release: str | None = None  # whose source was read
    cache_bytes: Callable[[ServingFacts, MemoryNeeds], float] = share_of_device
    memory_share: Callable[[ServingFacts, MemoryNeeds], float] | None = None  # where it works its own share out
    commands: Callable[[DeploymentStart, Release], ServeCommands] | None = None
