"""From scored boxes to detections: a threshold, the best of each level, and greedy suppression within classes.

A program owns one frame, and waits for nothing on the host. A candidate is one int64 key, its score's bits
above its reversed index, so the largest key is the best candidate and ties go to the earlier one. The first
`CHUNK` candidates stay in registers; any more are walked in memory.

Loops are `while`: with a current NumPy, the interpreter of Triton 3.6 takes no run-time bound in `range`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torchvision
from torch import Tensor

from .runtime import MAX_REGISTERS, jit, launch, tl, use_kernel

CHUNK, SCAN = 512, 4096


class Kept(NamedTuple):
    """Frame i's detections are the first `counts[i]` of `rows[i]`, best first: x1, y1, x2, y2, score and class."""

    rows: Tensor | list[Tensor]
    counts: Tensor | list[int]

    def frames(self) -> list[Tensor]:
        """Waits for the device."""
        return [rows[:count] for rows, count in zip(self.rows, torch.as_tensor(self.counts).tolist(), strict=True)]


def nms(
    scores: Tensor,
    boxes: Tensor,
    threshold: Tensor,
    levels: Sequence[int],
    iou: float,
    per_level: int | None = None,
    per_frame: int | None = None,
) -> Kept:
    """`scores` (B, N, K) are 0 or more, `boxes` are (B, N, 4), and the N cells are `levels`, one after another.

    All are float32. `threshold` is a scalar tensor, so that a CUDA graph can be replayed with another.
    """
    if boxes.shape != (*scores.shape[:2], 4) or sum(levels) != scores.shape[1]:
        raise ValueError(f"scores {tuple(scores.shape)}, boxes {tuple(boxes.shape)} and levels {levels} do not fit")
    everything = scores.shape[1] * scores.shape[2]
    limits = (list(levels), iou, per_level or everything, per_frame or everything)
    if use_kernel(scores):
        return Kept(*nms_op(scores, boxes, threshold, *limits))
    rows = [nms_reference(s, b, threshold, *limits) for s, b in zip(scores, boxes, strict=True)]
    return Kept(rows, [len(x) for x in rows])


def nms_reference(
    scores: Tensor, boxes: Tensor, threshold: Tensor, levels: list[int], iou: float, per_level: int, per_frame: int
) -> Tensor:
    passing = (scores >= threshold) & (boxes[:, 2:] > boxes[:, :2]).all(1, keepdim=True)
    cells, classes = passing.nonzero(as_tuple=True)
    if len(cells) > per_level:
        for level, keep in zip(scores.where(passing, -1).split(levels), passing.split(levels), strict=True):
            keep.view(-1)[level.flatten().argsort(descending=True, stable=True)[per_level:]] = False
        cells, classes = passing.nonzero(as_tuple=True)
    rows = torch.column_stack([boxes[cells], scores[cells, classes], classes])
    # Each class gets a region of its own, in float64 so that the shift costs no precision.
    wide = rows.double()
    return rows[torchvision.ops.nms(wide[:, :4].add(wide[:, 5:], alpha=1e5), wide[:, 4], iou)[:per_frame]]


@jit
def _candidate(key: tl.tensor, boxes: tl.tensor, CLASSES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A key's box and class. The key 0 stands for none."""
    index = tl.where(key > 0, 0x7FFFFFFF - key.to(tl.int32), 0)
    box = boxes + index // CLASSES * 4
    return tl.load(box), tl.load(box + 1), tl.load(box + 2), tl.load(box + 3), index % CLASSES


@jit
def _survivors(key: tl.tensor, a: tl.tuple, best: tl.tensor, b: tl.tuple, iou: tl.tensor) -> tl.tensor:
    """The keys of candidates `a`, with 0 for the best one, `b`, and for those that it suppresses."""
    width = tl.maximum(tl.minimum(a[2], b[2]) - tl.maximum(a[0], b[0]), 0.0)
    height = tl.maximum(tl.minimum(a[3], b[3]) - tl.maximum(a[1], b[1]), 0.0)
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - width * height
    return tl.where((key == best) | ((a[4] == b[4]) & (width * height > iou * union)), 0, key)


@jit
def _keep_best(keys: tl.tensor, first: tl.tensor, last: tl.tensor, limit: tl.tensor, SCAN: tl.constexpr) -> None:
    """Zero all but the `limit` largest of these keys. The least that stays is found bit by bit."""
    floor = tl.zeros((), tl.int64)
    for bit in range(63):
        trial = floor | (tl.full((), 1 << 62, tl.int64) >> bit)
        above = tl.zeros((SCAN,), tl.int32)
        start = first
        while start < last:
            slot = start + tl.arange(0, SCAN)
            above += tl.load(keys + slot, slot < last, 0) >= trial
            start += SCAN
        floor = tl.where(tl.sum(above) >= limit, trial, floor)
    start = first
    while start < last:
        slot = start + tl.arange(0, SCAN)
        tl.store(keys + slot, 0, (slot < last) & (tl.load(keys + slot, slot < last, 0) < floor))
        start += SCAN


@jit
def nms_kernel(
    scores: tl.tensor,
    boxes: tl.tensor,
    threshold: tl.tensor,
    keys: tl.tensor,
    rows: tl.tensor,
    counts: tl.tensor,
    iou: tl.tensor,
    per_level: tl.tensor,
    per_frame: tl.tensor,
    bounds: tl.tuple,
    CLASSES: tl.constexpr,
    CHUNK: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    n = tl.program_id(0).to(tl.int64)
    cells = bounds[len(bounds) - 1]
    scores += n * cells * CLASSES
    keys += n * cells * CLASSES
    boxes += n * cells * 4
    rows += n * per_frame * 6
    lowest = tl.load(threshold)

    count = tl.zeros((), tl.int32)
    for level in tl.static_range(len(bounds) - 1):
        first, end = count, bounds[level + 1] * CLASSES
        start = tl.full((), bounds[level] * CLASSES, tl.int32)
        while start < end:
            index = start + tl.arange(0, SCAN)
            score = tl.load(scores + index, index < end, 0.0)
            passing = (index < end) & (score >= lowest)
            box = boxes + index // CLASSES * 4
            for axis in tl.static_range(2):
                passing &= tl.load(box + axis + 2, passing, 0.0) > tl.load(box + axis, passing, 0.0)
            packed = score.to(tl.int32, bitcast=True).to(tl.int64) << 32 | (0x7FFFFFFF - index)
            tl.store(keys + count + tl.cumsum(passing.to(tl.int32)) - 1, packed, passing)
            count += tl.sum(passing.to(tl.int32))
            start += SCAN
        tl.debug_barrier()  # Other threads read these keys next.
        if count - first > per_level:
            _keep_best(keys, first, count, per_level, SCAN)
    tl.debug_barrier()

    lane, column = tl.arange(0, CHUNK), tl.arange(0, 8)
    key = tl.load(keys + lane, lane < count, 0)
    held = _candidate(key, boxes, CLASSES)
    contenders = key
    start = tl.full((), CHUNK, tl.int32)
    while start < count:
        contenders = tl.maximum(contenders, tl.load(keys + start + lane, start + lane < count, 0))
        start += CHUNK
    best = tl.max(contenders)
    kept = tl.zeros((), tl.int32)
    while (best > 0) & (kept < per_frame):
        winner = _candidate(best, boxes, CLASSES)
        row = tl.where(column == 4, (best >> 32).to(tl.int32).to(tl.float32, bitcast=True), winner[4].to(tl.float32))
        for side in tl.static_range(4):
            row = tl.where(column == side, winner[side], row)
        tl.store(rows + kept * 6 + column, row, column < 6)
        kept += 1
        key = _survivors(key, held, best, winner, iou)
        contenders = key
        start = tl.full((), CHUNK, tl.int32)
        while start < count:
            more = tl.load(keys + start + lane, start + lane < count, 0)
            more = _survivors(more, _candidate(more, boxes, CLASSES), best, winner, iou)
            tl.store(keys + start + lane, more, start + lane < count)
            contenders = tl.maximum(contenders, more)
            start += CHUNK
        best = tl.max(contenders)
    tl.store(counts + n, kept)


def _outputs(
    scores: Tensor, boxes: Tensor, threshold: Tensor, levels: list[int], iou: float, per_level: int, per_frame: int
) -> tuple[Tensor, Tensor]:
    return scores.new_empty(len(scores), per_frame, 6), scores.new_empty(len(scores), dtype=torch.int32)


@torch.library.custom_op("rgbtdet::nms", mutates_args=())
def nms_op(
    scores: Tensor, boxes: Tensor, threshold: Tensor, levels: list[int], iou: float, per_level: int, per_frame: int
) -> tuple[Tensor, Tensor]:
    """Rows past a frame's count are left unwritten."""
    outputs = _outputs(scores, boxes, threshold, levels, iou, per_level, per_frame)
    keys = scores.new_empty(scores.shape, dtype=torch.int64)
    bounds = tuple(sum(levels[:level]) for level in range(len(levels) + 1))
    launch(
        nms_kernel,
        len(scores),
        *(scores.contiguous(), boxes.contiguous(), threshold, keys, *outputs, iou, per_level, per_frame, bounds),
        CLASSES=scores.shape[2],
        CHUNK=CHUNK,
        SCAN=SCAN,
        num_warps=8,
        maxnreg=MAX_REGISTERS,
    )
    return outputs


nms_op.register_fake(_outputs)
