"""One view from a file, Pillow, an array or a tensor, as an upright 8-bit picture."""

import os
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image, ImageOps
from PIL.ExifTags import Base

from .errors import InputError
from .radiometric import raw_frame
from .shots import Shot, read_shot
from .thermal import eight_bit

if TYPE_CHECKING:
    import torch

type Source = str | os.PathLike[str] | Image.Image | np.ndarray | torch.Tensor

MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")


class View(NamedTuple):
    image: Image.Image  # In mode L or RGB. It may have fewer pixels than its file.
    size: tuple[int, int]  # The file's, upright.
    shot: Shot = Shot()
    raw: bool = False  # Whether it shows the frame inside a radiometric JPEG.


def name_of(source: Source | None, view: str) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"the {view} image"


def read_view(source: Source, view: str, shrink: float = 1) -> View:
    """A JPEG may come back up to `shrink` times smaller, which is quicker."""
    if (torch := sys.modules.get("torch")) and isinstance(source, torch.Tensor):
        source = (source.float() if source.is_floating_point() else source).numpy(force=True)
    if isinstance(source, np.ndarray):
        image = _from_array(source, view)
        return View(image, image.size)
    with _opened(source, view) as image:
        # Pillow keeps only the high byte of such files, which leaves a thermal frame a few grey levels.
        if view == "thermal" and len(image.getbands()) > 1 and ";16" in str(getattr(image, "tile", "")):
            raise InputError(
                f"{name_of(source, view)} has 16 bits in each of several channels: save it with one channel"
            )
        size, shot = _upright_size(image), read_shot(image)
        raw = raw_frame(image) if view == "thermal" else None
        if image is not source and (shrink := shrink if raw is None else 8) >= 2:
            image.draft(None, (max(int(image.width / shrink), 1), max(int(image.height / shrink), 1)))
        image.load()  # Beside a raw frame too, to find a file that is cut short.
        if raw is not None:
            orientation, image = image.getexif().get(Base.Orientation, 1), Image.fromarray(eight_bit(raw))
            image.getexif()[Base.Orientation] = orientation
        image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        image = Image.fromarray(eight_bit(np.asarray(image)))
    image = image if image.mode in ("L", "RGB") else image.convert("RGBA").convert("RGB")
    return View(image, size, shot, raw is not None)


def read_header(source: Source, view: str) -> tuple[tuple[int, int], Shot]:
    """The upright size and the camera's facts, without decoding a JPEG."""
    if isinstance(source, np.ndarray) and source.ndim == 3 and source.shape[2] == 3:
        return (source.shape[1], source.shape[0]), Shot()
    if not isinstance(source, str | os.PathLike | Image.Image):
        return read_view(source, view).size, Shot()
    with _opened(source, view) as image:
        return _upright_size(image), read_shot(image)


@contextmanager
def _opened(source: object, view: str) -> Iterator[Image.Image]:
    if not isinstance(source, str | os.PathLike | Image.Image):
        raise InputError(
            f"the {view} image is a {type(source).__name__}: give a path, a PIL image, an array or a tensor"
        )
    name = name_of(source, view)
    try:
        with nullcontext(source) if isinstance(source, Image.Image) else Image.open(source, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise _too_large(name)
            yield image
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{name} does not exist: check the path") from error
    except Image.DecompressionBombError as error:
        raise _too_large(name) from error
    except (IndexError, OSError, OverflowError, SyntaxError, TypeError, ValueError, struct.error) as error:
        cause = "not a JPEG, PNG, TIFF, BMP or WebP" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"{name} is not a readable image ({cause}): copy it again, or remove it") from error


def _upright_size(image: Image.Image) -> tuple[int, int]:
    # Pillow's TIFF reader gives the upright size by itself.
    turned = image.format != "TIFF" and image.getexif().get(Base.Orientation) in (5, 6, 7, 8)
    return (image.height, image.width) if turned else image.size


def _too_large(name: str) -> InputError:
    return InputError(f"{name} is over the limit of {MAX_PIXELS // 10**6} megapixels: cut it into smaller images")


def _from_array(array: np.ndarray, view: str) -> Image.Image:
    name, shape = name_of(array, view), array.shape
    if array.ndim == 3 and shape[2] not in (1, 3, 4):
        array = np.moveaxis(array, 0, 2)
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4) or not array.size or array.dtype.kind not in "uif":
        raise InputError(
            f"{name} is {array.dtype} of shape {shape}: give numbers as (H, W), (H, W, C) or (C, H, W) "
            "with 1, 3 or 4 channels, and a list for a batch"
        )
    if array.shape[0] * array.shape[1] > MAX_PIXELS:
        raise _too_large(name)
    array = array[..., :3]
    if view == "thermal":
        array = eight_bit(array)
    elif array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
        array = np.rint(array * 255).astype(np.uint8)
    elif array.dtype != np.uint8:
        raise InputError(f"{name} is {array.dtype}: give uint8, or floats from 0 to 1")
    return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)
