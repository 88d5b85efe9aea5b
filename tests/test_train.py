import json
import os
import shutil
from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from rgbtdet import InputError
from rgbtdet.bench.inputs import random_model, scene_batches
from rgbtdet.data.batches import Targets
from rgbtdet.data.files import write_atomically
from rgbtdet.data.splits import open_split
from rgbtdet.model.detector import Detector
from rgbtdet.model.speed import Speed, widen_depthwise
from rgbtdet.model.weights import load_weights
from rgbtdet.train.loader import Loader, hold_out
from rgbtdet.train.loop import train
from rgbtdet.train.options import TrainOptions
from rgbtdet.train.recipes import make_recipe
from rgbtdet.train.run import FILES
from rgbtdet.train.setup import inherit
from rgbtdet.train.step import Trainer

from helpers import CPU, small

SMALL = ["--backbone", "test_resnet", "--channels", 16, "--size", 96, 64, "--no-pretrained", "--device", "cpu"]


@pytest.fixture
def options(scenes, tmp_path):
    return TrainOptions(scenes, tmp_path / "run", epochs=2, batch=4, pretrained=False, device="cpu")


@pytest.mark.parametrize(("name", "rate", "start"), [("qa2fdet", 0.005, 1 / 3), ("coxnet", 0.01, 0.001)])
def test_the_papers_recipes(name, rate, start):
    recipe = make_recipe("paper", Detector(small(name)), pretrained=True)
    [group] = recipe.optimiser.param_groups
    assert (group["lr"], group["momentum"], group["weight_decay"], recipe.max_norm) == (rate, 0.9, 1e-4, 35)
    factors = [recipe.schedule(step, 12_000) for step in (0, 250, 500, 7999, 8000, 10999, 11000)]
    assert factors == pytest.approx([start, (1 + start) / 2, 1, 1, 0.1, 0.1, 0.01])
    short = [recipe.schedule(step, 100) for step in (24, 25)]
    assert short[0] < short[1] == (recipe.schedule(25, 12_000) if name == "qa2fdet" else 1)


@pytest.mark.parametrize(
    ("name", "recipe", "dtype"),
    [("qa2fdet", "paper", torch.float32), ("coxnet", "paper", torch.float16), ("hybrid", "modern", torch.bfloat16)],
)
def test_the_loss_falls(name, recipe, dtype):
    steps = 70 if recipe == "modern" else 40  # Its rate is a tenth of theirs.
    trainer = Trainer(Detector(small(name)), Speed(CPU, dtype), recipe, steps=steps, pretrained=False)
    [batch] = scene_batches(trainer.model.config, 2, 1, CPU)
    history = [sum(trainer.step(*batch).values()).item() for _ in range(steps)]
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


def test_epochs_differ_in_order_but_not_in_shape_or_by_the_cache(scenes):
    loader = Loader(open_split(scenes, "train"), (96, 64), batch=3, seed=0)
    first, second = (list(loader.batches(step, 2)) for step in (0, 2))
    assert [batch.targets.boxes.shape for batch in first + second] == [(3, loader.slots, 4)] * 4
    assert not torch.equal(first[0].targets.boxes, second[0].targets.boxes)
    loader.check(budget=5.5 * 96 * 64 * 4)
    assert len(loader.cache) == 5
    torch.testing.assert_close(list(loader.batches(1, 3)), first[1:] + second, rtol=0, atol=0)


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
    assert set(files) == {*FILES, ".lock"} - {"tensorboard"}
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


def test_a_thermal_only_set_with_a_holdout_needs_no_val(options, tmp_path):
    data = shutil.copytree(options.data, tmp_path / "data", ignore=shutil.ignore_patterns("visible", "val*"))
    train(replace(options, data=data, holdout=0.25, epochs=1), small("qa2fdet", size=(192, 128)))
    model, max_scale, facts, *_ = load_weights(options.out / "best.safetensors")
    assert (model.config.modality, max_scale, facts["split"]) == ("thermal", 2, "holdout")


def test_a_truncated_image_stops_the_run_before_it_starts(options, tmp_path):
    data = shutil.copytree(options.data, tmp_path / "data")
    path = data / "val/visible/00002.jpg"
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(InputError, match=r"00002\.jpg is not a readable image"):
        train(replace(options, data=data), small("baseline"))
    assert not options.out.exists()


@pytest.mark.parametrize(("recipe", "dtype"), [("modern", torch.bfloat16), ("paper", torch.float16)])
def test_a_step_that_is_not_finite_changes_nothing(recipe, dtype):
    trainer = Trainer(Detector(small("coxnet")), Speed(CPU, dtype), recipe, steps=40, pretrained=False)
    [batch] = scene_batches(trainer.model.config, 2, 1, CPU)
    before = {name: x.clone() for name, x in trainer.state().items()}
    hook = trainer.model.streams.thermal.fpn.register_forward_pre_hook(lambda _, x: ([f * torch.nan for f in x[0]],))
    trainer.step(*batch)
    changed = {name.rpartition(".")[2] for name, x in trainer.state().items() if not x.equal(before[name])}
    assert changed <= {"failures", "skipped", "scale", "num_batches_tracked"}
    assert trainer.failures == 1
    hook.remove()
    for _ in range(8):
        trainer.step(*batch)
    assert (trainer.failures, trainer.skipped) == (0, 1)
    assert not trainer.model.head.scales.equal(before["model.head.scales"])


def test_a_loss_that_stays_infinite_stops_the_run_and_names_the_batch(options):
    with pytest.raises(InputError, match=r"stopped being finite .*train/thermal/0000\d\.jpg"):
        train(replace(options, lr=1e30, recipe="paper", batch=1), small("baseline"))
    assert not list(options.out.glob("*.safetensors"))


def test_an_average_over_all_steps_is_their_mean():
    trainer = Trainer(Detector(small("baseline")), Speed(CPU), "modern", steps=9, pretrained=False, average=1)
    seen = []
    for batch in scene_batches(trainer.model.config, 2, 4, CPU):
        trainer.step(*batch)
        seen.append(trainer.model.head.regress.weight.detach().clone())
    torch.testing.assert_close(trainer.averaged.head.regress.weight, torch.stack(seen).mean(0), rtol=0, atol=1e-7)
    assert not trainer.averaged.head.regress.weight.equal(seen[-1])


def test_running_out_of_memory_names_the_flag(options, monkeypatch):
    monkeypatch.setattr(Trainer, "step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(InputError, match=r"out of memory.*--accumulate 2"):
        train(options, small("baseline"))


def test_accumulating_gives_the_mean_of_the_parts_gradients():
    model = random_model(small("baseline"))
    [(frames, targets)] = scene_batches(model.config, 2, 1, CPU)

    def gradient(part, parts):
        trainer = Trainer(deepcopy(model), Speed(CPU), "paper", 9, pretrained=True, parts=parts)
        trainer.step(frames.map(lambda x: x[part]), Targets(*(x[part] for x in targets)))
        return torch.cat([p.grad.flatten() for p in trainer.parameters])

    torch.testing.assert_close(gradient(slice(2), 2), (gradient(slice(1), 1) + gradient(slice(1, 2), 1)) / 2)


def test_minutes_hold_the_whole_schedule(options, monkeypatch):
    now, rates, step = [0.0], [], Trainer.step

    def slowly(trainer, *batch):
        now[0] += 10 if trainer.steps_taken == 0 else 2
        rates.append(trainer.recipe.schedule(trainer.steps_taken, trainer.steps))
        return step(trainer, *batch)

    for module in ("clock", "loop"):
        monkeypatch.setattr(f"rgbtdet.train.{module}.time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(Trainer, "step", slowly)
    history = train(replace(options, epochs=None, minutes=1, batch=1), small("baseline"))
    assert 56 <= now[0] <= 60
    assert [epoch["step"] for epoch in history[:-1]] == [8, 16, 24][: len(history) - 1]
    assert max(rates) > 0.9 > 0.03 > rates[-1]


def test_init_keeps_the_model_and_the_classes_that_it_knows(options, weights, capsys):
    start = load_weights(weights).model
    model = Detector(replace(start.config, classes=("dog", "Crowd")))
    inherit(model, start)
    assert model.head.classify.weight[1].equal(start.head.classify.weight[2])
    assert model.head.regress.weight.equal(start.head.regress.weight)
    assert "1 of 2 classes are known" in capsys.readouterr().out

    train(replace(options, init=weights, epochs=1, lr=1e-9, pretrained=True))
    tuned = load_weights(options.out / "last.safetensors").model
    assert tuned.config == replace(start.config, classes=("person",))
    torch.testing.assert_close(tuned.head.classify.weight, start.head.classify.weight[:1])


def test_tensorboard_gets_the_losses_and_scores(options):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    history = train(replace(options, tensorboard=True), small("baseline"))
    events = reader.EventAccumulator(str(options.out / "tensorboard")).Reload()
    assert [x.value for x in events.Scalars("loss/box")] == pytest.approx([x["losses"]["box"] for x in history])
    assert "val/AP50" in events.Tags()["scalars"]


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    write_atomically(tmp_path / "last", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_atomically(tmp_path / "last", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"last": b"old"}


def test_a_cpu_learns_large_depthwise_kernels_in_float32_and_a_copy_keeps_to_its_own_weights():
    layer = torch.nn.Conv2d(8, 8, 5, padding=2, groups=8)
    x = torch.randn(2, 8, 9, 11).bfloat16()
    [expected] = torch.autograd.grad(layer(x.float()).sum(), layer.weight)
    widen_depthwise(layer)
    twin = deepcopy(layer)
    with torch.autocast("cpu", torch.bfloat16):
        y = twin(x)
    y.sum().backward()
    assert (y.dtype, layer.weight.grad) == (torch.bfloat16, None)
    torch.testing.assert_close(twin.weight.grad, expected)
