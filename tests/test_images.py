import io
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from rgbtdet import InputError, InputNotice
from rgbtdet.data.pairs import read_pair
from rgbtdet.data.scenes import generate
from rgbtdet.data.thermal import window

VISIBLE, THERMAL = generate(0, (64, 48)).pair


def thermal_of(source):
    return np.asarray(read_pair(None, source).thermal)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA"])
def test_grey_is_the_same_in_any_mode(tmp_path, mode):
    THERMAL.convert(mode).save(tmp_path / "a.png")
    np.testing.assert_array_equal(thermal_of(tmp_path / "a.png"), THERMAL)


def test_arrays_and_tensors_are_the_same_picture():
    pixels = np.array(VISIBLE)
    tensor = torch.tensor(pixels).permute(2, 0, 1)
    for source in (pixels, tensor, tensor / 255, np.array(VISIBLE.convert("RGBA"))):
        np.testing.assert_array_equal(read_pair(source, None).visible, pixels)
    grey = np.array(THERMAL)
    for source in (grey, grey[None], grey[..., None], torch.tensor(grey) / 255):
        np.testing.assert_array_equal(thermal_of(source), grey)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_deep_thermal_is_windowed_alike_from_files_and_arrays(tmp_path, name):
    counts = np.linspace(7000, 8000, 48 * 64).reshape(48, 64).astype(np.uint16)
    Image.fromarray(counts).save(tmp_path / name)
    pixels = thermal_of(tmp_path / name)
    np.testing.assert_allclose(pixels, (counts - 7000.0) * 0.255, atol=1)
    np.testing.assert_array_equal(pixels, thermal_of(counts))
    np.testing.assert_allclose(pixels, thermal_of(counts / 65535), atol=1)


def test_deep_thermal_in_three_channels_is_not_cut_to_its_high_byte(tmp_path):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header, row = struct.pack(">2I5B", 1, 1, 16, 2, 0, 0, 0), struct.pack(">B3H", 0, 7500, 7500, 7500)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(row)) + chunk(b"IEND", b"")
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)
    with pytest.raises(InputError, match="save it with one channel"):
        thermal_of(tmp_path / "a.png")


def test_celsius_with_a_nan_and_constant_frames(tmp_path):
    celsius = np.linspace(-5, 30, 100, dtype=np.float32).reshape(10, 10)
    celsius[5, 5] = np.nan
    Image.fromarray(celsius).save(tmp_path / "a.tif")
    pixels = thermal_of(tmp_path / "a.tif")
    assert (pixels[0, 0], pixels[-1, -1]) == (0, 255)
    assert pixels[5, 4] <= pixels[5, 5] <= pixels[5, 6]
    assert not window(np.full((4, 4), 7000)).any()
    assert not window(np.full((4, 4), np.nan)).any()


def test_a_few_warm_pixels_keep_their_contrast_and_a_fire_does_not_flatten_the_rest():
    cold = np.random.default_rng(0).normal(7000, 5, (512, 640))
    cold[:3, :3] = 7300
    pixels = window(cold)
    assert pixels[0, 0] == 255
    assert pixels[3:].max() < 90
    cold[:3, :3] = 60000
    assert window(cold)[3:].std() > 8


@pytest.mark.parametrize("dead", [0, 2, 16383, 65535])
def test_dead_pixels_and_columns_are_repaired_and_warm_ones_are_not(dead):
    clean = np.random.default_rng(0).normal(7000, 5, (96, 128)).astype(np.uint16)
    clean[10, 10] = clean[40:42, 40:42] = 7300
    broken = clean.copy()
    broken[0, 0] = broken[50, 60:62] = broken[:, 100] = dead
    assert thermal_of(broken)[10, 10] == thermal_of(broken)[40, 40] == 255
    np.testing.assert_allclose(thermal_of(broken), thermal_of(clean), atol=50)
    assert np.abs(thermal_of(broken).astype(int) - thermal_of(clean)).mean() < 1.5


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_exif_rotation_is_applied(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    THERMAL.transpose(Image.Transpose.ROTATE_90).save(tmp_path / name, exif=exif)
    np.testing.assert_array_equal(read_pair(VISIBLE, tmp_path / name).thermal, THERMAL)


def test_false_colour_and_swapped_views_are_refused():
    with pytest.raises(InputError, match="white-hot"):
        read_pair(VISIBLE, VISIBLE)
    with pytest.raises(InputError, match="wrong way round"):
        read_pair(THERMAL, VISIBLE)


def test_views_of_other_sizes_are_never_stretched_silently():
    with pytest.raises(InputError, match="differ in shape"):
        read_pair(VISIBLE.resize((64, 64)), THERMAL)
    with pytest.warns(InputNotice, match="same field of view"):
        assert read_pair(VISIBLE.resize((128, 96)), THERMAL).size == (64, 48)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9000, 20000])
def test_the_pixel_limit(tmp_path, side):
    (tmp_path / "a.bmp").write_bytes(bmp_header(side))
    with pytest.raises(InputError, match="over the limit"):
        thermal_of(tmp_path / "a.bmp")


def bmp_header(side):
    file = io.BytesIO()
    Image.new("L", (4, 4)).save(file, "BMP")
    content = bytearray(file.getvalue())
    content[18:26] = side.to_bytes(4, "little") * 2
    return content


@pytest.mark.parametrize("source", [np.zeros((2, 3, 8, 8)), np.zeros((0, 4)), np.zeros((5, 5), bool), 7, b"jpeg"])
def test_things_that_are_no_image(source):
    with pytest.raises(InputError, match="the thermal image is"):
        thermal_of(source)


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_a_file_that_is_cut_short_is_named(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    THERMAL.save(path)
    content = path.read_bytes()
    for length in (0, *np.random.default_rng(0).integers(len(content) - 40, size=20)):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=rf"a\{suffix} is not a readable image"):
            thermal_of(path)
