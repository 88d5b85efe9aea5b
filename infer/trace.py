"""One run of a model as a flat graph, with all that no frame affects worked out already."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

aten = torch.ops.aten
# These take a tensor only for its shape, type and device.
FILLS = (aten.new_ones.default, aten.new_zeros.default, aten.zeros_like.default)
VIEWS = (aten.view.default, aten._unsafe_view.default)


class Untraceable(RuntimeError):
    """The model does something that a graph without side effects cannot hold."""


def trace(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> Graph:
    """No node changes another's result, or relies on its strides. Each has its `shape` and `dtype` in `meta`.

    Not `make_fx`, which takes five seconds where this takes a tenth of one more than the run itself.
    """
    with Recorder(inputs) as recorder:
        outputs = function(*inputs)
    graph = recorder.graph
    graph.output([recorder.nodes[x] for x in outputs])
    for node in graph.nodes:
        if is_mutating(node):
            node.target = _out_of_place(node)
    prune(graph)
    return graph


class Recorder(TorchDispatchMode):
    """Notes each operation on the inputs. The results of all others enter the graph as constants."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.graph = Graph()
        self.nodes, self.uncast = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        for x in inputs:
            self._bind(x, self.graph.placeholder("x"))

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        operands: list[Any] = []
        map_aggregate((args, kwargs), operands.append)
        if function in FILLS or not any(isinstance(x, Tensor) and x in self.nodes for x in operands):
            if function is aten._to_copy.default:
                self.uncast[result] = args[0]
        elif torch.Tag.data_dependent_output in function.tags:
            raise Untraceable("the model's steps depend on the frame")
        else:
            target = aten.reshape.default if function in VIEWS else function
            self._bind(result, self.graph.call_function(target, *map_aggregate((args, kwargs), self._operand)))
        return result

    def _operand(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        return self.nodes[x] if x in self.nodes else constant(self.graph, x, self.uncast.get(x))

    def _bind(self, result: Any, node: Node) -> None:
        if isinstance(result, Tensor):
            self.nodes[result] = node
            node.meta |= {"shape": result.shape, "dtype": result.dtype}
        elif isinstance(result, tuple | list):
            for index, part in enumerate(result):
                self._bind(part, self.graph.call_function(operator.getitem, (node, index)))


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


def is_mutating(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False)


def is_constant(node: Node) -> bool:
    return "constant" in node.meta


def constant(graph: Graph, value: Tensor, exact: Tensor | None = None) -> Node:
    """`exact` is what `value` was cast from."""
    node = graph.create_node("get_attr", "constant")
    node.meta |= {"constant": value.data, "exact": (value if exact is None else exact).data}
    return node


def emit(graph: Graph, function: Callable[..., Any], *arguments: Any) -> Node:
    """A call at the graph's insertion point. Tensors among its arguments become constants."""
    return graph.call_function(function, tuple(constant(graph, x) if isinstance(x, Tensor) else x for x in arguments))


def prune(graph: Graph) -> None:
    """Merge equal calls, and drop what no output needs."""
    seen: dict[str, Node] = {}
    for node in graph.nodes:
        call = repr((node.target, node.args, node.kwargs))
        if node.op == "call_function" and seen.setdefault(call, node) is not node:
            node.replace_all_uses_with(seen[call])
    for node in reversed(graph.nodes):
        if not node.users and node.op not in ("placeholder", "output"):
            graph.erase_node(node)
