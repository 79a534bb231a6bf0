"""Operators that move, select or allocate memory and do next to no arithmetic."""

from typing import Any

from runcast.trace.formulas.registry import formula
from runcast.trace.trace import ITEM_BYTES, Tensor, tensors_in
from runcast.trace.work import Count

Outputs = tuple[Tensor, ...]


@formula(
    "allocate",
    """empty empty_like empty_strided empty_permuted empty_quantized new_empty new_empty_strided resize resize_as
    _empty_affine_quantized _empty_per_channel_affine_quantized _efficientzerotensor _resize_output
    _assert_async _assert_scalar _assert_tensor_metadata _cudnn_init_dropout_state
    _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors operator_boundary""",
)
def allocate(**_: Any) -> Count:
    return Count(read_bytes=0, written_bytes=0)


@formula(
    "fill",
    """zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full zero fill scalar_tensor arange range
    linspace logspace eye tril_indices triu_indices hann_window hamming_window bartlett_window blackman_window
    kaiser_window fft_fftfreq fft_rfftfreq _new_zeros_with_same_feature_meta""",
)
def fill(**_: Any) -> Count:
    return Count(read_bytes=0)


@formula(
    "copy",
    """clone _to_copy lift_fresh_copy _copy_from _reshape_copy _lazy_clone _pin_memory int_repr _conj_copy
    alias_copy as_strided_copy detach_copy diagonal_copy expand_copy narrow_copy permute_copy select_copy slice_copy
    split_copy split_with_sizes_copy squeeze_copy t_copy transpose_copy unbind_copy unfold_copy unsqueeze_copy view_copy
    pixel_shuffle pixel_unshuffle channel_shuffle to_mkldnn _to_dense _to_sparse _to_sparse_csr to_padded_tensor
    _pack_padded_sequence _nested_tensor_from_tensor_list _nested_tensor_from_mask _nested_from_padded
    _jagged_to_padded_dense_forward _padded_dense_to_jagged_forward _cudnn_rnn_flatten_weight""",
)
def copy(**_: Any) -> Count:
    return Count()


@formula("copy", "copy")
def copy_into(src: Tensor, **_: Any) -> Count:
    return Count(read_bytes=sum(tensor.stored_bytes for tensor in tensors_in(src)))


@formula(
    "concat",
    """cat stack _stack _chunk_cat block_diag repeat flip roll rot90 constant_pad_nd diag_embed quantized::cat
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
    reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
    replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward
    select_backward slice_backward diagonal_backward select_scatter slice_scatter diagonal_scatter
    as_strided_scatter""",
)
def concatenate(**_: Any) -> Count:
    return Count()


def _index_bytes(*indices: object) -> int:
    return sum(tensor.stored_bytes for tensor in tensors_in(indices))


@formula(
    "index",
    """embedding index _unsafe_index _unsafe_masked_index index_select gather take masked_select repeat_interleave
    quantized::embedding_byte quantized::embedding_4bit""",
)
def gather(out: Outputs, index: object = None, indices: object = None, mask: object = None, **_: Any) -> Count:
    """Only the selected part of the source is read."""
    return Count(read_bytes=out[0].stored_bytes + _index_bytes(index, indices, mask))


@formula("index", "nll_loss_forward nll_loss2d_forward")
def pick_targets(self: Tensor, target: Tensor, **_: Any) -> Count:
    return Count(target.elements, read_bytes=target.stored_bytes + target.elements * ITEM_BYTES[self.dtype])


@formula("index", "nll_loss_backward nll_loss2d_backward")
def mark_targets(target: Tensor, **_: Any) -> Count:
    return Count(target.elements, read_bytes=target.stored_bytes)


@formula(
    "index",
    """_embedding_bag _embedding_bag_forward_only quantized::embedding_bag_byte quantized::embedding_bag_4bit
    quantized::embedding_bag_byte_rowwise_offsets""",
)
def embedding_bag(indices: Tensor, out: Outputs, **_: Any) -> Count:
    summed = indices.elements * out[0].shape[-1]
    return Count(summed, read_bytes=summed * ITEM_BYTES[out[0].dtype] + indices.stored_bytes)


@formula(
    "index",
    """embedding_dense_backward _embedding_bag_backward _embedding_bag_dense_backward
    _embedding_bag_per_sample_weights_backward""",
)
def embedding_backward(indices: Tensor, **args: Any) -> Count:
    return Count(indices.elements * (args.get("grad_output") or args["grad"]).shape[-1])


@formula("index", "embedding_renorm")
def embedding_renorm(self: Tensor, indices: Tensor, **_: Any) -> Count:
    touched = indices.elements * self.shape[-1]
    size_bytes = touched * ITEM_BYTES[self.dtype]
    return Count(3 * touched, read_bytes=size_bytes, written_bytes=size_bytes)


@formula(
    "index",
    """scatter index_put _index_put_impl _unsafe_index_put index_copy index_fill put masked_scatter
    masked_scatter_backward nonzero nonzero_static sparse_mask""",
)
def scatter(accumulate: bool = False, values: Tensor | None = None, **_: Any) -> Count:
    return Count(values.elements if accumulate and values else 0)


@formula("index", "scatter_add scatter_reduce index_add index_reduce")
def scatter_add(index: Tensor, source: Tensor | None = None, **_: Any) -> Count:
    return Count((source or index).elements)


@formula("sync", "_local_scalar_dense equal allclose is_nonzero _linalg_check_errors read_on_host")
def read_value(**_: Any) -> Count:
    return Count()


@formula("collective", "collective")
def exchange(**_: Any) -> Count:
    """Its bytes cross a link, and are no traffic in the device's memory."""
    return Count(read_bytes=0, written_bytes=0)
