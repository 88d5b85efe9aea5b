import math
import statistics

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou, generalized_box_iou

from rgbtdet.data.batches import Targets
from rgbtdet.model import boxes as geometry
from rgbtdet.model.assign import assign
from rgbtdet.model.coding import Deltas, Distributions
from rgbtdet.model.grid import Grid
from rgbtdet.model.head import Predictions

from helpers import grid_of


def random_boxes(*shape, span=60, longest=30):
    return geometry.around(torch.rand(*shape, 2) * span, 3 + torch.rand(*shape, 2) * longest)


def test_similarities_on_a_case_worked_by_hand():
    # Centres (2, 4) and (5, 5); sides 4x8 and 6x6; 12 in common of 56; a hull of 64.
    a, b = torch.tensor([0.0, 0, 4, 8]), torch.tensor([2.0, 2, 8, 8])
    gap = (3 / 10) ** 2 + (1 / 14) ** 2
    expected = {
        "iou": 12 / 56,
        "giou": (12 / 56 - 8 / 64 + 1) / 2,
        "siwd": math.exp(-2 * math.sqrt(4 * gap + (2 / 10) ** 2 + (2 / 14) ** 2)),
        "geoshape": math.exp(-(math.sqrt(gap) + 2 * math.log(2) + 44 / 56)),
    }
    assert {name: f(a, b).item() for name, f in geometry.SIMILARITIES.items()} == pytest.approx(expected)


def test_overlaps_match_torchvision():
    a, b = random_boxes(50), random_boxes(40)
    torch.testing.assert_close(geometry.iou(a[:, None], b), box_iou(a, b))
    torch.testing.assert_close(geometry.giou(a[:, None], b), generalized_box_iou(a, b))


@pytest.mark.parametrize("similarity", geometry.SIMILARITIES.values())
def test_similarities_are_symmetric_bounded_and_free_of_scale(similarity):
    a, b = random_boxes(200).double(), random_boxes(200).double()
    values = similarity(a, b)
    assert ((values >= 0) & (values < 1)).all()
    torch.testing.assert_close(similarity(b, a), values)
    torch.testing.assert_close(similarity(3 * a + 7, 3 * b + 7), values)
    torch.testing.assert_close(similarity(a, a), torch.ones_like(values))


def test_box_codings():
    grid = grid_of({8: (1, 2)})
    deltas = torch.tensor([[1.0, -0.5, 0, 5 * math.log(0.5)]] * 2)
    np.testing.assert_allclose(Deltas().decode(deltas, grid)[1], [-13.6, -15.2, 50.4, 16.8], atol=1e-4)
    logits = torch.full((2, 4, 17), -50.0)
    logits[:, 0, 0] = logits[:, 1, 1] = logits[:, 2, 2] = logits[:, 2, 3] = logits[:, 3, 16] = 0
    np.testing.assert_allclose(Distributions().decode(logits.flatten(1), grid)[1], [12, -4, 32, 132], atol=1e-4)
    for coding in (Deltas(), Distributions()):
        np.testing.assert_allclose(coding.decode(coding.initial_bias()[None], grid)[1], [4, -4, 20, 12], atol=0.01)


def test_nearest_cells_match_a_full_search():
    grid = grid_of({4: (13, 17), 8: (1, 12), 16: (2, 2)})
    points = torch.rand(1, 100, 2) * 90 - 10
    distances = torch.cdist(points.double(), grid.centres.double()[None])
    expected = torch.cat([level.sort().values[..., :9] for level in distances.split(grid.counts, -1)], -1)
    torch.testing.assert_close(distances.gather(-1, grid.nearest(points, 9)), expected)


def by_the_book(logits, predicted, grid: Grid, boxes, classes, rule):
    """The rule with loops: the box that owns each positive cell."""
    owners = {}
    for g, (box, label) in enumerate(zip(boxes, classes, strict=True)):
        centre, candidates, start = (box[:2] + box[2:]) / 2, [], 0
        for count in grid.counts:
            candidates += sorted(range(start, start + count), key=lambda n: math.dist(grid.centres[n], centre))[:9]
            start += count
        qualities, points = [], []
        for n in candidates:
            half = 4 * grid.strides[n]
            anchor = torch.cat([grid.centres[n] - half, grid.centres[n] + half])
            if rule == "atss":
                qualities.append(box_iou(anchor[None], box[None]).item())
                points.append([grid.centres[n]])
            else:
                s = max(geometry.SIMILARITIES[rule](x, box).item() for x in (anchor, predicted[n]))
                qualities.append(logits[n, label].sigmoid().item() ** 0.2 * s**0.8)
                points.append([grid.centres[n], (predicted[n, :2] + predicted[n, 2:]) / 2])
        bar = statistics.mean(qualities) + statistics.stdev(qualities)
        for n, q, centres in zip(candidates, qualities, points, strict=True):
            inside = any(box[0] < x < box[2] and box[1] < y < box[3] for x, y in centres)
            if q >= bar and inside and q >= owners.get(n, (0, None))[0]:
                owners[n] = q, g
    return {n: g for n, (_, g) in owners.items()}


@pytest.mark.parametrize("rule", ["atss", *geometry.SIMILARITIES])
def test_assignment_follows_the_rule(rule):
    grid = grid_of({8: (8, 8), 16: (4, 4), 32: (2, 2)})
    logits = torch.randn(3, 84, 2)
    predicted = geometry.around(grid.centres + 4 * torch.randn(3, 84, 2), grid.strides * (1 + 2 * torch.rand(3, 84, 2)))
    counted = torch.arange(12) < torch.tensor([[12], [5], [0]])
    targets = Targets(random_boxes(3, 12), torch.randint(2, (3, 12)), counted, torch.zeros_like(counted), None)
    match = assign(Predictions(logits, predicted, predicted, None), grid, targets, rule)
    assert match.active.all()
    for warming_up, like in [(True, "atss"), (False, rule)]:
        arguments = Predictions(logits, predicted, predicted, None), grid, targets
        torch.testing.assert_close(assign(*arguments, rule, torch.tensor(warming_up)), assign(*arguments, like))
    assert match.positive.sum() > 20
    for i, count in enumerate(counted.sum(1)):
        owners = by_the_book(logits[i], predicted[i], grid, targets.boxes[i, :count], targets.classes[i, :count], rule)
        assert match.positive[i].nonzero().flatten().tolist() == sorted(owners)
        for n, g in owners.items():
            assert torch.equal(match.boxes[i, n], targets.boxes[i, g])
            assert match.classes[i, n] == targets.classes[i, g]


def test_an_ignored_box_makes_no_positive_and_its_cells_no_negatives():
    grid = grid_of({8: (3, 4)})
    yes = torch.ones(1, 1, dtype=torch.bool)
    targets = Targets(torch.tensor([[[9.0, 9, 18, 15]]]), torch.zeros(1, 1, dtype=torch.long), ~yes, yes, None)
    boxes = grid.anchors[None]
    match = assign(Predictions(torch.zeros(1, 12, 1), boxes, boxes, None), grid, targets, "geoshape")
    assert not match.positive.any()
    assert (~match.active[0]).nonzero().flatten().tolist() == [5, 6]
