"""A detector as one ONNX graph in standard operators, from uint8 frames to boxes."""

import json
import logging
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import kernels
from ..data.batches import Frames
from ..data.errors import InputError
from ..data.files import write_atomically
from ..model.detector import Detector
from .engine import Limits

OPSET = 18
PER_CLASS = 1000
# The number of boxes that are kept depends on the frame, so this part is written in ONNX itself.
SELECTION = """
<ir_version: 10, opset_import: ["" : {opset}]>
selection (float[1, {cells}, 4] all_boxes, float[1, {classes}, {cells}] all_scores)
    => (float[N, 4] boxes, float[N] scores, int64[N] labels)
<int64[1] most = {{{most}}}, float[1] iou = {{{iou}}}, float[1] floor = {{{threshold:.9f}}},
 int64 class_column = {{1}}, int64[2] cell_columns = {{0, 2}}>
{{
    kept = NonMaxSuppression(all_boxes, all_scores, most, iou, floor)
    unsorted = GatherND(all_scores, kept)
    count = Shape(unsorted)
    scores, order = TopK(unsorted, count)
    ranked = Gather(kept, order)
    cells = Gather<axis = 1>(ranked, cell_columns)
    boxes = GatherND(all_boxes, cells)
    labels = Gather<axis = 1>(ranked, class_column)
}}
"""


class Network(nn.Module):
    """From frames (1, H, W, C) to every cell's box (1, N, 4) and scores (1, K, N)."""

    def __init__(self, model: Detector, size: tuple[int, int]) -> None:
        super().__init__()
        self.model, self.size = model, size

    def forward(self, *frames: Tensor) -> tuple[Tensor, Tensor]:
        # TensorRT takes uint8 only straight into a cast.
        views = {view: x.float().movedim(-1, 1) for view, x in zip(self.model.config.views, frames, strict=True)}
        extent = torch.tensor([self.size])
        head = self.model(Frames(views.get("visible"), views.get("thermal"), extent)).head
        boxes = head.boxes.clamp_min(0).minimum(extent.repeat(1, 2).float())
        solid = (boxes[..., 2:] - boxes[..., :2]).amin(-1, keepdim=True) > 0
        return boxes, torch.where(solid, head.logits.sigmoid(), -1).mT


def export(model: Detector, path: Path, threshold: float, size: tuple[int, int] | None = None) -> dict[str, Any]:
    """`size` is the width and height of the frames, which are not resized. By default, the model's input."""
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise InputError("exporting needs ONNX: pip install 'rgbtdet[onnx]'")
    if path.exists():
        raise InputError(f"{path} exists: name a new file with --out")
    import onnx

    config = replace(model.config, size=size or model.config.size)
    channels = {view: 3 if view == "visible" else 1 for view in config.views}
    frames = tuple(torch.zeros(1, *config.size[::-1], count, dtype=torch.uint8) for count in channels.values())
    names = ["all_boxes", "all_scores"]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with kernels.backend("reference"), torch.no_grad():
        network = Network(model, config.size).eval()
        cells = network(*frames)[0].shape[1]
        program = torch.onnx.export(
            network, frames, input_names=list(channels), output_names=names, opset_version=OPSET, verbose=False
        )
    assert program is not None
    dense = program.model_proto
    for node in dense.graph.node:
        del node.metadata_props[:]  # Stack traces, which hold the user's paths.
    facts = {"classes": len(config.classes), "iou": float(config.nms_iou), "threshold": Limits(threshold).threshold}
    selection = onnx.parser.parse_model(SELECTION.format(opset=OPSET, cells=cells, most=PER_CLASS, **facts))
    selection.ir_version = dense.ir_version
    whole = onnx.compose.merge_models(dense, selection, [(name, name) for name in names], producer_name="rgbtdet")
    metadata = {"classes": config.classes, "size": config.size, "views": config.views, "threshold": threshold}
    onnx.helper.set_model_props(whole, {key: json.dumps(value) for key, value in metadata.items()})
    onnx.checker.check_model(whole)
    write_atomically(path, whole.SerializeToString())
    return metadata | {"operators": sorted({node.op_type for node in whole.graph.node})}
