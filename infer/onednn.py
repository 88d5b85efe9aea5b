"""Fused convolutions on a CPU, as direct calls of oneDNN: a custom operation around each costs 3% of a frame."""

from collections.abc import Sequence
from itertools import chain, groupby

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..kernels.fused_conv import Geometry
from .trace import emit, is_mutating

mkldnn = torch.ops.mkldnn


def takes(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and mkldnn._is_mkldnn_bf16_supported())


def convolve(
    graph: Graph,
    x: Node,
    shape: Sequence[int],
    weight: Tensor,
    bias: Tensor,
    residual: Node | None,
    relu: bool,
    geometry: Geometry,
) -> Node:
    """As `fused_conv`, with the weights packed once for an `x` of `shape`."""
    layout = (geometry.padding, geometry.stride, geometry.dilation, geometry.groups)
    rest = (mkldnn._reorder_convolution_weight(weight, *layout, shape), bias, *layout)
    if residual is None:
        return emit(graph, mkldnn._convolution_pointwise.default, x, *rest, "relu" if relu else "none", [], "")
    return emit(graph, mkldnn._convolution_pointwise.binary, x, residual, *rest, "add", 1.0, "relu", [], "")


def is_convolution(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == "mkldnn"


def reuse_residuals(graph: Graph) -> None:
    """Add into a residual that nothing reads afterwards. The graph must then run in its order."""
    for node in list(graph.nodes):
        if is_convolution(node) and node.target is mkldnn._convolution_pointwise.binary:
            x, residual, *rest = node.args
            done = all(is_convolution(user) and user <= node for user in residual.users)
            if done and is_convolution(residual) and residual is not x:
                node.target, node.args = mkldnn._convolution_pointwise_.binary, (residual, x, *rest)


def stretches(steps: list[Node]) -> list[list[Node]]:
    """`steps` in order, with the unbroken runs of convolutions that add a residual apart: no compiler takes those."""
    runs = [list(run) for _, run in groupby(steps, is_convolution)]
    return [list(chain(*same)) for _, same in groupby(runs, lambda run: any(map(_adds, run)))]


def _adds(node: Node) -> bool:
    return is_mutating(node) or (is_convolution(node) and node.target is mkldnn._convolution_pointwise.binary)
