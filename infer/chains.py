"""Cutting a traced graph into chains of steps, so that those which do not need each other can run side by side."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from ..model.layers import channels_last
from .trace import is_view

LIBRARY_CALLS = (
    "aten::convolution",
    "aten::addmm",
    "aten::mm",
    "aten::bmm",
    "aten::_scaled_dot_product",
    "rgbtdet::",
    "mkldnn::",
)


@dataclass
class Chain:
    run: Any  # A module, or its compiled form: from `inputs` to `outputs`.
    inputs: list[Node]
    outputs: list[Node]
    fusible: bool  # Whether a compiler has anything to do here.
    waits: Sequence[int] = ()  # The chains that must have ended first.
    lane: int = 0  # Chains of one lane run in their order.


def is_library_call(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target.name().startswith(LIBRARY_CALLS)


def steps(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "call_function"]


def chain_of(nodes: list[Node]) -> Chain:
    graph, inside = Graph(), set(nodes)
    inputs = list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside))
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    copies = {x: graph.placeholder(f"x{index}") for index, x in enumerate(inputs)}
    for node in nodes:  # Under new names, so that the same steps are the same code in the compiler's cache.
        copies[node] = graph.create_node(node.op, node.target, *map_arg((node.args, node.kwargs), copies.__getitem__))
    graph.output([copies[node] for node in outputs])
    idle = (operator.getitem, channels_last)
    fusible = not all(is_library_call(node) or is_view(node) or node.target in idle for node in nodes)
    return Chain(GraphModule({}, graph), inputs, outputs, fusible)


def split(graph: Graph) -> list[Chain]:
    """In an order in which they can run. A chain ends where the work forks, and a new one starts where it joins."""
    anchors = _anchors(graph)
    members: dict[Node, list[Node]] = {anchor: [] for anchor in steps(graph) if anchors[anchor] is anchor}
    for node in steps(graph):
        members[anchors[node]].append(node)
    ancestors: dict[Node, set[Node]] = {}
    parents: dict[Node, list[Node]] = {}
    children = dict.fromkeys(members, 0)
    for anchor, nodes in members.items():
        needed = dict.fromkeys(anchors[x] for node in nodes for x in node.all_input_nodes if x in anchors)
        needed.pop(anchor, None)
        implied = set().union(*(ancestors[x] for x in needed))
        ancestors[anchor], parents[anchor] = implied | needed.keys(), [x for x in needed if x not in implied]
        for parent in parents[anchor]:
            children[parent] += 1

    index: dict[Node, int] = {}
    runs: list[list[Node]] = []
    for anchor, before in parents.items():
        index[anchor] = index[before[0]] if [children[x] for x in before] == [1] else len(runs)
        if index[anchor] == len(runs):
            runs.append([])
        runs[index[anchor]].append(anchor)

    chains: list[Chain] = []
    ends: list[Node] = []  # The last anchor of each lane so far.
    for run in runs:
        chain = chain_of([node for anchor in run for node in members[anchor]])
        chain.waits = [index[x] for x in parents[run[0]]]
        free = [lane for wanted in (parents, ancestors) for lane, end in enumerate(ends) if end in wanted[run[0]]]
        chain.lane = free[0] if free else len(ends)
        ends[chain.lane : chain.lane + 1] = run[-1:]
        chains.append(chain)
    return chains


def _anchors(graph: Graph) -> dict[Node, Node]:
    """The step that each one stays with. Light steps go with the call that consumes them, to be fused there."""
    anchors: dict[Node, Node] = {}
    last = steps(graph)[-1]
    for node in reversed(steps(graph)):
        consumers = {anchors.get(user, last) for user in node.users}
        anchors[node] = node if is_library_call(node) or len(consumers) > 1 else consumers.pop()
        for user in node.users:
            if user.target is operator.getitem and anchors[node] is node:
                anchors[user] = node
    return anchors
