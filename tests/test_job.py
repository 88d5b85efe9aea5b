import csv
import json
import shutil
import sys
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from rgbtdet.data import video
from rgbtdet.data.scenes import flight, generate
from rgbtdet.infer.journal import Journal
from rgbtdet.infer.predictor import Predictor
from rgbtdet.model.weights import load_weights, save_weights

from drone import NADIR, jpeg, radiometric, write_video


def results(out):
    return json.loads((out / "detections.json").read_text())


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".sqlite"}


def test_a_folder_accounts_for_every_file(cli, weights, scenes, tmp_path):
    folder, out = shutil.copytree(scenes / "val", tmp_path / "[b]card"), tmp_path / "out"
    (folder / "visible/00001.jpg").write_bytes(b"")
    (folder / "thermal/00002.jpg").write_bytes(b"")
    (folder / "visible/00003.jpg").rename(folder / "visible/other.jpg")
    before = snapshot(folder)
    status, said, err = cli("predict", folder, "--weights", weights, "--out", out, "--threshold", 0.02)
    assert (status, snapshot(folder)) == (0, before)
    assert "4 skipped" in said
    assert "[b]card/thermal/00002.jpg is not a readable image" in err

    frames, skipped = results(out).values()
    used = [path for x in frames for path in (x["visible"], x["thermal"]) if path]
    assert sorted([*used, *(x["path"] for x in skipped)]) == sorted(map(str, before))
    assert [x["visible"] for x in frames[1:]] == [None, None]
    scores = [found["score"] for found in frames[0].pop("detections")]
    assert scores == sorted(scores, reverse=True)
    assert 0.02 <= scores[-1] < 0.05
    paths = {view: str(folder / view / "00000.jpg") for view in ("visible", "thermal")}
    assert frames[0] == {**paths, "width": 96, "height": 64, "source": "image"}
    assert Image.open(out / "pictures/thermal/00000.jpg").size == (2 * 576 + 4, 384)


def test_finished_results_are_never_written_over(cli, weights, scenes, tmp_path):
    folder, out = shutil.copytree(scenes / "val", tmp_path / "card"), tmp_path / "out"
    command = ["predict", folder, "--weights", weights, "--out", out]
    assert cli(*command)[0] == 0
    (out / "detections.csv").write_text("a searcher's notes")
    before = snapshot(out)
    assert "left as it is" in cli(*command)[1]
    assert "other settings (threshold)" in cli(*command, "--threshold", 0)[2]
    shutil.copy(folder / "thermal/00001.jpg", folder / "thermal/00000.jpg")
    assert "files that have changed" in cli(*command)[2]
    assert snapshot(out) == before


def test_names_stay_text_and_positions_reach_every_format(cli, weights, tmp_path):
    saved, out = load_weights(weights), tmp_path / "out"
    saved.model.config = replace(saved.model.config, classes=("=1+1", "</script><b>", "@x"))
    save_weights(tmp_path / "named", saved)
    (card := tmp_path / "<i>&\x07é").mkdir()
    (card / "DJI_0001_T.JPG").write_bytes(radiometric(generate(0, (96, 64)).pair.thermal, focal=40, **NADIR))
    assert cli("predict", card, "--weights", tmp_path / "named", "--out", out, "--threshold", 0.03)[0] == 0
    [frame] = results(out)["frames"]
    found = frame["detections"]
    assert (frame["source"], found[0]["position"]["kind"]) == ("raw", "ground")
    rows = list(csv.DictReader((out / "detections.csv").read_text("utf-8-sig").splitlines()))
    assert {row["label"] for row in rows} <= {"'=1+1", "</script><b>", "'@x"}
    assert [float(row["x1"]) for row in rows] == [x["box"][0] for x in found]
    points = [[x["position"][key] for key in ("longitude", "latitude")] for x in found]
    features = json.loads((out / "detections.geojson").read_text())["features"]
    assert [x["geometry"]["coordinates"] for x in features] == points
    marks = ElementTree.parse(out / "detections.kml").findall(".//{*}Placemark")
    assert [json.loads(f"[{x.findtext('.//{*}coordinates')}]") for x in marks] == points
    assert "&lt;i&gt;" in marks[0].findtext("{*}description")
    page = (out / "report.html").read_text("utf-8")
    assert (page.count("</script>"), page.count("<b>"), page.count("<i>")) == (2, 0, 0)
    assert (out / "frames/DJI_0001_T.JPG.thermal.jpg").exists()


@pytest.fixture
def card(tmp_path):
    """Stills of two sizes, and videos at 25 and 30 frames a second."""
    pytest.importorskip("av")
    (root := tmp_path / "card").mkdir()
    for number in range(4):
        visible, thermal = generate(number, (96, 64)).pair
        (root / f"DJI_000{number}_T.JPG").write_bytes(radiometric(thermal, focal=40, **NADIR))
        (root / f"DJI_000{number}_W.JPG").write_bytes(jpeg(visible.resize((400, 300)), focal=24))
    pairs = [scene.pair for scene in flight((0,), (96, 64), 12)]
    write_video(root / "DJI_0009_T.MP4", [x.thermal for x in pairs[:10]], 25)
    write_video(root / "DJI_0009_W.MP4", [x.visible for x in pairs], 30)
    return root


@pytest.mark.parametrize("writes", [4, 14])
def test_a_job_that_is_stopped_goes_on_to_the_same_results(cli, weights, card, tmp_path, monkeypatch, writes):
    command, put, made = ["predict", card, "--weights", weights, "--threshold", 0.04, "--out"], Journal.put, []
    assert cli(*command, tmp_path / "whole")[0] == 0

    def counted(*arguments):
        made.append(put(*arguments))
        if len(made) == writes:
            raise KeyboardInterrupt

    monkeypatch.setattr(Journal, "put", counted)
    assert cli(*command, tmp_path / "out")[0] == 130
    assert 0 < len(results(tmp_path / "out")["frames"]) < 14
    left, searched, start = 14 - len(results(tmp_path / "out")["frames"]), [], Predictor._start
    monkeypatch.setattr(Predictor, "_start", lambda *arguments: searched.extend(arguments[1]) or start(*arguments))
    assert cli(*command, tmp_path / "out")[0] == 0
    assert left <= len(searched) <= left + 1
    assert results(tmp_path / "out") == results(tmp_path / "whole")
    assert [x.get("frame") for x in results(tmp_path / "out")["frames"]] == [None] * 4 + list(range(10))
    times = [x.time for x in video.moments(tmp_path / "out/videos/DJI_0009_T.MP4")]
    assert times == pytest.approx(np.arange(10) / 25)


@pytest.mark.parametrize("lag", [0, 0.5])
def test_videos_at_two_rates_stay_matched_to_the_end(tmp_path, lag):
    pytest.importorskip("av")
    for rate, start in ((25, 0), (30, lag)):
        levels = (round(20 + 10 * (start + number / rate)) for number in range(20 * rate))
        write_video(tmp_path / f"{rate}.mp4", (Image.new("L", (32, 32), level) for level in levels), rate)
    both = list(video.matched(video.moments(tmp_path / "25.mp4"), video.moments(tmp_path / "30.mp4"), lag))
    assert [y is not None for _, y in both] == [number / 25 >= lag - 1 / 30 for number in range(500)]
    assert max(abs(x.time - lag - y.time) for x, y in both[13:]) <= 1 / 60 + 1e-6
    assert max(abs(x.pixels().mean() - y.pixels().mean()) for x, y in both if y) <= 2.5


def test_a_written_video_names_its_colours(tmp_path):
    pytest.importorskip("av")
    with video.recording(tmp_path / "out.mp4") as recorder:
        recorder.add(Image.new("RGB", (1281, 721), (200, 30, 40)), 0)
    [moment] = video.moments(tmp_path / "out.mp4")
    assert moment.frame.colorspace == video.BT601
    assert moment.pixels()[9, 9] == pytest.approx([200, 30, 40], abs=3)


def test_a_broken_video_costs_only_itself(cli, weights, card, tmp_path):
    (card / "DJI_0009_W.MP4").write_text("ffconcat version 1.0\nfile DJI_0009_T.MP4\n")
    (card / "DJI_0010_T.MP4").write_bytes(b"")
    assert cli("predict", card, "--weights", weights, "--out", tmp_path / "out")[0] == 0
    frames, skipped = results(tmp_path / "out").values()
    assert (len(frames), frames[-1]["visible"]) == (14, None)
    assert ["not a readable video" in x["reason"] for x in skipped] == [True, True]
    assert [path.name for path in (tmp_path / "out/videos").iterdir()] == ["DJI_0009_T.MP4"]


def test_without_pyav_the_pictures_are_still_searched(cli, weights, card, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    status, _, err = cli("predict", card, "--weights", weights, "--out", tmp_path / "out")
    assert (status, "rgbtdet[video]" in err, len(results(tmp_path / "out")["frames"])) == (0, True, 4)


def test_a_full_disk_is_named_and_the_job_goes_on_afterwards(cli, weights, scenes, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    command = ["predict", scenes / "val", "--weights", weights, "--out", tmp_path]
    with monkeypatch.context() as patch:
        patch.setattr(Image.Image, "save", full)
        assert "cannot be written to (No space left on device)" in cli(*command)[2]
    assert (cli(*command)[0], len(results(tmp_path)["frames"])) == (0, 4)
