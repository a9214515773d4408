"""One scene in every format, laid out as its tool does it. Images are 40 x 30.

A scene maps each image's stem to its objects: (class, x, y, width, height). Objects do not overlap.
"""

import base64
import zlib

import coco_files
import label_files as files
import numpy as np
import tf_records
from tf_records import encoded

WIDTH, HEIGHT = 40, 30
CLASSES = ["car", "bus", "van"]
_VISDRONE = {"car": 4, "van": 5, "bus": 9}
_COLOURS = [(0, 0, 0), (128, 0, 0), (0, 128, 0), (128, 128, 0), (0, 0, 128)]
ONLY_CLASS = {"widerface": "face", "masks": "object"}  # These formats have no other.


def scene(rng, stems):
    def objects():
        lefts = rng.sample([0, 10, 20, 30], rng.randint(1, 4))
        return [
            (rng.choice(CLASSES), x + 1, rng.randint(1, 9), rng.randint(3, 8), rng.randint(3, 19))
            for x in lefts
        ]

    return {stem: objects() for stem in stems}


def write(name, folder, scene):
    """Writes the labels and the images. Images differ by their labels, so copies can be told."""
    labels, images = WRITERS[name](scene)
    pictures = {
        f"{images}{stem}.jpg": photo(stem, scene[stem]) for stem in scene if images is not None
    }
    return files.tree(folder, labels | pictures)


def photo(stem, objects):
    rng = np.random.default_rng(zlib.crc32(repr((stem, objects)).encode()))
    return encoded(rng.integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8), "JPEG")


def painted(objects, values):
    bitmap = np.zeros((HEIGHT, WIDTH, *np.shape(values[0])), np.uint8)
    for (_, x, y, w, h), value in zip(objects, values, strict=False):
        bitmap[y : y + h, x : x + w] = value
    return bitmap


def brush_code(bitmap):
    """Label Studio's code, with 8-bit values and every run as a repeat with a 16-bit length."""
    values = np.repeat(bitmap.ravel(), 4)
    runs = np.split(values, np.flatnonzero(np.diff(values)) + 1)
    bits = f"{len(values):032b}{7:05b}" + "".join(f"{size - 1:04b}" for size in (3, 4, 8, 16))
    bits += "".join(f"111{len(run) - 1:016b}{run[0]:08b}" for run in runs)
    bits += "0" * (-len(bits) % 8)
    return [int(bits[at : at + 8], 2) for at in range(0, len(bits), 8)]


def supervisely_bitmap(bitmap, origin):
    return {"data": base64.b64encode(zlib.compress(encoded(bitmap))).decode(), "origin": origin}


def _rows(scene):
    return [(stem, *each) for stem, objects in scene.items() for each in objects]


def _text_files(scene, folder, row, heading=""):
    return {
        f"{folder}/{stem}.txt": heading + "".join(f"{row(*each)}\n" for each in objects)
        for stem, objects in scene.items()
    }


def _table(scene, header, row):
    return {"boxes.csv": header + "".join(f"{row(*each)}\n" for each in _rows(scene))}, ""


def _coco(scene):
    ids = {stem: number for number, stem in enumerate(scene, 1)}
    annotations = [
        coco_files.annotation(
            id=n,
            image_id=ids[stem],
            category_id=CLASSES.index(name) + 1,
            bbox=box,
            area=box[2] * box[3],
        )
        for n, (stem, name, *box) in enumerate(_rows(scene))
    ]
    images = [coco_files.image(number, f"{stem}.jpg") for stem, number in ids.items()]
    categories = [{"id": n, "name": name} for n, name in enumerate(CLASSES, 1)]
    return {"_annotations.coco.json": coco_files.coco(annotations, images, categories)}, ""


def _tfrecord(scene):
    def example(stem, objects):
        names, x, y, w, h = map(np.array, zip(*objects, strict=True))
        sides = {
            "xmin": x / WIDTH,
            "ymin": y / HEIGHT,
            "xmax": (x + w) / WIDTH,
            "ymax": (y + h) / HEIGHT,
        }
        return tf_records.example(
            {f"image/object/bbox/{side}": values.tolist() for side, values in sides.items()}
            | {"image/encoded": [photo(stem, objects)], "image/filename": [f"{stem}.jpg".encode()]}
            | {"image/object/class/text": [name.encode() for name in names]}
            | {"image/object/class/label": [CLASSES.index(name) + 1 for name in names]}
        )

    return {
        "data.record": b"".join(tf_records.record(example(*each)) for each in scene.items())
    }, None


def _voc(scene):
    def xml(stem, objects):
        return files.voc(
            *(files.voc_object(c, (x, y, x + w, y + h)) for c, x, y, w, h in objects),
            name=f"{stem}.jpg",
        )

    return {
        f"Annotations/{stem}.xml": xml(stem, objects) for stem, objects in scene.items()
    }, "JPEGImages/"


def _yolo(scene):
    def row(c, x, y, w, h):
        return (
            f"{CLASSES.index(c)} {(x + w / 2) / WIDTH} {(y + h / 2) / HEIGHT} {w / WIDTH} "
            f"{h / HEIGHT}"
        )

    return _text_files(scene, "labels", row) | {"classes.txt": "\n".join(CLASSES)}, "images/"


def _cvat(scene):
    def image(number, stem):
        boxes = (
            f'<box label="{c}" xtl="{x}" ytl="{y}" xbr="{x + w}" ybr="{y + h}"/>'
            for c, x, y, w, h in scene[stem]
        )
        return files.cvat_image("".join(boxes), f"{stem}.jpg", number)

    return {
        "annotations.xml": files.cvat("".join(image(*each) for each in enumerate(scene)))
    }, "images/"


def _labelme(scene):
    def shapes(objects):
        return (files.drawn("rectangle", [[x, y], [x + w, y + h]], c) for c, x, y, w, h in objects)

    return {
        f"{stem}.json": files.labelme(*shapes(objects), imagePath=f"{stem}.jpg")
        for stem, objects in scene.items()
    }, ""


def _via(scene):
    def regions(objects):
        return [
            files.region("rect", {"kind": c}, x=x, y=y, width=w, height=h)
            for c, x, y, w, h in objects
        ]

    return {
        "via.json": {
            stem: {"filename": f"{stem}.jpg", "regions": regions(objects)}
            for stem, objects in scene.items()
        }
    }, ""


def _tasks(scene):
    def value(each):
        return {
            "format": "rle",
            "rle": brush_code(painted([each], [255])),
            "brushlabels": [each[0]],
        }

    return [
        files.studio_task(*map(value, scene[stem]), image=f"{stem}.jpg") | {"id": number}
        for number, stem in enumerate(scene)
    ]


def _old_tasks(scene):
    old = [
        {"id": task["id"], "data": task["data"], "completions": task["annotations"]}
        for task in _tasks(scene)
    ]
    return {f"completions/{task['id']}.json": task for task in old}, "images/"


def _widerface(scene):
    def lines(stem, objects):
        return f"{stem}.jpg\n{len(objects)}\n" + "".join(
            f"{x} {y} {w} {h} 0 0 0 0 0 0\n" for _, x, y, w, h in objects
        )

    return {"gt.txt": "".join(lines(*each) for each in scene.items())}, "images/"


def _createml(scene):
    def boxes(objects):
        return [
            {"label": c, "coordinates": {"x": x + w / 2, "y": y + h / 2, "width": w, "height": h}}
            for c, x, y, w, h in objects
        ]

    return {
        "_annotations.createml.json": [
            {"image": f"{stem}.jpg", "annotations": boxes(objects)}
            for stem, objects in scene.items()
        ]
    }, ""


def _vott(scene):
    def asset(stem, objects):
        regions = [
            {
                "type": "RECTANGLE",
                "tags": [c],
                "boundingBox": {"left": x, "top": y, "width": w, "height": h},
            }
            for c, x, y, w, h in objects
        ]
        return {
            "asset": {"name": f"{stem}.jpg", "size": {"width": WIDTH, "height": HEIGHT}},
            "regions": regions,
        }

    return {
        f"{zlib.crc32(stem.encode()):08x}-asset.json": asset(stem, objects)
        for stem, objects in scene.items()
    }, ""


def _supervisely(scene):
    def figure(c, x, y, w, h):
        if c == "bus":
            return {
                "classTitle": c,
                "geometryType": "bitmap",
                "bitmap": supervisely_bitmap(np.ones((h, w), np.uint8), [x, y]),
            }
        return {
            "classTitle": c,
            "geometryType": "rectangle",
            "points": {"exterior": [[x, y], [x + w - 1, y + h - 1]], "interior": []},
        }

    size = {"size": {"width": WIDTH, "height": HEIGHT}}
    return {
        f"ds/ann/{stem}.jpg.json": size | {"objects": [figure(*each) for each in objects]}
        for stem, objects in scene.items()
    }, "ds/img/"


def _keras(scene):
    def line(stem, objects):
        return " ".join(
            [
                f"{stem}.jpg",
                *(f"{x},{y},{x + w},{y + h},{CLASSES.index(c)}" for c, x, y, w, h in objects),
            ]
        )

    return {
        "_annotations.txt": "\n".join(line(*each) for each in scene.items()),
        "_classes.txt": "\n".join(CLASSES),
    }, ""


def _open_images(scene):
    def row(stem, c, x, y, w, h):
        return (
            f"{stem},xclick,/m/0{c},{x / WIDTH},{(x + w) / WIDTH},{y / HEIGHT},{(y + h) / HEIGHT},0"
        )

    table, _ = _table(scene, "ImageID,Source,LabelName,XMin,XMax,YMin,YMax,IsGroupOf\n", row)
    return table | {
        "class-descriptions-boxable.csv": "".join(f"/m/0{c},{c}\n" for c in CLASSES)
    }, "images/"


def _segmentation(scene):
    labels = {}
    for stem, objects in scene.items():
        colours = [(9 + CLASSES.index(each[0]), 50, 83) for each in objects]
        labels[f"SegmentationObject/{stem}.png"] = encoded(painted(objects, _COLOURS[1:]))
        labels[f"SegmentationClass/{stem}.png"] = encoded(painted(objects, colours))
    names = "".join(f"{name}:{9 + n},50,83::\n" for n, name in enumerate(CLASSES))
    return labels | {
        "labelmap.txt": f"# label:color_rgb:parts:actions\nbackground:0,0,0::\n{names}"
    }, "JPEGImages/"


WRITERS = {
    "coco": _coco,
    "tfrecord": _tfrecord,
    "voc": _voc,
    "yolo": _yolo,
    "cvat": _cvat,
    "labelme": _labelme,
    "via": _via,
    "labelstudio": lambda scene: ({"project.json": _tasks(scene)}, "images/"),
    "labelstudio-tasks": _old_tasks,
    "widerface": _widerface,
    "csv": lambda scene: _table(
        scene, files.HEADER, lambda s, c, x, y, w, h: f"{s}.jpg,40,30,{c},{x},{y},{x + w},{y + h}"
    ),
    "createml": _createml,
    "vott": _vott,
    "supervisely": _supervisely,
    "keras-yolo": _keras,
    "dota": lambda scene: (
        _text_files(
            scene,
            "labelTxt",
            lambda c, x, y, w, h: f"{x} {y} {x + w} {y} {x + w} {y + h} {x} {y + h} {c} 0",
            "imagesource:GoogleEarth\ngsd:0.1\n",
        ),
        "images/",
    ),
    "kitti": lambda scene: (
        _text_files(
            scene,
            "label_2",
            lambda c, x, y, w, h: f"{c} 0.00 0 -1.5 {x} {y} {x + w} {y + h} 1 1 3 1 1 20 0.1",
        ),
        "image_2/",
    ),
    "visdrone": lambda scene: (
        _text_files(
            scene, "annotations", lambda c, x, y, w, h: f"{x},{y},{w},{h},1,{_VISDRONE[c]},0,0"
        ),
        "images/",
    ),
    "makesense": lambda scene: _table(
        scene,
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\n",
        lambda s, c, x, y, w, h: f"{c},{x},{y},{w},{h},{s}.jpg,40,30",
    ),
    "automl": lambda scene: _table(
        scene,
        "",
        lambda s, c, x, y, w, h: (
            f"TRAIN,gs://b/{s}.jpg,{c},{x / WIDTH},{y / HEIGHT},,,"
            f"{(x + w) / WIDTH},{(y + h) / HEIGHT},,"
        ),
    ),
    "openimages": _open_images,
    "segmentation": _segmentation,
    "masks": lambda scene: (
        {
            f"masks/{stem}_mask.png": encoded(painted(objects, [1, 2, 3, 4]))
            for stem, objects in scene.items()
        },
        "images/",
    ),
}
