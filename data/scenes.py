"""Generated aerial scenes, for the demo, tests and benchmarks.

People are 5 to 20 px long. Decoys have a person's outline and warmth, and only the visible view shows them to
be rocks. Litter has a person's colours, and only the thermal view shows it to be cold.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
from PIL import Image

from .files import write_json
from .labels import Labels
from .pairs import Pair

CLOTHES = np.array([(215, 40, 40), (40, 80, 220), (240, 200, 40), (245, 130, 30), (190, 60, 200), (30, 200, 220)])
SKIN = np.array([(235, 190, 160), (190, 135, 95), (110, 70, 50)])
ROOFS = np.array([(150, 85, 65), (110, 115, 125), (175, 170, 160)])
GRASS, SOIL, ROCK = np.array([(70, 105, 55), (135, 120, 85), (125, 120, 112)])
DRIFT = 2


@dataclass(frozen=True)
class Scene:
    pair: Pair
    people: np.ndarray  # (N, 4) boxes on the thermal view
    decoys: np.ndarray
    offset: tuple[int, int]  # What is at (x, y) in the thermal view is at (x, y) + offset in the visible one.
    night: bool

    @property
    def labels(self) -> Labels:
        return Labels.from_rows([(*box, 0, np.prod(box[2:] - box[:2]), 0, 0) for box in self.people])


class _Ground:
    """Red, green, blue and heat, painted together."""

    def __init__(self, rng: np.random.Generator, width: int, height: int) -> None:
        self.rng, self.size = rng, (width, height)
        bare = np.clip(0.5 + 1.2 * self.noise(48) + 0.4 * self.noise(9), 0, 1)[..., None]
        warmth = rng.uniform(55, 95)
        self.pixels = np.append(GRASS, warmth) * (1 - bare) + np.append(SOIL, warmth + 25) * bare
        self.pixels += 14 * self.noise(3)[..., None] * (1, 1, 1, 0.5)

    def noise(self, grain: int) -> np.ndarray:
        coarse = self.rng.uniform(-0.5, 0.5, (self.size[1] // grain + 2, self.size[0] // grain + 2))
        return np.asarray(Image.fromarray(coarse.astype(np.float32)).resize(self.size, Image.Resampling.BICUBIC))

    def paint(
        self, centre: np.ndarray, radii: np.ndarray, colour: np.ndarray, heat: float, angle: float = 0, power: int = 2
    ) -> None:
        """An ellipse with a soft edge one pixel wide; higher powers square it off."""
        reach = np.hypot(*radii) + 1
        x0, y0, x1, y1 = np.clip([centre - reach, centre + reach + 1], 0, self.size).astype(int).ravel()
        dx, dy = np.arange(x0, x1) + 0.5 - centre[0], np.arange(y0, y1)[:, None] + 0.5 - centre[1]
        u, v = dx * np.cos(angle) + dy * np.sin(angle), dy * np.cos(angle) - dx * np.sin(angle)
        distance = ((u / radii[0]) ** power + (v / radii[1]) ** power) ** (1 / power)
        cover = np.clip(0.5 + (1 - distance) * radii.min(), 0, 1)[..., None]
        patch = self.pixels[y0:y1, x0:x1]
        patch += cover * (np.append(colour, heat) - patch)

    def scatter(self, crowding: float) -> None:
        """A road, roofs, trees and cars."""
        rng = self.rng

        def somewhere() -> np.ndarray:
            return rng.uniform(0, self.size)

        if rng.random() < 0.7:
            road = np.array([2 * max(self.size), rng.uniform(5, 9)])
            self.paint(somewhere(), road, np.full(3, 95), rng.uniform(95, 130), rng.uniform(0, np.pi), 8)
        for _ in range(rng.poisson(1.2 * crowding)):
            self.paint(somewhere(), rng.uniform(9, 20, 2), rng.choice(ROOFS), rng.uniform(50, 150), rng.random(), 8)
        for _ in range(rng.poisson(6 * crowding)):
            self.paint(somewhere(), rng.uniform(4, 10, 2), GRASS * rng.uniform(0.45, 0.8), rng.uniform(35, 65))
        for _ in range(rng.poisson(crowding)):
            car = rng.uniform((12, 5), (16, 7))
            self.paint(somewhere(), car, rng.choice(CLOTHES), rng.uniform(110, 200), rng.uniform(0, np.pi), 6)

    def figure(self, box: np.ndarray, body: np.ndarray, head: np.ndarray, heat: float) -> None:
        """A trunk and a head that fill `box`."""
        sides, centre = box[2:] - box[:2], (box[:2] + box[2:]) / 2
        along = np.eye(2)[sides.argmax()] * sides
        self.paint(centre + 0.12 * along, sides / 2 - 0.12 * along, body, heat, power=4)
        self.paint(centre - 0.33 * along, np.full(2, 0.17 * sides.max()), head, heat + 15)


def generate(seed: int | tuple[int, ...], size: tuple[int, int] = (640, 512), max_offset: int = 3) -> Scene:
    """The scene of `seed`. Its views are up to `max_offset` pixels apart along each axis."""
    rng = np.random.default_rng(seed)
    width, height = size
    ground = _Ground(rng, width + 2 * max_offset, height + 2 * max_offset)
    crowding = (width * height / (160 * 128)) ** 0.6
    ground.scatter(crowding)
    placed = np.empty((0, 4))
    kinds = []
    for kind, mean in (("person", 5), ("decoy", 2), ("litter", 1.5)):
        for _ in range(rng.poisson(mean * crowding)):
            length = rng.uniform(5, 20)
            sides = np.array([max(length * rng.uniform(0.42, 0.6), 3.5), length])[:: 1 if rng.random() < 0.8 else -1]
            corner = rng.uniform(0, np.subtract(size, sides))
            box = np.r_[corner, corner + sides]
            if ((box[:2] < placed[:, 2:] + 2) & (box[2:] > placed[:, :2] - 2)).all(1).any():
                continue
            body, head = rng.choice(CLOTHES) * rng.uniform(0.75, 1), rng.choice(SKIN)
            if kind == "decoy":
                body = head = ROCK * rng.uniform(0.7, 1.25)
            heat = rng.uniform(55, 95) if kind == "litter" else rng.uniform(165, 230)
            ground.figure(box + max_offset, body, head, heat)
            placed = np.vstack([placed, box])
            kinds.append(kind)

    night = bool(rng.random() < 1 / 3)
    dx, dy = map(int, rng.integers(-max_offset, max_offset + 1, 2))
    light, grain = (rng.uniform(0.2, 0.35), 3.5) if night else (rng.uniform(0.85, 1.15), 2.0)
    visible = ground.pixels[max_offset - dy :, max_offset - dx :, :3][:height, :width] * light
    thermal = ground.pixels[max_offset:, max_offset:, 3][:height, :width]
    views = (np.clip(x + rng.normal(0, s, x.shape), 0, 255) for x, s in ((visible, grain), (thermal, 3.0)))
    pair = Pair(*(Image.fromarray(np.rint(x).astype(np.uint8)) for x in views))
    people, decoys = (placed[np.array([kind == x for x in kinds], bool)] for kind in ("person", "decoy"))
    return Scene(pair, people, decoys, (dx, dy), night)


def flight(seed: tuple[int, ...], size: tuple[int, int], frames: int) -> Iterator[Scene]:
    """The frames of a camera that drifts over one scene, by up to `DRIFT` pixels a frame along each axis."""
    reach = DRIFT * (frames - 1)
    scene = generate(seed, (size[0] + reach, size[1] + reach))
    rng = np.random.default_rng(seed)
    start, end = np.c_[rng.permutation([0, reach]), rng.integers(reach + 1, size=2)]
    for corner in np.linspace(start, end, frames).round().astype(int):
        views = (image and image.crop((*corner.tolist(), *(corner + size).tolist())) for image in scene.pair)
        people, decoys = (_within(boxes - np.tile(corner, 2), size) for boxes in (scene.people, scene.decoys))
        yield replace(scene, pair=Pair(*views), people=people, decoys=decoys)


def _within(boxes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    clipped = boxes.clip(0, np.tile(size, 2))
    return clipped[(clipped[:, 2:] - clipped[:, :2]).prod(1) >= (boxes[:, 2:] - boxes[:, :2]).prod(1) / 2]


def write_scenes(root: Path, split: str, count: int, size: tuple[int, int], seed: int = 0, sequence: int = 1) -> None:
    """A split in RGBTDronePerson's layout, in flights of `sequence` frames. No two splits share a scene."""
    images, annotations = [], list[dict[str, object]]()
    flights = (flight((seed, number, *split.encode()), size, sequence) for number in range(count))
    for number, scene in enumerate(islice(chain.from_iterable(flights), count)):
        name = f"{number:05}.jpg"
        for view, image in scene.pair._asdict().items():
            (root / split / view).mkdir(parents=True, exist_ok=True)
            image.save(root / split / view / name, quality=95, subsampling=0)
        facts = {"width": size[0], "height": size[1], "offset": scene.offset, "night": scene.night}
        images.append({"id": number, "file_name": name, **facts})
        for x1, y1, x2, y2 in scene.people.tolist():
            box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
            annotations.append({"id": len(annotations) + 1, "image_id": number, "category_id": 0, **box})
    labels = {
        "info": {"description": "Scenes generated by rgbtdet"},
        "categories": [{"id": 0, "name": "person"}],
        "images": images,
        "annotations": annotations,
    }
    write_json(root / f"{split}_thermal.json", labels)
