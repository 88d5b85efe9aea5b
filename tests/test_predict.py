import numpy as np
import pytest
import torch
from PIL import Image

import rgbtdet
from rgbtdet.data.scenes import generate
from rgbtdet.infer import tiles
from rgbtdet.infer.engine import SCORING, Dense, Limits

LOW = 0.04


@pytest.fixture(scope="module")
def detector(weights):
    return rgbtdet.load(weights, device="cpu", precision="fp32", tile=False)


def test_paths_images_arrays_and_tensors_agree(detector, scenes):
    paths = {view: scenes / "val" / view / "00000.jpg" for view in ("visible", "thermal")}
    expected = detector(**paths, threshold=LOW)
    assert len(expected) > 0
    assert expected.scores.tolist() == sorted(expected.scores, reverse=True)
    assert set(expected.labels) <= set(detector.classes)
    for read in (str, Image.open, lambda p: np.array(Image.open(p)), lambda p: torch.tensor(np.array(Image.open(p)))):
        found = detector(**{view: read(path) for view, path in paths.items()}, threshold=LOW)
        np.testing.assert_array_equal(found.boxes, expected.boxes)


def test_a_list_of_mixed_sizes_gives_each_frames_own_result(detector, monkeypatch):
    monkeypatch.setattr(detector, "batch", 2)
    pairs = [generate(seed, size).pair for seed, size in enumerate([(96, 64), (200, 90), (40, 50)])]
    together = detector(visible=[p.visible for p in pairs], thermal=[p.thermal for p in pairs], threshold=LOW)
    for pair, found in zip(pairs, together, strict=True):
        np.testing.assert_allclose(found.boxes, detector(**pair._asdict(), threshold=LOW).boxes, atol=0.01)
        assert ((found.boxes >= 0) & (found.boxes <= pair.size * 2)).all()
    assert detector(visible=[], thermal=[]) == []


def test_boxes_are_in_the_thermal_images_pixels(detector):
    large = generate(0, (288, 192)).pair
    shrunk = {view: image.resize((96, 64), Image.Resampling.BILINEAR) for view, image in large._asdict().items()}
    found = detector(**large._asdict(), threshold=LOW)
    np.testing.assert_allclose(found.boxes, 3 * detector(**shrunk, threshold=LOW).boxes, atol=1e-3)


def test_a_frame_is_enlarged_no_more_than_in_training(detector, monkeypatch):
    pair = generate(0, (32, 24)).pair
    assert detector.prepare(pair).parts[0].extent == (32, 24)
    monkeypatch.setattr(detector.uploader, "max_scale", 2.0)
    assert detector.prepare(pair).parts[0].extent == (64, 48)


def test_one_view_is_searched_with_a_notice(detector):
    with pytest.warns(rgbtdet.InputNotice, match="only the thermal"):
        assert len(detector(thermal=generate(0, (96, 64)).pair.thermal, threshold=0)) > 0


def test_bad_calls(detector):
    visible, thermal = generate(0, (96, 64)).pair
    for arguments, cause in [
        ({}, "none was given"),
        ({"visible": [visible], "thermal": thermal}, "same length"),
        ({"visible": [None], "thermal": [thermal]}, "lacks a view"),
        ({"visible": visible, "thermal": thermal, "threshold": 30}, "from 0 to 1"),
    ]:
        with pytest.raises(rgbtdet.InputError, match=cause):
            detector(**arguments)


def select(detector, scores, boxes, levels, limits):
    dense = Dense(scores[None], boxes[None], levels)
    return detector.engine.select(dense, torch.tensor(limits.threshold), limits).frames()[0]


def test_nms_is_per_class_and_keeps_fractions_and_close_neighbours(detector):
    boxes = torch.tensor([[3900.5, 9, 3906.5, 15], [3901.0, 9, 3907, 15], [3908.5, 9, 3914.5, 15], [5, 5, 5, 9]])
    scores = torch.tensor([[0.9, 0], [0.8, 0.6], [0.7, 0], [1, 1]])
    kept = select(detector, scores, boxes, [4], Limits(0.5))
    assert kept[:, [0, 5]].tolist() == [[3900.5, 0], [3908.5, 0], [3901.0, 1]]


def test_caps_belong_to_scoring_only(detector):
    left = 10 * torch.arange(1500.0)[:, None]
    boxes, scores = (torch.tensor([0.0, 0, 6, 6]) + left * torch.tensor([1, 0, 1, 0]), torch.linspace(1, 0.5, 1500))
    dense = (detector, scores[:, None], boxes, [1400, 100])
    assert len(select(*dense, Limits(0.3))) == 1500
    assert len(select(*dense, SCORING)) == 100
    assert torch.equal(select(*dense, Limits(0.3, per_level=1000))[:, 4], torch.cat([scores[:1000], scores[1400:]]))


def test_each_person_on_a_seam_gets_one_box():
    """The model is replaced by one that sees the part of each person that its window holds."""
    rng = np.random.default_rng(0)
    for _ in range(40):
        frame, scale = rng.integers(1000, 4100, 2), rng.choice([1, 0.7])
        tiling = tiles.plan(tuple(frame), (640, 512), scale)
        x, y = np.meshgrid(*(np.arange(rng.uniform(0, 9), side - 70, 83.3) for side in frame))
        corners = np.c_[x.ravel(), y.ravel()]
        people = np.c_[corners, corners + rng.uniform(5, 50, corners.shape)]
        people = np.r_[people, [(x2 + 2, y1, x2 + 8, y2) for _, y1, x2, y2 in people[::5]]]  # Neighbours at 2 px.
        found = []
        for window in tiling.windows:
            seen = people.clip(np.tile(window[:2], 2), np.tile(window[2:], 2))
            seen = seen[(seen[:, 2:] > seen[:, :2]).all(1)]
            found.append(np.c_[seen, rng.random(len(seen)), np.zeros(len(seen))])
        np.testing.assert_array_equal(np.sort(tiles.join(tiling, found, 0.5)[:, :4], 0), np.sort(people, 0))


def test_only_frames_much_larger_than_in_training_are_tiled():
    counts = [len(tiles.plan((1920, 1080), (640, 512), scale).windows) for scale in (None, 1 / 3, 0.4, 1)]
    assert counts == [1, 1, 1, 1 + 4 * 3]


def test_tiles_find_what_their_frames_show_alone(weights):
    detector, pair = rgbtdet.load(weights, device="cpu", precision="fp32"), generate(0, (288, 192)).pair
    whole = detector(visible=pair.visible, thermal=pair.thermal, threshold=LOW)
    corner = detector(**{view: x.crop((192, 128, 288, 192)) for view, x in pair._asdict().items()}, threshold=LOW)
    inner = corner.boxes[(corner.boxes[:, :2] > (42, 26)).all(1)] + (192, 128) * 2
    assert len(inner) > 0
    assert np.abs(inner[:, None] - whole.boxes).max(2).min(1).max() < 1e-3
