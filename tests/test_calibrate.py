import json
import shutil
from math import cos, radians, sin

import numpy as np
import pytest
from PIL import Image

from rgbtdet import InputError
from rgbtdet.data.registration import Calibration, load_calibration
from rgbtdet.data.scenes import generate
from rgbtdet.data.splits import open_split

from helpers import ROOT, altered

SAMPLE = ROOT / "tests/formats/v1-calibration.json"
CORNERS = np.array([(0, 0, 1), (320, 0, 1), (0, 256, 1), (320, 256, 1)]).T


def write_pairs(root, matrix, mismatched=False):
    """The thermal view is the part of a larger scene that `matrix` says."""
    for view in ("visible", "thermal"):
        (root / view).mkdir(parents=True)
    for seed in range(4):
        generate(seed + 9 * mismatched, (640, 480), 0).pair.visible.save(root / f"visible/{seed}.jpg")
        thermal = generate(seed, (640, 480), 0).pair.thermal
        part = thermal.transform((320, 256), Image.Transform.AFFINE, matrix.ravel().tolist(), Image.Resampling.BICUBIC)
        part.point(lambda x: 255 - x).save(root / f"thermal/{seed}.png")


def test_a_known_scale_turn_and_shift_are_recovered(cli, tmp_path):
    pytest.importorskip("cv2")
    a, b = 1.3 * cos(radians(4)), 1.3 * sin(radians(4))
    write_pairs(tmp_path / "card", matrix := np.array([[a, -b, 140], [b, a, 50]]))
    assert cli("calibrate", tmp_path / "card", "--out", tmp_path / "out")[0] == 0
    found = load_calibration(tmp_path / "out/calibration.json")
    np.testing.assert_allclose(found.matrix @ CORNERS, matrix @ CORNERS, atol=1)
    assert (tmp_path / "out/overlay.jpg").exists()


def test_pairs_of_different_scenes_are_refused(cli, tmp_path):
    pytest.importorskip("cv2")
    write_pairs(tmp_path / "card", np.array([[1.3, 0, 110], [0, 1.3, 70]]), mismatched=True)
    status, _, err = cli("calibrate", tmp_path / "card", "--out", tmp_path / "out")
    assert (status, "not sure" in err, (tmp_path / "out").exists()) == (1, True, False)


def test_the_released_format_still_opens_and_serves_other_resolutions():
    found = load_calibration(SAMPLE)
    assert (found.matrix @ (10, 20, 1)).tolist() == pytest.approx([1223, 911])
    assert (found.between((2000, 1500), (1280, 1024)) @ (20, 40, 1)).tolist() == pytest.approx([611.5, 455.5])


def test_any_altered_calibration_is_read_or_refused(tmp_path):
    for content in [*altered(SAMPLE.read_bytes(), 300), SAMPLE.read_bytes().replace(b": 1,", b": 2,")]:
        (tmp_path / "a.json").write_bytes(content)
        try:
            assert np.isfinite(load_calibration(tmp_path / "a.json").matrix).all()
            message = ""
        except InputError as error:
            assert "a.json" in (message := str(error))
    assert "upgrade rgbtdet" in message


def test_training_and_scoring_take_a_calibration(cli, scenes, weights, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    for path in data.glob("*/visible/*.jpg"):
        Image.open(path).crop((-20, -6, 140, 74)).save(path.with_suffix(".png"))
        path.unlink()
    calibration = Calibration(np.array([[1.0, 0, 20], [0, 1, 6]]), (160, 80), (96, 64))
    calibration.save(tmp_path / "c.json")
    registered, original = open_split(data, "val", None, calibration), open_split(scenes, "val")
    np.testing.assert_array_equal(*(split.frames[0].load().pair.visible for split in (registered, original)))
    assert "rgbtdet calibrate" in cli("eval", "--data", data, "--weights", weights)[2]
    for name, flags in (("a", ["--data", scenes]), ("b", ["--data", data, "--calibration", tmp_path / "c.json"])):
        assert cli("eval", *flags, "--weights", weights, "--out", tmp_path / name)[0] == 0
    assert json.loads((tmp_path / "a/detections.json").read_text()) == json.loads(
        (tmp_path / "b/detections.json").read_text()
    )
    assert cli("train", *flags, "--init", weights, "--epochs", 1, "--device", "cpu", "--out", tmp_path / "run")[0] == 0
