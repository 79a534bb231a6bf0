"""Elementwise operators and reductions: one FLOP per element, however costly the function.

Those that torch tags as pointwise or as a reduction need no entry here.
"""

from math import log2, prod
from typing import Any

from runcast.trace.formulas.registry import formula
from runcast.trace.trace import Tensor, tensors_in
from runcast.trace.work import Count

Outputs = tuple[Tensor, ...]


def largest(args: dict[str, Any]) -> int:
    """The elements of the largest operand or result."""
    return max((tensor.elements for tensor in tensors_in(tuple(args.values()))), default=0)


# The tags vary between torch releases and overloads, so the common operators are named too.
@formula(
    "elementwise",
    """add sub rsub mul div floor_divide remainder fmod neg abs pow sqrt rsqrt reciprocal exp log sin cos erf clamp
    eq ne lt le gt ge gcd lcm copysign heaviside xlogy complex polar where masked_fill isin tril triu linalg_cross
    __lshift__ __rshift__ __ilshift__ __irshift__ relu _add_relu gelu silu mish elu celu glu sigmoid tanh softplus
    leaky_relu hardtanh hardswish hardsigmoid hardshrink softshrink threshold log_sigmoid_forward _prelu_kernel
    rrelu_with_noise rrelu_with_noise_functional elu_backward gelu_backward silu_backward mish_backward glu_backward
    sigmoid_backward tanh_backward softplus_backward leaky_relu_backward hardtanh_backward hardswish_backward
    hardsigmoid_backward hardshrink_backward softshrink_backward threshold_backward log_sigmoid_backward
    _prelu_kernel_backward rrelu_with_noise_backward native_dropout_backward _masked_scale _transform_bias_rescale_qkv
    mse_loss_backward smooth_l1_loss_backward huber_loss_backward soft_margin_loss_backward
    binary_cross_entropy_backward multi_margin_loss_backward multilabel_margin_loss_backward
    quantize_per_tensor quantize_per_channel quantize_per_tensor_dynamic dequantize
    fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask
    _fake_quantize_per_tensor_affine_cachemask_tensor_qparams _fused_moving_avg_obs_fq_helper
    _fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_tensor_affine_backward
    _fake_quantize_learnable_per_channel_affine _fake_quantize_learnable_per_channel_affine_backward
    _amp_update_scale affine_grid_generator cudnn_affine_grid_generator cudnn_affine_grid_generator_backward
    quantized::add quantized::add_relu quantized::add_scalar quantized::mul quantized::mul_relu quantized::mul_scalar
    quantized::relu6 quantized::hardswish quantized::leaky_relu quantized::elu quantized::sigmoid quantized::prelu""",
)
def elementwise(out: Outputs, **_: Any) -> Count:
    return Count(out[0].elements)


@formula("elementwise", "dropout_backward")
def dropout_backward(input: Tensor, **_: Any) -> Count:
    return Count(input.elements, read_bytes=input.stored_bytes + input.elements)


@formula("elementwise", "_amp_foreach_non_finite_check_and_unscale")
def unscale(self: Outputs, **_: Any) -> Count:
    return Count(sum(tensor.elements for tensor in self))


@formula(
    "reduce",
    """sum nansum mean prod max min amax amin aminmax _aminmax argmax argmin any all count_nonzero norm native_norm
    linalg_vector_norm logsumexp var std var_mean std_mean trace dist _is_all_true _is_any_true
    segment_reduce _segment_reduce_backward _sparse_sum _sparse_sum_backward batch_norm_stats batch_norm_update_stats
    batch_norm_gather_stats batch_norm_gather_stats_with_counts batch_norm_backward_reduce""",
)
def reduction(**args: Any) -> Count:
    return Count(largest(args))


@formula(
    "reduce",
    """mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits
    multi_margin_loss multilabel_margin_loss_forward""",
)
def loss(self: Tensor, **_: Any) -> Count:
    """Compare, transform, sum."""
    return Count(3 * self.elements)


@formula("reduce", "histc histogram bincount")
def tally(**_: Any) -> Count:
    return Count()


@formula("reduce", "_ctc_loss _cudnn_ctc_loss miopen_ctc_loss _ctc_loss_backward")
def ctc_loss(log_probs: Tensor, targets: Tensor, **_: Any) -> Count:
    """A three-way log-sum-exp for each frame and each position in the targets with their blanks."""
    frames, batch = log_probs.shape[:2]
    return Count(10 * frames * (2 * targets.elements + batch))


@formula("reduce", "_cdist_forward _cdist_backward")
def distances(x1: Tensor, x2: Tensor, **_: Any) -> Count:
    return Count(3 * x1.elements * x2.shape[-2])


@formula("reduce", "_pdist_forward _pdist_backward")
def pairwise_distances(self: Tensor, **_: Any) -> Count:
    return Count(3 * self.elements * (self.shape[0] - 1) // 2)


@formula("sort", "cumsum cumprod cummax cummin _cummax_helper _cummin_helper logcumsumexp _logcumsumexp")
def scan(self: Tensor, dtype: str | None = None, **_: Any) -> Count:
    return Count(0 if dtype in ("int32", "int64") else self.elements)


@formula(
    "sort",
    """sort topk kthvalue median nanmedian mode searchsorted bucketize _unique _unique2 unique_dim unique_consecutive
    unique_dim_consecutive _coalesce""",
)
def ordering(**args: Any) -> Count:
    """One comparison per element, which is the least that any of them needs."""
    return Count(largest(args))


@formula("transform", "_fft_c2c _fft_r2c _fft_c2r")
def fft(self: Tensor, dim: Any, out: Outputs, **_: Any) -> Count:
    """The customary 5 n log2(n), halved for a real signal."""
    signal = max(self, out[0], key=lambda tensor: tensor.elements)
    length = max(prod(signal.shape[axis] for axis in dim), 1)
    return Count(round((5 if self.dtype == out[0].dtype else 2.5) * signal.elements * log2(length)))


@formula("transform", "linalg_solve_triangular triangular_solve")
def triangular_solve(self: Tensor, out: Outputs, A: Tensor | None = None, **_: Any) -> Count:
    return Count(out[0].elements * (A or self).shape[-1])
