"""A split's people, written out in each layout that is recognised."""

import json

import numpy as np

# The visible and thermal folders, the labels, and the name of val on disk.
ARRANGEMENTS = {
    "RGBTDronePerson": ("{}/visible", "{}/thermal", "annotations/{part}_thermal.json", "val"),
    "VTUAV-det": ("{}/rgb", "{}/ir", "{part}_ir.json", "test"),
    "VTSaR": ("rgb/{}", "ir/{}", "labels/{}", "val"),
    "NII-CU": ("4-channel/images/rgb/{}", "4-channel/images/thermal/{}", "4-channel/labels/{}", "val"),
    "NII-CU, inside": ("images/rgb/{}", "images/thermal/{}", "labels/{}", "val"),
    "LLVIP": ("visible/{}", "infrared/{}", "Annotations", "test"),
    "YOLO pairs": ("{}/visible/images", "{}/infrared/images", "{}/visible/labels", "val"),
    "YOLO pairs, images first": ("images/visible/{}", "images/infrared/{}", "labels/visible/{}", "val"),
}


def voc(boxes):
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    objects = "".join(f"<object><name>person</name>{box.format(*x)}</object>\n" for x in boxes)
    return f"<annotation>\n{objects}</annotation>"


def arrange(split, root, name, part):
    *patterns, val = ARRANGEMENTS[name]
    visible, thermal, labels = (root / x.format(val if part == "val" else part, part=part) for x in patterns)
    for folder in (visible, thermal, labels.parent if labels.suffix else labels):
        folder.mkdir(parents=True, exist_ok=True)
    coco = {"images": [], "annotations": [], "categories": [{"id": 7, "name": "person"}]}
    for number, frame in enumerate(split.frames):
        pair, found, _ = frame.load()
        boxes, stem = found.boxes[found.classes == 0], frame.paths.main.stem + "t" * (name == "LLVIP" and part != "val")
        (thermal / f"{stem}.jpg").write_bytes(frame.paths.thermal.read_bytes())
        if name.startswith("NII"):
            pair.visible.resize((3 * pair.size[0], 3 * pair.size[1])).save(visible / f"{stem}.jpg", quality=95)
            np.savetxt(labels / f"{stem}.txt", np.c_[3 * boxes, np.zeros((len(boxes), 3))], "%.9g", "\t")
            continue
        (visible / f"{stem}.jpg").write_bytes(frame.paths.visible.read_bytes())
        if labels.suffix:
            coco["images"].append({"id": 100 + number, "file_name": f"{stem}.jpg"})
            for box in np.c_[boxes[:, :2], boxes[:, 2:] - boxes[:, :2]].tolist():
                entry = {"image_id": 100 + number, "category_id": 7, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
                coco["annotations"].append({"id": len(coco["annotations"]) + 1, **entry})
        elif name == "LLVIP":
            (labels / f"{stem}.xml").write_text(voc(boxes.tolist()))
        else:
            boxes = boxes / (pair.size * 2)
            rows = np.c_[np.zeros(len(boxes)), (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]
            np.savetxt(labels / f"{stem}.txt", rows, "%.8f")
    if labels.suffix:
        labels.write_text(json.dumps(coco))
    return root
