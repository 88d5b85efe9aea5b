"""The processes of a run under `torchrun`. Without it there is one, and nothing here communicates."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from ..data.errors import InputError
from ..infer.terminal import console
from ..model.speed import choose_device


def rank() -> int:
    return dist.get_rank() if count() > 1 else 0


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


@contextmanager
def joined(device: str) -> Iterator[str]:
    """Yields the name of this process's own device. Only the first process prints."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield device
        return
    if on_gpu := choose_device(device).type == "cuda":
        device = f"cuda:{os.environ['LOCAL_RANK']}"
        torch.cuda.set_device(choose_device(device))
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
    console.quiet = rank() > 0
    try:
        yield device
    finally:
        dist.destroy_process_group()


def gathered[T](value: T) -> list[T]:
    """Every rank's `value`, in their order."""
    values: list[Any] = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    return values


def greatest(*numbers: float) -> list[float]:
    """Of each number over the ranks. It passes between hosts, so no GPU is waited for."""
    values = torch.tensor(numbers, dtype=torch.float64)
    if count() > 1:
        dist.all_reduce(values, dist.ReduceOp.MAX)
    return values.tolist()


def on_first[T](action: Callable[[], T]) -> T:
    """Only the first rank acts. All get its result, or its error."""
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome[0] = action()
        except (InputError, OSError) as error:
            outcome[1] = error
    if count() > 1:
        dist.broadcast_object_list(outcome)
    if outcome[1]:
        raise outcome[1]
    return outcome[0]
