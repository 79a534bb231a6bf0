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

    n_gpu_layers: _Count | None = option(None, "For llama.cpp: how many layers go on the GPU. Default: as many as fit.")
    n_cpu_moe: _Count | None = option(
        None, "For llama.cpp: how many layers keep their experts on the CPU. Default: as many as it takes to fit."
    )
    gpus: Whole | None = option(None, "For llama.cpp: how many GPUs share the layers. Default: 1.")
    threads: Whole | None = option(
        None, "For llama.cpp: how many threads run on the CPU. Default: one for each performance core."
    )
    backend: Annotated[str, *one_of("cpu", "cuda", "metal", "rocm", "sycl", "vulkan")] | None = option(
        None, "For llama.cpp: the backend that it is built with. Default: the usual one for the GPU."
    )
    depth: _Count | None = option(
        None, "For llama.cpp and MLX: how many tokens are in the cache already, before the prompt. Default: 0."
    )
    ctx_size: Whole | None = option(
        None, "For llama.cpp: the context to reserve for each sequence, in tokens. Default: just enough."
    )
    ubatch_size: Whole | None = option(
        None,
        "For llama.cpp and MLX: how many of a prompt's tokens run in one step. Default: 512 for llama.cpp, and "
        "2,048 for MLX.",
    )
    cache_type: _CacheType | None = option(
        None, "For llama.cpp and MLX: the number type of the KV cache. Default: f16."
    )
    flash_attn: bool | None = option(None, "For llama.cpp: use flash attention. Default: on.")
    file_bytes: Bytes | None = option(
        None,
        "For llama.cpp: the size of the GGUF file, such as 17.3GB, if its publisher mixed the types in a way of "
        "their own.",
        flag="--file-size",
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
