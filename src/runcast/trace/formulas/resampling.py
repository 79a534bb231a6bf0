"""Pooling, resampling and random numbers."""

from math import prod
from typing import Any

from runcast.trace.formulas.elementwise import Outputs, largest
from runcast.trace.formulas.registry import formula
from runcast.trace.trace import Tensor
from runcast.trace.work import Count


def _ranked(names: str, ranks: str) -> str:
    """Each name at each rank, such as avg_pool2d and avg_pool3d, with its backward operator."""
    forward = [name.replace("#", rank) for name in names.split() for rank in ranks]
    return " ".join(forward + [f"{name}_backward" for name in forward])


def _window_pool(rank: int) -> Any:
    def pool(kernel_size: Any, out: Outputs, grad_output: Tensor | None = None, **_: Any) -> Count:
        window = kernel_size[0] ** rank if len(kernel_size) == 1 else prod(kernel_size)
        return Count(window * (grad_output or out[0]).elements)

    return pool


_WINDOWED = """avg_pool#d max_pool#d max_pool#d_with_indices fractional_max_pool#d mkldnn_max_pool#d
    quantized_max_pool#d quantized::max_pool#d"""
for _rank in (1, 2, 3):
    formula("pool", _ranked(_WINDOWED, str(_rank)))(_window_pool(_rank))


@formula("pool", _ranked("_adaptive_avg_pool#d adaptive_max_pool#d mkldnn_adaptive_avg_pool#d", "23"))
def adaptive_pool(**args: Any) -> Count:
    return Count(largest(args))


def _resample(taps: int) -> Any:
    def resample(out: Outputs, grad_output: Tensor | None = None, **_: Any) -> Count:
        """A multiply and an add for each tap."""
        return Count(2 * taps * (grad_output or out[0]).elements)

    return resample


for _taps, _names in {
    0: _ranked("upsample_nearest#d _upsample_nearest_exact#d", "123"),
    2: _ranked("upsample_linear#d", "1"),
    4: _ranked("upsample_bilinear#d _upsample_bilinear#d_aa grid_sampler_#d cudnn_grid_sampler", "2"),
    8: _ranked("upsample_trilinear#d grid_sampler_#d", "3"),
    16: _ranked("upsample_bicubic#d _upsample_bicubic#d_aa", "2"),
    36: _ranked("_upsample_lanczos#d_aa", "2"),
}.items():
    formula("pool", _names)(_resample(_taps))


@formula("pool", "im2col col2im unfold_backward max_unpool2d max_unpool3d")
def unfold(**_: Any) -> Count:
    return Count()


@formula(
    "random",
    """rand randn randint randperm rand_like randn_like randint_like random uniform normal normal_functional
    exponential geometric cauchy log_normal""",
)
def draw(**_: Any) -> Count:
    """Generating a random number is not counted as arithmetic."""
    return Count(read_bytes=0)


@formula(
    "random",
    "dropout native_dropout _fused_dropout bernoulli multinomial poisson binomial _standard_gamma _sample_dirichlet",
)
def draw_from(**args: Any) -> Count:
    return Count(largest(args))
