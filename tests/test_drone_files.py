from contextlib import suppress
from datetime import datetime
from math import cos, hypot, radians, tan

import numpy as np
import pytest
from PIL import Image

from rgbtdet import InputError
from rgbtdet.data.cards import parse_name, read_card
from rgbtdet.data.pairs import read_capture, read_pair
from rgbtdet.data.scenes import generate
from rgbtdet.data.shots import Shot, read_shot
from rgbtdet.data.thermal import window
from rgbtdet.infer.ground import locate

from drone import NADIR, counts, flir, jpeg, radiometric
from helpers import altered

SMALL = generate(0, (64, 48)).pair.thermal


def capture_of(content, tmp_path):
    (tmp_path / "a.jpg").write_bytes(content)
    return read_capture(None, tmp_path / "a.jpg")


def test_the_raw_frame_is_read_and_boxes_belong_to_the_jpeg(tmp_path):
    thermal = generate(0).pair.thermal
    found = capture_of(radiometric(thermal, (1280, 1024), focal=40, taken="2025:01:17 11:13:45", **NADIR), tmp_path)
    assert (found.raw, found.size) == (True, (1280, 1024))
    np.testing.assert_array_equal(found.pair.thermal, window(counts(thermal)))
    assert found.shot == Shot(datetime(2025, 1, 17, 11, 13, 45), 51, 12, 100, None, 0, -90, None, 40 / hypot(36, 24))


@pytest.mark.parametrize(
    "content",
    [flir(SMALL), flir(SMALL, png=True), radiometric(SMALL.transpose(Image.Transpose.ROTATE_90), orientation=6)],
    ids=["flir", "flir png", "turned"],
)
def test_other_containers(tmp_path, content):
    np.testing.assert_array_equal(capture_of(content, tmp_path).pair.thermal, window(counts(SMALL)))


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("kind", ["dji", "flir", "metadata"])
def test_any_altered_file_gives_a_frame_or_a_clear_error(tmp_path, kind):
    facts = {"focal": 40, "taken": "2025:01:17 11:13:45", "LRFTargetDistance": "70", **NADIR}
    content = {"dji": radiometric(SMALL, **facts), "flir": flir(SMALL, png=True), "metadata": jpeg(SMALL, **facts)}[
        kind
    ]
    read = 0
    for changed in altered(content, 400, within=None if kind == "dji" else 420):
        try:
            found = capture_of(changed, tmp_path)
        except InputError as error:
            assert "a.jpg" in str(error)
            continue
        read += 1
        position = locate(found.shot, found.size, (3, 4))
        assert position.kind == "none" or (abs(position.latitude) <= 90 and abs(position.longitude) <= 180)
    assert 50 < read < 400


def test_gps_comes_from_exif_where_xmp_has_none():
    image = Image.new("L", (8, 8))
    image.getexif().get_ifd(0x8825).update({1: "S", 2: (33.0, 30.0, 36.0), 3: "W", 4: (70.0, 15.0, 0.0)})
    image.info["xmp"] = b"<drone-dji:GimbalPitchDegree>-45.5</drone-dji:GimbalPitchDegree>"
    shot = read_shot(image)
    assert (shot.latitude, shot.longitude, shot.pitch) == pytest.approx((-33.51, -70.25, -45.5))


def test_any_name_is_parsed_or_passed_over():
    assert parse_name("dji_20220602143705_0250_t_point3") == (250, datetime(2022, 6, 2, 14, 37, 5), "thermal")
    results = [parse_name(x.decode("latin-1")) for x in altered(b"DJI_20220602143705_0250_W", 500)]
    assert {type(x).__name__ for x in results} == {"Name", "NoneType"}


def paired(root, names):
    for name, taken in names.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(jpeg(SMALL, taken=taken and f"2025:01:17 11:00:{taken:02}"))
    card = read_card([(root, None)])
    shoots = {tuple(path and path.relative_to(root).as_posix() for path in x.paths) for x in card.shoots}
    return shoots, {path.name for path in card.skipped}


def test_a_card_pairs_on_folder_counter_and_nearest_time(tmp_path):
    expected = {
        ("a/DJI_20220602143659_0001_W.JPG", "a/DJI_20220602143700_0001_T.JPG"),
        ("a/DJI_20220602145001_0001_V.jpg", "a/DJI_20220602145000_0001_T.JPG"),
        (None, "a/DJI_20220602143702_0002_T.JPG"),
        ("a/DJI_20220602145003_0002_W.JPG", None),
        ("b/DJI_20220602143702_0002_W.JPG", None),
        ("b/DJI_20220602143709_0004_Z.JPG", "b/DJI_20220602143709_0004_T.JPG"),
        ("old/DJI_0001_W.JPG", "old/DJI_0001_T.JPG"),
        ("visible é/Visible/x/1.png", "visible é/IR/x/1.JPG"),
        (None, "loose.jpg"),
    }
    others = ["a/DJI_20220602143700_0001_Z.JPG", "a/DJI_20220602143700_0001_S.JPG", "a/flight.MRK"]
    names = [*(name for pair in expected for name in pair if name), *others, "a/._DJI_0001_T.JPG", "a/Thumbs.db"]
    assert paired(tmp_path, dict.fromkeys(names)) == (expected, {name[2:] for name in others})


def test_cameras_that_count_every_file_pair_by_their_clocks(tmp_path):
    names = {"DJI_0001_R.JPG": 10, "DJI_0002.JPG": 10, "DJI_0003_R.JPG": 12, "DJI_0004.JPG": 13, "DJI_0005_R.JPG": 20}
    expected = {("DJI_0002.JPG", "DJI_0001_R.JPG"), ("DJI_0004.JPG", "DJI_0003_R.JPG"), (None, "DJI_0005_R.JPG")}
    assert paired(tmp_path, names)[0] == expected


def test_a_link_to_its_own_folder_adds_no_frame(tmp_path):
    with suppress(OSError):
        (tmp_path / "again").symlink_to(tmp_path)
    assert paired(tmp_path, {"a.jpg": None})[0] == {(None, "a.jpg")}


def test_a_wide_view_is_registered_by_the_focal_lengths(tmp_path):
    scale = (24 * 5000) / (58 * hypot(640, 512))
    wide, spots = np.zeros((3000, 4000), np.uint8), np.array([(20, 20), (620, 30), (320, 256), (40, 490)])
    for x, y in np.rint((spots - (320, 256)) * scale + (2000, 1500)).astype(int):
        wide[y - 10 : y + 10, x - 10 : x + 10] = 255
    (tmp_path / "w.jpg").write_bytes(jpeg(Image.fromarray(wide).convert("RGB"), focal=24))
    (tmp_path / "t.jpg").write_bytes(radiometric(generate(0).pair.thermal, focal=58))
    visible = np.asarray(read_pair(tmp_path / "w.jpg", tmp_path / "t.jpg").visible.convert("L"))
    for x, y in spots:
        rows, columns = np.nonzero(visible[y - 15 : y + 15, x - 15 : x + 15] > 127)
        assert (rows.mean(), columns.mean()) == pytest.approx((14.5, 14.5), abs=0.75)


# Metres in a degree of latitude and of longitude on WGS 84, at 45 degrees north or south.
NORTH, EAST = 111_131.8, 78_846.8
LENS = {"focal": 1000 / hypot(640, 512), "above_take_off": 100}  # 1,000 px.


@pytest.mark.parametrize(("latitude", "longitude"), [(45, 10), (45, -10), (-45, 10), (-45, -10)])
@pytest.mark.parametrize(
    ("gimbal", "pixel", "north", "east"),
    [
        ((0, -90, 0), (320, 256), 0, 0),
        ((0, -90, 0), (420, 56), 20, 10),
        ((90, -90, 0), (420, 56), -10, 20),
        ((180, -90, 180), (420, 56), 20, 10),
        ((-90, -45, 0), (320, 256), 0, -100),
        ((0, -30, 0), (320, 256 + 1000 * tan(radians(10))), 100 / tan(radians(40)), 0),
        ((180, -30, 0), (420, 256), -200 * cos(radians(30)), -20),
    ],
)
def test_ground_positions_worked_out_by_hand(latitude, longitude, gimbal, pixel, north, east):
    shot = Shot(None, latitude, longitude, yaw=gimbal[0], pitch=gimbal[1], roll=gimbal[2], **LENS)
    found = locate(shot, (640, 512), pixel)
    moved = (found.latitude - latitude) * NORTH, (found.longitude - longitude) * EAST
    assert moved == pytest.approx((north, east), abs=0.02)
    assert found.kind == "ground"
    assert found.radius_m > 5 + 0.35 * hypot(north, east)


@pytest.mark.parametrize(("distance", "height", "expected"), [(100, 80, 50), (None, 80, 80), (None, None, 100)])
def test_the_rangefinder_comes_before_the_users_height_and_that_before_take_off(distance, height, expected):
    found = locate(
        Shot(None, 45, 179.9999, distance=distance, yaw=90, pitch=-30, **LENS), (640, 512), (320, 256), height
    )
    assert (found.longitude + 360 - 179.9999) * EAST == pytest.approx(expected * 3**0.5, abs=0.02)


@pytest.mark.parametrize(
    ("change", "kind", "reason"),
    [
        ({"pitch": 0}, "drone", "horizon"),
        ({"above_take_off": -20}, "drone", "--height"),
        ({"focal": None}, "drone", "focal length"),
        ({"yaw": None}, "drone", "gimbal"),
        ({"latitude": None}, "none", "GPS"),
    ],
)
def test_no_ground_position_comes_with_its_reason(change, kind, reason):
    found = locate(
        Shot(**{"latitude": 45, "longitude": 9, "yaw": 0, "pitch": -90, **LENS, **change}), (640, 512), (9, 256)
    )
    assert (found.kind, found.radius_m) == (kind, None)
    assert reason in found.basis
