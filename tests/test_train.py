import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from rgbtdet import InputError
from rgbtdet.bench.inputs import scene_batches
from rgbtdet.data.files import write_atomically
from rgbtdet.data.layouts import open_split
from rgbtdet.model.detector import Detector
from rgbtdet.model.speed import Speed
from rgbtdet.model.weights import load_weights
from rgbtdet.train.loader import Loader, augmented, hold_out
from rgbtdet.train.loop import train
from rgbtdet.train.options import TrainOptions
from rgbtdet.train.recipes import make_recipe
from rgbtdet.train.step import Trainer

from helpers import CPU, small

SMALL = ["--backbone", "test_resnet", "--channels", 16, "--size", 96, 64, "--no-pretrained", "--device", "cpu"]


@pytest.fixture
def options(scenes, tmp_path):
    return TrainOptions(scenes, tmp_path / "run", epochs=2, batch=4, pretrained=False, device="cpu")


@pytest.mark.parametrize(("name", "rate", "start"), [("qa2fdet", 0.005, 1 / 3), ("coxnet", 0.01, 0.001)])
def test_the_papers_recipes(name, rate, start):
    recipe = make_recipe("paper", Detector(small(name)), 12 * 1000, pretrained=True)
    [group] = recipe.optimiser.param_groups
    assert (group["lr"], group["momentum"], group["weight_decay"], recipe.max_norm) == (rate, 0.9, 1e-4, 35)
    factors = [recipe.schedule(step) for step in (0, 250, 500, 7999, 8000, 10999, 11000)]
    assert factors == pytest.approx([start, (1 + start) / 2, 1, 1, 0.1, 0.1, 0.01])
    short = make_recipe("paper", Detector(small(name)), 100, pretrained=True)
    assert short.schedule(24) < short.schedule(25) == (recipe.schedule(25) if name == "qa2fdet" else 1)


@pytest.mark.parametrize(
    ("name", "recipe", "dtype"),
    [("qa2fdet", "paper", torch.float32), ("coxnet", "paper", torch.float16), ("hybrid", "modern", torch.bfloat16)],
)
def test_the_loss_falls(name, recipe, dtype):
    trainer = Trainer(Detector(small(name)), Speed(CPU, dtype), recipe, steps=40, pretrained=False)
    [batch] = scene_batches(trainer.model.config, 2, 1, CPU)
    history = [sum(trainer.step(*batch).values()).item() for _ in range(40)]
    assert history[-1] < 0.8 * history[0]


@pytest.mark.parametrize(
    ("name", "recipe", "stock"), [("coxnet", "modern", 2), ("coxnet", "paper", 0), ("qa2fdet", "modern", 0)]
)
def test_only_modern_geoshape_starts_from_stock_assignment(name, recipe, stock):
    trainer = Trainer(Detector(small(name)), Speed(CPU), recipe, steps=8, pretrained=False)
    losses, flags = trainer.losses, []
    trainer.losses = lambda *arguments: flags.append(arguments[2].item()) or losses(*arguments)
    for batch in scene_batches(trainer.model.config, 1, 3, CPU):
        trainer.step(*batch)
    assert flags == [True] * stock + [False] * (3 - stock)


def test_a_flip_moves_both_views_and_the_boxes(scenes):
    frame = open_split(scenes, "train").frames[0]
    (pair, labels), (mirrored, moved) = (augmented(frame, (200, 128), flip) for flip in (False, True))
    assert pair.size == (192, 128)
    np.testing.assert_allclose(labels.boxes, 2 * frame.labels.boxes)
    np.testing.assert_allclose(moved.boxes, labels.boxes[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (192, 0, 192, 0))
    for image, other in zip(pair, mirrored, strict=True):
        np.testing.assert_array_equal(np.fliplr(image), other)


def test_epochs_differ_in_order_but_not_in_shape(scenes):
    loader = Loader(open_split(scenes, "train"), (96, 64), batch=3, seed=0)
    first, second = ([targets.boxes for _, targets in loader.epoch(number)] for number in (1, 2))
    assert [boxes.shape for boxes in first + second] == [(3, loader.slots, 4)] * 4
    assert not torch.equal(first[0], second[0])


def test_holding_out_splits_train(scenes):
    split = open_split(scenes, "train")
    kept, held = ({frame.paths for frame in part.frames} for part in hold_out(split, 0.25))
    assert (len(kept), len(held), len(kept | held)) == (6, 2, 8)


def test_train_then_eval(cli, scenes, tmp_path):
    run = tmp_path / "run"
    command = ["train", "--data", scenes, "--out", run, "--model", "coxnet", "--epochs", 2, *SMALL]
    status, out, _ = cli(*command)
    assert status == 0
    assert "picked on val" in out
    files = {path.name: path.read_bytes() for path in run.iterdir()}
    assert set(files) == {"best.safetensors", "last.safetensors", "metrics.jsonl", "curves.png", "settings.json"}
    epochs = [json.loads(line) for line in files["metrics.jsonl"].splitlines()]
    assert [epoch["epoch"] for epoch in epochs] == [1, 2]
    config = load_weights(run / "last.safetensors").model.config
    assert (config.classes, config.size, config.clfm) == (("person",), (96, 64), "wavelet")

    scores = tmp_path / "scores.json"
    assert cli("eval", "--data", scenes, "--weights", run / "last.safetensors", "--json", scores)[0] == 0
    assert json.loads(scores.read_text()).items() <= epochs[-1].items()

    status, _, err = cli(*command)
    assert status == 1
    assert "holds an earlier run" in err
    assert {path.name: path.read_bytes() for path in run.iterdir()} == files


def test_one_seed_gives_one_result(options):
    folders = [train(replace(options, out=options.out / name), small("hybrid")).folder for name in "ab"]
    assert len({(folder / "last.safetensors").read_bytes() for folder in folders}) == 1


def test_a_thermal_only_set_with_a_holdout_needs_no_val(options, tmp_path):
    data = shutil.copytree(options.data, tmp_path / "data", ignore=shutil.ignore_patterns("visible", "val*"))
    run = train(replace(options, data=data, holdout=0.25, epochs=1), small("qa2fdet", size=(192, 128)))
    model, max_scale, facts = load_weights(run.folder / "best.safetensors")
    assert (model.config.modality, max_scale, facts["split"]) == ("thermal", 2, "holdout")


def test_a_truncated_image_stops_the_run_before_it_starts(options, tmp_path):
    data = shutil.copytree(options.data, tmp_path / "data")
    path = data / "val/visible/00002.jpg"
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(InputError, match=r"00002\.jpg is not a readable image"):
        train(replace(options, data=data), small("baseline"))
    assert not options.out.exists()


def test_a_diverged_model_is_never_saved(options):
    with pytest.raises(InputError, match="stopped being finite"):
        train(replace(options, lr=1e30, recipe="paper"), small("baseline"))
    assert not list(options.out.glob("*.safetensors"))


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    write_atomically(tmp_path / "last", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_atomically(tmp_path / "last", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"last": b"old"}
