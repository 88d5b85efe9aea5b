"""`predict`: from files and folders to detections.json and pictures."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..data.batches import prefetch
from ..data.errors import InputError
from ..data.files import refuse_to_overwrite, write_json
from ..data.images import Pair, read_pair
from ..data.pairing import VIEW_FOLDERS, Paths, contents, find, pair_folders, require_folder
from .pictures import draw
from .predictor import Detections, Predictor
from .terminal import complain, say, tracked
from .transfer import Prepared

RESULTS, PICTURES = FILES = ("detections.json", "pictures")


class Loaded(NamedTuple):
    paths: Paths
    pair: Pair
    prepared: Prepared


def find_inputs(folder: Path | None, visible: Path | None, thermal: Path | None) -> Paths:
    """Each view's file or folder, from the command's arguments."""
    if bool(folder) == bool(visible or thermal):
        raise InputError("name either one folder that holds the views, or --visible, --thermal or both")
    if folder:
        require_folder(folder)
        visible, thermal = (find(folder, *VIEW_FOLDERS[view]) for view in Paths._fields)
        if not (visible or thermal):
            wanted = ", ".join(f"{name}/" for names in VIEW_FOLDERS.values() for name in names)
            raise InputError(
                f"{folder} holds none of {wanted} (found {contents(folder)}): "
                "name each view's folder with --visible and --thermal"
            )
    for path in (visible, thermal):
        if path and not path.exists():
            raise InputError(f"{path} does not exist: check the path")
    if visible and thermal and visible.is_dir() != thermal.is_dir():
        raise InputError(f"one of {visible} and {thermal} is a folder: give two images or two folders")
    return Paths(visible, thermal)


def predict(detector: Predictor, inputs: Paths, out: Path, threshold: float | None, pictures: bool) -> dict[str, Any]:
    limits = detector.limits(threshold)
    refuse_to_overwrite(out, FILES)
    used = detector.usable([view for view, path in inputs._asdict().items() if path])
    inputs = Paths(*(path if view in used else None for view, path in inputs._asdict().items()))
    root = inputs.main if inputs.main.is_dir() else inputs.main.parent
    frames, orphans = pair_folders(*inputs) if inputs.main.is_dir() else ({"": inputs}, [])
    if not frames:
        cause = "no file name is in both folders" if orphans else "there are no images"
        raise InputError(f"nothing to search in {' and '.join(str(path) for path in inputs if path)}: {cause}")
    skipped: list[dict[str, str]] = []

    def skip(path: Path, reason: str) -> None:
        skipped.append({"path": str(path), "reason": reason})
        complain("skipped", reason)

    def load(paths: Paths) -> Loaded | tuple[Paths, InputError]:
        try:
            pair = read_pair(*paths)
        except InputError as error:
            return paths, error
        return Loaded(paths, pair, detector.prepare(pair))

    def readable() -> Iterator[tuple[Loaded, Prepared]]:
        for frame in tracked(prefetch(load, frames.values()), len(frames), "searching"):
            if isinstance(frame, Loaded):
                yield frame, frame.prepared
            elif len(frames) == 1:
                raise frame[1]
            else:
                skip(frame[0].main, str(frame[1]))

    def finish(result: tuple[Loaded, Detections]) -> dict[str, Any]:
        frame, found = result
        if pictures:
            path = (out / PICTURES / frame.paths.main.relative_to(root)).with_suffix(".jpg")
            path.parent.mkdir(parents=True, exist_ok=True)
            draw(frame.pair, found).save(path, quality=92, subsampling=0)
        return _entry(frame, found)

    for orphan in orphans:
        skip(orphan, f"{orphan} has no partner of the same name in the other view")
    results = {"frames": list(prefetch(finish, detector.stream(readable(), len(frames), limits))), "skipped": skipped}
    if not results["frames"]:
        raise InputError(f"none of the {len(frames)} frames in {root} could be read: see the reasons above")
    write_json(out / RESULTS, results)
    total = sum(len(frame["detections"]) for frame in results["frames"])
    found = f"{total} detections scoring {limits.threshold:.2f} or more"
    say(f"{found} in {len(results['frames'])} frames, {len(skipped)} skipped: {out / RESULTS}")
    if pictures:
        say(f"Pictures are in {out / PICTURES}")
    return results


def _entry(frame: Loaded, found: Detections) -> dict[str, Any]:
    rows = zip(found.labels, found.scores.tolist(), found.boxes.tolist(), strict=True)
    return {
        **{view: path and str(path) for view, path in frame.paths._asdict().items()},
        "width": frame.pair.size[0],
        "height": frame.pair.size[1],
        "source": "image",
        "detections": [
            {"label": label, "score": score, "box": [round(x, 3) for x in box]} for label, score, box in rows
        ],
    }
