import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["COLUMNS"] = "160"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    """The longest test goes first, so that neither worker is left to finish alone."""
    items.sort(key=lambda item: item.name != "test_gpu_check_runs_at_toy_size")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A small generated data set. Tests that change it take a copy."""
    from rgbtdet.data.scenes import write_scenes

    root = tmp_path_factory.mktemp("scenes")
    write_scenes(root, "train", 8, (96, 64))
    write_scenes(root, "val", 4, (96, 64))
    return root


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """Random weights of a small hybrid, under which some cells score above 0.05."""
    from rgbtdet.bench.inputs import random_model, scene_batches
    from rgbtdet.model.weights import Weights, save_weights

    from helpers import CPU, small

    path = tmp_path_factory.mktemp("weights") / "best.safetensors"
    [(frames, _)] = scene_batches(small("hybrid"), 1, 1, CPU)
    save_weights(path, Weights(random_model(small("hybrid"), frames), 1.0, {}))
    return path


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path_factory):
    """Run a command in this process, and return its exit status, output and error output."""
    from rgbtdet.cli import main

    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))

    def run(*arguments):
        status = 0
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
