import json
import shutil
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from PIL import Image

from rgbtdet.bench.inputs import random_model, scene_batches
from rgbtdet.bench.internals import low_share
from rgbtdet.bench.robustness import Moved
from rgbtdet.bench.study import MODELS, TABLES
from rgbtdet.data.scenes import write_scenes
from rgbtdet.data.sequences import sequences
from rgbtdet.data.splits import open_split
from rgbtdet.eval.files import score_files
from rgbtdet.model.config import miniature
from rgbtdet.model.speed import Speed
from rgbtdet.train.step import Trainer

from arranged import arrange
from helpers import CPU

SMALL = ["--backbone", "test_resnet", "--channels", 16, "--size", 96, 64, "--no-pretrained", "--device", "cpu"]


@pytest.fixture(scope="module")
def flights(tmp_path_factory):
    root = tmp_path_factory.mktemp("flights")
    write_scenes(root, "train", 8, (96, 64))
    write_scenes(root, "val", 24, (96, 64), sequence=12)
    return root


@pytest.mark.parametrize("paper", ["qa2fdet", "coxnet", "hybrid"])
def test_every_row_takes_a_step_and_no_two_compute_the_same(paper):
    """All start from one seed, so rows that differ only in their losses have the same weights."""
    assert {model for table in TABLES.values() for model, _ in table.rows.values()} == set(MODELS)
    results = {}
    for name, config in MODELS.items():
        if name.startswith(paper):
            model = random_model(replace(miniature(config), size=(160, 96)))
            trainer, before = Trainer(model, Speed(CPU), "paper", 9, pretrained=False), model.head.scales.clone()
            [(frames, targets)] = scene_batches(model.config, 2, 1, CPU)
            larger = targets._replace(boxes=targets.boxes + torch.tensor([0, 0, 14, 22]))  # Then the rules can differ.
            results[name] = len(trainer.parameters), sum(trainer.step(frames, larger).values()).item()
            assert all(p.grad is not None and p.grad.isfinite().all() for p in trainer.parameters), name
            assert not model.head.scales.equal(before), name
    assert [(a, b) for a, b in combinations(results, 2) if results[a] == pytest.approx(results[b])] == []


def test_studies_share_their_runs_and_go_on(cli, flights, tmp_path):
    flags = ["--data", flights, "--out", tmp_path, "--epochs", 1, *SMALL, "--seeds", 0]
    assert cli("study", "ablation", "--tables", "coxnet-vi", *flags)[1].count("== coxnet") == 3
    table = json.loads((tmp_path / "coxnet-vi.json").read_text())
    assert "One seed" in table["method"]
    assert [row["row"] for row in table["rows"]] == ["AAM", "DSR", "AAM, DSR"]
    assert "the paper's AP50" not in table["rows"][0]
    assert table["rows"][0]["GMAC"] < table["rows"][2]["GMAC"]
    for study in ("delay", "misalignment", "internals"):
        status, out, _ = cli("study", study, "--models", "coxnet", *flags)
        assert (status, "== coxnet" in out) == (0, False)
    assert "the 4 of them" in (tmp_path / "delay.md").read_text("utf-8")
    assert {"translation.png", "rotation.md", "internals.json"} <= {path.name for path in tmp_path.iterdir()}
    assert cli("study", "internals", "--models", "qa2fdet", "hybrid", *flags)[0] == 0
    assert len(json.loads((tmp_path / "internals.json").read_text())["rows"]) == 11
    assert (tmp_path / "runs/qa2fdet/seed-0/internals-1.png").exists()
    assert "--batch was 8 and is 4" in cli("study", "delay", *flags, "--batch", 4)[2]


def test_a_study_can_leave_val_alone(cli, flights, tmp_path):
    flags = ["--data", flights, "--out", tmp_path, "--epochs", 1, *SMALL, "--seeds", 0, "--holdout", 0.25]
    assert cli("study", "internals", "--models", "hybrid-no-gsa", *flags)[0] == 0
    assert "2 frames held out of train" in (tmp_path / "internals.md").read_text("utf-8")


def test_sequences_are_cut_where_the_scene_changes(flights, scenes):
    assert [len(x) for x in sequences(open_split(flights, "val").frames[::-1])] == [12, 12]
    assert [len(x) for x in sequences(open_split(scenes, "train").frames)] == [1] * 8


def test_only_the_visible_view_moves_and_by_the_networks_pixels(scenes):
    frame = open_split(scenes, "val").frames[0]
    before, after = frame.load().pair, Moved(frame, 0, (48, 32), distance=4).load().pair
    assert after.thermal == before.thermal
    np.testing.assert_array_equal(np.asarray(after.visible)[:, 8:], np.asarray(before.visible)[:, :-8])


def test_the_low_frequency_share():
    chequered = (-1.0) ** (torch.arange(16)[:, None] + torch.arange(20))[None, None]
    assert (low_share(chequered**2), low_share(chequered)) == pytest.approx((1, 0), abs=0.01)


@pytest.mark.parametrize("layout", ["VTUAV-det", "LLVIP"])
def test_eval_saves_detections_that_score_the_same(cli, scenes, weights, tmp_path, layout):
    data, out = arrange(open_split(scenes, "val"), tmp_path / "data", layout, "val"), tmp_path / "out"
    assert cli("eval", "--data", data, "--weights", weights, "--out", out, "--json", tmp_path / "scores")[0] == 0
    found = json.loads((out / "detections.json").read_text())
    ids = ({100, 101, 102, 103}, {7}) if layout == "VTUAV-det" else ({1, 2, 3, 4}, {0})
    assert ({x["image_id"] for x in found}, {x["category_id"] for x in found}) == ids
    labels = data / "val_ir.json" if layout == "VTUAV-det" else out / "labels.json"
    assert (
        score_files(labels, out / "detections.json", "coco")["AP"]
        == json.loads((tmp_path / "scores").read_text())["AP"]
    )
    assert "holds an earlier run" in cli("eval", "--data", data, "--weights", weights, "--out", out)[2]


def test_check_finds_what_is_wrong(cli, tmp_path):
    for split in ("train", "val"):
        write_scenes(data := tmp_path / "data", split, 6, (320, 256))
    for path in data.glob("val/visible/*.jpg"):
        Image.open(path).rotate(0, translate=(12, -9)).save(path)
    shutil.copy(data / "train/thermal/00001.jpg", data / "val/thermal/00004.jpg")
    (data / "train/visible/00002.jpg").write_bytes(b"")
    (data / "train/visible/00003.jpg").unlink()
    status, _, err = cli("check", data, "--out", tmp_path / "out", "--json", tmp_path / "figures")
    assert (status, "1 frames cannot be read" in err) == (1, True)
    figures = json.loads((tmp_path / "figures").read_text())
    train, val = figures["splits"].values()
    assert figures["in_two_splits"] == [[str(data / "train/thermal/00001.jpg"), str(data / "val/thermal/00004.jpg")]]
    assert (train["frames"], len(train["broken"]), len(train["notices"])) == (5, 1, 2)
    assert val["classes"]["person"] == len(json.loads((data / "val_thermal.json").read_text())["annotations"])
    assert (val["offset"]["x"], val["offset"]["y"]) == pytest.approx((12, -9), abs=3.5)
    assert (tmp_path / "out/val.jpg").exists()
    assert "also trained on" in cli("train", "--data", data, "--out", tmp_path / "run", *SMALL)[2]
