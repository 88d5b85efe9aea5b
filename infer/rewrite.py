"""Taking work out of a traced model's convolutions, without changing what it computes."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from ..kernels.fused_conv import is_matrix_product
from ..model.layers import channels_last
from .trace import aten, emit, is_constant, prune, simplify

ALIGNMENT = 8  # Tensor cores take channels in eights. Given another count, cuDNN pads and crops in passes of its own.
BATCH_NORMS = (aten.native_batch_norm.default, aten.cudnn_batch_norm.default)
OFF = set()


@dataclass
class Conv:
    """A convolution with what it has absorbed. Its result stands for the node `last`."""

    node: Node
    last: Node
    weight: Tensor  # Both in float32, so that folding rounds only once.
    bias: Tensor
    residual: Node | None = None
    relu: bool = False

    @property
    def geometry(self) -> tuple[Any, ...]:
        """Stride, padding, dilation and groups."""
        return *self.node.args[3:6], self.node.args[8]

    @property
    def transposed(self) -> bool:
        return bool(self.node.args[6])


def rewrite(graph: Graph, for_gpu: bool) -> None:
    """`graph` must be as it was traced, with its weights not yet cast."""
    nodes = graph.find_nodes(op="call_function", target=aten.convolution.default)
    convs = {node: _read(node) for node in nodes if all(_source(x) is not None for x in node.args[1:3] if x)}
    simplify(graph)
    convs = {node: conv for node, conv in convs.items() if node.users}
    for conv in convs.values():
        _absorb_batch_norm(conv)
    by_result = {conv.last: conv for conv in convs.values()}
    siblings = defaultdict(list)
    for conv in convs.values():
        if not (conv.transposed or (for_gpu and conv.geometry[3] > 1)):
            _absorb_activation(conv, by_result)
    for conv in convs.values():
        ragged = len(conv.bias) % ALIGNMENT and conv.geometry[3] == 1 and not (conv.relu or conv.transposed)
        siblings[repr((conv.node.args[0], conv.weight.shape[1:], conv.geometry)) if ragged else conv.node].append(conv)
    for group in siblings.values():
        _lower(graph, group, for_gpu)
    prune(graph)


def _source(node: Any) -> Tensor | None:
    """The constant that `node` is, or that autocast made it from."""
    node = node.args[0] if node.target is aten._to_copy.default else node
    return node.meta["constant"].float() if is_constant(node) else None


def _read(node: Node) -> Conv:
    weight, bias = (x and _source(x) for x in node.args[1:3])
    return Conv(node, node, weight, weight.new_zeros(node.meta["val"].shape[1]) if bias is None else bias)


def _only_user(node: Node, *targets: Any) -> Any:
    return user if len(node.users) == 1 and (user := next(iter(node.users))).target in targets else None


def _absorb_batch_norm(conv: Conv) -> None:
    norm = _only_user(conv.node, *BATCH_NORMS)
    if norm and all(norm.args[1:5]) and not (conv.transposed and conv.geometry[3] > 1):
        gain, shift, mean, variance = map(_source, norm.args[1:5])
        scale = gain / (variance + norm.args[7]).sqrt()
        conv.weight = conv.weight * scale.view(-1, *[1] * (2 if conv.transposed else 3))
        conv.bias = (conv.bias - mean) * scale + shift
        [conv.last] = norm.users


def _absorb_activation(conv: Conv, by_result: dict[Node, Conv]) -> None:
    """A ReLU, or a residual sum and the ReLU after it."""
    if relu := _only_user(conv.last, aten.relu.default):
        if "relu" in OFF and not is_matrix_product(conv.weight, *conv.geometry[:2], 1):
            return
        conv.last, conv.relu = relu, True
    elif (
        "add" not in OFF
        and (total := _only_user(conv.last, aten.add.Tensor))
        and (relu := _only_user(total, aten.relu.default))
    ):
        own, other = total.args
        if own is conv.last and not total.kwargs and _form(own) == _form(other) and own is not other:
            conv.last, conv.relu, conv.residual = relu, True, total
            # A shortcut's own bias would cost a pass over the map.
            if (shortcut := by_result.get(other)) and len(other.users) == 1:
                conv.bias, shortcut.bias = conv.bias + shortcut.bias, torch.zeros_like(shortcut.bias)


def _form(node: Any) -> tuple[Any, ...] | None:
    value = node.meta.get("val") if isinstance(node, Node) else None
    return None if value is None else (value.shape, value.dtype)


def _lower(graph: Graph, group: list[Conv], for_gpu: bool) -> None:
    """Run convolutions of one input and geometry as one, in the form that the device's library does best."""
    conv = group[0]
    x, dtype = conv.node.args[0], conv.node.meta["val"].dtype
    weight, bias = torch.cat([x.weight for x in group]), torch.cat([x.bias for x in group])
    stride, padding, dilation, groups = conv.geometry
    with graph.inserting_before(conv.last):
        if for_gpu and groups == 1 and not conv.transposed:
            if (
                "fold" not in OFF
                and weight.shape[1] <= 4
                and (stride, dilation) == ([2, 2], [1, 1])
                and weight.shape[2] == weight.shape[3] == 2 * padding[0] + 1
            ):
                x = emit(graph, fold_pixels, x, padding[0], padding[0])
                weight, stride, padding = fold_pixels(weight, 0, 0), [1, 1], [0, 0]
            if missing := -weight.shape[1] % ALIGNMENT:
                x, weight = emit(graph, pad_channels, x, missing), pad_channels(weight, missing)
            if conv.residual is None:
                missing = -len(bias) % ALIGNMENT
                weight, bias = F.pad(weight, (0, 0) * 3 + (0, missing)), F.pad(bias, (0, missing))
        x, weight, bias = emit(graph, channels_last, x), channels_last(weight.to(dtype)), bias.to(dtype)
        fusible = conv.relu or is_matrix_product(weight, stride, padding, groups) or not for_gpu
        if fusible and not conv.transposed:
            residual = conv.residual and emit(graph, channels_last, conv.residual.args[1])
            out = emit(
                graph,
                torch.ops.rgbtdet.fused_conv.default,
                x,
                weight,
                bias,
                residual,
                conv.relu,
                stride,
                padding,
                dilation,
                groups,
            )
        else:  # The bias is a step of its own, which a compiler joins to whatever comes next.
            out = emit(graph, aten.convolution.default, x, weight, None, stride, padding, dilation, *conv.node.args[6:])
            out = emit(graph, aten.add.Tensor, out, bias.view(-1, 1, 1)) if bias.any() else out
        start = 0
        for part in group:
            width = len(part.bias)
            part.last.replace_all_uses_with(
                out if width == len(bias) else emit(graph, aten.narrow.default, out, 1, start, width)
            )
            start += width


def fold_pixels(x: Tensor, before: int, after: int) -> Tensor:
    """Each 2x2 square as one cell. Done to an image and a kernel alike, it turns a stride of 2 into 1."""
    height, width = x.shape[2:]
    cells = F.pad(x.movedim(1, -1), (0, 0, before, after + width % 2, before, after + height % 2))
    return cells.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).permute(0, 1, 3, 2, 4, 5).flatten(3).movedim(-1, 1)


def pad_channels(x: Tensor, count: int) -> Tensor:
    return F.pad(x.movedim(1, -1), (0, count)).movedim(-1, 1)
