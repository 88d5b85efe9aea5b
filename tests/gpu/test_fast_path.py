import numpy as np
import pytest
import torch

from rgbtdet.bench.cases import same_detections
from rgbtdet.bench.inputs import random_frames, random_model
from rgbtdet.data.scenes import generate
from rgbtdet.infer.engine import SCORING, TOLERANCE, Engine, Limits
from rgbtdet.infer.fast import FastEngine
from rgbtdet.infer.predictor import Predictor
from rgbtdet.infer.transfer import place
from rgbtdet.model.speed import Speed

from helpers import DEVICE, DTYPES, ON_GPU, small

pytestmark = pytest.mark.filterwarnings("error::rgbtdet.InputNotice")
on_a_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("hybrid", "float32"), ("qa2fdet", "bfloat16"), pytest.param("coxnet", "float16", marks=on_a_gpu)],
)
def test_it_agrees_with_the_reference_on_frames_that_it_was_not_built_on(name, dtype):
    model = random_model(small(name, size=(100, 70)))
    fast, reference = FastEngine(model, Speed(DEVICE, DTYPES[dtype])), Engine(model, Speed(DEVICE, backend="reference"))
    for limits in (SCORING, Limits(0.02), Limits(0.04), SCORING):
        frames = random_frames(model.config, 2, DEVICE)
        found, dense = fast.search(frames, limits), fast.dense(frames)
        assert dense.error(reference.dense(frames)) < TOLERANCE[DTYPES[dtype]] / 2
        assert same_detections(found, reference.select(dense, torch.tensor(limits.threshold), limits))
        assert all(len(rows) for rows in found.frames())
    assert len(fast.shapes) == 1


@on_a_gpu
def test_the_host_waits_for_nothing_before_the_result():
    detector = Predictor(FastEngine(random_model(small("hybrid")), Speed(DEVICE, torch.bfloat16)))
    frames = [detector.prepare(generate(0, size).pair) for size in [(96, 64), (200, 90)]]
    expected = detector._start(frames, 2, 2, SCORING).wait()
    torch.cuda.set_sync_debug_mode("error")
    try:
        download = detector._start(frames, 2, 2, SCORING)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    np.testing.assert_array_equal(download.wait()[1], expected[1])


def test_results_outlive_later_calls_and_do_not_depend_on_their_batch():
    detector = Predictor(FastEngine(random_model(small("coxnet")), Speed(DEVICE)))
    detector.batch = 3
    pairs = [generate(seed, (96 + 20 * seed, 64)).pair for seed in range(8)]
    together = detector(visible=[p.visible for p in pairs], thermal=[p.thermal for p in pairs], threshold=0.01)
    for pair, found in zip(pairs, together, strict=True):
        np.testing.assert_allclose(found.scores[0], detector(**pair._asdict(), threshold=0.01).scores[0], rtol=5e-3)
    assert len({found.scores[0] for found in together}) == len(pairs)


@pytest.mark.parametrize("size", [(96, 64), (31, 50), (300, 200)])
def test_resizing_is_within_a_grey_level_of_trainings(size):
    for image in generate(0, (150, 100)).pair:
        expected = torch.tensor(np.atleast_3d(image.resize(size, 2)))
        area = torch.empty_like(expected, device=DEVICE)
        place(torch.tensor(np.atleast_3d(image)), area)
        assert (area.cpu().int() - expected).abs().max() <= 1
