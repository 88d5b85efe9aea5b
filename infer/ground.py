"""Where on the ground a pixel is, taking the ground to be level and the lens to be a pinhole."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..data.shots import Shot

EQUATOR, FLATTENING = 6_378_137.0, 1 / 298.257223563  # WGS 84.
MIN_DIP = 5  # Degrees below the horizon. Nearer to it, one degree moves the point by over a fifth of its range.
# What the radius allows for: the fix in metres, the compass and the tilt in degrees, and the height as a share.
FIX, COMPASS, TILT = 5.0, 5.0, 2.0
HEIGHTS = {"the rangefinder": 0.1, "the height given": 0.15, "the height above take-off": 0.35}


class Position(NamedTuple):
    kind: str  # `ground`; `drone`, where only that is known; or `none`.
    basis: str  # What it rests on, or why there is no better one.
    latitude: float | None = None
    longitude: float | None = None
    radius_m: float | None = None


def locate(shot: Shot, size: tuple[int, int], pixel: tuple[float, float], height: float | None = None) -> Position:
    """`height` is the user's figure for the drone's height above the ground."""
    if shot.latitude is None or shot.longitude is None:
        return Position("none", "the file has no GPS position")

    def drone(reason: str) -> Position:
        return Position("drone", f"the drone's own position: {reason}", shot.latitude, shot.longitude)

    if shot.yaw is None or shot.pitch is None:
        return drone("the file has no gimbal angles")
    if not (focal := shot.focal_pixels(size)):
        return drone("the camera's focal length is unknown, or it was zoomed digitally")
    turn = _turn(shot.yaw, shot.pitch, shot.roll or 0)
    north, east, down = turn @ (focal, pixel[0] - size[0] / 2, pixel[1] - size[1] / 2)
    dip = math.atan2(down, math.hypot(north, east))
    if dip < math.radians(MIN_DIP):
        return drone(f"the line of sight is not {MIN_DIP} degrees below the horizon")
    ranged = shot.distance * turn[2, 0] if shot.distance and turn[2, 0] > math.sin(math.radians(MIN_DIP)) else None
    known = zip(HEIGHTS, (ranged, height, shot.above_take_off), strict=True)
    source, above = next(((name, x) for name, x in known if x and x >= 1), ("", 0))
    if not above:
        return drone("its height above the ground is unknown; give --height")
    reach = above / math.tan(dip)
    radius = FIX + reach * (HEIGHTS[source] + math.radians(COMPASS)) + above * math.radians(TILT) / math.sin(dip) ** 2
    latitude, longitude = _moved(shot.latitude, shot.longitude, above * north / down, above * east / down)
    basis = f"level ground {above:.0f} m below the drone, by {source}"
    return Position("ground", basis, round(latitude, 7), round(longitude, 7), round(radius, 1))


@lru_cache(16)  # A frame's detections share them.
def _turn(yaw: float, pitch: float, roll: float) -> np.ndarray:
    """From the camera's forward, right and down to north, east and down."""
    (a, b, c), (p, q, r) = np.cos(angles := np.radians([yaw, pitch, roll])), np.sin(angles)
    heading = np.array([[a, -p, 0], [p, a, 0], [0, 0, 1]])
    return heading @ np.array([[b, 0, q], [0, 1, 0], [-q, 0, b]]) @ np.array([[1, 0, 0], [0, c, -r], [0, r, c]])


def _moved(latitude: float, longitude: float, north: float, east: float) -> tuple[float, float]:
    """The vertical is tipped by the metres over the local radii of curvature, which holds at the poles too."""
    eccentricity = FLATTENING * (2 - FLATTENING)
    bulge = 1 - eccentricity * math.sin(math.radians(latitude)) ** 2
    across, along = EQUATOR / bulge**0.5, EQUATOR * (1 - eccentricity) / bulge**1.5
    x, y, z = _turn(longitude, latitude, 0) @ (1, east / across, -north / along)
    return math.degrees(math.atan2(-z, math.hypot(x, y))), math.degrees(math.atan2(y, x))
