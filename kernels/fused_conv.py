"""A convolution with its bias, residual and ReLU as one call of cuBLAS, cuDNN or oneDNN. For inference only."""

import torch
from torch import Tensor

from .runtime import new_map


def packed(
    weight: Tensor, shape: list[int], stride: list[int], padding: list[int], dilation: list[int], groups: int
) -> Tensor:
    """`weight` as the library reads it fastest, for inputs of `shape`."""
    return weight.contiguous(memory_format=torch.channels_last)


def is_matrix_product(weight: Tensor, stride: list[int], padding: list[int], groups: int) -> bool:
    return (*weight.shape[2:], *stride, groups) == (1, 1, 1, 1, 1) and not any(padding)


@torch.library.custom_op("rgbtdet::fused_conv", mutates_args=())
def fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    relu: bool,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    """Maps are channels-last. A residual comes with a ReLU, and on a GPU so does all but a matrix product."""
    geometry = (stride, padding, dilation, groups)
    if not x.is_cuda:
        pointwise, geometry = torch.ops.mkldnn._convolution_pointwise, (padding, stride, dilation, groups)
        if residual is None:
            out = pointwise(x, weight, bias, *geometry, "relu" if relu else "none", [], "")
        else:
            out = pointwise.binary(x, residual, weight, bias, *geometry, "add", 1.0, "relu", [], "")
    elif residual is not None:
        out = torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, *geometry)
    elif is_matrix_product(weight, stride, padding, groups):
        product = torch._addmm_activation if relu else torch.addmm
        cells = product(bias, x.movedim(1, -1).flatten(0, 2), weight.flatten(1).T)
        out = cells.unflatten(0, (len(x), *x.shape[2:])).movedim(-1, 1)
    else:
        out = torch.cudnn_convolution_relu(x, weight, bias, *geometry)
    return out.contiguous(memory_format=torch.channels_last)


@fused_conv.register_fake
def _(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    relu: bool,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    sides = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    return new_map(x, len(x), len(bias), *((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in sides))
