"""The names of operators' arguments. A trace lists the arguments in order, and the formulas take them by name.

Each row goes as far as the last argument that matters. An operator without a row takes `self` and `other`.
"""

_CONVOLUTION_TAIL = "stride padding dilation transposed output_padding groups"
_ROWS = {
    "mm bmm _int_mm": "self mat2",
    "_scaled_mm": "self mat2 scale_a scale_b bias",
    "_grouped_mm": "self mat2 offs",
    "_scaled_grouped_mm": "self mat2 scale_a scale_b offs",
    "addmm _addmm_activation": "self mat1 mat2 beta",
    "baddbmm": "self batch1 batch2 beta",
    "mv": "self vec",
    "addmv": "self mat vec",
    "dot": "self tensor",
    "convolution _convolution": f"input weight bias {_CONVOLUTION_TAIL}",
    "convolution_backward": f"grad_output input weight bias_sizes {_CONVOLUTION_TAIL} output_mask",
    "cudnn_convolution": "self weight padding stride dilation groups benchmark deterministic allow_tf32",
    "cudnn_convolution_transpose": "self weight padding output_padding stride dilation groups",
    "miopen_convolution miopen_depthwise_convolution": "self weight bias padding stride dilation groups",
    "miopen_convolution_transpose": "self weight bias padding output_padding stride dilation groups",
    "_conv_depthwise2d conv_depthwise3d": "self weight kernel_size bias stride padding dilation",
    "_flash_attention_forward": "query key value cum_seq_q cum_seq_k max_q max_k dropout_p is_causal",
    "_flash_attention_backward": (
        "grad_out query key value out logsumexp cum_seq_q cum_seq_k max_q max_k dropout_p is_causal"
    ),
    "_efficient_attention_forward": (
        "query key value bias cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k dropout_p custom_mask_type"
    ),
    "_efficient_attention_backward": (
        "grad_out_ query key value bias out cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k logsumexp dropout_p "
        "philox_seed philox_offset custom_mask_type"
    ),
    "_cudnn_attention_forward": (
        "query key value attn_bias cum_seq_q cum_seq_k max_q max_k compute_log_sumexp dropout_p is_causal"
    ),
    "_cudnn_attention_backward _scaled_dot_product_cudnn_attention_backward": (
        "grad_out query key value out logsumexp philox_seed philox_offset attn_bias cum_seq_q cum_seq_k max_q max_k "
        "dropout_p is_causal"
    ),
    "_scaled_dot_product_cudnn_attention _scaled_dot_product_efficient_attention": (
        "query key value attn_bias compute_log_sumexp dropout_p is_causal"
    ),
    "_scaled_dot_product_flash_attention_for_cpu": "query key value dropout_p is_causal attn_mask",
    "_scaled_dot_product_flash_attention_for_cpu_backward": (
        "grad_out query key value out logsumexp dropout_p is_causal attn_mask"
    ),
    "_softmax _log_softmax _safe_softmax cumsum cumprod": "self dim",
    "_softmax_backward_data _log_softmax_backward_data": "grad_output output dim",
    "native_layer_norm": "input normalized_shape weight bias",
    "native_layer_norm_backward": "grad_out input normalized_shape mean rstd weight bias",
    "rms_norm _fused_rms_norm": "input normalized_shape weight",
    "_fused_rms_norm_backward": "grad_out input normalized_shape rstd weight",
    "native_group_norm": "input weight bias N C HxW group",
    "native_group_norm_backward": "grad_out input mean rstd weight N C HxW group",
    "native_batch_norm cudnn_batch_norm miopen_batch_norm": "input weight bias running_mean running_var training",
    "native_batch_norm_backward batch_norm_backward": "grad_out input weight",
    "cudnn_batch_norm_backward miopen_batch_norm_backward": "input grad_output weight",
    "sum nansum mean prod amax amin argmax argmin all any max min var std var_mean std_mean logsumexp": "self dim",
    "linalg_vector_norm": "self ord dim",
    "max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d": "self kernel_size stride padding",
    "max_pool2d_with_indices_backward max_pool3d_with_indices_backward avg_pool2d_backward avg_pool3d_backward": (
        "grad_output self kernel_size"
    ),
    "_adaptive_avg_pool2d upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d "
    "_upsample_nearest_exact3d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d": "self output_size",
    "_adaptive_avg_pool2d_backward": "grad_output self",
    "cat": "tensors dim",
    "copy": "self src",
    "fill zero clone": "self",
    "index_select gather": "self dim index",
    "embedding": "weight indices",
    "embedding_dense_backward": "grad_output indices num_weights",
    "nll_loss_forward": "self target",
    "nll_loss_backward": "grad_output self target",
    "native_dropout": "input p",
}
ARGUMENT_NAMES = {name: tuple(row.split()) for names, row in _ROWS.items() for name in names.split()}
