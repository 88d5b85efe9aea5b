"""Generated files in the forms that drone cameras write."""

import io
import struct

import numpy as np
from PIL import Image
from PIL.ExifTags import IFD, Base

NADIR = {
    "GpsLatitude": "+51.0",
    "GpsLongitude": "+12.0",
    "RelativeAltitude": "+100.0",
    "GimbalYawDegree": "+0.00",
    "GimbalPitchDegree": "-90.00",
}


def jpeg(image, focal=None, taken=None, segments=(), orientation=1, **dji):
    exif = Image.Exif()
    exif[Base.Orientation] = orientation
    tags = {Base.FocalLengthIn35mmFilm: focal, Base.DateTimeOriginal: taken}
    exif.get_ifd(IFD.Exif).update({tag: x for tag, x in tags.items() if x})
    xmp = f"<rdf:Description {' '.join(f'drone-dji:{key}="{x}"' for key, x in dji.items())}/>"
    image.save(file := io.BytesIO(), "JPEG", quality=95, exif=exif, xmp=xmp.encode())
    extra = b"".join(struct.pack(">BBH", 0xFF, 0xE0 + number, len(x) + 2) + x for number, x in segments)
    return file.getvalue()[:2] + extra + file.getvalue()[2:]


def pieces(content, length=65000):
    return [content[start : start + length] for start in range(0, len(content), length)]


def counts(thermal):
    return 14000 + 8 * np.asarray(thermal, "<u2")


def palette(thermal):
    return Image.merge("RGB", [thermal, thermal.point(lambda x: x // 3), thermal.point(lambda x: 255 - x)])


def radiometric(thermal, size=None, **facts):
    segments = [(3, piece) for piece in pieces(counts(thermal).tobytes())]
    return jpeg(palette(thermal).resize(size or thermal.size), segments=segments, **facts)


def flir(thermal, png=False):
    pixels = counts(thermal).tobytes()
    if png:
        Image.fromarray(counts(thermal).byteswap()).save(file := io.BytesIO(), "PNG")
        pixels = file.getvalue()
    record = struct.pack("<3H26x", 2, *thermal.size) + pixels
    header = struct.pack(">4s16x3I32x", b"FFF", 100, 64, 2) + struct.pack(">32xH10x2I12x", 1, 128, len(record))
    parts = pieces(header + record)
    return jpeg(
        palette(thermal), segments=[(1, b"FLIR\0\1" + bytes([i, len(parts) - 1]) + x) for i, x in enumerate(parts)]
    )


def write_video(path, pictures, rate):
    import av

    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate, options={"crf": "8", "preset": "ultrafast"})
        for number, picture in enumerate(pictures):
            if not number:
                stream.cctx.width, stream.cctx.height = picture.size
            container.mux(stream.encode(av.VideoFrame.from_image(picture.convert("RGB"))))
        container.mux(stream.encode())
