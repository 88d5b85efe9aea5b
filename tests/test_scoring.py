import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from rgbtdet import InputError
from rgbtdet.data.labels import Labels
from rgbtdet.eval.files import score_files
from rgbtdet.eval.matching import Found
from rgbtdet.eval.scoring import best_threshold, curves, verdicts


@pytest.fixture
def scored(tmp_path):
    def run(annotations, detections, protocol, classes=("person",), images=1):
        labels = {
            "images": [{"id": i, "file_name": f"{i}.jpg"} for i in range(images)],
            "categories": [{"id": i, "name": name} for i, name in enumerate(classes)],
            "annotations": [{"id": i, "image_id": 0, "category_id": 0, **a} for i, a in enumerate(annotations)],
        }
        (tmp_path / "labels.json").write_text(json.dumps(labels))
        found = [{"image_id": 0, "category_id": 0, "score": 0.5, **d} for d in detections]
        (tmp_path / "found.json").write_text(json.dumps(found))
        return score_files(tmp_path / "labels.json", tmp_path / "found.json", protocol)

    return run


def box(x, y=0, width=10, height=10, **fields):
    return {"bbox": [x, y, width, height], **fields}


@pytest.mark.parametrize("seed", range(8))
def test_coco_matches_pycocotools(scored, tmp_path, seed):
    rng = np.random.default_rng(seed)
    annotations, detections = [], []
    for number in range(1, 120):
        # Whole pixels, crowded and with rounded scores, so that ties and range edges occur.
        bbox = np.r_[rng.integers(0, 60, 2), rng.choice([8, 30, 32, 34, 96, 100], 2)]
        where = {"image_id": int(rng.integers(4)), "category_id": int(rng.integers(2))}
        flags = {"iscrowd": int(rng.random() < 0.1), "ignore": int(rng.random() < 0.1)}
        annotations.append({"id": number, "bbox": bbox.tolist(), "area": int(bbox[2] * bbox[3]), **where, **flags})
        for _ in range(rng.integers(4 if seed else 20)):
            found = (bbox + rng.integers(-3, 4, 4)).tolist()
            detections.append({"bbox": found, "score": round(rng.random(), 1), **where})
    ours = scored(annotations, detections, "coco", ("a", "b", "absent"), images=5)

    truth = COCO(tmp_path / "labels.json")
    truth.dataset["info"] = {}
    oracle = COCOeval(truth, truth.loadRes(detections), "bbox")
    oracle.evaluate()
    oracle.accumulate()
    oracle.summarize()
    assert [ours[key] for key in ("AP", "AP50", "AP75", "APs", "APm", "APl")] == pytest.approx(oracle.stats[:6])
    assert ours["per_class"]["b"]["AP50"] == pytest.approx(oracle.eval["precision"][0, :, 1, 0, -1].mean())
    assert set(ours["per_class"]["absent"].values()) == {None}


@pytest.mark.parametrize("protocol", ["tiny", "coco"])
def test_annotation_zero_counts_and_no_detections_score_zero(scored, protocol):
    assert scored([box(0)], [box(0)], protocol)["AP50"] == 1
    assert scored([box(0)], [], protocol)["AP50"] == 0
    assert scored([], [box(0)], protocol)["AP50"] is None


def test_tiny_precision_by_hand(scored):
    found = [box(0, score=0.9), box(200, score=0.8), box(54, score=0.7)]  # The last has IoU 6/14.
    scores = scored([box(0), box(50)], found, "tiny")
    assert scores["AP25"] == pytest.approx((51 + 50 * 2 / 3) / 101)
    assert scores["AP50"] == pytest.approx(51 / 101)


def test_tiny_ranges_include_both_ends(scored):
    scores = scored([box(0, 0, 8, 8)], [box(0, 0, 8, 8)], "tiny")
    assert [scores[f"AP50_{name}"] for name in ("tiny", "tiny1", "tiny2", "tiny3", "small")] == [1, 1, 1, None, None]


@pytest.mark.parametrize("flag", ["iscrowd", "ignore", "uncertain"])
def test_tiny_drops_any_number_of_detections_within_an_ignored_box(scored, flag):
    labels = [box(0), box(100, 0, 50, 50, **{flag: True})]
    inside = [box(100, score=0.9), box(120, score=0.9), box(145, score=0.9)]
    assert scored(labels, [box(0), *inside], "tiny")["AP50"] == 1
    assert scored(labels, [box(0), box(146, score=0.9)], "tiny")["AP50"] == 0.5


def test_tiny_drops_false_detections_whose_own_area_is_out_of_range(scored):
    scores = scored([box(0)], [box(0), box(100, 0, 30, 30, score=0.9)], "tiny")
    assert (scores["AP50"], scores["AP50_tiny"]) == (0.5, 1)


def test_tiny_counts_more_than_100_detections_and_leaves_out_uncertain(scored):
    people = [box(20 * i) for i in range(150)]
    scores = scored([*people, box(0, 50, category_id=1)], people, "tiny", ("person", "uncertain"))
    assert scores["AP50"] == 1
    assert list(scores["per_class"]) == ["person"]


@pytest.mark.parametrize(
    ("detection", "cause"),
    [
        (box(0, image_id=7), "image_id 7"),
        (box(0, category_id=7), "category_id 7"),
        (box(float("nan")), "not a finite number"),
        ({"bbox": [1, 2]}, "bbox must be"),
        ({}, "'bbox' is missing"),
    ],
)
def test_bad_detections_are_named(scored, detection, cause):
    with pytest.raises(InputError, match=rf"found.json, detection 2: .*{cause}"):
        scored([box(0)], [box(0), detection], "coco")


def frame_of(*boxes, ignored=()):
    return Labels.from_rows([(x, 0, x + 9, 9, 0, 81, x in ignored, x in ignored) for x in boxes])


def found_at(scores):
    return Found(np.array([[x, 0, 9.0, 9] for x in scores]), np.array([*scores.values()]), np.zeros(len(scores), int))


def test_the_threshold_with_the_best_f1():
    # Going down, F1 is 2/4, 2/5, 4/6, 4/7 and 4/8.
    found = found_at({0: 0.9, 100: 0.8, 20: 0.7, 120: 0.5, 140: 0.1})
    assert best_threshold(curves([frame_of(0, 20, 40)], [found], 1, "coco")) == pytest.approx(0.6)
    assert best_threshold(curves([frame_of(60)], [found], 1, "coco")) is None


def test_hits_false_alarms_and_misses():
    found = found_at({0: 0.9, 1: 0.8, 20: 0.2, 40: 0.9})
    _, verdict = verdicts([frame_of(), frame_of(0, 20, 40, ignored=[40])], [found, found], 0.5, "tiny")
    assert [boxes[:, 0].tolist() for boxes in verdict] == [[0], [1], [20]]
