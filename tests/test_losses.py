from math import exp, log

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import entropy
from torchvision.ops import sigmoid_focal_loss

from rgbtdet.bench.inputs import scene_batches
from rgbtdet.data.batches import Targets
from rgbtdet.model import losses
from rgbtdet.model.assign import Assignment
from rgbtdet.model.coding import CODINGS
from rgbtdet.model.detector import Detector
from rgbtdet.model.head import Predictions

from helpers import CPU, array, grid_of, small

# Three cells: a positive whose box has IoU 1/3 and GIoU 1/3 with the truth, a negative, and an ignored one.
GRID = grid_of({8: (1, 2), 16: (1, 1)})
MATCH = Assignment(
    torch.tensor([[True, False, False]]),
    torch.tensor([[True, True, False]]),
    torch.tensor([0.0, 0, 8, 10]).expand(1, 3, 4),
    torch.zeros(1, 3, dtype=torch.long),
)
PREDICTIONS = Predictions(
    torch.tensor([[[0.8], [0.3], [0.9]]]).logit(),
    torch.tensor([0.5, 0.25] + [0.25 / 15] * 15).log().repeat(1, 3, 4),
    torch.tensor([4.0, 0, 12, 10]).expand(1, 3, 4),
    torch.tensor([[[0.5], [0.2], [0.7]]]),
)
FOCAL = -0.25 * 0.2**2 * log(0.8) - 0.75 * 0.3**2 * log(0.7)


def values(terms):
    return {name: term.item() for name, term in terms.items()}


def test_focal_matches_torchvision():
    logits, target = 4 * torch.randn(100), torch.randint(2, (100,)).float()
    torch.testing.assert_close(losses.focal(logits, target), sigmoid_focal_loss(logits, target, 0.25, 2))


def test_qa2fdet_equation_24():
    assert values(losses.focal_and_giou(PREDICTIONS, MATCH)) == pytest.approx({"class": FOCAL, "box": 2 / 3})


def test_qa2fdet_equations_25_to_28():
    expected = {"class": FOCAL, "box": 2 / 3, "quality": ((0.5 - 1 / 3) ** 2 + 0.2**2) / 2}
    assert values(losses.prior_losses(PREDICTIONS, MATCH, GRID)) == pytest.approx(expected)


def test_generalised_focal_loss():
    positive = -((0.8 - 1 / 3) ** 2) * (log(0.8) / 3 + 2 * log(0.2) / 3)
    # Three sides are half a stride from the cell's centre, and the bottom one three quarters.
    dfl = -(3 * (0.5 * log(0.5) + 0.5 * log(0.25)) + 0.25 * log(0.5) + 0.75 * log(0.25)) / 4
    expected = {"class": positive - 0.3**2 * log(0.7), "box": 2 * 2 / 3, "dfl": 0.25 * dfl}
    assert values(losses.generalised_focal(PREDICTIONS, MATCH, GRID, CODINGS["gfl"])) == pytest.approx(expected)


def test_dfl_clamps_its_targets():
    logits = torch.randn(17)
    log_p = logits.log_softmax(0)
    actual = losses.distribution_focal(logits.expand(2, -1), torch.tensor([-3.0, 40]), CODINGS["gfl"])
    torch.testing.assert_close(actual, -torch.stack([log_p[0], 0.1 * log_p[15] + 0.9 * log_p[16]]))


def test_centerness_target():
    points, box = torch.tensor([[5.0, 10], [2, 5], [-9, 0]]), torch.tensor([0.0, 0, 10, 20])
    expected = [0.5, 7 / 30 * exp(-(0.3**2 + 0.25**2) / 2), 0]
    np.testing.assert_allclose(losses.centerness_target(points, box), expected, rtol=1e-6)


def test_kl_covers_enlarged_boxes_only():
    fused, thermal = torch.randn(2, 2, 5, 4, 4)
    counted = torch.tensor([[True], [False]])
    # 9..15 by 10..14 lies in one cell. Enlarged it is 7.5..16.5 by 9..15: three cells of row 1.
    targets = Targets(torch.tensor([9.0, 10, 15, 14]).expand(2, 1, 4), counted.long(), counted, ~counted, None)
    p, q = (softmax(array(f[0, :, 1, :3]), axis=0) for f in (fused, thermal))
    expected = (entropy(p, q) + entropy(q, p)).sum() / 2 / (5 * 2)
    assert losses.consistency([fused], [thermal], grid_of({8: (4, 4)}), targets).item() == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("name", "terms"),
    [
        ("baseline", "class box dfl centerness"),
        ("qa2fdet", "class box qpe_class qpe_box qpe_quality"),
        ("coxnet", "class box dfl centerness kl"),
        ("hybrid", "class box dfl shift"),
    ],
)
def test_terms_of_each_preset_are_finite_with_no_boxes(name, terms):
    model = Detector(small(name))
    [(frames, targets)] = scene_batches(model.config, 2, 1, CPU)
    found = losses.losses(model(frames), targets._replace(counted=targets.ignored), model.config)
    assert list(found) == terms.split()
    assert found["box"] == 0 < found["class"]
    sum(found.values()).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_equations_23_and_11_add_both_views_and_weight_the_kl_term():
    model = Detector(small("coxnet", qpe=True))
    [(frames, targets)] = scene_batches(model.config, 2, 1, CPU)
    output = model(frames)
    both = values(losses.losses(output, targets, model.config))
    each = [values(losses.losses(output._replace(priors=[prior]), targets, model.config)) for prior in output.priors]
    assert both["qpe_class"] == pytest.approx(each[0]["qpe_class"] + each[1]["qpe_class"])
    kl = losses.consistency(output.fused, output.thermal, output.grid, targets).item()
    assert both["kl"] == pytest.approx(0.1 * kl)
