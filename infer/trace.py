"""A model's inference on one shape of input as a flat graph, with all that no frame affects worked out already."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

aten = torch.ops.aten
# These take a tensor only for its shape, type and device.
FILLS = (aten.new_ones.default, aten.new_zeros.default, aten.zeros_like.default)


class Untraceable(RuntimeError):
    """The model does something that a graph without side effects cannot hold."""


def trace(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> Graph:
    """No node changes another's result or relies on its strides. Weights are constants."""
    module = make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)
    graph = module.graph
    for node in graph.nodes:
        if node.op == "get_attr":
            node.meta["constant"] = getattr(module, node.target).detach()
        elif node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        elif isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
            node.target = _out_of_place(node)
    graph.owning_module = None
    return graph


def _out_of_place(node: Node) -> Any:
    """Such as `relu` for `relu_`: the same, as long as nothing else can see the changed tensor."""
    target: Any = node.target
    twin = getattr(getattr(aten, target.overloadpacket.__name__.removesuffix("_")), target._overloadname)
    changed = [node.all_input_nodes[0]]
    while is_view(changed[-1]):
        changed.append(changed[-1].all_input_nodes[0])
    if twin is target or not node.users or any(x.op != "call_function" or len(x.users) > 1 for x in changed):
        raise Untraceable(f"{target} changes a tensor that is used elsewhere")
    return twin


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False)


def is_constant(node: Node) -> bool:
    return "constant" in node.meta


def emit(graph: Graph, function: Callable[..., Any], *arguments: Any) -> Node:
    """A call at the graph's insertion point. Tensors among its arguments become constants."""
    return graph.call_function(function, tuple(constant(graph, x) if isinstance(x, Tensor) else x for x in arguments))


def constant(graph: Graph, value: Any) -> Node:
    node = graph.create_node("get_attr", "constant")
    node.meta["constant"] = value
    return node


def simplify(graph: Graph) -> None:
    """Evaluate what depends on constants alone, merge equal calls, and drop what no output needs."""
    seen: dict[str, Node] = {}
    for node in list(graph.nodes):
        if node.op != "call_function":
            continue
        if node.target in FILLS or all(map(is_constant, node.all_input_nodes)):
            arguments, options = map_arg((node.args, node.kwargs), _value)
            with graph.inserting_before(node):
                node.replace_all_uses_with(constant(graph, node.target(*arguments, **options)))
        else:
            node.replace_all_uses_with(seen.setdefault(repr((node.target, node.args, node.kwargs)), node))
    prune(graph)


def _value(node: Node) -> Any:
    if is_constant(node):
        return node.meta["constant"]
    like = node.meta["val"]
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)


def prune(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and node.op not in ("placeholder", "output"):
            graph.erase_node(node)
