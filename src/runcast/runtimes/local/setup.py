"""How an engine is started, with every default filled in."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class LocalSetup:
    backend: str  # cpu, cuda, metal, rocm, sycl or vulkan
    gpus: int = 1  # equal ones, which take the layers in turn; 0 with the backend "cpu"
    is_unified: bool = False  # the GPU works in the host's memory
    n_gpu_layers: int = 999  # the output layer counts as one
    n_cpu_moe: int = 0  # the first layers, whose experts stay on the host
    threads: int = 1
    sequences: int = 1
    context: int = 4096  # tokens that each sequence has room for
    ubatch_size: int = 512
    flash_attention: bool = True
    cache_type: str = "f16"  # of keys and values: one of ggml's types, for MLX too
