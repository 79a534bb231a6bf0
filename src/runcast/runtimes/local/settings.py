"""The settings that llama.cpp or MLX is started with. The names are llama.cpp's."""

from numbers import Integral
from typing import Annotated

from runcast.base.errors import RuncastError
from runcast.base.options import Bytes, Typed, Whole, checked, declared, one_of, option

FLOAT_TYPES = ("f16", "bf16", "f32")
CACHE_TYPES = (*FLOAT_TYPES, "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
MAX_GPUS = 16  # llama.cpp's own limit
MAX_SEQUENCES = 256  # likewise
MAX_TOKENS = 2**24
_MAX_THREADS = 512


def _zero_or_more(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 0:
        raise RuncastError(f"{name} must be a whole number of at least 0, not {value!r}.")
    return int(value)


def _cache_type(name: str, value: object) -> str:
    text = str(value).strip().lower().replace("-", "_").replace("fp", "f")
    if text not in CACHE_TYPES:
        raise RuncastError(f'unknown {name} "{value}". Choose from {", ".join(CACHE_TYPES)}.')
    return text


_Count = Annotated[int, checked(_zero_or_more), Typed("N", int)]
_CacheType = Annotated[str, checked(_cache_type), Typed("TYPE", str, CACHE_TYPES)]


@declared
class LocalSettings:
    """None leaves a setting to the engine."""

    n_gpu_layers: _Count | None = option(None, "llama.cpp: layers on the GPU. Default: as many as fit.")
    n_cpu_moe: _Count | None = option(None, "llama.cpp: layers whose experts stay on the host. Default: as needed.")
    gpus: Whole | None = option(None, "llama.cpp: GPUs that divide the layers. Default: 1.")
    threads: Whole | None = option(None, "llama.cpp: threads on the CPU. Default: its performance cores.")
    backend: Annotated[str, *one_of("cpu", "cuda", "metal", "rocm", "sycl", "vulkan")] | None = option(
        None, "Of llama.cpp. Default: the GPU's usual one."
    )
    depth: _Count | None = option(None, "llama.cpp and MLX: tokens in the cache before the prompt. Default: 0.")
    ctx_size: Whole | None = option(None, "llama.cpp: the context of each sequence. Default: what the tokens need.")
    ubatch_size: Whole | None = option(None, "llama.cpp and MLX: tokens of a prompt in a step. Default: 512; 2,048.")
    cache_type: _CacheType | None = option(None, "llama.cpp and MLX: of keys and values. Default: f16.")
    flash_attn: bool | None = option(None, "llama.cpp: flash attention. Default: on.")
    file_bytes: Bytes | None = option(
        None, "llama.cpp: the file's size, for a publisher's own mix of types: 17.3GB.", flag="--file-size"
    )

    def __post_init__(self) -> None:
        limits = {"gpus": MAX_GPUS, "threads": _MAX_THREADS} | dict.fromkeys(
            ("depth", "ctx_size", "ubatch_size"), MAX_TOKENS
        )
        for name, most in limits.items():
            if (getattr(self, name) or 0) > most:
                raise RuncastError(f"{name} is over the limit of {most:,}.")
        if self.flash_attn is False and (self.cache_type or "f16") not in FLOAT_TYPES:
            raise RuncastError(f"a {self.cache_type} cache needs flash attention. Turn that on, or keep f16.")
