import json
import shutil

import numpy as np
import pytest
from PIL import Image

from rgbtdet import InputError, InputNotice
from rgbtdet.data.label_files import read_nii, read_voc, read_yolo
from rgbtdet.data.labels import Labels, read_coco
from rgbtdet.data.splits import open_split

from arranged import ARRANGEMENTS, arrange, voc
from helpers import altered

CLEAN = "0 0.5 0.5 0.25 0.5\n1 0.1 0.2 0.1 0.1\n"


@pytest.fixture
def coco(scenes, tmp_path):
    return shutil.copytree(scenes, tmp_path / "visible vol é" / "visible")


@pytest.fixture
def yolo(scenes, tmp_path):
    return arrange(open_split(scenes, "val"), tmp_path / "yolo", "VTSaR", "val")


def boxes_of(split):
    return np.vstack([frame.load().labels.boxes for frame in split.frames])


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_every_layout_gives_the_same_boxes(scenes, tmp_path, name):
    for part in ("train", "val"):
        arrange(open_split(scenes, part), tmp_path, name, part)
    for part in ("train", "val"):
        split = open_split(tmp_path, part)
        assert (split.layout.name, split.classes, split.notices) == (name.partition(",")[0], ("person",), {})
        np.testing.assert_allclose(boxes_of(split), boxes_of(open_split(scenes, part)), atol=1e-3)
    np.testing.assert_allclose(boxes_of(open_split(tmp_path, "val", ["thermal"])), boxes_of(split))


def test_a_description_names_any_other_arrangement(scenes, tmp_path):
    arrange(open_split(scenes, "val"), tmp_path / "set", "LLVIP", "val")
    (tmp_path / "set/infrared").rename(tmp_path / "set/lwir")
    text = 'root = "set"\nthermal = "lwir/{split}"\nlabels = "Annotations"\nformat = "voc"\nval = "test"\n'
    (tmp_path / "my.toml").write_text("\ufeff" + text, encoding="utf-8")
    np.testing.assert_allclose(boxes_of(open_split(tmp_path / "my.toml", "val")), boxes_of(open_split(scenes, "val")))
    for change, cause in [("fromat", "no key 'fromat'"), ("protocol", "one of tiny, coco"), ("[", "not valid TOML")]:
        (tmp_path / "my.toml").write_text(text.replace("format", change))
        with pytest.raises(InputError, match=cause):
            open_split(tmp_path / "my.toml", "val")


@pytest.mark.parametrize("names", ["[person, no]", "\n  - person\n  - 'no'", "\n  1: no\n  0: person"])
def test_class_names_from_yaml(yolo, names):
    (yolo / "data.yaml").write_text(f"\ufeffnc: 2\nnames: {names}\n", encoding="utf-8", newline="\r\n")
    assert open_split(yolo, "val").classes == ("person", "no")
    (yolo / "classes.txt").write_text("no\nperson\n")
    with pytest.raises(InputError, match="different classes"):
        open_split(yolo, "val")


def test_nii_ignores_visible_only_and_bad_boxes(tmp_path):
    (tmp_path / "a.txt").write_text(
        "".join(f"1\t2\t5\t9\t{flags}\r\n" for flags in ("0 1 0", "1 0 0", "2 0 0", "0 0 1"))
    )
    labels = read_nii(tmp_path / "a.txt", ["person"])
    assert labels.ignored.tolist() == labels.crowd.tolist() == [False, False, True, True]
    (tmp_path / "a.txt").write_text("1.010\t20\t1.050\t90\t0\t0\t0")
    with pytest.raises(InputError, match=r"line 1: .*thousands"):
        read_nii(tmp_path / "a.txt", ["person"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_voc_as_tools_save_it(tmp_path, encoding):
    text = voc([(1, 2.5, 5, 9)]).replace(">person<", "> Person\n<")
    (tmp_path / "a.xml").write_text(text, encoding, newline="\r\n")
    assert read_voc(tmp_path / "a.xml", ["person"]).boxes.tolist() == [[1, 2.5, 5, 9]]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("person", "persn", "line 3: class 'persn'"),
        (">2.5<", ">2,5<", "line 3: .*2,5"),
        (">2.5<", ">nan<", "line 3: .*not a finite"),
        (">2.5<", ">10<", "line 3: .*ends before"),
        ("<ymin>2.5</ymin>", "", "line 3: .*needs a bndbox"),
        ("</annotation>", "", "line 4: not valid XML"),
    ],
)
def test_bad_voc_is_named_by_line(tmp_path, old, new, cause):
    first, second = voc([(0, 0, 3, 3), (1, 2.5, 5, 9)]).split("</object>", 1)
    (tmp_path / "a.xml").write_text(f"{first}</object>{second.replace(old, new)}")
    with pytest.raises(InputError, match=f"a.xml, {cause}"):
        read_voc(tmp_path / "a.xml", ["person"])


@pytest.mark.parametrize(
    ("read", "text"), [(read_voc, voc([(1, 2, 5, 9)])), (read_yolo, CLEAN), (read_nii, "1\t2\t5\t9\t0\t0\t0\n")]
)
def test_any_altered_label_file_is_read_or_refused_by_line(tmp_path, read, text):
    for content in altered(text.encode(), 300):
        (tmp_path / "a").write_bytes(content)
        try:
            assert np.isfinite(read(tmp_path / "a", ["person", "car"]).boxes).all()
        except InputError as error:
            assert "a, line " in str(error)


def test_fractions_in_a_file_of_pixels_are_refused(coco):
    edit(coco / "val_thermal.json", lambda x: [a.update(bbox=[0.5, 0.5, 0.1, 0.1]) for a in x["annotations"]])
    with pytest.raises(InputError, match="fractions"):
        open_split(coco, "val")


def test_untidy_folders(coco, scenes):
    folder = (coco / "val/visible").rename(coco / "val/Visible")
    (folder / "00000.jpg").rename(folder / "00000.JPG")
    Image.open(folder / "00001.jpg").save(folder / "00001.png")
    (folder / "00001.jpg").unlink()
    for litter in ("._00002.jpg", "Thumbs.db"):
        (folder / litter).write_bytes(b"\0")
    (coco / "annotations").mkdir()
    labels = (coco / "val_thermal.json").rename(coco / "annotations/val_thermal.json")
    edit(labels, lambda x: x["images"][0].update(file_name="D:\\set\\val\\thermal\\00000.jpg", width=1, height=1))
    np.testing.assert_array_equal(boxes_of(open_split(coco, "val")), boxes_of(open_split(scenes, "val")))


def test_a_missing_partner_shifts_no_pair(yolo):
    (yolo / "rgb/val/00001.jpg").unlink()
    with pytest.warns(InputNotice, match="00001"):
        frames = open_split(yolo, "val").frames
    assert [(x.paths.visible.stem, x.paths.thermal.stem) for x in frames] == [(f"0000{i}",) * 2 for i in (0, 2, 3)]


def test_one_view(coco):
    shutil.rmtree(coco / "val/visible")
    assert open_split(coco, "val").views == ("thermal",)
    with pytest.raises(InputError, match="visible does not exist"):
        open_split(coco, "val", ["visible", "thermal"])


def test_boxes_follow_a_larger_visible_view_that_is_used_alone(coco):
    for path in (coco / "val/visible").iterdir():
        Image.open(path).resize((192, 128)).save(path)
    visible, thermal = (boxes_of(open_split(coco, "val", [view])) for view in ("visible", "thermal"))
    np.testing.assert_allclose(visible, 2 * thermal)


def test_classes_are_matched_by_name(coco):
    def renumber(content):
        content["categories"] = [{"id": 1, "name": "rider"}, {"id": 9, "name": "Person"}]
        for annotation in content["annotations"]:
            annotation["category_id"] = 9

    edit(coco / "val_thermal.json", renumber)
    split = open_split(coco, "val")
    assert {int(c) for frame in split.with_classes(["person", "car"]).frames for c in frame.labels.classes} == {0}
    with pytest.raises(InputError, match="has boxes of Person"):
        split.with_classes(["car"])


def test_classes_that_the_model_lacks_are_left_out_with_a_notice(yolo):
    (yolo / "classes.txt").write_text("person\ncar\n")
    (yolo / "labels/val/00000.txt").write_text(CLEAN)
    with pytest.warns(InputNotice, match="unknown to the model.*car"):
        labels = open_split(yolo, "val").with_classes(["rider", "person"]).frames[0].labels
    assert (labels.classes.tolist(), len(labels.boxes)) == ([1], 1)


def test_an_unknown_layout_says_what_was_looked_for_and_found(tmp_path):
    (tmp_path / "pictures").mkdir()
    with pytest.raises(InputError, match=r"Looked for .*val_thermal.json.*labels/val.*Found pictures/"):
        open_split(tmp_path, "val")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        "\n" + CLEAN.replace("\n", " \n\n"),
        CLEAN.replace(" ", "\t").strip(),
        CLEAN.replace("0 0.5", "0.0 5e-1"),
        CLEAN.replace("0.5", '"0.5"'),
    ],
)
def test_yolo_files_as_people_save_them(tmp_path, text):
    (tmp_path / "a.txt").write_bytes(text.encode())
    labels = read_yolo(tmp_path / "a.txt", ["a", "b"]).in_image((200, 100))[0]
    np.testing.assert_allclose(labels.boxes, [[75, 25, 125, 75], [10, 15, 30, 25]])
    assert labels.classes.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("0 320 240 12 20", "pixels"),
        ("2 0.5 0.5 0.1 0.1", "class 2"),
        ("0.5 0.5 0.5 0.1 0.1", "class 0.5"),
        ("0 nan 0.5 0.1 0.1", "not a finite"),
        ("0 0,5 0,5 0,1 0,1", "0,5"),
        ("0 0.5 0.5 0.1", "expected 5"),
    ],
)
def test_bad_yolo_lines_are_named(tmp_path, line, cause):
    (tmp_path / "a.txt").write_text(CLEAN + line)
    with pytest.raises(InputError, match=f"a.txt, line 3: .*{cause}"):
        read_yolo(tmp_path / "a.txt", ["a", "b"])


def test_repairs_are_counted():
    boxes = [(1, 1, 5, 5), (1, 1, 5, 5), (3, 3, 3, 8), (8, 8, 14, 9), (20, 20, 30, 30)]
    labels, repairs = Labels.from_rows([(*box, 0, 16, 0, 0) for box in boxes]).in_image((10, 10))
    assert labels.boxes.tolist() == [[1, 1, 5, 5], [8, 8, 10, 9]]
    assert labels.areas.tolist() == [16, 2]
    assert repairs == {"empty": 2, "repeated": 1, "clipped": 1}


def test_a_category_needs_a_name(coco):
    edit(coco / "val_thermal.json", lambda x: x["categories"][0].update(name=None))
    with pytest.raises(InputError, match="id 0 has no name"):
        open_split(coco, "val")


def test_any_altered_coco_file_is_read_or_refused_by_name(scenes, tmp_path):
    rng, path, refused = np.random.default_rng(0), tmp_path / "a.json", 0
    junk = [None, [], {}, "x", -1, 1e400, 10**400, [[1]], [1, 2, 3, "x"], True]
    for _ in range(400):
        content = json.loads((scenes / "val_thermal.json").read_text())
        entries = content[rng.choice(["images", "categories", "annotations"])]
        place, value = rng.integers(len(entries)), junk[rng.integers(len(junk))]
        if rng.random() < 0.2:
            entries[place] = value
        else:
            entries[place][rng.choice(list(entries[place]))] = value
        path.write_text(json.dumps(content))
        try:
            assert all(np.isfinite(labels.boxes).all() for labels in read_coco(path).labels.values())
        except InputError as error:
            assert "a.json" in str(error)
            refused += 1
    assert 100 < refused < 400
