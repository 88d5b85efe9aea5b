"""The part of the fast path that only a GPU can run: streams side by side, and a CUDA graph of them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .chains import Chain


def side_by_side(chains: Sequence[Chain], lanes: Sequence[torch.cuda.Stream], run: Callable[[Chain], None]) -> None:
    """Start the chains after all earlier work on the current stream, and make all later work wait for them.

    Tensors that pass between chains must stay alive until this returns: a lane reuses freed memory at once.
    """
    main = torch.cuda.current_stream(lanes[0].device)
    ended: list[torch.cuda.Event] = []
    for lane in lanes:
        lane.wait_stream(main)
    for chain in chains:
        with torch.cuda.stream(lanes[chain.lane]):
            for earlier in chain.waits:
                lanes[chain.lane].wait_event(ended[earlier])
            run(chain)
            ended.append(lanes[chain.lane].record_event())
    for lane in lanes:
        main.wait_stream(lane)


class Replay[T]:
    """`function` as a CUDA graph, on tensors of one shape. A call overwrites the result of the one before.

    It runs once on `inputs` before it is recorded.
    """

    def __init__(self, function: Callable[..., T], inputs: Sequence[Tensor]) -> None:
        self.function = function  # The graph reads the memory of its weights.
        self.inputs = [x.clone() for x in inputs]
        with torch.cuda.device_of(inputs[0]):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                function(*self.inputs)
            torch.cuda.current_stream().wait_stream(stream)
            self.graph = torch.cuda.CUDAGraph()
            # Other threads pin memory meanwhile, which the default mode takes for an error.
            with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                self.result = function(*self.inputs)

    def __call__(self, *inputs: Tensor) -> T:
        for held, given in zip(self.inputs, inputs, strict=True):
            held.copy_(given)
        self.graph.replay()
        return self.result
