"""Videos through PyAV, a frame at a time, and two of them matched by time."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from .errors import InputError
from .files import replacing

CONTAINERS = "mov,mp4,m4a,3gp,3g2,mj2,matroska,webm,avi,mpegts"  # Not playlists, which name other files or hosts.
TICK = Fraction(1, 90_000)
BT601 = 6  # The matrix that PyAV converts RGB by. Unless told, players assume another for large pictures.


class Moment(NamedTuple):
    time: float  # In seconds from the video's first frame.
    frame: Any  # As decoded.

    def pixels(self) -> np.ndarray:
        """Upright. Deep grey keeps its depth."""
        deep = len(parts := self.frame.format.components) == 1 and parts[0].bits > 8
        return np.rot90(self.frame.to_ndarray(format="gray16le" if deep else "rgb24"), round(self.frame.rotation / 90))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if not find_spec("av"):
        raise InputError(f"{path} is a video, which needs PyAV: pip install 'rgbtdet[video]'")
    import av

    try:
        with path.open("rb") as file, av.open(file, options={"format_whitelist": CONTAINERS}) as container:
            if not container.streams.video:
                raise InputError(f"{path} holds no video stream: check the file")
            yield container.streams.video[0]
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"{path} is not a readable video ({error.strerror}): copy it again, or remove it") from error


def count_frames(path: Path) -> int:
    """As the file declares it, or 0."""
    with suppress(InputError), _opened(path) as stream:
        return stream.frames
    return 0


def moments(path: Path) -> Iterator[Moment]:
    with _opened(path) as stream:
        stream.cctx.thread_type, start, number = "AUTO", None, 0
        for number, frame in enumerate(stream.container.decode(stream)):
            time = number / float(stream.guessed_rate or 30) if frame.time is None else frame.time
            start = time if start is None else start
            yield Moment(time - start, frame)
        if number + 1 < 0.95 * stream.frames - 2:  # An editor's cut may hide a few.
            raise InputError(f"{path} ends after {number + 1} of its {stream.frames} frames: copy it again")


def matched(lead: Iterator[Moment], other: Iterator[Moment], lag: float = 0) -> Iterator[tuple[Moment, Moment | None]]:
    """Each of `lead` with the nearest of `other`, which began `lag` seconds later, if one is within a frame of it."""
    current, coming, interval = next(other, None), next(other, None), 0.0
    for moment in lead:
        time = moment.time - lag
        while current and coming:
            interval = coming.time - current.time
            if abs(coming.time - time) > abs(current.time - time):
                break
            current, coming = coming, next(other, None)
        yield moment, current if current and abs(current.time - time) <= interval + 1e-6 else None


class Recorder:
    """H.264, with each picture at its own time."""

    def __init__(self, container: Any) -> None:
        self.container, self.stream, self.last = container, None, -1

    def add(self, picture: Image.Image, time: float) -> None:
        import av

        if self.stream is None:
            self.stream = self.container.add_stream("libx264", options={"preset": "veryfast", "crf": "21"})
            self.stream.cctx.width, self.stream.cctx.height = (side + side % 2 for side in picture.size)
            self.stream.time_base = self.stream.cctx.time_base = TICK
            self.stream.cctx.colorspace = BT601
        frame = av.VideoFrame.from_ndarray(np.asarray(picture), format="rgb24")
        self.last = frame.pts = max(round(time / TICK), self.last + 1)
        frame.time_base = TICK
        self.container.mux(self.stream.encode(frame))


@contextmanager
def recording(path: Path) -> Iterator[Recorder]:
    import av

    with replacing(path) as file, av.open(file, "w", format="mp4") as container:
        yield (recorder := Recorder(container))
        if recorder.stream is not None:
            container.mux(recorder.stream.encode())
