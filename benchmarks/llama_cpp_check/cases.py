"""Which types and settings each model is measured with."""

from collections.abc import Iterator

from llama_cpp_check.architectures import Config
from llama_cpp_check.running import Settings

WRITTEN_MIXES = ("q8_0", "q4_k_m", "q4_0", "q2_k", "iq4_xs")  # the others are only dry runs
LOADED_MIX = "q4_k_m"
# A software Vulkan device takes no tensor above 128 MiB, which rules out most real vocabularies.
_MOST_GPU_VOCABULARY = 32768


def settings_for(config: Config, *, has_gpus: bool) -> Iterator[Settings]:
    yield Settings()
    yield Settings(flash_attention=False)
    yield Settings(context=32768)
    yield Settings(context=1000, ubatch_size=128)
    yield Settings(context=16384, ubatch_size=2048, cache_type="q8_0")
    yield Settings(context=8192, ubatch_size=256, sequences=4, cache_type="q4_0")
    yield Settings(context=2048, ubatch_size=1024, sequences=2, flash_attention=False)
    if not has_gpus or config["vocab_size"] > _MOST_GPU_VOCABULARY:
        return
    half = config["num_hidden_layers"] // 2
    yield Settings(gpus=1)
    yield Settings(gpus=1, context=2048, ubatch_size=256, flash_attention=False)
    yield Settings(gpus=1, context=16384, cache_type="q8_0")
    yield Settings(gpus=1, n_gpu_layers=half)
    yield Settings(gpus=1, n_gpu_layers=half, context=2048, ubatch_size=256, flash_attention=False)
    yield Settings(gpus=1, n_gpu_layers=0)
    yield Settings(gpus=2, context=8192)
    yield Settings(gpus=2, n_gpu_layers=half + 2)
    if "num_experts_per_tok" in config:
        yield Settings(gpus=1, n_cpu_moe=half)
        yield Settings(gpus=1, n_cpu_moe=2 * half, context=16384, ubatch_size=1024)
