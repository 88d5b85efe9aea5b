import pytest
import torch

from rgbtdet import kernels
from rgbtdet.bench.cases import EXACT_IOU, same_detections, scored_boxes

from helpers import DEVICE, ON_GPU


def both_ways(scores, boxes, threshold, levels, **limits):
    results = []
    for backend in ("triton", "reference"):
        with kernels.backend(backend):
            results.append(kernels.nms(scores, boxes, scores.new_tensor(threshold), levels, EXACT_IOU, **limits))
    assert same_detections(*results)
    return results[0].frames()


def test_a_worked_example():
    boxes = [[0, 0, 10, 10], [4, 0, 14, 10], [8, 0, 18, 10], [50, 50, 50, 60], [30, 30, 40, 40]]
    scores = [[0.875, 0], [0.75, 0.5], [0.625, 0], [1, 1], [0.25, 0.125]]
    [rows] = both_ways(torch.tensor([scores], device=DEVICE), torch.tensor([boxes], device=DEVICE).float(), 0.25, [5])
    # The second box falls to the first in one class only, and so cannot suppress the third. The fourth is empty.
    assert rows.tolist() == [[*boxes[0], 0.875, 0], [*boxes[2], 0.625, 0], [*boxes[1], 0.5, 1], [*boxes[4], 0.25, 0]]


@pytest.mark.parametrize(
    ("levels", "classes", "threshold", "limits"),
    [
        ([35, 12, 1], 3, 0.5, {}),
        ([1], 1, 0.0, {"per_level": 1, "per_frame": 1}),
        ([35, 12, 1], 2, 0.0, {"per_level": 9}),
        ([1500, 77], 3, 0.75, {"per_frame": 20}),
        ([2100, 900], 2, 0.0, {"per_level": 700, "per_frame": 20}),
    ],
)
def test_odd_sizes(levels, classes, threshold, limits):
    frames = both_ways(*scored_boxes(2, levels, classes, DEVICE), threshold, levels, **limits)
    assert any(len(rows) for rows in frames)


def test_frames_with_nothing_to_keep():
    scores, boxes = scored_boxes(3, [20], 2, DEVICE)
    scores[0], scores[1] = 0, torch.nan
    assert [len(rows) > 0 for rows in both_ways(scores, boxes, 0.5, [20])] == [False, False, True]


@pytest.mark.skipif(not ON_GPU, reason="too large for the interpreter")
@pytest.mark.parametrize("threshold", [0.0, 0.9, 0.99])
@pytest.mark.parametrize("limits", [{}, {"per_level": 1000, "per_frame": 100}])
def test_full_size(threshold, limits):
    levels = [5120, 1280, 320, 80]
    assert all(len(rows) for rows in both_ways(*scored_boxes(4, levels, 3, DEVICE), threshold, levels, **limits))


def test_shapes_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="do not fit"):
        both_ways(*scored_boxes(1, [20], 2, DEVICE), 0.5, [19])
