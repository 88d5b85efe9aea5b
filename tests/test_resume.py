"""Runs that are killed, stopped, starved of disk or spread over processes."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from rgbtdet import InputError
from rgbtdet.data.tensor_files import read_tensors, write_tensors
from rgbtdet.model.weights import load_weights
from rgbtdet.train import checkpoint
from rgbtdet.train.loop import train
from rgbtdet.train.options import Augmentation, TrainOptions
from rgbtdet.train.run import BEST, LAST, METRICS, STATE, Run
from rgbtdet.train.step import Trainer

from helpers import ROOT, small

MODEL = small("coxnet")
FLAGS = "--model coxnet --backbone test_resnet --channels 16 --size 96 64 --no-pretrained --device cpu --batch 2"


@pytest.fixture
def options(scenes, tmp_path):
    return TrainOptions(scenes, tmp_path / "run", epochs=2, batch=2, pretrained=False, device="cpu")


def outcome(folder):
    epochs = [json.loads(line) | {"seconds": 0} for line in (folder / METRICS).read_text().splitlines()]
    return epochs, (folder / LAST).read_bytes(), (folder / BEST).read_bytes()


def before_step(monkeypatch, number, action):
    step = Trainer.step

    def patched(trainer, *batch):
        if trainer.steps_taken == number:
            action()
        return step(trainer, *batch)

    monkeypatch.setattr(Trainer, "step", patched)


@pytest.mark.parametrize(
    ("recipe", "number", "step", "stop"),
    [("modern", signal.SIGINT, 5, KeyboardInterrupt), ("paper", signal.SIGTERM, 3, SystemExit)],
)
def test_a_signal_saves_and_the_resumed_run_is_bit_identical(options, monkeypatch, recipe, number, step, stop):
    everything = Augmentation(1.4, 0.3, 0.04, 0.1, 0.5, 0.2, 0.5, 0.8) if recipe == "modern" else options.augment
    options = replace(options, recipe=recipe, average=0.3, augment=everything, score_every=1 + (recipe == "paper"))
    train(replace(options, out=options.out / "unbroken"), MODEL)
    before_step(monkeypatch, step, lambda: signal.raise_signal(number))
    with pytest.raises(stop):
        train(options, MODEL)
    assert checkpoint.load_checkpoint(options.out / STATE).progress.step == step + 1
    for _ in range(2):  # The second finds the run finished.
        train(replace(options, resume=True), MODEL)
        assert outcome(options.out) == outcome(options.out / "unbroken")


def test_other_settings_and_other_labels_are_refused_by_name(options):
    train(replace(options, epochs=1), MODEL)
    files = outcome(options.out)
    with pytest.raises(InputError, match=r"--epochs was 1 and is 2; --seed was 0 and is 5\)"):
        train(replace(options, resume=True, seed=5), MODEL)
    with pytest.raises(InputError, match="data was 12 frames"):
        train(replace(options, resume=True, epochs=1, holdout=0.25), MODEL)
    assert outcome(options.out) == files


def test_a_running_folder_is_not_resumed(options, monkeypatch):
    before_step(monkeypatch, 1, lambda: train(replace(options, resume=True), MODEL))
    with pytest.raises(InputError, match="another run is writing"):
        train(options, MODEL)


@pytest.mark.parametrize("failing", ["save", "publish"])
def test_a_full_disk_keeps_the_last_checkpoint_and_says_so(options, monkeypatch, failing):
    train(replace(options, out=options.out / "unbroken"), MODEL)
    write = getattr(Run, failing)

    def full(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:

        def write_to_a_full_disk(*arguments):
            patch.setattr(os, "fsync", full)
            write(*arguments)

        before_step(patch, 5, lambda: patch.setattr(Run, failing, write_to_a_full_disk))
        with pytest.raises(InputError, match=r"No space left.*--resume"):
            train(options, MODEL)
    assert load_weights(options.out / LAST).training["epoch"] == 1
    train(replace(options, resume=True), MODEL)
    assert outcome(options.out) == outcome(options.out / "unbroken")


def test_a_state_that_is_newer_or_of_another_model_is_refused(options):
    options = replace(options, epochs=1, resume=True)
    train(options, MODEL)
    header, tensors = read_tensors(options.out / STATE, checkpoint.KEY, 1, "")
    for change, kept, cause in [({"format_version": 2}, tensors, "upgrade rgbtdet"), ({}, {}, "does not belong")]:
        write_tensors(options.out / STATE, kept, checkpoint.KEY, header | change)
        with pytest.raises(InputError, match=cause):
            train(options, MODEL)


def test_version_1_of_the_state_keeps_its_names(options):
    """Never edited: a change that fails here needs a new format version and a migration."""
    train(replace(options, epochs=1), MODEL)
    header, tensors = read_tensors(options.out / STATE, "rgbtdet-resume", 1, "")
    assert set(header["progress"]) == {"step", "seconds", "start_up", "closing", "finished", "sums", "history"}
    assert {"peaks", "scale", "failures", "skipped", "model.head.scales"} <= tensors.keys()
    assert {f"optimiser.head.scales.{key}" for key in ("exp_avg", "exp_avg_sq", "step")} <= tensors.keys()


def command(scenes, out, epochs, *launcher):
    flags = ["--data", scenes, "--out", out, "--epochs", str(epochs), "--resume", *FLAGS.split()]
    return [sys.executable, "-P", *launcher, "-m", "rgbtdet", "train", *flags]


@pytest.mark.slow
@pytest.mark.parametrize("kills", [int(os.environ.get("KILLS", 4))])
def test_kills_leave_files_that_load_and_change_no_bit(scenes, tmp_path, kills):
    rng, out, epochs = random.Random(0), tmp_path / "killed", 2 * kills
    subprocess.run(command(scenes, tmp_path / "unbroken", epochs), check=True)
    for kill in range(kills):
        with subprocess.Popen(command(scenes, out, epochs), stdout=subprocess.PIPE) as process:
            assert any(line.startswith(b"Training on") for line in process.stdout)
            if kill % 2:  # While a file is being written.
                while not list(out.glob(".*.safetensors.*.partial")) and process.poll() is None:
                    pass
            else:
                time.sleep(rng.uniform(0, 2))
            process.kill()
        for path in out.glob("*.safetensors"):
            (checkpoint.load_checkpoint if path.name == STATE else load_weights)(path)
    subprocess.run(command(scenes, out, epochs), check=True)
    assert outcome(out) == outcome(tmp_path / "unbroken")
    assert not list(out.glob(".*.partial"))


TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]


@pytest.mark.slow
def test_two_ranks_score_each_frame_once_and_one_writes(scenes, tmp_path, cli):
    done = subprocess.run(command(scenes, tmp_path, 8, *TORCHRUN), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Training on") == 1
    assert cli("eval", "--data", scenes, "--weights", tmp_path / LAST, "--json", tmp_path / "scores.json")[0] == 0
    scores, last = json.loads((tmp_path / "scores.json").read_text()), outcome(tmp_path)[0][-1]
    assert scores["AP25"] == pytest.approx(last["AP25"], abs=0.02)


@pytest.mark.slow
def test_two_ranks_give_the_gradients_of_the_joint_batch(tmp_path):
    script = [ROOT / "tests/gradients.py", tmp_path]
    subprocess.run([sys.executable, *TORCHRUN, *script], check=True)
    subprocess.run([sys.executable, *script], check=True)
    one, two = (torch.load(Path(tmp_path, f"{count}.pt")) for count in (1, 2))
    assert len(one) == 4
    for alone, together in zip(one, two, strict=True):
        assert (alone - together).norm() < 1e-3 * alone.norm()
