"""Lists what may be rounded, by the backward node that saves it and the name under which it does.

Left out on purpose: the place of a weight in a product, a convolution or a norm; a norm's statistics;
attention's queries, keys, mask and log-sum-exp; softmax and the losses; whatever `exp`, `log`, `div`, `pow`
and the roots save; and what is compared with a threshold other than zero, as in `clamp`.
"""


def _names(nodes: str) -> frozenset[str]:
    return frozenset(f"{node}Backward0" for node in nodes.split())


def _each(nodes: str, *names: str) -> dict[str, tuple[str, ...]]:
    return dict.fromkeys(_names(nodes), names)


SIGNS_AND_SHAPES = {
    **_each("Relu", "result"),
    **_each("LeakyRelu", "self"),
    "LeakyReluBackward1": ("result",),
    **_each("MaxPool2DWithIndices MaxPool3DWithIndices AdaptiveMaxPool2D AdaptiveMaxPool3D", "self"),
    **_each("AvgPool2D AvgPool3D AdaptiveAvgPool2D AdaptiveAvgPool3D", "self"),
    **_each("ReflectionPad1D ReflectionPad2D ReflectionPad3D", "self"),
}
"""Backward reads nothing else of these, so it stays exact."""

FACTORS = {
    **_each("Mm Mv", "self"),
    **_each("Addmm", "mat1"),
    **_each("Convolution", "input"),
    **_each("Bmm", "self", "mat2"),
    **_each("Baddbmm", "batch1", "batch2"),
    **_each("Mul", "self", "other"),
    **_each("Sigmoid Tanh", "result"),
    **_each("PreluKernel Gelu Silu Mish Glu", "self"),
    **_each("ScaledDotProductFlashAttention ScaledDotProductFlashAttentionForCpu", "value", "output"),
    **_each("ScaledDotProductEfficientAttention ScaledDotProductCudnnAttention", "value", "output"),
}
"""Backward multiplies the gradient by each of these, or by a bounded function of it."""

SATURATING = _names("Sigmoid Tanh")
"""Backward multiplies the gradient by the result's distances from the two ends of its range."""

WEIGHTS = {**_each("Mm Addmm", "mat2"), **_each("Mv", "vec"), **_each("Convolution", "weight")}
"""One of these products is a layer if it has a weight in this place."""

NORMS = {
    **dict.fromkeys(_names("NativeLayerNorm FusedRmsNorm"), -1),
    **dict.fromkeys(_names("NativeBatchNorm CudnnBatchNorm MiopenBatchNorm NativeGroupNorm"), 2),
}
"""Each saves its `input`, whose numbers share their statistics from this dimension on."""

KEEPING_WEIGHTS = _names("""
    ToCopy Clone Alias T Transpose Permute View UnsafeView ReshapeAlias Expand AsStrided Squeeze Unsqueeze
    Slice Select Split SplitWithSizes Unbind Cat Stack Repeat Flip ConstantPadNd
    Add Sub Mul Div Neg MaskedFill WeightNormInterface
""") | {f"{node}Backward1" for node in ("Add", "Sub", "Mul", "Div", "Squeeze")}
"""What one of these makes of nothing but weights is still a weight."""

BOUNDED = (
    KEEPING_WEIGHTS
    | SIGNS_AND_SHAPES.keys()
    | FACTORS.keys()
    | _names("Embedding Index IndexSelect Gather UnsafeSplit Roll Where NativeDropout Sum Mean")
    | _names("Softmax SafeSoftmax Softplus Elu Hardtanh Hardswish Hardsigmoid Sin Cos UpsampleNearest2D")
    | {f"{node}Backward1" for node in ("Sum", "Mean", "Rsub")}
)
"""The derivatives of these have no pole, unlike those of `log` or a root, and don't grow like `exp`'s."""
