"""A job's results as JSON, CSV, GeoJSON, KML and a report. Each is written a frame at a time, and names stay text."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Any, Protocol

from ..data.files import replacing
from .searcher import WEAK, Record
from .terminal import printable

FILES = ("detections.json", "report.html", "detections.csv", "detections.geojson", "detections.kml")
COLUMNS = (
    *("file", "frame", "seconds", "taken", "label", "score", "x1", "y1", "x2", "y2"),
    *("latitude", "longitude", "position_of", "radius_m", "basis"),
)


class Found(Protocol):
    def frames(self) -> Iterator[Record]: ...

    def skipped(self) -> list[dict[str, str]]: ...


def write(out: Path, found: Found, threshold: float, report: bool) -> None:
    writers: list[Callable[[Found, float], Iterable[str]] | None] = [_json, _html if report else None]
    for name, writer in zip(FILES, (*writers, _csv, _geojson, _kml), strict=True):
        if writer:
            with replacing(out / name) as file:
                file.writelines(piece.encode() for piece in writer(found, threshold))


def _listed(items: Iterable[Any]) -> Iterator[str]:
    yield "["
    for number, item in enumerate(items):
        yield f"{',' * bool(number)}\n{json.dumps(item, allow_nan=False)}"
    yield "\n]"


def _strong(found: Found, threshold: float) -> Iterator[Record]:
    for frame in found.frames():
        frame.pop("files", None)
        yield frame | {"detections": [x for x in frame["detections"] if x["score"] >= threshold]}


def _json(found: Found, threshold: float) -> Iterator[str]:
    yield '{"frames": '
    yield from _listed(_strong(found, threshold))
    yield ', "skipped": '
    yield from _listed(found.skipped())
    yield "}\n"


def _rows(found: Found, threshold: float) -> Iterator[dict[str, Any]]:
    for frame in _strong(found, threshold):
        about = (frame["thermal"] or frame["visible"], frame.get("frame"), frame.get("time"), frame.get("taken"))
        for x in frame["detections"]:
            position = x.get("position", {"basis": "the file has no GPS position"})
            place = map(position.get, ("latitude", "longitude", "kind", "radius_m", "basis"))
            yield dict(zip(COLUMNS, (*about, x["label"], round(x["score"], 4), *x["box"], *place), strict=True))


def _csv(found: Found, threshold: float) -> Iterator[str]:
    def text(value: Any) -> Any:
        """A spreadsheet would run a cell that starts like a formula."""
        if not isinstance(value, str):
            return value
        return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)

    yield "\ufeff" + ",".join(COLUMNS) + "\r\n"  # Without the mark, Excel misreads accents.
    for row in _rows(found, threshold):
        csv.writer(line := io.StringIO()).writerow(map(text, row.values()))
        yield line.getvalue()


def _placed(found: Found, threshold: float) -> Iterator[dict[str, Any]]:
    return (row for row in _rows(found, threshold) if row["position_of"])


def _geojson(found: Found, threshold: float) -> Iterator[str]:
    yield '{"type": "FeatureCollection", "features": '
    yield from _listed(
        {
            "type": "Feature",
            "geometry": {"type": "Point", "coordinates": [x["longitude"], x["latitude"]]},
            "properties": x,
        }
        for x in _placed(found, threshold)
    )
    yield "}\n"


def _kml(found: Found, threshold: float) -> Iterator[str]:
    yield '<?xml version="1.0" encoding="UTF-8"?>\n<kml xmlns="http://www.opengis.net/kml/2.2"><Document>\n'
    for x in _placed(found, threshold):
        where = "drone's position" if x["position_of"] == "drone" else f"within {x['radius_m']:.0f} m"
        name, about = (escape(printable(t)) for t in (f"{x['label']} {x['score']:.2f}, {where}", x["file"]))
        yield (  # Viewers read a description as HTML, so it is escaped twice.
            f"<Placemark><name>{name}</name><description>{escape(f'{about}: {escape(x["basis"])}')}</description>"
            f"<Point><coordinates>{x['longitude']:.7f},{x['latitude']:.7f}</coordinates></Point></Placemark>\n"
        )
    yield "</Document></kml>\n"


def _html(found: Found, threshold: float) -> Iterator[str]:
    def brief(frame: Record) -> list[Any]:
        rows, bases = [], dict[tuple[str, ...], int]()  # A frame's positions rest on one or two things.
        for x in frame["detections"]:
            position = list(x.get("position", {}).values())
            place = position and [bases.setdefault(tuple(position[:2]), len(bases)), *position[2:]]
            rows.append([round(x["score"], 4), x["label"], *(round(side, 1) for side in x["box"]), *place])
        name = printable(frame["thermal"] or frame["visible"])
        facts = (frame.get(key) for key in ("width", "height", "files", "drone", "taken", "time"))
        return [name, *facts, list(bases), rows]

    before, after = files(__package__).joinpath("report.html").read_text(encoding="utf-8").split("RESULTS")
    yield f'{before}{{"threshold": {threshold}, "weak": {min(threshold, WEAK)}, "frames": '
    shown = (brief(frame) for frame in found.frames() if "files" in frame)
    yield from (piece.replace("<", "\\u003c") for piece in _listed(shown))
    yield ', "skipped": '
    yield from (piece.replace("<", "\\u003c") for piece in _listed(found.skipped()))
    yield f', "searched": {sum(1 for _ in found.frames())}}}{after}'
