"""Changes to a whole batch on its device. Both views and the boxes share one geometry."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.batches import Frames, Targets
from ..model.boxes import centres, iou, sides
from .options import Augmentation

DRAWS = {"flip": 1, "zoom": 1, "crop": 2, "shift": 2, "drop": 1, "paste": 1, "visible": 5, "thermal": 3}
DRAWS |= {"invert": 1, "sensor": 7, "focus": 2}
MAX_SHIFT = 32  # Pixels: as far as the hybrids look.
FOCUS = 0.6  # The share of small crops that are placed on a box.


def augment(frames: Frames, targets: Targets, draws: Tensor, how: Augmentation) -> tuple[Frames, Targets]:
    """`draws` (B, sum of DRAWS) are uniform from 0 to 1, and decide all but the pattern of noise."""
    draw = dict(zip(DRAWS, draws.split(list(DRAWS.values()), 1), strict=True))
    if how.paste:
        frames, targets = paste(frames, targets, draw["paste"] < how.paste)
    height, width = (round(side * how.crop) for side in frames.tensors[0].shape[2:])
    scale, flip = how.zoom ** (2 * draw["zoom"] - 1), draw["flip"] < 0.5
    whole, right = frames.extent * scale, frames.extent[:, :1]
    extent = torch.stack([whole[:, 0].clamp(1, width), whole[:, 1].clamp(1, height)], 1).floor()
    x1, y1, x2, y2 = targets.boxes.unbind(-1)
    boxes = torch.stack([torch.where(flip, right - x2, x1), y1, torch.where(flip, right - x1, x2), y2], -1)
    boxes, offset = boxes * scale[..., None], (whole - extent) * draw["crop"]
    if how.crop < 1:
        seen = targets.counted.cumsum(1)
        chosen = targets.counted & (seen == (draw["focus"][:, :1] * seen[:, -1:]).floor() + 1)
        onto = (centres(boxes) * chosen[..., None]).sum(1) - extent * draw["crop"]
        focused = chosen.any(1, keepdim=True) & (draw["focus"][:, 1:] < FOCUS)
        offset = torch.where(focused, onto.clamp_min(0).minimum(whole - extent), offset)
    paired = frames.visible is not None and frames.thermal is not None

    shift = paired * min(how.shift * frames.tensors[0].shape[3], MAX_SHIFT) * (2 * draw["shift"] - 1)
    visible, thermal = frames[:2]
    if visible is not None:
        visible = _resample(visible, frames.extent, scale, offset - shift, flip, (width, height))
        visible = _stored(_lit(visible, draw["visible"], how.light), paired & (draw["drop"] < how.drop))
    if thermal is not None:
        thermal = _resample(thermal, frames.extent, scale, offset, flip, (width, height))
        if how.sensor:
            thermal = _another_sensor(thermal, draw["sensor"], how.sensor)
        thermal = _lit(thermal, draw["thermal"], how.light)
        if how.invert:
            thermal = torch.where(draw["invert"][..., None, None] < how.invert, 255 - thermal, thermal)
        thermal = _stored(thermal, paired & (draw["drop"] > 1 - how.drop / 2))

    moved = targets._replace(boxes=boxes - offset.repeat(1, 2)[:, None], shift=shift)
    return Frames(visible, thermal, extent.long()), _cropped(moved, extent)


def _lit(image: Tensor, draw: Tensor, strength: float) -> Tensor:
    if not strength:
        return image
    gamma, gain, level, *_ = (strength * (2 * draw - 1))[..., None, None].split(1, 1)
    tint = F.pad(strength / 4 * (2 * draw[:, 3:] - 1), (1, 0))[..., None, None]
    return 255 * ((image / 255) ** gamma.exp() * (gain + tint).exp() + level / 4)


def _another_sensor(image: Tensor, draw: Tensor, share: float) -> Tensor:
    """Raw frames are softer and noisier than a camera's own pictures, and one hot thing darkens their window."""
    chosen, blur, stretch, dark, noise, stripes, gamma = draw[..., None, None].split(1, 1)
    soft = F.avg_pool2d(F.pad(image, (1, 1, 1, 1), "replicate"), 3, 1)
    changed = image.lerp(soft, 1.5 * blur - 0.5)
    low, high = changed.amin((2, 3), keepdim=True), changed.amax((2, 3), keepdim=True)
    changed = changed.lerp(255 * (changed - low) / (high - low).clamp_min(64), stretch)
    changed = 255 * (changed.clamp(0, 255) / 255) ** (1.2 * gamma - 0.5).exp()
    changed += 10 * noise**2 * torch.randn_like(image) + 4 * stripes**2 * torch.randn_like(image[:, :, :1])
    changed *= 4 ** -(dark**3)
    return torch.where(chosen < share, changed.clamp(0, 255), image)


def _stored(image: Tensor, dropped: Tensor) -> Tensor:
    return (image * ~dropped[..., None, None]).round().clamp(0, 255).to(torch.uint8)


def _resample(
    canvas: Tensor, extent: Tensor, scale: Tensor, offset: Tensor, flip: Tensor, size: tuple[int, int]
) -> Tensor:
    """Mirrored, scaled and then moved by `-offset`. Past a picture's edge, that edge is repeated."""
    axes = []
    for axis, length in enumerate(canvas.shape[:1:-1]):
        end = extent[:, axis, None]
        source = (torch.arange(size[axis], device=canvas.device) + 0.5 + offset[:, axis, None]) / scale
        source = torch.where(flip & (axis == 0), end - source, source)
        axes.append(2 * source.clamp_min(0.5).minimum(end - 0.5) / length - 1)
    grid = torch.stack(torch.broadcast_tensors(axes[0][:, None], axes[1][:, :, None]), -1)
    sampled = F.grid_sample(canvas.float(), grid, padding_mode="border", align_corners=False)
    return sampled.contiguous(memory_format=torch.channels_last)


def _cropped(targets: Targets, extent: Tensor) -> Targets:
    """A box that keeps less than half of its area is ignored, and one that keeps none becomes padding."""
    boxes = targets.boxes.clamp_min(0).minimum(extent.repeat(1, 2)[:, None])
    present = (targets.counted | targets.ignored) & (boxes[..., 2:] > boxes[..., :2]).all(-1)
    counted = targets.counted & present & (iou(boxes, targets.boxes) >= 0.5)
    padding = torch.arange(4, device=boxes.device) // 2
    boxes = torch.where(present[..., None], boxes, padding)
    return targets._replace(boxes=boxes, counted=counted, ignored=present & ~counted)


def paste(frames: Frames, targets: Targets, chosen: Tensor) -> tuple[Frames, Targets]:
    """Chosen frames get, in both views, the tiny boxes of the frame before, wherever those hide no other box."""
    height, width = frames.tensors[0].shape[2:]
    given = Targets(*(x.roll(1, 0) for x in targets))
    hides = (iou(given.boxes[:, :, None], targets.boxes[:, None]) > 0) & (targets.counted | targets.ignored)[:, None]
    fits = (given.boxes[..., 2:] <= frames.extent[:, None]).all(-1) & (sides(given.boxes).amax(-1) <= width / 12)
    taken = given.counted & chosen & fits & ~hides.any(-1)
    x1, y1, x2, y2 = given.boxes[..., None].unbind(-2)
    x, y = (torch.arange(length, device=taken.device) + 0.5 for length in (width, height))
    columns, rows = (x > x1 - 1) & (x < x2 + 1) & taken[..., None], (y > y1 - 1) & (y < y2 + 1)
    mask = (rows.mT.float() @ columns.float())[:, None] > 0
    visible, thermal = (view if view is None else torch.where(mask, view.roll(1, 0), view) for view in frames[:2])
    added = given._replace(counted=taken, ignored=torch.zeros_like(taken))
    boxes, classes, counted, ignored = (torch.cat(x, 1) for x in zip(targets[:4], added[:4], strict=True))
    return Frames(visible, thermal, frames.extent), Targets(boxes, classes, counted, ignored, targets.shift)
