"""Small label files in each format, written as their tools write them. Images are 40 x 30."""

import base64
import json

import numpy as np
from coco_files import picture
from notes import Notes
from tf_records import encoded

from steadydet.data.dataset import open_labels, open_split
from steadydet.data.finding.choice import find_layout
from steadydet.data.options import DataOptions

CORNER = np.array([[1, 1, 1], [1, 0, 0]], np.uint8)  # A mask that no flip or turn leaves alone.
HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"


def tree(folder, files):
    """A value is text, bytes, something for JSON, or None for a picture."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            picture(path)
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.write_bytes(
                (content if isinstance(content, str) else json.dumps(content)).encode()
            )
    return folder


def read(data, split=None, *, images_too=False, tolerant=False, **options):
    """The store, or with `images_too` the split; and the lines said, as one text."""
    layout = find_layout(data, DataOptions(reporter=(said := Notes())))
    source = layout.splits()[split] if split else layout.training_file()
    if images_too or tolerant:
        found = open_split(source, DataOptions(**options, reporter=said), tolerant=tolerant)
    else:
        found = open_labels(source, DataOptions(**options, reporter=said))
    return found, "\n".join(said)


def contents(store):
    """For each image's name, its objects as class, x, y, width, height."""
    found = {}
    for image in range(len(store)):
        objects = store.objects(image, masks=False)
        boxes = zip(objects.labels, objects.xywh.round(2).tolist(), strict=True)
        found[store.image_name(image)] = [(store.classes[n].name, *box) for n, box in boxes]
    return found


def voc_object(name="cat", corners=(2, 3, 12, 23), extra=""):
    sides = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    box = "".join(f"<{side}>{value}</{side}>" for side, value in sides)
    return f"<object>{extra}<name>{name}</name><bndbox>{box}</bndbox></object>\n"


def voc(*objects, name="a.jpg", size=(40, 30), extra=""):
    sides = f"<size><width>{size[0]}</width><height>{size[1]}</height><depth/></size>"
    body = "".join(objects) or voc_object()
    return f"<annotation>\n<filename>{name}</filename>{extra}\n{sides}\n{body}</annotation>\n"


def drawn(kind, points, label="cat", **fields):
    return {"label": label, "points": points, "shape_type": kind, "group_id": None} | fields


def labelme(*shapes, **fields):
    plain = {"version": "5.4.1", "flags": {}, "shapes": shapes, "imagePath": "a.jpg"}
    return plain | {"imageData": None, "imageHeight": 30, "imageWidth": 40} | fields


def as_base64(bitmap):
    return base64.b64encode(encoded(bitmap)).decode()


def region(name, attributes=None, **geometry):
    return {"shape_attributes": {"name": name, **geometry}, "region_attributes": attributes or {}}


def cvat(body, owner="task", meta=""):
    labels = "<label><name>dog</name><attributes><attribute><name>age</name></attribute>"
    labels += "</attributes></label><label><name>cat</name></label>"
    return (
        '<?xml version="1.0" encoding="utf-8"?>\n<annotations><version>1.1</version>\n'
        f"<meta><{owner}>{meta}<labels>{labels}</labels></{owner}></meta>\n{body}\n</annotations>"
    )


def cvat_image(shapes="", name="a.jpg", own=0, extra=""):
    return f'<image id="{own}" name="{name}" width="40" height="30" {extra}>{shapes}</image>\n'


def studio_task(*values, image="/data/upload/3/1a2b3c4d-a.jpg", **fields):
    size = {"original_width": 40, "original_height": 30}
    results = [size | {"id": f"r{n}", "value": value} for n, value in enumerate(values)]
    return {"id": 7, "data": {"image": image}, "annotations": [{"result": results} | fields]}


RECT = region("rect", {"kind": "cat"}, x=2, y=3, width=10, height=20)
CVAT_BOX = '<box label="cat" xtl="2.00" ytl="3.00" xbr="12.00" ybr="23.00"/>'
STUDIO_BOX = {"x": 5, "y": 10, "width": 25, "height": 200 / 3, "rectanglelabels": ["cat"]}
YOLO_ROW = "0 0.175 0.433333 0.25 0.666667\n"
VIA_ROW = '"{""name"":""rect"",""x"":2,""y"":3,""width"":10,""height"":20}","{""kind"":""cat""}"'
# In each, a.jpg has one cat at 2, 3, of 10 x 20. The first file holds the labels.
ONE_CAT = {
    "voc": {"a.xml": voc()},
    "yolo": {"a.txt": YOLO_ROW, "classes.txt": "cat\n"},
    "csv": {"a.csv": HEADER + "a.jpg,40,30,cat,2,3,12,23\n"},
    "labelme": {"a.json": labelme(drawn("rectangle", [[12, 23], [2, 3]]))},
    "via": {"via.json": {"a.jpg99": {"filename": "a.jpg", "size": 99, "regions": [RECT]}}},
    "via csv": {
        "via.csv": "filename,file_size,region_shape_attributes,region_attributes\n"
        f"a.jpg,99,{VIA_ROW}\n"
    },
    "cvat": {"annotations.xml": cvat(cvat_image(CVAT_BOX))},
    "labelstudio": {"project.json": [studio_task(STUDIO_BOX, image="a.jpg")]},
    "widerface": {"gt.txt": "a.jpg\n1\n2 3 10 20 0 0 0 0 0 0 \n"},
}
LABELME_SHAPES = [
    drawn("polygon", [[0, 0], [4, 0], [0, 4]], group_id=1),
    drawn("circle", [[20, 15], [23, 19]], "dog"),
    drawn("polygon", [[10, 10], [14, 10], [10, 14]], group_id=1),
    drawn("mask", [[5, 7], [7, 8]], mask=as_base64(CORNER * 255)),
    drawn("linestrip", [[1, 1], [5, 5]]),
    drawn("polygon", [[1, 1], [5, 5]]),
]
CVAT_SHAPES = (
    '<box label="cat" xtl="10" ytl="10" xbr="30" ybr="20" rotation="90"/>'
    '<polygon label="dog" points="0,0;4,0;0,4">'
    '<attribute name="difficult">true</attribute></polygon>'
    '<mask label="cat" rle="0, 4, 2" left="5" top="7" width="3" height="2"/>'
    '<ellipse label="cat" cx="20" cy="15" rx="6" ry="3"/><tag label="dog"/>'
)
CVAT_VIDEO = cvat(
    "".join(
        f'<track id="{n}" label="{label}">'
        f'<box frame="3" outside="0" xtl="{n}" ytl="3" xbr="12" ybr="23"/>'
        f'<box frame="4" outside="{n}" xtl="2" ytl="3" xbr="12" ybr="23"/></track>'
        for n, label in enumerate(["cat", "dog"])
    ),
    meta="<original_size><width>40</width><height>30</height></original_size>",
)
VIA_REGIONS = [
    region("polygon", all_points_x=[0, 4, 0], all_points_y=[0, 0, 4]),
    region("circle", cx=20, cy=15, r=5),
    region("ellipse", cx=20, cy=15, rx=6, ry=3, theta=np.pi / 2),
    region("point", cx=1, cy=1),
]
