"""CUDA's autocast policy for meta tensors, which torch's own autocast leaves alone.

The casts are really made, so the trace has their traffic, their memory and the gradients' types. The CPU's autocast
flag is the switch: a checkpoint restores it, and a model's own `autocast(enabled=False)` clears it.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from runcast.sources.tracing.logical.intercepting import Interceptor
from runcast.sources.tracing.recorder.schemas import schema_of
from runcast.sources.tracing.recorder.storages import on_meta
from runcast.sources.workloads.tensors import map_arguments, tensors_in
from runcast.sources.workloads.weightless import autocast_as_on_cpu

LOWER = """_convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input conv_transpose3d.input
    convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul
    linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention
    lstm.input lstm.data gru.input gru.data rnn_tanh.input rnn_tanh.data rnn_relu.input rnn_relu.data"""
FP32 = """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Scalar pow.Tensor_Scalar
    pow.Tensor_Tensor softplus layer_norm native_layer_norm group_norm frobenius_norm.dim nuclear_norm
    nuclear_norm.dim norm.Scalar norm.ScalarOpt_dim cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss
    nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss
    multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist
    pdist cdist renorm logsumexp upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa
    upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa"""
FP32_RESULT = """prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm linalg_matrix_norm
    linalg_matrix_norm.str_ord sum sum.dim_IntList"""
WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"

# Above the key of the logical operators, so that those see the cast operands.
_INTERCEPTOR = Interceptor("TESTING_ONLY_GenericMode")
_local = threading.local()
# torch widens it since 2.12. `profile` follows the newest release, and a script the one that it runs under.
RMS_NORM = SimpleNamespace(widens=True)


def _is_eligible(tensor: torch.Tensor) -> bool:
    return on_meta(tensor) and tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)


def _cast_all(operator: Any, args: Any, kwargs: Any, dtype: torch.dtype) -> Any:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        if not _is_eligible(tensor) or tensor.dtype == dtype:
            return tensor
        if not (tensor.dtype == torch.float32 and tensor.is_leaf and tensor.requires_grad and tensor._base is None):
            return tensor.to(dtype)
        # Like torch, cast each weight once for as long as the outermost autocast block lasts.
        key = (id(tensor), dtype, torch.is_grad_enabled())
        if key not in _local.weights:
            _local.weights[key] = (tensor, tensor.to(dtype))
        return _local.weights[key][1]

    if torch.is_autocast_enabled("cpu"):
        args, kwargs = map_arguments(cast, (args, kwargs))
    return operator(*args, **kwargs)


@_INTERCEPTOR.kernel(LOWER)
def _lower(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _cast_all(operator, args, kwargs, torch.get_autocast_dtype("cpu"))


@_INTERCEPTOR.kernel(FP32)
def _fp32(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _cast_all(operator, args, kwargs, torch.float32)


@_INTERCEPTOR.kernel("rms_norm")
def _rms_norm(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _cast_all(operator, args, kwargs, torch.float32) if RMS_NORM.widens else operator(*args, **kwargs)


@_INTERCEPTOR.kernel(WIDEST)
def _widest(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    dtypes = [tensor.dtype for tensor in tensors_in(args) if _is_eligible(tensor)]
    return _cast_all(operator, args, kwargs, reduce(torch.promote_types, dtypes or [torch.float32]))


@_INTERCEPTOR.kernel(FP32_RESULT)
def _fp32_result(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    schema = schema_of(operator)
    given = schema.bind(args, kwargs)
    if not torch.is_autocast_enabled("cpu") or not _is_eligible(args[0]) or given["dtype"] is not None:
        return operator(*args, **kwargs)
    if schema.name.endswith("softmax") and args[0].dtype == torch.float16:  # CUDA widens inside the kernel
        return getattr(torch.ops.aten, f"_{schema.name}")(args[0], given["dim"], True)
    return operator(*args, **kwargs, dtype=torch.float32)


@contextmanager
def meta_autocast() -> Iterator[None]:
    """Within the block, `torch.autocast` for the CPU or the meta device applies CUDA's policy to meta tensors."""
    clear = torch.clear_autocast_cache

    def clear_both() -> None:
        _local.weights = {}
        clear()

    _local.weights = {}
    with (
        _INTERCEPTOR.active(torch.is_autocast_enabled("cpu")),
        patch.object(torch, "clear_autocast_cache", clear_both),
        # Until autocast is on, the kernels above would only cost time.
        autocast_as_on_cpu("meta", "cuda", on_enable=lambda: _INTERCEPTOR.switch(True)),
    ):
        try:
            yield
        finally:
            _local.weights = {}
