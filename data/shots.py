"""Where a camera was and how it looked, from a picture's EXIF and from DJI's XMP."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from PIL import Image
from PIL.ExifTags import GPS, IFD, Base

FILM_DIAGONAL = math.hypot(36, 24)  # In mm. An equivalent focal length gives the same angle across it.
# Thermal cameras whose EXIF has no focal length, by model and frame width, with their maker's figure.
FOCAL_LENGTHS = {("MAVIC2-ENTERPRISE-ADVANCED", 640): 38.0}
FIELD = re.compile(rb"""drone-dji:(\w{1,40})\s{0,8}(?:=\s{0,8}["']|>)([^"'<]{0,40})["'<]""")


@dataclass(frozen=True)
class Shot:
    """What a file does not say, or says impossibly, is None."""

    time: datetime | None = None  # By the camera's clock.
    latitude: float | None = None
    longitude: float | None = None
    above_take_off: float | None = None  # In metres.
    distance: float | None = None  # The rangefinder's, along the camera's axis.
    yaw: float | None = None  # In degrees, clockwise from north.
    pitch: float | None = None  # -90 is straight down.
    roll: float | None = None
    focal: float | None = None  # In diagonals of the picture.

    def focal_pixels(self, size: tuple[int, int]) -> float | None:
        return self.focal and self.focal * math.hypot(*size)


def read_shot(image: Image.Image) -> Shot:
    tags, gps, xmp = dict[int, Any](), dict[int, Any](), image.info.get("xmp", b"")
    with suppress(IndexError, TypeError, ValueError):  # Damaged tags cost the position, and not the picture.
        tags, gps = dict(exif := image.getexif()) | exif.get_ifd(IFD.Exif), exif.get_ifd(IFD.GPSInfo)
    fields = FIELD.findall(xmp if isinstance(xmp, bytes) else str(xmp).encode())
    dji = {name.decode(): value.decode("latin-1").strip() for name, value in fields}
    latitude = _number(dji.get("GpsLatitude"), -90, 90) or _degrees(gps, GPS.GPSLatitude, "NS", 90)
    longitude = _number(dji.get("GpsLongitude", dji.get("GpsLongtitude")), -180, 180)  # Older firmware's spelling.
    longitude = longitude or _degrees(gps, GPS.GPSLongitude, "EW", 180)
    if latitude is None or longitude is None or not (latitude or longitude) or dji.get("GpsStatus") == "Invalid":
        latitude = longitude = None
    focal = _number(tags.get(Base.FocalLengthIn35mmFilm), 5, 5000)
    focal = focal or FOCAL_LENGTHS.get((str(tags.get(Base.Model)).strip("\0 "), image.width))
    if _number(tags.get(Base.DigitalZoomRatio), 1.01, math.inf):
        focal = None  # Cameras differ on whether it includes the zoom, and on whether a raw frame is zoomed.
    time = None
    with suppress(ValueError):
        time = datetime.strptime(
            str(tags.get(Base.DateTimeOriginal, tags.get(Base.DateTime)))[:19], "%Y:%m:%d %H:%M:%S"
        )
    return Shot(
        time,
        latitude,
        longitude,
        _number(dji.get("RelativeAltitude"), -10_000, 10_000),
        _number(dji.get("LRFTargetDistance"), 1, 5000) if dji.get("LRFStatus", "Normal") == "Normal" else None,
        _number(dji.get("GimbalYawDegree"), -360, 360),
        _number(dji.get("GimbalPitchDegree"), -180, 180),
        _number(dji.get("GimbalRollDegree"), -360, 360),
        focal and focal / FILM_DIAGONAL,
    )


def _number(value: Any, low: float, high: float) -> float | None:
    with suppress(TypeError, ValueError, ZeroDivisionError):
        return float(value) if low <= float(value) <= high else None
    return None


def _degrees(gps: dict[int, Any], tag: int, sides: str, limit: float) -> float | None:
    """The tag before a coordinate's holds its hemisphere."""
    with suppress(KeyError, TypeError, ValueError, ZeroDivisionError):
        degrees, minutes, seconds = map(float, gps[tag])
        sign = dict(zip(sides, (1, -1), strict=True))[gps[tag - 1]]
        return _number(sign * (degrees + minutes / 60 + seconds / 3600), -limit, limit)
    return None
