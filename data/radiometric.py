"""The sensor's own frame inside a radiometric JPEG: DJI's segments, or FLIR's container from the XT cameras."""

import io
import struct

import numpy as np
from PIL import Image

SENSORS = ((640, 512), (1280, 1024))


def raw_frame(image: Image.Image) -> np.ndarray | None:
    """(H, W) uint16, as the file stores it. None if there is none; a ValueError if there is a damaged one."""
    segments = getattr(image, "applist", [])
    if flir := b"".join(x[8:] for name, x in segments if name == "APP1" and x.startswith(b"FLIR\0")):
        try:
            return _from_flir(flir)
        except struct.error as error:
            raise ValueError("its radiometric data is cut short") from error
    joined = b"".join(x for name, x in segments if name == "APP3")
    for width, height in (*SENSORS, image.size):
        if len(joined) == 2 * width * height:
            return np.frombuffer(joined, "<u2").reshape(height, width)
    return None


def _from_flir(container: bytes) -> np.ndarray | None:
    """A directory of 32-byte entries. That of kind 1 points to a 32-byte header, and then pixels or a PNG."""
    order = ">" if 100 <= struct.unpack_from(">I", container, 20)[0] < 200 else "<"  # By the version's range.
    directory, count = struct.unpack_from(f"{order}2I", container, 24)
    for entry in range(directory, directory + 32 * min(count, 256), 32):
        kind, start, length = struct.unpack_from(f"{order}H10x2I", container, entry)
        if kind == 1:
            record = container[start : start + length]
            order = "<" if record[:1] == b"\2" else ">"
            width, height = struct.unpack_from(f"{order}2x2H", record)
            if not 0 < width * height <= 2**22:
                raise ValueError(f"its radiometric frame claims to be {width}x{height}")
            if not record.startswith(b"\x89PNG", 32):
                return np.frombuffer(record, f"{order}u2", width * height, 32).reshape(height, width)
            with Image.open(io.BytesIO(record[32:]), formats=["PNG"]) as png:
                if png.size != (width, height) or png.mode != "I;16":
                    raise ValueError("its radiometric frame disagrees with its header")
                # Most cameras write these in the wrong byte order. The right one is the smooth one.
                orders = np.asarray(png), np.asarray(png).byteswap()
                return min(orders, key=lambda x: np.abs(np.diff(x.astype(np.int32))).sum())
    return None
