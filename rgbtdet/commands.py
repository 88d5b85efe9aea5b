"""Each command's flags, and the call that it makes. PyTorch is imported late, so that --help is quick."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tyro.conf import Positional

import rgbtdet
from rgbtdet.data.errors import InputError
from rgbtdet.data.files import new_folder, refuse_to_overwrite, write_json
from rgbtdet.model.config import Modality, ModelConfig, Precision, preset
from rgbtdet.train.options import RecipeName, TrainOptions

if TYPE_CHECKING:
    from rgbtdet.infer.predictor import Predictor

RESULTS = ("detections.json", "labels.json", "settings.json", "calibration.json")


@dataclass(frozen=True, kw_only=True)
class Reporting:
    json: Path | None = None
    """Also write the figures to this file."""

    def run(self) -> None:
        if self.json:
            target = self.json.resolve()
            paths = {name: x.resolve() for name, x in vars(self).items() if isinstance(x, Path) and name != "json"}
            among = [name for name, path in paths.items() if target.is_relative_to(path)]
            taken = target.name in RESULTS if among == ["out"] else among and (target.exists() or "folder" in among)
            if taken or target.is_dir() or target in paths.values():
                raise InputError(
                    f"{self.json} is a folder, or one of this command's inputs or results: give --json a new file"
                )
        figures = self.report()
        if self.json:
            write_json(self.json, figures)
        if failure := self.failure(figures):
            raise InputError(failure)

    def report(self) -> dict[str, Any]:
        """Do the work, show the figures and return them."""
        raise NotImplementedError

    def failure(self, figures: dict[str, Any]) -> str | None:
        """What, in the figures, makes the command end in an error."""
        return None


@dataclass(frozen=True, kw_only=True)
class OnDevice:
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    precision: Precision = "auto"
    """auto is bf16 where it is native; else fp16 on a GPU and fp32 on a CPU."""


@dataclass(frozen=True, kw_only=True)
class Searching(OnDevice):
    weights: Path | None = None
    """From `rgbtdet train`. By default the starter weights, which use the thermal view alone."""
    calibration: Path | None = None
    """From `rgbtdet calibrate`. By default, views are registered by their cameras' focal lengths."""
    tile: bool = True
    """Search frames that are much larger than the model's input in tiles."""
    compile: bool | None = None
    """Use torch.compile. By default, where there are enough frames to repay its minutes."""

    def detector(self) -> "Predictor":
        flags = {name: getattr(self, name) for name in ("device", "precision", "compile", "calibration", "tile")}
        return rgbtdet.load(self.weights, **flags)


@dataclass(frozen=True, kw_only=True)
class OfFiles:
    folder: Positional[Path | None] = None
    """A drone's card, or any folder of pictures and videos. Views are paired by DJI's names or by their folders."""
    visible: Path | None = None
    """A picture, a video, or a folder of them."""
    thermal: Path | None = None
    """The same for the thermal view. Two folders are paired by file name."""


@dataclass(frozen=True, kw_only=True)
class OfPreset:
    model: str = "hybrid"
    """baseline, qa2fdet, coxnet, coxnet-p2, hybrid or hybrid-lite."""
    backbone: str | None = None
    """Any timm backbone with a feature pyramid. By default resnet50, but for hybrid-lite."""
    channels: int | None = None
    """Width of the pyramid and the head. The papers have 256, and hybrid 128."""
    size: tuple[int, int] | None = None
    """Width and height of the input. The presets have 640 512."""
    modality: Modality = "both"

    @property
    def config(self) -> ModelConfig:
        return preset(
            self.model, backbone=self.backbone, channels=self.channels, size=self.size, modality=self.modality
        )


@dataclass(frozen=True, kw_only=True)
class Demo(Reporting):
    """Generate scenes, train a small hybrid on them, score it and draw its detections."""

    out: Path | None = None
    """By default runs/demo, or the next free name after it."""

    def report(self) -> dict[str, Any]:
        from rgbtdet.demo import demo

        return demo(self.out)


@dataclass(frozen=True, kw_only=True)
class Train(TrainOptions, Reporting):
    """Train a detector, scoring it after each epoch."""

    def report(self) -> dict[str, Any]:
        from rgbtdet.train.loop import train
        from rgbtdet.train.run import best_of

        history = train(self)
        return {"best": best_of(history), "last": history[-1]}


@dataclass(frozen=True, kw_only=True)
class Eval(Reporting, Searching):
    """Score weights on a split of a data set, and save the detections in COCO's form."""

    data: Path
    """A data set's folder, as downloaded, or a .toml file that describes one."""
    out: Path | None = None
    """For the detections. By default runs/eval, or the next free name after it."""
    split: str = "val"
    protocol: Literal["tiny", "coco"] | None = None
    """By default, the layout's own."""
    modality: Modality | None = None
    """The views to use. By default, those that the weights were trained on."""

    def report(self) -> dict[str, Any]:
        from rgbtdet.data.splits import open_split
        from rgbtdet.eval import coco_out
        from rgbtdet.eval.evaluate import evaluate
        from rgbtdet.eval.report import show_scores
        from rgbtdet.infer.terminal import say

        refuse_to_overwrite(self.out or new_folder("eval"), coco_out.FILES)
        detector = self.detector()
        views = detector.usable(ModelConfig(modality=self.modality or detector.config.modality).views)
        split = open_split(self.data, self.split, views, detector.calibration)
        scores, split, searched = evaluate(detector, split, self.protocol)
        show_scores(f"{len(split.frames)} frames of {self.split}, {self.protocol or split.layout.protocol}", scores)
        coco_out.write_coco(out := self.out or new_folder("eval"), split, searched)
        say(f"Detections in COCO's form are in {out / coco_out.DETECTIONS}")
        return scores


@dataclass(frozen=True, kw_only=True)
class Score(Reporting):
    """Score saved detections against labels, both in COCO's form."""

    labels: Path
    detections: Path
    protocol: Literal["tiny", "coco"]

    def report(self) -> dict[str, Any]:
        from rgbtdet.eval.files import score_files
        from rgbtdet.eval.report import show_scores

        scores = score_files(self.labels, self.detections, self.protocol)
        show_scores(f"{self.detections}, {self.protocol}", scores)
        return scores


@dataclass(frozen=True, kw_only=True)
class Predict(Reporting, Searching, OfFiles):
    """Search pictures and videos, and write a report, tables and maps. The same command goes on after a stop."""

    out: Path
    threshold: float | None = None
    """The lowest score that is reported. By default, the one with the best F1 when the weights were validated."""
    height: float | None = None
    """The drone's metres above the ground, for files with no rangefinder. By default, those above take-off."""
    lag: float = 0.0
    """Seconds by which a visible video begins after its thermal one."""
    pictures: bool = True
    """Write the report, its frames, and pictures and videos with boxes."""

    def report(self) -> dict[str, Any]:
        from rgbtdet.data.cards import find_inputs
        from rgbtdet.infer.job import predict
        from rgbtdet.infer.searcher import Settings

        inputs, detector = find_inputs(self.folder, self.visible, self.thermal), self.detector()
        settings = Settings(detector.limits(self.threshold).threshold, self.height, self.lag, self.pictures)
        return predict(detector, inputs, self.out, settings)


@dataclass(frozen=True, kw_only=True)
class Calibrate(Reporting, OfFiles):
    """Find how the visible view lies on the thermal one, from a few pairs."""

    out: Path
    """A folder for calibration.json and an overlay to look at."""

    def report(self) -> dict[str, Any]:
        from rgbtdet.data.cards import find_inputs, read_card
        from rgbtdet.infer.calibrate import calibrate

        return calibrate(read_card(find_inputs(self.folder, self.visible, self.thermal)), self.out)


@dataclass(frozen=True, kw_only=True)
class Export(Reporting):
    """Write a detector as an ONNX file, from uint8 frames to boxes."""

    out: Path
    """The .onnx file."""
    weights: Path | None = None
    """By default, the starter weights."""
    size: tuple[int, int] | None = None
    """Width and height of the frames, which the graph does not resize. By default, the model's input."""
    threshold: float | None = None
    """By default, the weights' own."""

    def report(self) -> dict[str, Any]:
        from rgbtdet.infer.export import export
        from rgbtdet.infer.terminal import say

        detector = rgbtdet.load(self.weights, device="cpu", precision="fp32")
        figures = export(detector.engine.model, self.out, detector.limits(self.threshold).threshold, self.size)
        say(f"Wrote {self.out}, for {' and '.join(figures['views'])} frames of {'x'.join(map(str, figures['size']))}")
        return figures


@dataclass(frozen=True, kw_only=True)
class Check(Reporting):
    """Read a whole data set, and show what it holds and what is wrong with it."""

    data: Positional[Path]
    """A data set's folder, as downloaded, or a .toml file that describes one."""
    out: Path | None = None
    """For the contact sheets. By default runs/check, or the next free name after it."""
    calibration: Path | None = None

    def report(self) -> dict[str, Any]:
        from rgbtdet.data.registration import load_calibration
        from rgbtdet.train.check import check

        cameras = load_calibration(self.calibration) if self.calibration else None
        return check(self.data, self.out or new_folder("check"), cameras)

    def failure(self, figures: dict[str, Any]) -> str | None:
        broken = sum(len(split["broken"]) for split in figures["splits"].values())
        return f"{broken} frames cannot be read, which would stop a training: see above" if broken else None


@dataclass(frozen=True, kw_only=True)
class Info(Reporting, OfPreset):
    """Count a preset's parameters and arithmetic, by module."""

    def report(self) -> dict[str, Any]:
        from rgbtdet.bench.cost import cost, show_cost

        figures = cost(self.config)
        show_cost(self.model, self.config, figures)
        return figures


@dataclass(frozen=True, kw_only=True)
class Doctor(Reporting):
    """Show versions and the device, and check each kernel against its reference."""

    def report(self) -> dict[str, Any]:
        _interpret_without_gpu()
        from rgbtdet.bench.doctor import doctor

        return doctor()

    def failure(self, figures: dict[str, Any]) -> str | None:
        failed = ", ".join(row["name"] for row in figures["kernels"] if row["ok"] is False)
        return failed and f"{failed} failed the check: use --device cpu, and report the table above"


@dataclass(frozen=True, kw_only=True)
class Bench(Reporting, OfPreset, OnDevice):
    """Time the kernels, a model's inference or its training step: eager, compiled and ours. Or count launches."""

    what: Positional[Literal["kernels", "model", "train", "counts"]]
    batch: tuple[int, ...] | None = None
    """Batch sizes. By default 1 (and more on a GPU); 8 for training."""
    variants: tuple[Literal["eager", "compiled", "ours", "uncompiled"], ...] = (
        "eager",
        "compiled",
        "ours",
        "uncompiled",
    )
    """`compiled` and `ours` take minutes to compile. `uncompiled` is a model's default path in a short job."""
    seconds: float = 5.0
    """About how long to time each model row."""
    records: Path | None = None
    """Merge the rows into this folder's file for the device. The project's is bench/results."""

    def report(self) -> dict[str, Any]:
        from rgbtdet.bench.records import keep
        from rgbtdet.bench.suite import benchmark
        from rgbtdet.bench.timing import Plan
        from rgbtdet.model.speed import choose_speed

        plan = Plan(choose_speed(self.device, self.precision), self.variants, self.seconds)
        record = benchmark(self.what, self.model, self.config, self.batch, plan)
        if self.records:
            keep(record, self.records)
        return record


@dataclass(frozen=True, kw_only=True)
class Profile(Reporting, OfPreset, OnDevice):
    """Write a torch.profiler trace with a range per paper module, and list the costliest operations."""

    out: Path
    batch: int = 1
    compile: bool = False
    """Profile the compiled fast path, in which the modules' ranges no longer exist."""
    train: bool = False
    """Profile a training step. The modules' ranges cover its forward pass."""

    def report(self) -> dict[str, Any]:
        from rgbtdet.bench.profile import profile
        from rgbtdet.model.speed import choose_speed

        speed = choose_speed(self.device, self.precision, self.compile)
        return profile(self.config, speed, self.batch, self.out, self.train)


@dataclass(frozen=True, kw_only=True)
class Study(Reporting, OnDevice):
    """Train and measure what the papers' tables and figures need. The same command goes on where it stopped."""

    what: Positional[Literal["ablation", "misalignment", "delay", "internals"]]
    data: Path
    out: Path
    """Studies in one folder share their trained models."""
    tables: tuple[str, ...] = ()
    """For ablation: qa2fdet-4 to -6, coxnet-iv to -ix, and hybrid. By default, all of the papers'."""
    models: tuple[str, ...] = ()
    """For the other studies: presets, or rows such as qa2fdet-v1. By default, those in the papers."""
    seeds: tuple[int, ...] = (0, 1, 2)
    backbone: str | None = None
    channels: int | None = None
    size: tuple[int, int] | None = None
    epochs: int = 12
    batch: int = 8
    accumulate: int = 1
    recipe: RecipeName = "modern"
    """`paper` trains as the papers did."""
    holdout: float = 0.0
    """Score on this fraction of train, held out, so that val stays a test."""
    pretrained: bool = True
    compile: bool | None = None
    """Use torch.compile in training. By default, on a GPU."""

    def report(self) -> dict[str, Any]:
        from rgbtdet.bench import ablation, internals, robustness, study
        from rgbtdet.bench.timing import Plan
        from rgbtdet.model.speed import choose_speed

        if self.models if self.what == "ablation" else self.tables:
            raise InputError("ablation takes --tables, and the other studies take --models")
        study.require_known(self.tables, self.models)
        shared = {name: x for name, x in vars(self).items() if name in TrainOptions.__dataclass_fields__}
        with study.opened(TrainOptions(**shared, score_every=self.epochs), self.seeds) as run:
            if self.what == "ablation":
                return ablation.ablation(run, self.tables, Plan(choose_speed(self.device, self.precision), seconds=1))
            studies = {"misalignment": robustness.misalignment, "delay": robustness.delay}
            return studies.get(self.what, internals.internals)(run, self.models)


def _interpret_without_gpu() -> None:
    """Triton reads this when it is imported."""
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
