"""`study internals`: what each stage does to the features, in QA²FDet's Table 8 and in pictures."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from ..data.batches import Frames, Targets, stack_targets, to_device
from ..data.files import write_atomically
from ..data.splits import Example, Frame
from ..data.threads import prefetch
from ..infer.predictor import Predictor
from ..infer.terminal import tracked
from ..kernels.dct_pool import BLOCK, basis_and_radius
from ..kernels.haar import dwt
from ..model.assign import assign
from ..model.detector import Detector, Output
from ..model.head import collect
from ..model.losses import achieved_iou
from ..train.loader import fitted_frame
from ..train.plots import png
from .findings import publish
from .study import Study

LOW = 0.25  # The frequencies that count as low, on Eq. 1's scale. The paper does not say.
PICTURES = 3  # Of the frames with most boxes.
PUBLISHED = {
    "SDE: low-frequency share of energy, before": 0.642,
    "SDE: low-frequency share of energy, after": 0.509,
    "SDE: response in boxes over outside, before": 1.360,
    "SDE: response in boxes over outside, after": 1.910,
    "CCM: cosine of the views in boxes, before": 0.438,
    "CCM: cosine of the views in boxes, after": 0.572,
    "QPE: correlation with its target, visible": 0.681,
    "QPE: correlation with its target, thermal": 0.714,
    "QPE: quality in boxes over outside, visible": 2.170,
    "QPE: quality in boxes over outside, thermal": 2.450,
    "PGF: gates that favour the better view": 0.768,
}


class Seen(NamedTuple):
    """One frame's way through the model."""

    frames: Frames
    targets: Targets
    output: Output
    calls: dict[str, tuple[Any, Any]]  # Each module's arguments and result, by its path.


def internals(study: Study, models: Sequence[str]) -> dict[str, Any]:
    columns = {}
    for model in models or ("qa2fdet", "coxnet"):
        columns[model] = [study.measured(model, seed, "internals", partial(_means, study)) for seed in study.seeds]
        detector = study.predictor(model, study.seeds[0]).engine.model
        for number, frame in enumerate(sorted(study.split.frames, key=lambda x: -len(x.labels.boxes))[:PICTURES], 1):
            picture = png(_sheet(detector, _watch(detector, frame.load())))
            write_atomically(study.trained(model, study.seeds[0]) / f"internals-{number}.png", picture)
    rows = [
        {"statistic": key}
        | {model: [run[key] for run in runs] for model, runs in columns.items() if key in runs[0]}
        | ({"the paper's": [PUBLISHED[key]]} if study.data_set == "RGBTDronePerson" and key in PUBLISHED else {})
        for key in dict.fromkeys(key for runs in columns.values() for key in runs[0])
    ]
    note = "Each is a mean over the frames with boxes, at the finest level; QPE's correlation is over all levels. "
    note += f"Pictures of each stage are runs/MODEL/seed-{study.seeds[0]}/internals-N.png."
    return publish(study, "internals", "QA²FDet's Table 8: what the stages do", rows, None, note)


@torch.no_grad()
def _watch(model: Detector, example: Example) -> Seen:
    device, calls = next(model.parameters()).device, {}
    frames, labels = fitted_frame(example, model.config.size)
    frames, targets = to_device(frames, device), to_device(stack_targets([labels], len(labels.boxes) + 1), device)
    hooks = [
        module.register_forward_hook(lambda _, given, result, path=path: calls.update({path: (given, result)}))
        for path, module in model.named_modules()
    ]
    output = model.eval()(frames)
    for hook in hooks:
        hook.remove()
    return Seen(frames, targets, output, calls)


def _means(study: Study, predictor: Predictor) -> dict[str, float]:
    model, values = predictor.engine.model, defaultdict(list)
    frames = [frame for frame in study.split.frames if not frame.labels.ignored.all()]
    for example in tracked(prefetch(Frame.load, frames), len(frames), "looking inside"):
        for key, value in _statistics(model, _watch(model, example)):
            if value.isfinite():
                values[key].append(value.item())
    return {key: fmean(x) for key, x in values.items()}


def _statistics(model: Detector, seen: Seen) -> Iterator[tuple[str, Tensor]]:
    calls, targets, grid = seen.calls, seen.targets, seen.output.grid
    level = grid.levels[0]
    boxes = grid.covered(targets.boxes, targets.counted)[0, : grid.counts[0]].view(len(level.y), len(level.x))

    def contrast(f: Tensor) -> Tensor:
        inside = F.adaptive_max_pool2d(boxes[None].float(), f.shape[-2:])[0] > 0
        return response(f)[inside].mean() / response(f)[~inside].mean()

    for view in model.config.views if model.config.sde else ():
        (_, before), after = calls[f"streams.{view}.sde"]
        for name, measure in (
            ("low-frequency share of energy", low_share),
            ("response in boxes over outside", contrast),
        ):
            yield f"SDE: {name}, before", measure(before[0])
            yield f"SDE: {name}, after", measure(after[0])
    for stage in ("ccm", "aam"):
        if f"fusion.0.{stage}" in calls:
            (visible, thermal), aligned = calls[f"fusion.0.{stage}"]
            for when, f in (("before", visible), ("after", aligned)):
                cosine = F.cosine_similarity(f, thermal)[0]
                yield f"{stage.upper()}: cosine of the views in boxes, {when}", cosine[boxes].mean()
    for view in model.config.views if model.config.qpe else ():
        maps = [calls[f"fusion.{i}.qpe.{view}"][1] for i in range(len(grid.levels))]
        prior = collect(maps, model.head.coding, grid)
        assert prior.quality is not None
        target = achieved_iou(prior, assign(prior, grid, targets, model.config.assignment))
        yield f"QPE: correlation with its target, {view}", torch.cat([prior.quality, target], 2)[0].T.corrcoef()[0, 1]
        yield f"QPE: quality in boxes over outside, {view}", contrast(maps[0].quality)
    if model.config.qpe and model.config.pgf != "none":
        _, _, q_visible, q_thermal = calls["fusion.0.merge"][0]
        w_visible, w_thermal = (calls[f"fusion.0.merge.gates.{i}"][1].mean(1, keepdim=True) for i in range(2))
        agree = (q_thermal - q_visible).sign() == (w_thermal - w_visible).sign()
        yield "PGF: gates that favour the better view", agree.float().mean()


def response(f: Tensor) -> Tensor:
    return f[0].float().abs().mean(0)


def low_share(f: Tensor) -> Tensor:
    """Over the map's whole 8x8 blocks."""
    whole = f[..., : f.shape[-2] // BLOCK * BLOCK, : f.shape[-1] // BLOCK * BLOCK].float()
    basis, rho = basis_and_radius(whole)
    energy = (basis @ rearrange(whole, "b c (h i) (w j) -> (b c h w) i j", i=BLOCK, j=BLOCK) @ basis.T).square()
    return energy[:, rho <= LOW].sum() / energy.sum()


@torch.no_grad()
def _panels(model: Detector, seen: Seen) -> Iterator[tuple[str, Tensor]]:
    """The finest level's maps, in the order that they are made."""
    calls, fusion = seen.calls, "fusion.0"
    for view in model.config.views:
        yield view, getattr(seen.frames, view)[0].movedim(0, -1).squeeze(-1)
    for view in model.config.views:
        for stage in ("fpn", "sde"):
            if path := calls.get(f"streams.{view}.{stage}"):
                yield f"{view} after {stage.upper()}", response(path[1][0])
    if model.config.clfm == "wavelet":
        upsampled = calls.get(f"{fusion}.clfm.deconv", (None, calls[f"{fusion}.clfm"][0][0]))[1]
        for view, f in (("visible", upsampled), ("thermal", calls[f"{fusion}.clfm"][0][1])):
            yield from (
                (f"{view} {name}", response(x)) for name, x in zip(("LL", "LH", "HL", "HH"), dwt(f), strict=True)
            )
        yield "CLFM's gate", calls[f"{fusion}.clfm.gate"][1][0].sigmoid().mean(0)
    for view in model.config.views if model.config.qpe else ():
        yield f"{view} quality", calls[f"{fusion}.qpe.{view}"][1].quality[0, 0]
    if model.config.aam != "none":
        yield from zip(("offset in x", "offset in y"), calls[f"{fusion}.aam.offsets"][1][0].unbind(-1), strict=True)
    for i, view in enumerate(model.config.views if model.config.pgf != "none" else ()):
        yield f"{view} gate", calls[f"{fusion}.merge.gates.{i}"][1][0].mean(0)
    if model.config.trust:
        yield "trust in visible", model.get_submodule(f"{fusion}.merge").share(*calls[f"{fusion}.merge"][0])[0, 0]  # type: ignore[operator]
    for stage, name in {"clfm": "CLFM", "ccm": "CCM", "aam": "AAM", "merge": "fusion", "dsr": "DSR"}.items():
        if f"{fusion}.{stage}" in calls:
            yield f"after {name}", response(calls[f"{fusion}.{stage}"][1])


def _sheet(model: Detector, seen: Seen) -> Figure:
    panels, (width, height) = list(_panels(model, seen)), model.config.size
    rows = -(-len(panels) // 4)
    figure = Figure(figsize=(16, rows * (0.3 + 3.4 * height / width)), layout="constrained")
    for place, (title, values) in enumerate(panels, 1):
        axes, photo = figure.add_subplot(rows, 4, place), values.dtype == torch.uint8
        shown = axes.imshow(values.numpy(force=True), "gray" if photo else "magma", extent=(0, width, height, 0))
        if not photo:
            figure.colorbar(shown, shrink=0.8)
        for x1, y1, x2, y2 in seen.targets.boxes[seen.targets.counted].tolist():
            axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color="lime", linewidth=0.5))
        axes.set(title=title, xticks=[], yticks=[])
    return figure
