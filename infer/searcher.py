"""Searching a job's pictures and videos, and noting each frame's result in its journal."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ..data import video
from ..data.cards import Shoot
from ..data.errors import InputError
from ..data.images import Source, read_view
from ..data.pairs import Capture, Unregistered, read_capture, read_thermal, with_visible
from ..data.threads import prefetch
from .engine import Limits
from .ground import locate
from .journal import WHOLE, Journal
from .pictures import draw
from .predictor import Detections, Predictor, Ready
from .terminal import complain, tracked

WEAK, MOST_WEAK = 0.05, 10  # Below the threshold, the report has so many candidates of a frame, down to this score.
FRAMES, PICTURES, VIDEOS = "frames", "pictures", "videos"
type Record = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    threshold: float
    height: float | None = None  # Of the drone above the ground.
    lag: float = 0.0  # Seconds by which visible videos begin after their thermal ones.
    pictures: bool = True


class Loaded(NamedTuple):
    capture: Capture
    ready: Ready
    aside: Image.Image | None = None  # A visible view that could not be registered, and is only for looking at.
    unused: str | None = None  # Why the visible file is of no use.


@dataclass
class Searcher:
    detector: Predictor
    journal: Journal
    out: Path
    settings: Settings
    total: int  # Frames in the whole job. It decides how they are searched, which must not change on resuming.

    def load(self, visible: Source | None, thermal: Source | None) -> Loaded:
        """A thermal view is searched whatever is wrong with its partner."""
        reads_visible, aside, unused = "visible" in self.detector.config.views, None, None
        capture = read_capture(visible, None) if thermal is None else read_thermal(thermal, visible)
        if visible is not None and thermal is not None and (reads_visible or self.settings.pictures):
            try:
                try:
                    capture = with_visible(capture, visible, self.detector.calibration, detail=2)
                except Unregistered:
                    if reads_visible:
                        raise
                    aside = read_view(visible, "visible", shrink=2).image
            except InputError as error:
                if "thermal" not in self.detector.config.views:
                    raise
                unused = str(error)
        return Loaded(capture, self.detector.prepare(capture.pair, capture.size), aside, unused)

    def stills(self, shoots: Sequence[tuple[str, Shoot]]) -> None:
        def load(item: tuple[str, Shoot]) -> Loaded | InputError:
            try:
                return self.load(*item[1].paths)
            except InputError as error:
                return error

        def readable() -> Iterator[tuple[tuple[str, Shoot, Loaded], Ready]]:
            for (key, shoot), x in tracked(
                zip(shoots, prefetch(load, shoots, self.detector.on_gpu), strict=True), len(shoots), "searching"
            ):
                if isinstance(x, Loaded):
                    yield (key, shoot, x), x.ready
                else:
                    self._close(key, str(x), None)

        def finish(result: tuple[tuple[str, Shoot, Loaded], Detections]) -> tuple[str, Record, str | None]:
            (key, shoot, loaded), found = result
            record = self._record(loaded, found)
            if self.settings.pictures:
                record["files"] = self._keep(loaded, shoot.relative)
                if len(strong := found.above(self.settings.threshold)):
                    name = shoot.relative + ".jpg" * (not shoot.relative.lower().endswith(".jpg"))
                    _save(draw(loaded.capture.pair, strong, loaded.capture.size), self.out / PICTURES / name)
            return key, record, loaded.unused

        for key, record, unused in prefetch(finish, self._stream(readable()), self.detector.on_gpu):
            self.journal.put(key, 0, record)
            self._close(key, None, unused)

    def video(self, key: str, shoot: Shoot) -> None:
        """The report gets the best frame of each second. A job that goes on draws the known frames again."""
        errors, lost = list[str](), list[str]()
        paired, name = all(shoot.paths), shoot.relative + ".mp4" * (not shoot.relative.lower().endswith(".mp4"))
        partner = _until_error(video.moments(shoot.paths.visible), lost) if shoot.paths.visible and paired else iter(())
        moments = video.matched(_until_error(video.moments(shoot.paths.main), errors), partner, self.settings.lag)

        def load(item: tuple[Record, np.ndarray, np.ndarray | None]) -> tuple[Record, Loaded]:
            times, main, other = item
            try:
                return times, self.load(other, main) if shoot.paths.thermal else self.load(main, None)
            except InputError as error:
                raise InputError(f"{shoot.paths.main}, frame {times['frame']}: {error}") from error

        decoded = (
            ({"frame": number, "time": x.time, "visible_time": y and y.time}, x.pixels(), y and y.pixels())
            for number, (x, y) in enumerate(moments)
        )
        frames = iter(
            tracked(_until_error(prefetch(load, decoded), errors), video.count_frames(shoot.paths.main), name)
        )
        best = (-1, 0.0)  # The second, and its highest score so far.
        with ExitStack() as held:
            recorder = None  # Until a frame has been read.
            for times, loaded, found in self._recalled(key, frames):
                record, now = self._record(loaded, found) | times, (int(times["time"]), float(found.scores[:1].sum()))
                lost[:] = lost or filter(None, [loaded.unused])
                if self.settings.pictures:
                    recorder = recorder or held.enter_context(video.recording(self.out / VIDEOS / name))
                    if len(found) and now > best:
                        best, record["files"] = now, self._keep(loaded, f"{shoot.relative}.{now[0]:05}")
                    pair = loaded.capture.pair
                    if paired and not (pair.visible or loaded.aside or loaded.unused):  # The size must not change.
                        pair = pair._replace(visible=Image.new("RGB", pair.size))
                    recorder.add(draw(pair, found.above(self.settings.threshold)), times["time"])
                self.journal.put(key, times["frame"], record)
        if not errors and best[0] < 0 and not self.journal.get(key, 0):
            errors.append(f"{shoot.paths.main} holds no frame")
        self._close(key, next(iter(errors), None), next(iter(lost), None))

    def _recalled(
        self, key: str, frames: Iterator[tuple[Record, Loaded]]
    ) -> Iterator[tuple[Record, Loaded, Detections]]:
        for times, loaded in islice(frames, sum(1 for _ in self.journal.frames(key))):
            rows = self.journal.get(key, times["frame"])["detections"]
            labels, boxes, scores = ([row[name] for row in rows] for name in ("label", "box", "score"))
            ids = np.array([self.detector.classes.index(label) for label in labels], int)
            yield times, loaded, Detections(np.reshape(boxes, (-1, 4)), np.array(scores), labels, ids)
        for (times, loaded), found in self._stream((x, x[1].ready) for x in frames):
            yield times, loaded, found

    def _stream[T](self, frames: Iterable[tuple[T, Ready]]) -> Iterator[tuple[T, Detections]]:
        floor = min(self.settings.threshold, WEAK) if self.settings.pictures else self.settings.threshold
        searched = self.detector.stream(frames, self.total, Limits(floor))
        return ((tag, found.above(self.settings.threshold, MOST_WEAK)) for tag, found in searched)

    def _close(self, key: str, error: str | None, unused: str | None) -> None:
        for reason in filter(None, (error, unused)):
            complain("skipped", reason)
        self.journal.put(key, WHOLE, {"error": error, "unused": unused})

    def _record(self, loaded: Loaded, found: Detections) -> Record:
        _, size, shot, raw = loaded.capture
        detections = []
        for label, score, box in zip(found.labels, found.scores.tolist(), found.boxes.tolist(), strict=True):
            position = locate(shot, size, ((box[0] + box[2]) / 2, (box[1] + box[3]) / 2), self.settings.height)
            detection = {"label": label, "score": score, "box": [round(x, 3) for x in box]}
            detections.append(detection | ({} if position.kind == "none" else {"position": position._asdict()}))
        record = {"width": size[0], "height": size[1], "source": "raw" if raw else "image", "detections": detections}
        drone = {} if shot.latitude is None else {"drone": [shot.latitude, shot.longitude]}
        return record | drone | ({"taken": shot.time.isoformat()} if shot.time else {})

    def _keep(self, loaded: Loaded, name: str) -> dict[str, str]:
        """Save the whole views for the report."""
        views = {view: x for view, x in (loaded.capture.pair._asdict() | {"unregistered": loaded.aside}).items() if x}
        files = {view: f"{FRAMES}/{name}.{view}.jpg" for view in views}
        for view, image in views.items():
            _save(image, self.out / files[view])
        return files


def _save(image: Image.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, "JPEG", quality=92, subsampling=0)


def _until_error[T](items: Iterable[T], errors: list[str]) -> Iterator[T]:
    try:
        yield from items
    except InputError as error:
        errors.append(str(error))
