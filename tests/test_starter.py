import json

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

import rgbtdet
from rgbtdet.data.pairs import Pair
from rgbtdet.data.scenes import generate
from rgbtdet.model.weights import STARTER

from drone import radiometric

SCENE = generate(1)


@pytest.fixture(scope="module")
def detector():
    return rgbtdet.load(device="cpu")


def test_they_are_small_and_find_warm_figures_that_they_never_saw(detector):
    assert (STARTER.stat().st_size < 10**7, detector.config.views, detector.classes) == (
        True,
        ("thermal",),
        ("person",),
    )
    with pytest.warns(rgbtdet.InputNotice, match="only the thermal view"):
        found = detector(**SCENE.pair._asdict())
    warm = torch.tensor(np.r_[SCENE.people, SCENE.decoys])
    assert len(found) >= 5
    assert (box_iou(torch.tensor(found.boxes).double(), warm).amax(1) > 0.2).float().mean() > 0.7


def test_one_frame_in_five_forms_gives_the_same_people(detector, tmp_path):
    grey, turned = SCENE.pair.thermal, Image.Exif()
    turned[0x0112] = 6
    grey.convert("RGBA").save(tmp_path / "rgba.png")
    Image.fromarray(7000 + 4 * np.asarray(grey, np.uint16)).save(tmp_path / "deep.png")
    Image.fromarray(np.asarray(grey, np.float32) / 8 - 5).save(tmp_path / "celsius.tif")
    grey.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=turned)
    expected = detector(thermal=grey).boxes
    for found in detector(thermal=sorted(tmp_path.iterdir())):
        assert (np.abs(expected[:, None] - found.boxes).max(2).min(1) <= 3).mean() >= 0.75


def test_a_small_frame_takes_a_small_canvas_and_gives_the_same_people(detector, monkeypatch):
    frames = [SCENE.pair.thermal.crop((0, 0, *size)) for size in ((384, 288), (385, 288), (384, 288))]
    assert [detector.prepare(Pair(None, x)).parts[0].canvas for x in frames[:2]] == [(384, 320), (640, 512)]
    monkeypatch.setattr(detector, "batch", 2)
    small, large, again = detector(thermal=frames)
    np.testing.assert_array_equal(small.boxes, again.boxes)
    assert len(large) >= 2
    assert (np.abs(large.boxes[:, None] - small.boxes).max(2).min(1) <= 1).mean() >= 0.75


def test_a_card_needs_no_flag(cli, tmp_path):
    (tmp_path / "card").mkdir()
    (tmp_path / "card/DJI_0001_T.JPG").write_bytes(radiometric(SCENE.pair.thermal))
    assert cli("predict", tmp_path / "card", "--out", tmp_path / "out")[0] == 0
    [frame] = json.loads((tmp_path / "out/detections.json").read_text())["frames"]
    assert (frame["source"], len(frame["detections"]) >= 5) == ("raw", True)
