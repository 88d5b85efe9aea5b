"""Images from files, Pillow, arrays and tensors, as upright 8-bit pictures."""

import os
import warnings
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps

from .errors import InputError, InputNotice

type Source = str | os.PathLike[str] | Image.Image | np.ndarray | torch.Tensor

MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")


class Pair(NamedTuple):
    """The views of one frame, in modes RGB and L. One of them may be missing."""

    visible: Image.Image | None
    thermal: Image.Image | None

    @property
    def main(self) -> Image.Image:
        """The view that boxes refer to: the thermal one, where there is one."""
        image = self.thermal or self.visible
        assert image is not None
        return image

    @property
    def size(self) -> tuple[int, int]:
        return self.main.size


def read_pair(visible: Source | None, thermal: Source | None) -> Pair:
    if visible is None and thermal is None:
        raise InputError("there is no image: give a visible view, a thermal view or both")
    colour = None if visible is None else _in_mode(_open(visible, "visible"), "RGB")
    heat = None if thermal is None else _open(thermal, "thermal")
    if heat and _is_colourful(heat):
        if colour and not _is_colourful(colour):
            raise InputError(
                f"{_name(thermal, 'thermal')} is in colour and {_name(visible, 'visible')} is grey: "
                "the views seem to be the wrong way round; swap them"
            )
        raise InputError(
            f"{_name(thermal, 'thermal')} is in colour, and a palette's colours are not intensities: "
            "export the thermal view in white-hot grey, or as 16-bit PNG or TIFF"
        )
    if colour and heat and colour.size != heat.size:
        sizes = f"{colour.width}x{colour.height} (visible) and {heat.width}x{heat.height} (thermal)"
        if abs(colour.width * heat.height / (colour.height * heat.width) - 1) > 0.01:
            raise InputError(
                f"{_name(visible, 'visible')} and {_name(thermal, 'thermal')} differ in shape, {sizes}: "
                "crop the visible view to the thermal camera's field of view"
            )
        warnings.warn(f"views of {sizes} are taken to show the same field of view", InputNotice, stacklevel=1)
    return Pair(colour, heat and _in_mode(heat, "L"))


def window(values: np.ndarray) -> np.ndarray:
    """Deep thermal data as uint8, by the one rule that training and prediction share.

    Black is the 0.1th percentile. White is the maximum, so a few warm pixels in a cold scene keep their
    contrast, but at most four times as far from black as the 99.9th percentile, so a fire does not flatten
    everything else. Values that are not finite become black.
    """
    values = values.astype(np.float64)
    finite = np.isfinite(values)
    if not finite.any():
        return np.zeros(values.shape, np.uint8)
    black, bulk, top = np.percentile(values[finite], [0.1, 99.9, 100])
    span = min(top - black, 4 * (bulk - black)) or top - black or 1.0
    return np.rint(255 * np.clip((np.where(finite, values, black) - black) / span, 0, 1)).astype(np.uint8)


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)  # `convert` copies even so.


def _name(source: Source | None, view: str) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"the {view} image"


def _open(source: Source, view: str) -> Image.Image:
    """An upright image in mode L or RGB."""
    name = _name(source, view)
    if isinstance(source, torch.Tensor):
        source = (source.float() if source.is_floating_point() else source).numpy(force=True)
    if isinstance(source, np.ndarray):
        return _from_array(source, view)
    if not isinstance(source, str | os.PathLike | Image.Image):
        raise InputError(f"{name} is a {type(source).__name__}: give a path, a PIL image, an array or a tensor")
    try:
        if isinstance(source, Image.Image):
            image = _upright(source, name, view)
        else:
            with Image.open(source, formats=FORMATS) as file:
                image = _upright(file, name, view)
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{name} does not exist: check the path") from error
    except Image.DecompressionBombError as error:
        raise _too_large(name) from error
    except (OSError, SyntaxError, ValueError) as error:
        cause = "not a JPEG, PNG, TIFF, BMP or WebP" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"{name} is not a readable image ({cause}): copy it again, or remove it") from error
    if image.mode == "F" or image.mode.startswith("I"):
        return Image.fromarray(_eight_bit(np.asarray(image)))
    return image if image.mode in ("L", "RGB") else image.convert("RGBA").convert("RGB")


def _upright(image: Image.Image, name: str, view: str) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise _too_large(name)
    # Pillow keeps only the high byte of such files, which leaves a thermal frame a few grey levels.
    if view == "thermal" and len(image.getbands()) > 1 and ";16" in str(getattr(image, "tile", "")):
        raise InputError(f"{name} has 16 bits in each of several channels: save it with one channel")
    return ImageOps.exif_transpose(image)


def _too_large(name: str) -> InputError:
    return InputError(f"{name} is over the limit of {MAX_PIXELS // 10**6} megapixels: cut it into smaller images")


def _from_array(array: np.ndarray, view: str) -> Image.Image:
    name, shape = _name(array, view), array.shape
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
        array = _eight_bit(array)
    elif array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
        array = np.rint(array * 255).astype(np.uint8)
    elif array.dtype != np.uint8:
        raise InputError(f"{name} is {array.dtype}: give uint8, or floats from 0 to 1")
    return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)


def _eight_bit(values: np.ndarray) -> np.ndarray:
    """Windowed, unless the values are 8-bit already or were only divided by 255."""
    if values.dtype.kind == "f" and values.min() >= 0 and values.max() <= 1:
        levels = np.rint(values * 255)
        if np.allclose(levels, values * 255, rtol=0, atol=0.01):
            return levels.astype(np.uint8)
    return values if values.dtype == np.uint8 else window(values)


def _is_colourful(image: Image.Image) -> bool:
    """Whether over a tenth of the picture has colour: more than a camera's overlay, or JPEG's fringes."""
    if image.mode == "L":
        return False
    sample = np.asarray(image.resize((64, 64), Image.Resampling.NEAREST))
    return bool((np.ptp(sample, axis=2) > 12).mean() > 0.1)
