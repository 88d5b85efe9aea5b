"""`calibrate`: the scale, turn and shift between two cameras, from the edges that a few of their pairs share."""

import math
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from ..data.alignment import correlated, edges, peak
from ..data.cards import Card
from ..data.errors import InputError
from ..data.files import refuse_to_overwrite
from ..data.images import read_view
from ..data.pairing import Paths
from ..data.pairs import Pair, read_thermal
from ..data.registration import Calibration, Size
from ..data.threads import prefetch
from ..data.video import count_frames, matched, moments
from .terminal import complain, say

CALIBRATION, OVERLAY = FILES = ("calibration.json", "overlay.jpg")
PAIRS = 24
COARSE = 80  # The thermal view's longer side in the search, which looks at up to 8 pairs.
SHARES = np.geomspace(0.25, 1.4, 44)  # Of the visible view's diagonal that the thermal camera may see.
DEGREES = range(-15, 16, 3)
BLOCKS, REACH = 6, 16  # Blocks along a side, and the pixels within which each is looked for.
NEAR = 4  # Pixels within which a block agrees with a fit: lenses distort, and near things have parallax.
SURE, SPREAD = 0.25, 0.3  # The share of blocks that must agree, where chance gives 0.05, and of the frame they span.


class Fit(NamedTuple):
    calibration: Calibration
    agreeing: int
    blocks: int
    spread: float
    error: float  # The median distance of the agreeing blocks from the fit, in thermal pixels.


def calibrate(card: Card, out: Path) -> dict[str, Any]:
    if not find_spec("cv2"):
        raise InputError("calibrating needs OpenCV: pip install 'rgbtdet[calibrate]'")
    refuse_to_overwrite(out, FILES)
    pairs, visible, thermal = _sample(card)
    fit = estimate(pairs)
    agreement = (
        f"{fit.agreeing} of {fit.blocks} patches in {len(pairs)} pairs agree, over {fit.spread:.0%} of the frame"
    )
    if fit.agreeing < max(SURE * fit.blocks, 10) or fit.spread < SPREAD:
        raise InputError(
            f"no calibration is saved, for it is not sure ({agreement}): give pairs that were taken together, "
            "by day, of roads, roofs or other edges that both cameras see"
        )
    calibration = Calibration(fit.calibration.between(visible, thermal), visible, thermal)
    calibration.save(out / CALIBRATION)
    _overlay(pairs, calibration).save(out / OVERLAY, quality=92)
    degrees = math.degrees(math.atan2(calibration.matrix[1, 0], calibration.matrix[0, 0]))
    say(f"A thermal pixel spans {calibration.detail:.3f} visible ones, turned by {degrees:.2f} degrees.")
    say(f"{agreement}, to {fit.error:.1f} px. Look at {out / OVERLAY}, then pass --calibration {out / CALIBRATION}")
    figures = {"thermal_to_visible": calibration.matrix.tolist(), "scale": calibration.detail, "degrees": degrees}
    return figures | {"pairs": len(pairs), "agreeing": fit.agreeing, "patches": fit.blocks, "error_px": fit.error}


def estimate(pairs: Sequence[Pair]) -> Fit:
    """The best few of a search over every scale and turn are each refined, and the one with most support wins."""
    middling = max((_refined(pairs, guess, 240) for guess in _search(pairs[:8])), key=lambda fit: fit.agreeing)
    return _refined(pairs, _refined(pairs, middling.calibration, 400).calibration, 640)


def _sample(card: Card) -> tuple[list[Pair], Size, Size]:
    """Pairs from all over the card, of the sizes that most of them have, and those sizes."""

    def load(sources: Any) -> tuple[Pair, Size, Size] | None:
        try:
            heat, colour = read_thermal(sources[1], sources[0]), read_view(sources[0], "visible", shrink=2)
        except InputError as error:
            complain("skipped", error)
            return None
        return Pair(colour.image.convert("L"), heat.pair.thermal), colour.size, heat.size

    shoots = [x for x in card.shoots if all(x.paths)]
    stills = [x.paths for x in shoots if not x.is_video]
    sources = stills[:: max(len(stills) // PAIRS, 1)][:PAIRS] or (shoots and _from_videos(shoots[0].paths))
    if not (loaded := list(filter(None, prefetch(load, sources)))):
        raise InputError("there is no readable pair of a visible and a thermal view: check the names and the folders")
    sizes = [x[1:] for x in loaded]
    usual = max(sizes, key=sizes.count)
    return [x[0] for x in loaded if x[1:] == usual], *usual


def _from_videos(paths: Paths) -> list[tuple[np.ndarray, np.ndarray]]:
    assert paths.visible and paths.thermal
    step, both = count_frames(paths.thermal) // PAIRS or 30, matched(moments(paths.thermal), moments(paths.visible))
    return [(y.pixels(), x.pixels()) for number, (x, y) in enumerate(both) if y and number % step == 0][:PAIRS]


def _scaled(size: Size, factor: float) -> Size:
    return max(round(size[0] * factor), 8), max(round(size[1] * factor), 8)


def _search(pairs: Sequence[Pair]) -> list[Calibration]:
    visibles, thermals = ([x for x in view if x] for view in zip(*pairs, strict=True))
    visible, thermal = visibles[0].size, thermals[0].size
    small = _scaled(thermal, COARSE / max(thermal))
    field = np.stack([edges(x.resize(small, Image.Resampling.BILINEAR)) for x in thermals])
    visibles = [
        x.resize(_scaled(visible, min(8 * COARSE / max(visible), 1)), Image.Resampling.BILINEAR) for x in visibles
    ]
    turned = {degrees: _turned(field, degrees) for degrees in DEGREES}
    found = []
    for share in SHARES:
        large = _scaled(visible, math.hypot(*small) / share / math.hypot(*visible))
        scene = np.stack([edges(x.resize(large, Image.Resampling.BILINEAR)) for x in visibles])
        # The thermal view may hang over any side by a quarter of its size.
        margin = np.array(small) // 4 + np.maximum(np.subtract(small, large), 0)
        scene = np.pad(scene, ((0, 0), (margin[1],) * 2, (margin[0],) * 2))
        shape = (-(-scene.shape[1] // 16) * 16, -(-scene.shape[2] // 16) * 16)
        surfaces = correlated(scene, np.stack([x for x, _ in turned.values()]), shape)
        for (_, turn), surface in zip(turned.values(), surfaces, strict=True):
            valid = surface[: scene.shape[1] - small[1] + 1, : scene.shape[2] - small[0] + 1]
            matrix = turn + np.c_[np.zeros((2, 2)), peak(valid) - margin]
            found.append(
                (
                    valid.max(),
                    Calibration(Calibration(matrix, large, small).between(visible, thermal), visible, thermal),
                )
            )
    return [guess for _, guess in sorted(found, key=lambda x: -x[0])[:5]]


def _turned(field: np.ndarray, degrees: float) -> tuple[np.ndarray, np.ndarray]:
    """Edge maps turned about their centre, and the matrix from before to after."""
    import cv2

    size = field.shape[:0:-1]
    in_indices = cv2.getRotationMatrix2D((size[0] / 2 - 0.5, size[1] / 2 - 0.5), degrees, 1)
    parts = [cv2.warpAffine(np.dstack([x.real, x.imag]), in_indices, size) for x in field]
    turned = np.stack(parts).view(np.complex64)[..., 0] * np.complex64(np.exp(-2j * math.radians(degrees)))
    return turned, cv2.getRotationMatrix2D((size[0] / 2, size[1] / 2), degrees, 1)


def _refined(pairs: Sequence[Pair], guess: Calibration, side: int) -> Fit:
    """Each block of each thermal view is looked for nearby in its registered partner. Outliers are voted out."""
    import cv2

    size = _scaled(guess.thermal, max(min(side / max(guess.thermal), 1), 180 / min(guess.thermal)))
    columns, rows = (np.linspace(REACH, length - REACH, BLOCKS + 1).astype(int).tolist() for length in size)

    def matches(pair: Pair) -> list[tuple[np.ndarray, np.ndarray]]:
        assert pair.visible and pair.thermal
        views = guess.apply(pair.visible, size), pair.thermal.resize(size, Image.Resampling.BILINEAR)
        visible, thermal = (edges(x)[..., None].view(np.float32) for x in views)
        found = []
        for i, j in product(range(BLOCKS), repeat=2):
            (x1, x2), (y1, y2) = columns[i : i + 2], rows[j : j + 2]
            near = visible[y1 - REACH : y2 + REACH, x1 - REACH : x2 + REACH]
            surface = cv2.matchTemplate(near, thermal[y1:y2, x1:x2], cv2.TM_CCORR)
            centre = np.array([x1 + x2, y1 + y2]) / 2
            if surface.std() > 1e-3 * (x2 - x1):  # Both show something there.
                found.append((centre, centre + peak(surface) - REACH))
        return found

    points = np.array([x for found in prefetch(matches, pairs) for x in found], np.float32).reshape(-1, 2, 2)
    start, end = points[:, 0].copy(), points[:, 1].copy()
    change = cv2.estimateAffinePartial2D(start, end, ransacReprojThreshold=NEAR)[0] if len(points) > 2 else None
    if change is None or not 0.8 < np.linalg.det(change[:, :2]) < 1.25:
        return Fit(guess, 0, len(points), 0, 0)
    for _ in range(3):
        change = _evenly_fitted(start, end, _errors(start, end, change) < 1.5 * NEAR, change)
    errors = _errors(start, end, change)
    if not (agreeing := errors < NEAR).any():
        return Fit(guess, 0, len(points), 0, 0)
    matrix = guess.between(guess.visible, size) @ np.r_[change, [[0, 0, 1]]]
    better = Calibration(matrix, guess.visible, size).between(guess.visible, guess.thermal)
    spread = cv2.contourArea(cv2.convexHull(start[agreeing])) / math.prod(size) / (1 - 1 / BLOCKS) ** 2
    error = float(np.median(errors[agreeing])) * guess.thermal[0] / size[0]
    return Fit(Calibration(better, guess.visible, guess.thermal), int(agreeing.sum()), len(points), spread, error)


def _errors(start: np.ndarray, end: np.ndarray, change: np.ndarray) -> np.ndarray:
    return np.hypot(*(start @ change[:, :2].T + change[:, 2] - end).T)


def _evenly_fitted(start: np.ndarray, end: np.ndarray, kept: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Least squares in which each place counts once, or the busy middle of a frame would decide for its corners."""
    places, place, counts = np.unique(start[kept], axis=0, return_inverse=True, return_counts=True)
    if len(trusted := np.flatnonzero(counts >= counts.max(initial=0) / 5)) < 3:
        return before
    source = places[trusted] @ (1, 1j)
    target = np.array([np.median(end[kept][place == i], 0) for i in trusted]) @ (1, 1j)
    turn, shift = np.polyfit(source, target, 1)
    return np.array([[turn.real, -turn.imag, shift.real], [turn.imag, turn.real, shift.imag]])


def _overlay(pairs: Sequence[Pair], calibration: Calibration) -> Image.Image:
    """Thermal in red over visible in cyan: edges that are registered do not double."""
    size = _scaled(calibration.thermal, 640 / max(calibration.thermal))
    shown = pairs[:: max(len(pairs) // 4, 1)][:4]
    sheet = Image.new("RGB", (size[0] * min(len(shown), 2), size[1] * math.ceil(len(shown) / 2)))
    for number, (visible, thermal) in enumerate(shown):
        assert visible and thermal
        cyan, red = (ImageOps.autocontrast(x, 1) for x in (calibration.apply(visible, size), thermal.resize(size)))
        sheet.paste(Image.merge("RGB", (red, cyan, cyan)), (number % 2 * size[0], number // 2 * size[1]))
    return sheet
