"""A convolution with its bias, residual and ReLU as one call of cuBLAS or cuDNN. For inference only."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .runtime import new_map


class Geometry(NamedTuple):
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    def is_matrix_product(self, weight: Tensor) -> bool:
        return (*weight.shape[2:], *self.stride, self.groups) == (1, 1, 1, 1, 1) and not any(self.padding)


@torch.library.custom_op("rgbtdet::fused_conv", mutates_args=())
def fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    relu: bool,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """Maps are channels-last. A residual comes with a ReLU."""
    geometry = Geometry(stride, padding, dilation, groups)
    if residual is None and geometry.is_matrix_product(weight):
        product = torch._addmm_activation if relu else torch.addmm
        cells = product(bias, x.movedim(1, -1).flatten(0, 2), weight.flatten(1).T)
        out = cells.unflatten(0, (len(x), *x.shape[2:])).movedim(-1, 1)
    elif x.is_cuda and residual is not None:
        out = torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, *geometry)
    elif x.is_cuda and relu:
        out = torch.cudnn_convolution_relu(x, weight, bias, *geometry)
    else:
        out = F.conv2d(x, weight, bias, *geometry)
        out = out if residual is None else out.add_(residual)
        out = out.relu_() if relu else out
    return out.contiguous(memory_format=torch.channels_last)


@fused_conv.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, relu: bool, *geometry: Sequence[int]) -> Tensor:
    sides = zip(x.shape[2:], weight.shape[2:], *geometry[:3], strict=True)
    return new_map(x, len(x), len(bias), *((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in sides))
