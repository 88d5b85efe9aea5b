import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import rgbtdet
from rgbtdet.data.scenes import generate
from rgbtdet.infer.engine import SCORING, Dense, Limits

LOW = 0.04


@pytest.fixture(scope="module")
def detector(weights):
    return rgbtdet.load(weights, device="cpu", precision="fp32")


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
    assert detector.prepare(pair).extent == (32, 24)
    monkeypatch.setattr(detector.uploader, "max_scale", 2.0)
    assert detector.prepare(pair).extent == (64, 48)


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


def test_a_folder_accounts_for_every_file(cli, weights, scenes, tmp_path):
    folder = shutil.copytree(scenes / "val", tmp_path / "[b]card")
    (folder / "visible/00001.jpg").unlink()
    (folder / "thermal/00002.jpg").write_bytes(b"")
    status, out, err = cli("predict", folder, "--weights", weights, "--out", tmp_path / "out", "--threshold", 0.02)
    assert status == 0
    assert "2 skipped" in out
    assert "[b]card/thermal/00002.jpg is not a readable image" in err

    results = json.loads((tmp_path / "out/detections.json").read_text())
    assert [entry["path"][-9:] for entry in results["skipped"]] == ["00001.jpg", "00002.jpg"]
    first, _ = results["frames"]
    scores = [found["score"] for found in first.pop("detections")]
    assert scores == sorted(scores, reverse=True)
    assert 0.02 <= scores[-1] < 0.05
    paths = {view: str(folder / view / "00000.jpg") for view in ("visible", "thermal")}
    assert first == {**paths, "width": 96, "height": 64, "source": "image"}
    assert sorted(path.name for path in (tmp_path / "out/pictures").iterdir()) == ["00000.jpg", "00003.jpg"]
    assert Image.open(tmp_path / "out/pictures/00000.jpg").size == (2 * 576 + 4, 384)


def test_a_pair_and_no_overwriting(cli, weights, scenes, tmp_path):
    views = ["--visible", scenes / "val/visible/00000.jpg", "--thermal", scenes / "val/thermal/00000.jpg"]
    assert cli("predict", *views, "--weights", weights, "--out", tmp_path)[0] == 0
    written = (tmp_path / "detections.json").read_bytes()
    status, _, err = cli("predict", *views, "--weights", weights, "--out", tmp_path, "--threshold", 0)
    assert status == 1
    assert "holds an earlier run" in err
    assert (tmp_path / "detections.json").read_bytes() == written
