import pytest
import torch

from rgbtdet.bench.inputs import scene_batches
from rgbtdet.data.batches import Frames, Targets
from rgbtdet.train.augment import DRAWS, augment
from rgbtdet.train.options import Augmentation

from helpers import DEVICE, small


def draws_for(batch):
    return torch.rand(batch, sum(DRAWS.values()), device=DEVICE)


def test_the_papers_augmentation_is_an_exact_mirror_of_half_the_frames():
    [(frames, targets)] = scene_batches(small("baseline"), 2, 1, DEVICE)
    frames.extent[:] = torch.tensor([90, 60])
    targets = targets._replace(boxes=targets.boxes * 0.9)
    draws = draws_for(2)
    draws[:, 0] = torch.tensor([0.49, 0.51])
    changed, moved = augment(frames, targets, draws, Augmentation())
    for before, after in zip(frames[:2], changed[:2], strict=True):
        assert after[0, :, :60, :90].equal(before[0, :, :60, :90].flip(-1))
        assert after[1, :, :60, :90].equal(before[1, :, :60, :90])
    assert changed.extent.equal(frames.extent)
    assert moved.counted.equal(targets.counted)
    x1, y1, x2, y2 = targets.boxes[0, targets.counted[0]].T
    torch.testing.assert_close(moved.boxes[0, moved.counted[0]], torch.stack([90 - x2, y1, 90 - x1, y2], 1))


def white_boxes(batch):
    """Frames that are black but for one box each, which is white in both views."""
    corners = torch.randint(40, (batch, 1, 2), device=DEVICE)
    boxes = torch.cat([corners, corners + torch.randint_like(corners, 5, 9)], -1)
    canvas = torch.zeros(batch, 1, 64, 96, dtype=torch.uint8, device=DEVICE)
    for picture, (x1, y1, x2, y2) in zip(canvas, boxes[:, 0].tolist(), strict=True):
        picture[:, y1:y2, x1:x2] = 255
    counted = torch.ones(batch, 1, dtype=torch.bool, device=DEVICE)
    extent = torch.tensor([[80, 64]] * batch, device=DEVICE)
    targets = Targets(boxes.float(), counted.long(), counted, ~counted, torch.zeros_like(extent).float())
    return Frames(canvas.repeat(1, 3, 1, 1), canvas, extent), targets


@pytest.mark.parametrize(
    "how", [Augmentation(zoom=1.6, crop=0.75), Augmentation(paste=1), Augmentation(zoom=1.3, paste=0.5)]
)
def test_boxes_follow_their_pixels_in_both_views(how):
    frames, targets = augment(*white_boxes(64), draws_for(64), how)
    assert frames.visible[:, :1].equal(frames.thermal)
    for picture, (width, height), boxes, _, counted, ignored in zip(
        frames.thermal, frames.extent, *targets[:4], strict=True
    ):
        boxes, light = boxes[counted | ignored], picture[0, :height, :width] / 255
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
        assert light.sum().item() == pytest.approx(areas.sum().item(), rel=0.2, abs=4)
        for x1, y1, x2, y2 in boxes[areas > 30].tolist():
            assert light[round(y1) + 1 : round(y2) - 1, round(x1) + 1 : round(x2) - 1].mean() > 0.9
    assert (targets.counted.sum(1).max() == 2) == bool(how.paste)


def test_only_the_visible_view_is_shifted_and_never_both_dropped():
    given, draws = white_boxes(64), draws_for(64)
    plain, boxes = augment(*given, draws, Augmentation())
    shifted, same = augment(*given, draws, Augmentation(shift=0.05))
    assert shifted.thermal.equal(plain.thermal)
    assert same.boxes.equal(boxes.boxes)
    assert not shifted.visible.equal(plain.visible)
    black = torch.stack([x.flatten(1).amax(1) == 0 for x in augment(*given, draws, Augmentation(drop=0.5))[0][:2]])
    assert black.any(1).all()
    assert not black.all(0).any()
    alone = augment(given[0]._replace(visible=None), given[1], draws, Augmentation(drop=0.5, shift=0.05))[0]
    assert alone.thermal.equal(plain.thermal)


def test_small_crops_mostly_hold_a_box_and_shift_by_what_they_say():
    frames, targets = augment(*white_boxes(256), draws_for(256), Augmentation(crop=0.25))
    assert frames.thermal.shape[2:] == (16, 24)
    assert 0.55 < (targets.counted | targets.ignored).float().mean() < 0.9
    frames, targets = augment(*white_boxes(64), draws_for(64), Augmentation(shift=0.05))
    x = torch.arange(96, device=DEVICE)
    middles = [(view[:, 0].sum(1) * x).sum(1) / view[:, 0].sum((1, 2)) for view in frames[:2]]
    clear = ((targets.boxes[:, 0, 0] > 6) & (targets.boxes[:, 0, 2] < 74)) & (targets.boxes[:, 0, 1] > 6)
    torch.testing.assert_close((middles[0] - middles[1])[clear], targets.shift[clear, 0], atol=0.05, rtol=0)
