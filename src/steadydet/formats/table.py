"""The formats other than COCO and TFRecord, by name."""

from steadydet.formats.readers import (
    csv_boxes,
    cvat,
    label_studio,
    labelme,
    via,
    voc,
    widerface,
    yolo,
)

READERS = {
    "voc": voc.READER,
    "yolo": yolo.READER,
    "csv": csv_boxes.READER,
    "widerface": widerface.READER,
    "labelme": labelme.READER,
    "via": via.READER,
    "cvat": cvat.READER,
    "labelstudio": label_studio.READER,
}
