"""A traced model, rewritten and ready to run."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.fx import Node

from .chains import Chain, chain_of, split, steps
from .onednn import stretches
from .replay import side_by_side
from .rewrite import rewrite
from .terminal import progress, say
from .trace import is_constant, trace


class Program:
    """`function` for inputs of one shape, with its weights as they are now."""

    def __init__(
        self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], for_gpu: bool | None = None
    ) -> None:
        """`for_gpu` lets a CPU run the steps that a GPU would."""
        on_gpu = inputs[0].is_cuda if for_gpu is None else for_gpu
        self.graph = trace(function, inputs)
        rewrite(self.graph, on_gpu)
        self.chains = split(self.graph) if on_gpu else [chain_of(x) for x in stretches(steps(self.graph))]
        self.lanes = [
            torch.cuda.Stream(inputs[0].device) for _ in {chain.lane for chain in self.chains} if inputs[0].is_cuda
        ]
        self.constants = {node: node.meta["constant"] for node in self.graph.nodes if is_constant(node)}
        self.inputs: list[Node] = self.graph.find_nodes(op="placeholder")
        self.outputs = self.graph.output_node().all_input_nodes

    def compiled(self, inputs: Sequence[Tensor]) -> Self:
        """A copy in which torch.compile has fused the light steps of each chain."""
        twin = copy(self)
        options: dict[str, Any] = {"fullgraph": True, "dynamic": False}
        twin.chains = [replace(x, run=torch.compile(x.run.forward, **options)) if x.fusible else x for x in self.chains]
        with progress() as bar:
            task = bar.add_task("compiling", total=len(self.chains))
            if bar.disable:
                say("Compiling, which takes minutes the first time")
            twin(*inputs, on_chain=lambda: bar.advance(task))
        return twin

    @torch.no_grad()
    def __call__(self, *inputs: Tensor, on_chain: Callable[[], None] = lambda: None) -> list[Tensor]:
        values: dict[Node, Any] = self.constants | dict(zip(self.inputs, inputs, strict=True))

        def run(chain: Chain) -> None:
            values.update(zip(chain.outputs, chain.run(*(values[x] for x in chain.inputs)), strict=True))
            on_chain()

        with torch.autocast(inputs[0].device.type, enabled=False):  # The casts are among the steps.
            if self.lanes:
                side_by_side(self.chains, self.lanes, run)
            else:
                for chain in self.chains:
                    run(chain)
        return [values[node] for node in self.outputs]
