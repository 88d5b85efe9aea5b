import numpy as np
import pytest
import torch

from rgbtdet.bench.cost import cost
from rgbtdet.bench.inputs import random_frames, random_model
from rgbtdet.data.batches import Targets
from rgbtdet.model.assign import assign
from rgbtdet.model.coding import CODINGS
from rgbtdet.model.config import PRESETS
from rgbtdet.model.gsa import GSA, correlation
from rgbtdet.model.head import Predictions
from rgbtdet.model.losses import shift_loss

from helpers import CPU, grid_of, small


def test_the_correlation_is_the_mean_product_at_each_offset():
    visible, thermal = torch.randn(2, 2, 3, 5, 7)
    padded = torch.nn.functional.pad(visible, (2,) * 4)
    expected = [[(thermal * padded[..., y : y + 5, x : x + 7]).sum(1).mean((1, 2)) for x in range(5)] for y in range(5)]
    np.testing.assert_allclose(correlation(visible, thermal, 2), np.moveaxis(np.array(expected), 2, 0), atol=1e-6)


def test_a_shift_is_found_supervised_and_undone_with_one_sign():
    thermal = torch.randn(1, 16, 16, 20)
    visible = thermal.roll((-1, 3), (2, 3))  # 24 px right, and 8 px up.
    shift = GSA(16, 32)(visible, thermal)
    assert shift.pixels[0].tolist() == pytest.approx([24, -8], abs=0.01)
    assert shift_loss(shift, torch.tensor([[24.0, -8]])) < 0.01 < 5 < shift_loss(shift, torch.tensor([[-24.0, 8]]))
    torch.testing.assert_close(shift.undo(visible, 8)[..., 1:, :-3], thermal[..., 1:, :-3], atol=0.01, rtol=0)


def test_every_box_gets_a_positive_however_small():
    grid, coding = grid_of({4: (32, 32), 8: (16, 16), 16: (8, 8)}), CODINGS["signed"]
    regression = coding.initial_bias().expand(16, len(grid.centres), -1)
    predictions = Predictions(torch.randn(16, len(grid.centres), 1), regression, coding.decode(regression, grid), None)
    corners = torch.cartesian_prod(*[torch.arange(4.0, 120, 12)] * 2) + 4 * torch.rand(16, 100, 2)
    boxes, counted = torch.cat([corners, corners + 1 + 5 * torch.rand(16, 100, 2)], -1), torch.ones(16, 100, dtype=bool)
    match = assign(predictions, grid, Targets(boxes, counted.long() * 0, counted, ~counted, None), "ranked")
    assert [len(x[chosen].unique(dim=0)) for x, chosen in zip(match.boxes, match.positive, strict=True)] == [100] * 16


def test_signed_bins_describe_a_box_beside_the_cell():
    coding, regression = CODINGS["signed"], torch.full((4, 12), -50.0)
    regression[range(4), [1, 3, 4, 3]] = 0  # -1, 1, 2 and 1 strides.
    assert coding.decode(regression.view(1, 1, -1), grid_of({4: (1, 1)})).tolist() == [[[6, -2, 10, 6]]]


def test_a_black_view_is_a_missing_one():
    model = random_model(small("hybrid"))
    frames = random_frames(model.config, 1, CPU)
    black, missing = (model(frames._replace(visible=x)).head.logits for x in (0 * frames.visible, None))
    torch.testing.assert_close(black, missing)
    assert not torch.allclose(model(frames).head.logits, missing, atol=1e-4)


def test_the_budgets():
    assert cost(PRESETS["hybrid"])["gmacs"] < 102
    lite = cost(PRESETS["hybrid-lite"])
    assert (lite["parameters"] < 4e6, lite["gmacs"] < 6) == (True, True)
