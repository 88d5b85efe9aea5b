"""Both views of a frame, read and brought to one field of view."""

import warnings
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from .errors import InputError, InputNotice
from .images import Source, name_of, read_header, read_view
from .registration import Calibration, concentric, same_shape
from .shots import Shot

# `same` is for views that are known to show one field of view, whatever their sizes. None goes by the files.
type Registration = Calibration | Literal["same"] | None


class Pair(NamedTuple):
    """In modes RGB and L, and perhaps at different sizes. One of them may be missing."""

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


class Capture(NamedTuple):
    pair: Pair
    size: tuple[int, int]  # Of the main view's file, whose raw frame may be smaller.
    shot: Shot
    raw: bool


class Unregistered(InputError):
    """Both views can be read, but nothing tells how they lie on each other."""


def read_pair(visible: Source | None, thermal: Source | None, registration: Registration = None) -> Pair:
    """With the main view at its file's size."""
    pair, size, *_ = read_capture(visible, thermal, registration)
    return pair if pair.size == size else pair._replace(thermal=pair.main.resize(size, Image.Resampling.BILINEAR))


def read_capture(visible: Source | None, thermal: Source | None, registration: Registration = None) -> Capture:
    if thermal is None:
        if visible is None:
            raise InputError("there is no image: give a visible view, a thermal view or both")
        colour = read_view(visible, "visible")
        return Capture(Pair(_in_mode(colour.image, "RGB"), None), *colour[1:])
    heat = read_thermal(thermal, visible)
    return heat if visible is None else with_visible(heat, visible, registration)


def read_thermal(thermal: Source, visible: Source | None = None) -> Capture:
    """`visible` is only looked at to tell whether the two were swapped."""
    heat, name = read_view(thermal, "thermal"), name_of(thermal, "thermal")
    if not _is_colourful(heat.image):
        return Capture(Pair(None, _in_mode(heat.image, "L")), *heat[1:])
    if visible is not None and ((other := read_view(visible, "thermal")).raw or not _is_colourful(other.image)):
        raise InputError(
            f"{name} is in colour and {name_of(visible, 'visible')} is grey: "
            "the views seem to be the wrong way round; swap them"
        )
    raise InputError(
        f"{name} is in colour and holds no raw frame, and a palette's colours are not intensities: if it is thermal, "
        "use the camera's original file, or export it in white-hot grey or as 16-bit PNG or TIFF"
    )


def with_visible(heat: Capture, visible: Source, registration: Registration, detail: int = 1) -> Capture:
    """The visible view keeps up to `detail` times the thermal one's resolution."""
    return heat._replace(
        pair=Pair(_in_mode(_registered(visible, heat, registration, detail), "RGB"), heat.pair.thermal)
    )


def _registered(visible: Source, heat: Capture, registration: Registration, detail: int) -> Image.Image:
    (size, shot), name, own = read_header(visible, "visible"), name_of(visible, "visible"), heat.pair.size
    sizes = f"{size[0]}x{size[1]} (visible) and {heat.size[0]}x{heat.size[1]} (thermal)"
    wide, narrow = shot.focal_pixels(size), heat.shot.focal_pixels(own)
    if isinstance(registration, Calibration):
        if not (same_shape(size, registration.visible) and same_shape(own, registration.thermal)):
            then = " and ".join(f"{x}x{y}" for x, y in (registration.visible, registration.thermal))
            raise Unregistered(f"the views of {name} are {sizes}, and the calibration's {then}: calibrate on these")
        calibration = Calibration(registration.between(size, own), size, own)
    elif registration is None and size != heat.size and wide and narrow:
        calibration = concentric(wide / narrow, size, own)
    else:
        if registration is None and (size != heat.size or (wide and narrow and abs(wide / narrow - 1) > 0.02)):
            if not same_shape(size, heat.size):
                raise Unregistered(
                    f"the views of {name} differ in shape, {sizes}, and their files do not give both focal lengths: "
                    "make a --calibration with `rgbtdet calibrate`"
                )
            warnings.warn(f"views of {sizes} are taken to show the same field of view", InputNotice, stacklevel=1)
        return read_view(visible, "visible", min(np.divide(size, own)) / detail).image
    # A little under `detail` will do, where that lets a JPEG be decoded at half its size.
    image = read_view(visible, "visible", max(calibration.detail / max(0.6 * detail, 1), 1)).image
    factor = min(max(calibration.detail * image.width / size[0], 1), detail)
    return calibration.apply(image, (round(own[0] * factor), round(own[1] * factor)))


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)  # `convert` copies even so.


def _is_colourful(image: Image.Image) -> bool:
    """Whether over a tenth of the picture has colour: more than a camera's overlay, or JPEG's fringes."""
    if image.mode == "L":
        return False
    sample = np.asarray(image.resize((64, 64), Image.Resampling.NEAREST))
    return bool((np.ptp(sample, axis=2) > 12).mean() > 0.1)
