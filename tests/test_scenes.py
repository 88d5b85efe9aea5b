import numpy as np

from rgbtdet.data.scenes import generate

SCENES = [generate(seed, (160, 128), max_offset=6) for seed in range(40)]


def at_centres(scene, view, boxes):
    x, y = ((boxes[:, :2] + boxes[:, 2:]) / 2 + (scene.offset if view == "visible" else 0)).astype(int).T
    return np.asarray(getattr(scene.pair, view), float)[y.clip(0, 127), x.clip(0, 159)]


def test_a_seed_gives_one_scene():
    assert generate(0, (160, 128), max_offset=6).pair == SCENES[0].pair != SCENES[1].pair


def test_people_are_5_to_20_pixels_and_inside_the_frame():
    people = np.vstack([scene.people for scene in SCENES])
    lengths = (people[:, 2:] - people[:, :2]).max(1)
    assert 5 <= lengths.min() < 6
    assert 19 < lengths.max() <= 20
    assert ((people >= 0) & (people <= (160, 128, 160, 128))).all()


def test_nights_are_dark():
    day, night = ([np.mean(s.pair.visible) for s in SCENES if s.night == dark] for dark in (False, True))
    assert max(night) < min(day)


def test_only_the_visible_view_at_the_stated_offset_tells_decoys_from_people():
    def gather(view, kind):
        return np.concatenate([at_centres(s, view, getattr(s, kind)) for s in SCENES if not s.night])

    assert len({scene.offset for scene in SCENES}) > 10
    assert abs(gather("thermal", "people").mean() - gather("thermal", "decoys").mean()) < 8
    colourful = {kind: (np.ptp(gather("visible", kind), axis=1) > 70).mean() for kind in ("people", "decoys")}
    assert colourful["people"] > 0.9
    assert colourful["decoys"] < 0.05
