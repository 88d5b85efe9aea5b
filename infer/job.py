"""`predict`: from a card, folders or files to a folder of results that accounts for every input."""

import math
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..data.cards import Card, Places, Shoot, read_card
from ..data.errors import InputError
from ..data.files import locked, refuse_to_overwrite
from ..data.pairing import Paths, contents
from ..data.pairs import read_capture, read_thermal
from ..data.video import count_frames
from . import journal, outputs
from .journal import WHOLE, Journal
from .predictor import Predictor
from .searcher import FRAMES, PICTURES, VIDEOS, Record, Searcher, Settings
from .terminal import complain, say

JOURNAL = "journal.sqlite"
FILES = (JOURNAL, FRAMES, PICTURES, VIDEOS, *outputs.FILES)


def predict(detector: Predictor, places: Places, out: Path, settings: Settings) -> dict[str, Any]:
    _check(detector, places, out, settings)
    card = read_card(places)
    shoots = {_key(shoot): shoot for shoot in _searchable(card, detector, places)}
    identity = asdict(settings) | {
        "inputs": [(str(path.resolve()), view) for path, view in places],
        "weights": [zlib.crc32(x.cpu().numpy().tobytes()) for x in detector.engine.model.state_dict().values()],
        "calibration": detector.calibration and detector.calibration.matrix.tolist(),
        "tile": detector.tile_scale,
    }
    with locked(out), journal.opened(out / JOURNAL, identity) as known:
        for partial in (*out.glob(".*.partial"), *(out / VIDEOS).rglob(".*.partial")):
            partial.unlink()
        inputs = zlib.crc32(repr(list(shoots)).encode())
        if (closed := known.get("closed")) and closed["inputs"] != inputs:
            raise InputError(f"{out} holds an earlier run, of files that have changed: name a new folder with --out")
        waiting = [(key, x) for key, x in shoots.items() if not (done := known.get(key)) or done["error"]]
        if not closed and len(waiting) < len(shoots):
            say(f"Going on: {len(shoots) - len(waiting)} of {len(shoots)} files were searched before")
        total = sum(count_frames(x.paths.main) or 1000 if x.is_video else 1 for x in shoots.values())
        searcher, results = Searcher(detector, known, out, settings, total), Results(known, shoots, card)
        try:
            searcher.stills([(key, x) for key, x in waiting if not x.is_video])
            for key, shoot in waiting:
                if shoot.is_video:
                    searcher.video(key, shoot)
        except KeyboardInterrupt:
            if not closed:
                outputs.write(out, results, settings.threshold, settings.pictures)
                say(f"What was found so far is in {out}. The same command goes on from there.")
            raise
        except OSError as error:
            remedy = "make room, and the same command goes on from there"
            raise InputError(f"{out} cannot be written to ({error.strerror or error}): {remedy}") from error
        figures = results.figures(settings.threshold)
        if closed and closed["figures"] == figures:
            say(f"{out} holds this job's results already, and is left as it is")
            return figures
        outputs.write(out, results, settings.threshold, settings.pictures)
        if not figures["frames"]:
            raise InputError(f"none of the {len(shoots)} files could be searched: see the reasons above")
        known.put("closed", WHOLE, {"inputs": inputs, "figures": figures})
    for reason, count in Counter(card.skipped.values()).items():
        first = next(path for path, x in card.skipped.items() if x == reason)
        complain("skipped", f"{first}{f' and {count - 1} more' * (count > 1)}: {reason}")
    found = f"{figures['detections']} detections scoring {settings.threshold:.2f} or more"
    say(
        f"{found} in {figures['frames']} frames, {figures['skipped']} skipped: {out / outputs.FILES[settings.pictures]}"
    )
    say("An empty result does not clear an area: people under cover, cold or very small are missed.")
    return figures


class Results:
    """The journal's records of this card, in its order."""

    def __init__(self, known: Journal, shoots: dict[str, Shoot], card: Card) -> None:
        self.known, self.shoots, self.card = known, shoots, card

    def frames(self) -> Iterator[Record]:
        for key, shoot in self.shoots.items():
            paths = shoot.paths._replace(visible=None) if (self.known.get(key) or {}).get("unused") else shoot.paths
            names = {"thermal": paths.thermal and str(paths.thermal), "visible": paths.visible and str(paths.visible)}
            yield from (names | record for record in self.known.frames(key))

    def skipped(self) -> list[dict[str, str]]:
        reasons = dict(self.card.skipped)
        for key, (paths, _) in self.shoots.items():
            done = self.known.get(key) or {"error": "the job was stopped before it was finished", "unused": None}
            begun = self.known.get(key, 0)
            if done["error"]:
                reasons[paths.main] = done["error"] + "; its frames up to there were searched" * bool(begun)
            if paths.visible and paths.thermal and (done["unused"] or not begun):
                reasons[paths.visible] = done["unused"] or "its thermal partner was not searched"
        return [{"path": str(path), "reason": reason} for path, reason in sorted(reasons.items())]

    def figures(self, threshold: float) -> dict[str, int]:
        counts = Counter(sum(x["score"] >= threshold for x in frame["detections"]) for frame in self.frames())
        found = sum(each * frames for each, frames in counts.items())
        return {"frames": counts.total(), "detections": found, "skipped": len(self.skipped())}


def _check(detector: Predictor, places: Places, out: Path, settings: Settings) -> None:
    detector.limits(settings.threshold)
    if settings.height is not None and not 1 <= settings.height <= 10_000:
        raise InputError(f"--height is {settings.height}: give metres above the ground, from 1 to 10,000")
    if not math.isfinite(settings.lag):
        raise InputError(f"--lag is {settings.lag}: give seconds")
    for place, _ in places:
        if place.is_dir() and out.resolve().is_relative_to(place.resolve()):
            raise InputError(f"{out} is inside {place}, which is never written to: name a folder elsewhere with --out")
    if not (out / JOURNAL).exists():
        refuse_to_overwrite(out, FILES)


def _searchable(card: Card, detector: Predictor, places: Places) -> list[Shoot]:
    """Visible pictures are searched alone only by weights for that view, or where there is nothing else."""
    names = " and ".join(str(place) for place, _ in places)
    if not card.shoots:
        raise InputError(f"there is no image or video to search in {names} (found {contents(places[0][0])})")
    given = [view for view in Paths._fields if any(getattr(x.paths, view) for x in card.shoots)]
    if not places[0][0].is_dir() and not card.shoots[0].is_video:  # Files that were named one by one must be of use.
        visible, thermal = card.shoots[0].paths
        if thermal and "visible" not in detector.config.views:
            read_thermal(thermal, visible)
        else:
            read_capture(visible, thermal, detector.calibration)
    used = detector.usable(given)
    shoots = []
    for shoot in card.shoots:
        if getattr(shoot.paths, used[-1]):
            shoots.append(shoot)
        else:
            card.skipped[shoot.paths.main] = f"it has no {used[-1]} partner"
    if len(used) == 2 and not all(all(x.paths) for x in shoots):
        detector.usable(["thermal"])
    return shoots


def _key(shoot: Shoot) -> str:
    """Changes with the files, so that nothing stale is kept."""
    return ascii([shoot.relative, *((x.st_size, x.st_mtime_ns) for x in (path.stat() for path in shoot.paths if path))])
