from copy import deepcopy

import pytest
import torch

from rgbtdet import kernels
from rgbtdet.bench.cases import error_ratio
from rgbtdet.bench.inputs import random_model, scene_batches
from rgbtdet.model.losses import losses
from rgbtdet.model.speed import Speed
from rgbtdet.train.step import Trainer

from helpers import DEVICE, ON_GPU, small

OPERATIONS = {"dct_pool", "window_attention", "haar_split", "haar_merge", "group_norm_relu"}
BACKWARD = {f"{name}_backward" for name in OPERATIONS - {"dct_pool"}}


@pytest.fixture
def without_tf32():
    convolutions = torch.backends.cudnn.conv
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    yield
    convolutions.fp32_precision = before


@pytest.mark.slow
def test_a_compiled_step_through_the_kernels_matches_the_reference(monkeypatch, without_tf32):
    config = small("hybrid", tower="two")
    reference = random_model(config).to(DEVICE, memory_format=torch.channels_last).train()
    reference.freeze(pretrained=True)
    model = deepcopy(reference)
    [(frames, targets)] = scene_batches(config, 2, 1, DEVICE)

    def step(model):
        return losses(model(frames), targets, config)

    with kernels.backend("reference"):
        expected = step(reference)
        sum(expected.values()).backward()
    launched = set()
    for name in OPERATIONS | BACKWARD:
        spy_on(name, launched, monkeypatch)
    with kernels.backend("triton"):
        actual = torch.compile(step, fullgraph=True)(model)
        sum(actual.values()).backward()

    assert launched == OPERATIONS | BACKWARD
    assert all(term > 0 for term in expected.values())
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)
    largest = max(p.grad.norm() for p in reference.parameters() if p.requires_grad)
    wrong = {}
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        if theirs.requires_grad:
            # Some gradients are zero but for rounding, such as a bias's ahead of a batch norm.
            negligible = (ours.grad - theirs.grad).norm() < 1e-6 * largest
            if not negligible and (error := error_ratio(ours.grad, theirs.grad)) >= 5e-3:
                wrong[name] = error
    assert wrong == {}


def spy_on(name, launched, monkeypatch):
    """Note `name` whenever the operation's real implementation runs."""
    definition = torch._library.custom_ops.OPDEFS[f"rgbtdet::{name}"]
    implementation = definition._backend_fns[None]

    def spy(*arguments, **options):
        launched.add(name)
        return implementation(*arguments, **options)

    monkeypatch.setitem(definition._backend_fns, None, spy)


@pytest.mark.skipif(not ON_GPU, reason="CUDA graphs need a GPU")
@pytest.mark.parametrize("recipe", ["modern", "paper"])
def test_a_recorded_step_learns_as_a_plain_one_does(recipe, without_tf32):
    start = random_model(small("coxnet"))
    batches = scene_batches(start.config, 2, 6, DEVICE)
    trainers = [Trainer(deepcopy(start), Speed(DEVICE, replay=x), recipe, 8, pretrained=True) for x in (True, False)]
    for batch in batches:
        recorded, plain = (trainer.step(*batch) for trainer in trainers)
        torch.testing.assert_close(recorded, plain, rtol=0.02, atol=1e-3)
    assert trainers[0].graph is not None
    moved = [x.model.head.regress.weight.cpu() - start.head.regress.weight for x in trainers]
    assert error_ratio(*moved) < 0.05
