"""Matrix products. A bias or an accumulated operand adds one FLOP per output."""

from math import prod
from typing import Any

from runcast.trace.formulas.registry import formula
from runcast.trace.trace import Tensor
from runcast.trace.work import Count, GroupedProduct, Product

Outputs = tuple[Tensor, ...]


def _product(left: Tensor, result: Tensor, bias: object = None) -> Count:
    """The reduced axis is the last of `left`, and `result` has the other three sizes."""
    *batch, m, n = (1, 1, *result.shape)
    return Count(result.elements if bias else 0, (Product(prod(batch), m, n, left.shape[-1]),))


def linear(rows: Tensor, result: Tensor, bias: object = None) -> Count:
    """Counts a linear layer without looking at its weight, which packed formats hide."""
    product = Product(1, prod(rows.shape[:-1]), result.shape[-1], rows.shape[-1])
    return Count(result.elements if bias else 0, (product,))


@formula("matmul", "mm bmm _int_mm _scaled_mm _scaled_mm_v2 _sparse_sparse_matmul _sparse_mm_reduce_impl")
def mm(self: Tensor, out: Outputs, bias: object = None, **_: Any) -> Count:
    return _product(self, out[0], bias)


@formula("matmul", "addmm _addmm_activation _sparse_addmm sparse_sampled_addmm sspaddmm")
def addmm(mat1: Tensor, out: Outputs, **_: Any) -> Count:
    return _product(mat1, out[0], bias=True)


@formula("matmul", "hspmm")
def hspmm(mat1: Tensor, out: Outputs, **_: Any) -> Count:
    return _product(mat1, out[0])


@formula("matmul", "_sparse_semi_structured_mm _sparse_semi_structured_addmm")
def semi_structured_mm(mat2: Tensor, out: Outputs, input: object = None, **_: Any) -> Count:
    """Counts the product as dense, like every sparse product."""
    k, n = mat2.shape
    return Count(out[0].elements if input else 0, (Product(1, out[0].shape[0], n, k),))


@formula("matmul", "_cslt_sparse_mm")
def cusparselt_mm(dense_B: Tensor, out: Outputs, **_: Any) -> Count:
    k, n = dense_B.shape
    return Count(parts=(Product(1, out[0].elements // n, n, k),))


@formula("matmul", "baddbmm addbmm")
def baddbmm(batch1: Tensor, batch2: Tensor, out: Outputs, **_: Any) -> Count:
    batch, m, k = batch1.shape
    return Count(out[0].elements, (Product(batch, m, batch2.shape[-1], k),))


@formula("matmul", "mv")
def mv(self: Tensor, **_: Any) -> Count:
    return Count(parts=(Product(1, self.shape[0], 1, self.shape[1]),))


@formula("matmul", "addmv")
def addmv(mat: Tensor, **_: Any) -> Count:
    return Count(mat.shape[0], mv(mat).parts)


@formula("matmul", "dot vdot")
def dot(self: Tensor, **_: Any) -> Count:
    return Count(parts=(Product(1, 1, 1, self.elements),))


@formula("matmul", "addr")
def addr(vec1: Tensor, vec2: Tensor, **_: Any) -> Count:
    return Count(parts=(Product(1, vec1.elements, vec2.elements, 1),))


@formula("matmul", "_trilinear")
def trilinear(
    i1: Tensor, i2: Tensor, i3: Tensor, expand1: Any, expand2: Any, expand3: Any, sumdim: Any, **_: Any
) -> Count:
    """nn.Bilinear and its gradients: two contractions, the second after summing the axes that `i3` lacks."""
    rank = len(i1.shape) + len(expand1)
    sizes = [1] * rank
    for tensor, missing in ((i1, expand1), (i2, expand2), (i3, expand3)):
        for axis, size in zip((axis for axis in range(rank) if axis not in missing), tensor.shape, strict=True):
            sizes[axis] = size
    first = [axis for axis in range(rank) if axis not in expand1 or axis not in expand2]
    summed_first = [axis for axis in sumdim if axis in expand3]
    second = [axis for axis in range(rank) if axis not in summed_first]
    summed_second = [axis for axis in sumdim if axis not in expand3]
    steps = [(axes, summed) for axes, summed in ((first, summed_first), (second, summed_second)) if summed]
    parts = tuple(
        Product(1, prod(sizes[a] for a in axes if a not in summed), 1, prod(sizes[a] for a in summed))
        for axes, summed in steps
    )
    return Count(0 if summed_first else prod(sizes[axis] for axis in first), parts)


@formula("matmul", "_euclidean_dist")
def euclidean_distance(x1: Tensor, out: Outputs, **_: Any) -> Count:
    return Count(3 * out[0].elements, _product(x1, out[0]).parts)


@formula("matmul", "_compute_linear_combination")
def linear_combination(input: Tensor, coefficients: Tensor, **_: Any) -> Count:
    m, k = coefficients.shape
    return Count(parts=(Product(1, m, prod(input.shape[1:]), k),))


@formula("matmul", "_foreach_mm")
def foreach_mm(self: Outputs, out: Outputs, **_: Any) -> Count:
    return Count(parts=tuple(_product(left, result).parts[0] for left, result in zip(self, out, strict=True)))


@formula("matmul", "inductor::_mm_plus_mm")
def mm_plus_mm(a: Tensor, b: Tensor, c: Tensor, **_: Any) -> Count:
    return Count(parts=tuple(Product(1, a.shape[0], b.shape[1], left.shape[1]) for left in (a, c)))


@formula(
    "matmul",
    """linear mkldnn_linear _weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu _dyn_quant_matmul_4bit
    _weight_int4pack_mm_with_scales_and_zeros _mixed_dtypes_linear _sparse_semi_structured_linear
    mkl::_mkl_linear mkldnn::_linear_pointwise onednn::qlinear_pointwise onednn::linear_dynamic_fp16
    onednn::linear_relu_dynamic_fp16 quantized::int4mm_packed_weight_cpu
    quantized::linear quantized::linear_relu quantized::linear_leaky_relu quantized::linear_tanh
    quantized::linear_dynamic quantized::linear_relu_dynamic quantized::linear_dynamic_fp16
    quantized::linear_relu_dynamic_fp16 quantized::linear_with_input_q_dq_qweight_dq_output_fp32
    quantized::linear_with_input_q_dq_qweight_dq_relu_output_fp32
    _quantized::linear _quantized::linear_dynamic _quantized::wrapped_quantized_linear
    _quantized::wrapped_fbgemm_linear_fp16_weight _quantized::_wrapped_quantized_linear_prepacked
    sparse::qlinear sparse::qlinear_relu sparse::qlinear_dynamic sparse::qlinear_relu_dynamic""",
)
def packed_linear(out: Outputs, **args: Any) -> Count:
    """These name their input in many ways, but it always comes first."""
    return linear(next(iter(args.values())), out[0], args.get("bias") or args.get("B"))


@formula("matmul", "quantized::matmul")
def quantized_matmul(qa: Tensor, out: Outputs, **_: Any) -> Count:
    return _product(qa, out[0])


def _linear_gradients(grad_output: Tensor, in_features: int, wanted: Any) -> Count:
    rows, out_features = prod(grad_output.shape[:-1]), grad_output.shape[-1]
    products = (Product(1, rows, in_features, out_features), Product(1, out_features, in_features, rows))
    return Count(parts=tuple(product for product, needed in zip(products, wanted, strict=False) if needed))


@formula("matmul", "linear_backward mkldnn_linear_backward")
def linear_backward(self: Tensor, grad_output: Tensor, output_mask: Any, **_: Any) -> Count:
    return _linear_gradients(grad_output, self.shape[-1], output_mask)


@formula("matmul", "mkldnn_linear_backward_input")
def linear_backward_input(grad_output: Tensor, input_size: Any, **_: Any) -> Count:
    return _linear_gradients(grad_output, input_size[-1], (True, False))


@formula("matmul", "mkldnn_linear_backward_weights")
def linear_backward_weights(grad_output: Tensor, input: Tensor, **_: Any) -> Count:
    return _linear_gradients(grad_output, input.shape[-1], (False, True))


@formula("matmul", "_sparse_mm_reduce_impl_backward")
def sparse_reduce_backward(self: Tensor, grad_out: Tensor, output_mask: Any, **_: Any) -> Count:
    return _linear_gradients(grad_out, self.shape[-1], output_mask)


@formula("matmul", "matmul_backward")
def matmul_backward(grad: Tensor, self: Tensor, mask: Any, **_: Any) -> Count:
    return _linear_gradients(grad, self.shape[-1], mask)


@formula("matmul", "_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2")
def grouped_mm(self: Tensor, mat2: Tensor, out: Outputs, offs: Tensor | None = None, **_: Any) -> Count:
    """The offsets divide an axis of whichever operands are two-dimensional. All of that axis is counted."""
    if offs is None:
        return _product(self, out[0])
    (m, k), n = self.shape[-2:], mat2.shape[-1]
    split = {(2, 3): "m", (3, 2): "n", (2, 2): "k"}[len(self.shape), len(mat2.shape)]
    groups = offs.elements
    # With fewer rows than experts, as in decoding, most of the weights are never read.
    used = min(m, groups) if split == "m" else groups
    read_bytes = self.stored_bytes + mat2.stored_bytes * used // groups
    return Count(parts=(GroupedProduct(groups, split, m, n, k),), read_bytes=read_bytes)


@formula("matmul", "transformers::grouped_mm_fallback")
def transformers_grouped_mm(input: Tensor, weight: Tensor, offs: Tensor, out: Outputs, **_: Any) -> Count:
    return grouped_mm(input, weight, out, offs)
