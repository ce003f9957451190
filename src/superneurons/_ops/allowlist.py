"""Lists the ATen ops that give the same bits every time, and so may be replayed.

Ops tagged pointwise are allowed too. A name stands for all its overloads and for its in-place form.
tests/promises/test_operator_sweep.py checks the list against PyTorch's own samples. Left out on purpose:
`index_add`, `scatter_add`, `index_put` and `cumsum`, which vary on CUDA and carry no tag that says so,
and the RNN kernels for whole sequences, which return opaque state.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


UNTAGGED_POINTWISE = _names("celu elu hardsigmoid hardtanh leaky_relu selu")
"""Torch 2.11 leaves that tag off some forms of these."""

MATRIX_PRODUCTS = _names("mm addmm bmm baddbmm mv addmv dot")

CONVOLUTIONS = _names("convolution _convolution")

BATCH_NORMS = _names(
    "native_batch_norm _native_batch_norm_legit _batch_norm_with_update cudnn_batch_norm miopen_batch_norm"
)

FUSED_ATTENTION = _names("""
    _scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_cudnn_attention
""")
"""Each of these kernels is checked on the card before it is replayed."""

TUNED = (
    MATRIX_PRODUCTS
    | FUSED_ATTENTION
    | CONVOLUTIONS
    | BATCH_NORMS
    | _names("""
        _native_batch_norm_legit_no_training native_layer_norm native_group_norm _fused_rms_norm
        _scaled_dot_product_flash_attention_for_cpu _weight_norm_interface gelu
        sum mean var std var_mean std_mean linalg_vector_norm logsumexp
    """)
)
"""These ops' rounding depends on global settings, such as TF32 or the number of threads."""

OVERWRITING = _names("fill zero copy bernoulli normal uniform exponential random")
"""These ignore what the tensor held when they run in place."""

STRIDE_READERS = MATRIX_PRODUCTS | _names("_to_copy clone cat stack repeat index gather")
"""These read an operand of any layout where it lies. Other ops may make a contiguous copy of it first."""

SOFTMAXES = _names("_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data")

OF_KNOWN_SIZE = SOFTMAXES | _names("""
    _to_copy clone cat stack mm addmm nll_loss_backward slice_backward select_backward new_zeros
""")

BLANK = _names("empty empty_like empty_strided new_empty new_empty_strided")

SHAPE_READERS = _names("""
    zeros_like ones_like full_like rand_like randn_like randint_like new_zeros new_ones new_full
""")
"""These read their first argument's layout, not its bytes."""

REPLAYABLE = (
    TUNED
    | OVERWRITING
    | BLANK
    | SHAPE_READERS
    | _names("""
        zeros ones full scalar_tensor arange linspace eye rand randn randint native_dropout
        _to_copy clone cat stack repeat flip roll tril triu where masked_fill complex polar
        constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d
        replication_pad1d replication_pad2d replication_pad3d
        embedding index index_select gather im2col pixel_shuffle pixel_unshuffle channel_shuffle
        _softmax _log_softmax _safe_softmax amax amin max min argmax argmin all any
        glu hardswish mish softplus threshold _prelu_kernel
        floor_divide max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d
        _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d
        upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d
        upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
        _thnn_fused_gru_cell _thnn_fused_lstm_cell
    """)
)
