"""What a kernel's name tells of its work. Graph replays, compiled code and engines' own kernels have no more."""

import re
from functools import lru_cache
from typing import NamedTuple

UNKNOWN = "unknown"
# The first that matches. Inductor names a kernel after the operators in it, so those come first.
_FAMILIES = (
    (r"^triton_tem_.*(attention|flex)", "attention"),
    (r"^triton_tem_.*convolution", "convolution"),
    (r"^triton_tem_", "matmul"),
    (r"^triton_(poi|red|per|for|spl|mix|\d|_|$)", "fused"),
    (r"nchwtonhwc|nhwctonchw|batched_transpose|subtensorop|splitkreduce|reshape_and_cache|kvcache", "fused"),
    (r"bwdp(re|ost)process|bwd_preprocess|bwd_dot_do_o|convert_dq|fwdcombine|splitkv_combine|finalize", "fused"),
    (r"paged_attention|decode.*(attn|attention)|attention_3d|batchdecode|splitkv|mla_|xqa|mmha", "decoding attention"),
    (r"flash|fmha|attn|attention|sdpa|batchprefill|bwd_kernel_d[kq]", "attention"),
    (r"depthwise|conv1d", "fused"),
    (r"conv(?!er)|fprop|dgrad|wgrad|igemm|scudnn|winograd|implicit_gemm|bwd_weight|miopensp3", "convolution"),
    (r"gemv|wvsplitk", "thin matmul"),
    (r"gemm|nvjet|^cijk_|matmul|marlin|fused_moe|fmoe|xmma|_mm_", "matmul"),
    (r"softmax", "softmax"),
    (r"batch_?norm|bn_[fb]w", "batch_norm"),
    (r"layer_?norm|rms_?norm|group_?norm|rowwisemoments|gammabeta", "layer_norm"),
    (r"multi_tensor_apply|adam", "optimizer"),
    (r"catarray", "concat"),
    (r"pool(?!ed)|upsample", "pool"),
    (r"sort|topk|scan", "sort"),
    (r"index|embedding(?<!rotary_embedding)|gather|scatter", "index"),
    (r"dropout|distribution", "random"),
    (r"reduce", "reduce"),
    (r"vectorized_elementwise", "elementwise"),
    (r"elementwise", "strided"),
    (r"rotary|rope|act_and_mul|silu|gelu|quant|copy|permute|transpose|fill|memset", "fused"),
)
_DTYPES = (
    (r"fp8|e4m3|e5m2|float8|nvjet_(sm\d+_)?[qr]|^cijk_\w{4}_\w{4}_[fb]8", "fp8"),
    (r"tf32|xf32|tensorop_s1688(gemm|fprop|[dw]grad)(?!_(b?f16))|^cijk_\w{4}_\w{4}_s_mx", "tf32"),
    (r"bf16|bfloat16|nvjet_(sm\d+_)?t|^cijk_\w{4}_\w{4}_b", "bf16"),
    (r"f16|fp16|half|hgemm|h(884|1688|16816)|nvjet_(sm\d+_)?h|^cijk_\w{4}_\w{4}_h|opaquetype<2", "fp16"),
    (r"dgemm|d884|^cijk_\w{4}_\w{4}_d", "fp64"),
    (r"opaquetype<8", "int64"),
    (r"sgemm|scudnn|cgemm|f32|float|^cijk_\w{4}_\w{4}_s|opaquetype<4", "fp32"),
)
# Libraries name a product's kernel after its tile of results.
_TILE = re.compile(r"(?:_mt|tilesize|_)(\d{1,3})x(\d{1,3})(?=[x_]|$)")
_THIN_TILE_SIDE = 48


class KernelName(NamedTuple):
    family: str
    dtype: str  # empty if the name does not say


@lru_cache(maxsize=2**14)
def read_kernel_name(name: str) -> KernelName:
    text = name[:1000].lower().removeprefix("void ")
    # The types of its parameters mention all sorts of things, so they are only a last resort.
    own = re.split(r"[<(]", text.replace("(anonymous namespace)", ""))[0]
    family = _first_match(_FAMILIES, own) or _first_match(_FAMILIES, text) or UNKNOWN
    dtype = _first_match(_DTYPES, text)
    if family == "matmul" and dtype not in ("fp32", "fp64") and _has_thin_tile(text):
        family = "thin matmul"
    return KernelName(family, dtype)


def _first_match(table: tuple[tuple[str, str], ...], text: str) -> str:
    return next((found for pattern, found in table if re.search(pattern, text)), "")


def _has_thin_tile(text: str) -> bool:
    """Such a tile is chosen for few tokens, whose product only waits for the weights."""
    tile = _TILE.search(text)
    return tile is not None and min(int(tile[1]), int(tile[2])) <= _THIN_TILE_SIDE
