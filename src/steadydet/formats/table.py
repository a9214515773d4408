"""Every label format. A new one is a row here, and a file in `readers`."""

from pathlib import Path

from steadydet.formats.format import Format
from steadydet.formats.readers import coco, csv_boxes, cvat, label_studio, labelme, via, widerface
from steadydet.formats.readers.voc import labels as voc
from steadydet.formats.readers.voc import splits as voc_splits
from steadydet.formats.readers.yolo import labels as yolo
from steadydet.formats.readers.yolo import splits as yolo_splits
from steadydet.formats.sources import LabelSet, Source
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
)
CSV = Format("csv", "CSV", _TABLES, csv_boxes.holds_boxes, csv_boxes.READER)

# Where a folder holds several formats, the first wins: a tool's own, before what scripts derive.
_ROWS = (
    COCO,
    TFRECORD,
    Format("cvat", "CVAT", (".xml",), cvat.recognises, cvat.READER, subsets=cvat.subsets_of),
    VOC,
    Format("labelme", "LabelMe", _JSON, labelme.recognises, labelme.READER, file_per_image=True),
    Format("via", "VIA", _JSON + _TABLES, via.recognises, via.READER),
    Format("labelstudio", "Label Studio", _JSON, label_studio.recognises, label_studio.READER),
    Format("widerface", "WIDER FACE", (".txt",), widerface.recognises, widerface.READER),
    YOLO,
    CSV,
)
FORMATS = {row.name: row for row in _ROWS}
READERS = {row.name: row.reader for row in _ROWS if row.reader}
WRITERS = {row.name: row.writer for row in _ROWS if row.writer}


def format_of(source: Source) -> Format:
    if isinstance(source, LabelSet):
        return FORMATS[source.format]
    return COCO if isinstance(source, Path) and not is_record_file(source) else TFRECORD


def recognise(file: Path) -> Format | None:
    """The file's format, judged by its content. None if it is unknown, COCO or TFRecord."""
    rows = (row for row in _ROWS if file.suffix.lower() in row.suffixes and row.recognises(file))
    row = next(rows, None)
    return row if row and row.reader else None
