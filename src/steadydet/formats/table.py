"""Every label format. A new one is a row here, and a file in `readers`."""

from functools import partial
from pathlib import Path

from steadydet.formats.format import Format
from steadydet.formats.readers import (
    coco,
    createml,
    csv_boxes,
    cvat,
    keras_list,
    label_studio,
    labelme,
    supervisely,
    text_rows,
    via,
    vott,
    widerface,
)
from steadydet.formats.readers.masks import instances, segmentation
from steadydet.formats.readers.tables import automl, makesense, open_images
from steadydet.formats.readers.voc import labels as voc
from steadydet.formats.readers.voc import splits as voc_splits
from steadydet.formats.readers.yolo import inspection as yolo_inspection
from steadydet.formats.readers.yolo import labels as yolo
from steadydet.formats.readers.yolo import splits as yolo_splits
from steadydet.formats.sources import LabelSet, Source
from steadydet.formats.splits import by_file_or_folder
from steadydet.formats.survey import MASK_SUFFIXES
from steadydet.formats.tensorflow.shards import is_record_file

_JSON, _TABLES, _WRITERS = (".json",), (".csv", ".tsv"), "steadydet.formats.writers"

COCO = Format("coco", "COCO", _JSON, coco.recognises, writer=f"{_WRITERS}.coco:CocoWriter")
TFRECORD = Format(
    "tfrecord", "TFRecord", (), is_record_file, writer=f"{_WRITERS}.tfrecord:RecordWriter"
)
VOC = Format(
    "voc",
    "VOC",
    (".xml", ".txt"),
    voc.recognises,
    voc.READER,
    f"{_WRITERS}.voc:VocWriter",
    file_per_image=True,
    find_splits=voc_splits.find_splits,
    class_file=voc_splits.class_file,
)
YOLO = Format(
    "yolo",
    "YOLO",
    (".txt",),
    yolo.holds_rows,
    yolo.READER,
    f"{_WRITERS}.yolo:YoloWriter",
    file_per_image=True,
    find_splits=yolo_splits.find_splits,
    class_file=yolo_splits.class_file,
    inspected=yolo_inspection.inspected,
)
CSV = Format("csv", "CSV", _TABLES, csv_boxes.holds_boxes, csv_boxes.READER)

_per_image, _TEXT = partial(Format, file_per_image=True), (".txt",)
# A file has the first format that recognises it. Where formats in one folder agree, the first is
# read too: a tool's own, before what scripts derive.
_ROWS = (
    COCO,
    TFRECORD,
    Format(
        "cvat",
        "CVAT",
        (".xml",),
        cvat.recognises,
        cvat.READER,
        f"{_WRITERS}.cvat:CvatWriter",
        subsets=cvat.subsets_of,
    ),
    VOC,
    _per_image(
        "labelme",
        "LabelMe",
        _JSON,
        labelme.recognises,
        labelme.READER,
        f"{_WRITERS}.labelme:LabelMeWriter",
        inspected=labelme.inspected,
    ),
    _per_image("labelme-instances", "LabelMe", _JSON, labelme.recognises, labelme.INSTANCE_READER),
    _per_image("supervisely", "Supervisely", _JSON, supervisely.recognises, supervisely.READER),
    _per_image("vott", "VoTT", _JSON, vott.recognises, vott.READER, find_splits=vott.find_splits),
    Format("via", "VIA", _JSON + _TABLES, via.recognises, via.READER),
    Format(
        "labelstudio",
        "Label Studio",
        _JSON,
        label_studio.recognises,
        label_studio.READER,
        f"{_WRITERS}.label_studio:LabelStudioWriter",
    ),
    _per_image(
        "labelstudio-tasks", "Label Studio", _JSON, label_studio.is_one_task, label_studio.READER
    ),
    _per_image(
        "createml",
        "CreateML",
        _JSON,
        createml.recognises,
        createml.READER,
        find_splits=by_file_or_folder,
    ),
    Format("widerface", "WIDER FACE", _TEXT, widerface.recognises, widerface.READER),
    Format(
        "keras-yolo",
        "Keras YOLO",
        _TEXT,
        keras_list.recognises,
        keras_list.READER,
        class_file=yolo_splits.class_file,
    ),
    _per_image("dota", "DOTA", _TEXT, text_rows.DOTA.recognises, text_rows.DOTA.reader),
    _per_image("kitti", "KITTI", _TEXT, text_rows.KITTI.recognises, text_rows.KITTI.reader),
    _per_image(
        "visdrone", "VisDrone", _TEXT, text_rows.VISDRONE.recognises, text_rows.VISDRONE.reader
    ),
    YOLO,
    Format("openimages", "Open Images", _TABLES, open_images.recognises, open_images.READER),
    Format(
        "automl", "AutoML", _TABLES, automl.recognises, automl.READER, subsets=automl.subsets_of
    ),
    Format("makesense", "makesense", _TABLES, makesense.recognises, makesense.READER),
    CSV,
    _per_image(
        "segmentation",
        "segmentation mask",
        (".png",),
        segmentation.recognises,
        segmentation.READER,
        find_splits=segmentation.find_splits,
        is_last_resort=True,
    ),
    _per_image(
        "masks",
        "instance mask",
        MASK_SUFFIXES,
        instances.recognises,
        instances.READER,
        is_last_resort=True,
    ),
)
FORMATS = {row.name: row for row in _ROWS}
READERS = {row.name: row.reader for row in _ROWS if row.reader}
WRITERS = {row.name: row.writer for row in _ROWS if row.writer}


def format_of(source: Source) -> Format:
    if isinstance(source, LabelSet):
        return FORMATS[source.format]
    return COCO if isinstance(source, Path) and not is_record_file(source) else TFRECORD


def recognise(file: Path, only: Format | None = None) -> Format | None:
    """The file's format, judged by its content. None if it is unknown, COCO or TFRecord."""
    rows = (row for row in ([only] if only else _ROWS) if file.suffix.lower() in row.suffixes)
    row = next((row for row in rows if row.recognises(file)), None)
    return row if row and row.reader else None
