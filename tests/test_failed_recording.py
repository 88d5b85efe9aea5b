from copy import deepcopy

import pytest

from rgbtdet.bench.inputs import random_model, scene_batches
from rgbtdet.data.errors import InputNotice
from rgbtdet.model.config import BASELINE, miniature
from rgbtdet.model.speed import Speed
from rgbtdet.train import step

from helpers import CPU


@pytest.mark.parametrize("runs_first", [False, True])
def test_a_batch_is_learnt_once_when_its_recording_fails(monkeypatch, runs_first):
    def failing(function, inputs):
        if runs_first:
            function(*inputs)
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(step, "Replay", failing)
    model = random_model(miniature(BASELINE))
    [batch] = scene_batches(model.config, 2, 1, CPU)
    plain, recording = (step.Trainer(deepcopy(model), Speed(CPU, replay=x), "modern", 9, False) for x in (False, True))
    plain.step(*batch)
    with pytest.warns(InputNotice, match="without a CUDA graph"):
        recording.step(*batch)
    assert all(a.equal(b) for a, b in zip(plain.parameters, recording.parameters, strict=True))
