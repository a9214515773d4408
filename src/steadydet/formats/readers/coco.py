"""Read COCO JSON data sets as a stream of records."""

import io
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from steadydet.core.errors import InputError, brief, reading
from steadydet.core.geometry.masks import Mask, Polygons, Rle, checked_areas
from steadydet.core.problems import Problems
from steadydet.core.text import file_head
from steadydet.formats import coco_fields as fields
from steadydet.formats import outlines
from steadydet.formats.parsing.json_stream import JsonStream, Single, open_json
from steadydet.formats.parsing.text import image_size
from steadydet.formats.records import ClassRecord, ImageRecord, LeftOut, ObjectRecord, Record

OBJECT_PLACE = "annotations[{number}]"
_SNIFF_BYTES = 1 << 18
_LISTS = ("images", "annotations", "categories")
_OPENS_A_LIST = re.compile(r'"(images|annotations|categories)"\s*:\s*\[')
_OF_A_TASK = re.compile(r'"(was_cancelled|completed_by|original_width)"\s*:')  # Label Studio's.
_BY_LABEL_STUDIO = re.compile(rb'"contributor"\s*:\s*"Label Studio"')
_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")


def recognises(path: Path) -> bool:
    """A quick guess. A broken COCO file passes too, so that reading it shows the fault."""
    name = path.name.lower()
    if name.startswith((".", *_OTHER_TASKS)):
        return False
    if (head := file_head(path, _SNIFF_BYTES)) is None:
        return True
    text = head.lstrip()
    if name == "_annotations.coco.json" or name.startswith("instances"):
        return not text.startswith("[")  # Detections are often named after their labels.
    if name == "notes.json" and '"images"' not in text:  # Label Studio's, in its YOLO export.
        return False
    if '"images"' not in text and _OF_A_TASK.search(text):
        return False
    return text.startswith("{") and bool(_OPENS_A_LIST.search(text))


def is_by_label_studio(path: Path) -> bool:
    """Its export names itself in "info", which comes last unless another tool has reordered it."""
    with reading(path), path.open("rb") as file:
        start = file.read(4096)
        file.seek(max(file.seek(0, io.SEEK_END) - 4096, 0))
        return bool(_BY_LABEL_STUDIO.search(start + file.read()))


def read_coco(path: Path, problems: Problems) -> Iterator[Record]:
    seen: set[str] = set()
    with open_json(path) as stream:
        if stream.peek() == "[":
            raise InputError(
                f"{path} holds a list, as a detections file does. A COCO data set is an object "
                'with "images", "annotations" and "categories".'
            )
        for key in stream.keys():  # noqa: SIM118 (not a dict)
            if key not in _LISTS or stream.peek() == "n":
                stream.skip()
                continue
            if key in seen or stream.peek() != "[":
                raise InputError(f'{path}: "{key}" must appear once, and be a list.')
            seen.add(key)
            yield from _read_list(stream, path, key, problems)
        stream.finish()
    for key in ("images", "categories"):
        if key not in seen:
            raise InputError(
                f'{path} has no "{key}" list, so it is not a COCO data set. '
                "Export the labels as COCO JSON."
            )


def object_place(position: int) -> str:
    return OBJECT_PLACE.format(number=position)


def _read_list(stream: JsonStream, path: Path, key: str, problems: Problems) -> Iterator[Record]:
    position = 0

    def note(kind: str) -> None:
        problems.add(kind, object_place(position))

    parts: Iterator[Single | list[ObjectRecord]] = map(Single, stream.items())
    if key == "annotations":
        parts = stream.batches(lambda text: _plain_objects(text, position))
    for part in parts:
        if not isinstance(part, Single):
            yield from part
            position += len(part)
            continue
        try:
            fields.require_object(entry := part.value)
            record: Record
            if key == "annotations":
                found = read_object(entry, position, note)
                record = found or LeftOut(fields.identifier(entry, "category_id"))
            else:
                record = _image(entry) if key == "images" else _class(entry)
        except ValueError as error:
            raise InputError(
                f"{path}, {key}[{position}]: {error}. Correct or remove that entry."
            ) from None
        yield record
        position += 1


def _class(entry: dict[str, Any]) -> ClassRecord:
    class_id = fields.identifier(entry, "id")
    name = fields.text(entry, "name")
    # The parent only helps to spot a dummy class, so an odd one is no reason to stop.
    parent = entry.get("supercategory")
    return ClassRecord(
        class_id, str(class_id) if name is None else name, None if parent is None else str(parent)
    )


def _image(entry: dict[str, Any]) -> ImageRecord:
    image_id = fields.identifier(entry, "id")
    name = fields.text(entry, "file_name") or fields.text(entry, "coco_url") or ""
    size = image_size(fields.number(entry, "width"), fields.number(entry, "height"))
    return ImageRecord(image_id, name, *size)


def read_object(
    entry: dict[str, Any], position: int, note: Callable[[str], None]
) -> ObjectRecord | None:
    image_id = fields.identifier(entry, "image_id")
    class_id = fields.identifier(entry, "category_id")
    crowd = fields.FLAGS.get(str(entry.get("iscrowd")).lower())
    if crowd is None:
        raise ValueError(f'"iscrowd" must be 0 or 1, not {brief(entry["iscrowd"])}')
    difficult = _difficult(entry.get("difficult"), entry.get("attributes"))
    if difficult is None:
        note(fields.ODD_DIFFICULT)
    mask, broken_polygons = fields.mask(entry)
    if broken_polygons:
        note(fields.BROKEN_POLYGON)
    xywh = fields.box(entry)
    if xywh is None:
        if mask is None:
            note(fields.UNUSABLE)
            return None
        note("objects with no usable box take their mask's")
        xywh = mask.xywh()
    elif mask is None and (degrees := _rotation(entry.get("attributes"))):
        turned = outlines.turned_box(outlines.box(position, "", *xywh), degrees, about_centre=True)
        xywh = turned.xywh or xywh
        for kind in turned.faults:
            note(kind)
    area = fields.number(entry, "area")
    if not 0 <= area < math.inf:
        note("objects with no usable area take their mask's, or else their box's")
        area = abs(xywh[2] * xywh[3]) if mask is None else mask.area()
    return ObjectRecord(position, image_id, class_id, xywh, area, crowd, mask, bool(difficult))


def _difficult(flag: Any, attributes: Any) -> bool | None:
    if flag is None and isinstance(attributes, dict):  # Where CVAT puts it.
        flag = attributes.get("difficult")
    return flag is not None and fields.FLAGS.get(str(flag).lower())


def _rotation(attributes: Any) -> float:
    """CVAT writes a rotated box unturned, with its angle in degrees. Text is the user's own."""
    degrees = attributes.get("rotation") if isinstance(attributes, dict) else None
    return degrees if type(degrees) in (int, float) and abs(degrees) <= 1e6 else 0  # type: ignore[arg-type,return-value]


class _PlainObject(msgspec.Struct, gc=False):
    """An annotation with nothing to repair or report, which msgspec can parse quickly."""

    image_id: int | str
    category_id: int | str
    bbox: fields.PlainBox
    area: Annotated[float, msgspec.Meta(ge=0)]
    iscrowd: Literal[0, 1] = 0
    segmentation: list[fields.PlainRing] | dict[str, Any] | None = None
    difficult: Any = None
    attributes: Any = None


_PLAIN_OBJECTS = msgspec.json.Decoder(list[_PlainObject])


def _plain_objects(text: str, first_position: int) -> list[ObjectRecord]:
    records = []
    for position, entry in enumerate(_PLAIN_OBJECTS.decode(text), first_position):
        outline, difficult = entry.segmentation, _difficult(entry.difficult, entry.attributes)
        mask: Mask | None = None
        if difficult is None or (entry.attributes and _rotation(entry.attributes)):
            raise ValueError("an odd flag, or a rotated box")
        if outline and isinstance(outline, dict):
            mask = fields.parse_rle(outline)
        elif outline and isinstance(outline, list):
            for ring in outline:
                if len(ring) % 2:
                    raise ValueError("a broken polygon")
            mask = Polygons(outline)
        ids, crowd = (entry.image_id, entry.category_id), entry.iscrowd == 1
        records.append(ObjectRecord(position, *ids, entry.bbox, entry.area, crowd, mask, difficult))
    checked_areas([record.mask for record in records if isinstance(record.mask, Rle)])
    return records
