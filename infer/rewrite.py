"""Taking work out of a traced model's convolutions, without changing what it computes."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from ..kernels.fused_conv import Geometry
from ..model.layers import channels_last
from . import onednn
from .trace import aten, emit, is_constant, prune

ALIGNMENT = 8  # Tensor cores take channels in eights. Given another count, cuDNN pads and crops in passes of its own.
BATCH_NORMS = (aten.native_batch_norm.default, aten.cudnn_batch_norm.default)


@dataclass
class Conv:
    """A convolution with what it has absorbed. Its result stands for the node `last`."""

    node: Any
    last: Node
    shape: torch.Size  # Of its input.
    weight: Tensor  # Both in float32, so that folding rounds only once.
    bias: Tensor
    geometry: Geometry
    transposed: bool
    total: Any = None  # The sum of its result and a residual.
    relu: bool = False

    @classmethod
    def read(cls, node: Any) -> Self:
        x, weight, bias, stride, padding, dilation, transposed, _, groups = node.args
        weight = _exact(weight)
        bias = _exact(bias) if bias else weight.new_zeros(node.meta["shape"][1])
        stride, padding, dilation = (list(values * 2)[:2] for values in (stride, padding, dilation))
        return cls(node, node, x.meta["shape"], weight, bias, Geometry(stride, padding, dilation, groups), transposed)

    @property
    def is_dense(self) -> bool:
        return self.geometry.groups == 1 and not self.transposed


def rewrite(graph: Graph, for_gpu: bool) -> None:
    nodes = graph.find_nodes(op="call_function", target=aten.convolution.default)
    convs = [Conv.read(x) for x in nodes if len(x.meta["shape"]) == 4 and all(map(is_constant, x.all_input_nodes[1:]))]
    for conv in convs:
        _absorb_batch_norm(conv)
    by_result = {conv.last: conv for conv in convs}
    siblings = defaultdict(list)
    for conv in convs:
        if conv.is_dense or not (for_gpu or conv.transposed):
            _absorb_activation(conv, by_result)
        narrow = conv.is_dense and not conv.relu and len(conv.bias) % ALIGNMENT
        siblings[repr((conv.node.args[0], conv.weight.shape[1:], conv.geometry)) if narrow else conv.node].append(conv)
    for group in siblings.values():
        with graph.inserting_before(group[0].last):
            _lower(graph, group, for_gpu)
    prune(graph)
    onednn.reuse_residuals(graph)


def _exact(node: Node) -> Tensor:
    return node.meta["exact"].float()


def _only_user(node: Node, *targets: Any) -> Any:
    return user if len(node.users) == 1 and (user := next(iter(node.users))).target in targets else None


def _absorb_batch_norm(conv: Conv) -> None:
    norm = _only_user(conv.node, *BATCH_NORMS)
    if norm and all(norm.args[1:5]) and (conv.geometry.groups == 1 or not conv.transposed):
        gain, shift, mean, variance = map(_exact, norm.args[1:5])
        scale = gain / (variance + norm.args[7]).sqrt()
        conv.weight = conv.weight * scale.view(-1, *[1] * (2 if conv.transposed else 3))
        conv.bias = (conv.bias - mean) * scale + shift
        [conv.last] = norm.users


def _absorb_activation(conv: Conv, by_result: dict[Node, Conv]) -> None:
    """A ReLU, or a residual sum and the ReLU after it."""
    if relu := _only_user(conv.last, aten.relu.default):
        conv.last, conv.relu = relu, True
    elif conv.is_dense and (total := _only_user(conv.last, aten.add.Tensor)):
        terms, relu = total.all_input_nodes, _only_user(total, aten.relu.default)
        if relu and not total.kwargs and len(terms) == 2 and terms[0] is conv.last and terms[0].meta == terms[1].meta:
            conv.last, conv.relu, conv.total = relu, True, total
            # A shortcut's own bias would cost a pass over the map.
            if (shortcut := by_result.get(terms[1])) and len(terms[1].users) == 1:
                conv.bias, shortcut.bias = conv.bias + shortcut.bias, torch.zeros_like(shortcut.bias)


def _lower(graph: Graph, group: list[Conv], for_gpu: bool) -> None:
    """Run convolutions of one input and geometry as one, in the form that the device's library does best."""
    conv = group[0]
    x, geometry, dtype = conv.node.args[0], conv.geometry, conv.node.meta["dtype"]
    weight, bias = torch.cat([part.weight for part in group]), torch.cat([part.bias for part in group])
    if for_gpu and conv.is_dense:
        half = weight.shape[-1] // 2
        stem = weight.shape[1] <= 4 and weight.shape[2:] == (2 * half + 1,) * 2
        if stem and geometry == Geometry([2, 2], [half, half], [1, 1], 1):
            x, weight = emit(graph, fold_pixels, x, half), fold_pixels(weight, 0)
            geometry = geometry._replace(stride=[1, 1], padding=[0, 0])
        if missing := -weight.shape[1] % ALIGNMENT:
            x, weight = emit(graph, pad_channels, x, missing), pad_channels(weight, missing)
        if (missing := -len(bias) % ALIGNMENT) and not conv.total:
            weight, bias = F.pad(weight, (0, 0) * 3 + (0, missing)), F.pad(bias, (0, missing))
    x, weight, bias = _laid_out(graph, x), channels_last(weight.to(dtype)), bias.to(dtype)
    if conv.transposed or (for_gpu and not (conv.relu or geometry.is_matrix_product(weight))):
        out = emit(graph, aten.convolution.default, x, weight, None, *geometry[:3], *conv.node.args[6:])
        if bias.any():  # A step of its own, which a compiler joins to whatever comes next.
            out = emit(graph, aten.add.Tensor, out, bias.view(-1, 1, 1))
    else:
        residual = conv.total and _laid_out(graph, conv.total.args[1])
        if for_gpu or not onednn.takes(dtype):
            out = emit(graph, torch.ops.rgbtdet.fused_conv.default, x, weight, bias, residual, conv.relu, *geometry)
        else:
            out = onednn.convolve(graph, x, conv.shape, weight, bias, residual, conv.relu, geometry)
    start = 0
    for part in group:
        width = len(part.bias)
        part.last.replace_all_uses_with(
            out if width == len(bias) else emit(graph, aten.narrow.default, out, 1, start, width)
        )
        start += width


def _laid_out(graph: Graph, x: Node) -> Node:
    return x if onednn.is_convolution(x) else emit(graph, channels_last, x)


def fold_pixels(x: Tensor, padding: int) -> Tensor:
    """Each 2x2 square as one cell. Done to an image and a kernel alike, it turns a stride of 2 into 1."""
    height, width = x.shape[2:]
    cells = F.pad(x.movedim(1, -1), (0, 0, padding, padding + width % 2, padding, padding + height % 2))
    return cells.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).permute(0, 1, 3, 2, 4, 5).flatten(3).movedim(-1, 1)


def pad_channels(x: Tensor, count: int) -> Tensor:
    return F.pad(x.movedim(1, -1), (0, count)).movedim(-1, 1)
