"""What a local engine takes of one memory."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MemoryUse:
    """The buffers in one memory, as llama.cpp reports them."""

    memory: str  # "host", "GPU", or "GPU 0" and so on
    model_bytes: int
    cache_bytes: int
    compute_bytes: int
    available_bytes: int  # less what the system or the driver needs

    @property
    def total_bytes(self) -> int:
        return self.model_bytes + self.cache_bytes + self.compute_bytes

    @property
    def fits(self) -> bool:
        return self.total_bytes <= self.available_bytes
