"""Bringing the visible view into the thermal one, by a calibration or by the cameras' focal lengths."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from .errors import InputError
from .files import read_json, write_json

FORMAT_VERSION = 1
KIND = "rgbtdet-calibration"
type Size = tuple[int, int]


@dataclass(frozen=True)
class Calibration:
    """Positions are in pixels from a picture's top left corner, so the first pixel's centre is at 0.5."""

    matrix: np.ndarray  # (2, 3): from x, y, 1 in the thermal view to x, y in the visible one.
    visible: Size
    thermal: Size

    def between(self, visible: Size, thermal: Size) -> np.ndarray:
        """The matrix for the same two fields of view at other sizes."""
        return np.divide(visible, self.visible)[:, None] * self.matrix * (*np.divide(self.thermal, thermal), 1)

    @property
    def detail(self) -> float:
        """Visible pixels across a thermal one."""
        return math.sqrt(abs(np.linalg.det(self.matrix[:, :2])))

    def apply(self, visible: Image.Image, size: Size) -> Image.Image:
        """What the thermal camera sees of `visible`, at `size`. What the visible one does not see is black."""
        whole, matrix = visible.size, self.between(visible.size, size)
        left, top = matrix[:, 2]
        right, bottom = matrix @ (*size, 1)
        if not (matrix[0, 1] or matrix[1, 0]) and 0 <= left < right <= whole[0] and 0 <= top < bottom <= whole[1]:
            return visible.resize(size, Image.Resampling.BILINEAR, (left, top, right, bottom))
        if (factor := int(Calibration(matrix, whole, size).detail)) > 1:  # A warp alone would skip pixels.
            visible, matrix = visible.reduce(factor), matrix / factor
        return visible.transform(size, Image.Transform.AFFINE, matrix.ravel().tolist(), Image.Resampling.BILINEAR)

    def save(self, path: Path) -> None:
        sizes = {"visible_size": self.visible, "thermal_size": self.thermal}
        write_json(
            path, {"kind": KIND, "format_version": FORMAT_VERSION, "thermal_to_visible": self.matrix.tolist(), **sizes}
        )


def concentric(scale: float, visible: Size, thermal: Size) -> Calibration:
    """Two cameras that look along one axis."""
    corner = (np.array(visible) - scale * np.array(thermal)) / 2
    return Calibration(np.c_[scale * np.eye(2), corner], visible, thermal)


def same_shape(first: Size, second: Size) -> bool:
    return abs(first[0] * second[1] / (first[1] * second[0]) - 1) <= 0.01


def load_calibration(path: Path) -> Calibration:
    content, remedy = read_json(path), "give a calibration.json from `rgbtdet calibrate`"
    if not isinstance(content, dict) or content.get("kind") != KIND:
        raise InputError(f"{path} is not a calibration: {remedy}")
    try:
        newer = content["format_version"] > FORMAT_VERSION
        if not newer:
            (a, b), (c, d) = (map(int, content[f"{view}_size"]) for view in ("visible", "thermal"))
            found = Calibration(np.array(content["thermal_to_visible"], float).reshape(2, 3), (a, b), (c, d))
            possible = np.abs(found.matrix).max() < 1e6 and 0 < min(a, b, c, d) <= max(a, b, c, d) < 1e6
            if not possible or not 0.01 < found.detail < 100:
                raise ValueError
    except (KeyError, OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {remedy}") from error
    if newer:
        raise InputError(
            f"{path} has format version {content['format_version']}, over {FORMAT_VERSION}: upgrade rgbtdet"
        )
    return found
