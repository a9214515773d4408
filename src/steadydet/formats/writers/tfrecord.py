"""The TF Object Detection API's records: a file for each split, and `label_map.pbtxt`."""

import io
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from steadydet.core.classes import Category
from steadydet.core.errors import InputError
from steadydet.core.geometry.masks import Mask
from steadydet.core.problems import Problems
from steadydet.core.sizes import format_bytes
from steadydet.formats.tensorflow.tf_example import BYTES, FLOATS, INTS
from steadydet.formats.tensorflow.tfrecord import MAX_RECORD_BYTES, framed
from steadydet.formats.writers.base import Labelled, Writer, new_text, paint


class RecordWriter(Writer):
    needs_sizes = True
    codecs = ("JPEG", "PNG")

    def __init__(self, folder: Path, classes: Sequence[Category], losses: Problems) -> None:
        super().__init__(folder, classes, losses)
        self.rename_classes(lambda name: name.encode(errors="replace").decode())
        self._ids = self.class_numbers(lowest=1)

    def write_split(self, split: str, images: Iterable[Labelled]) -> None:
        with (self.folder / f"{split}.record").open("xb") as file:
            for image in images:
                features = (self._picture(image) | self._objects(image)).items()
                entries = (_field(1, f"image/{key}".encode()) + _field(2, v) for key, v in features)
                example = _field(1, b"".join(_field(1, entry) for entry in entries))
                if len(example) >= MAX_RECORD_BYTES:
                    raise InputError(
                        f"{image.name} and its masks come to {format_bytes(len(example))}, and a "
                        f"record holds {format_bytes(MAX_RECORD_BYTES)}. Use --to coco."
                    )
                file.write(framed(example))

    def finish(self, splits: Sequence[str]) -> None:
        with new_text(self.folder / "label_map.pbtxt") as file:
            for number, name in zip(self._ids, self.names, strict=True):
                file.write(f"item {{\n  id: {number}\n  name: {_quoted(name)}\n}}\n")

    def _picture(self, image: Labelled) -> dict[str, bytes]:
        features = {
            "filename": _texts([image.name]),
            "source_id": _texts([str(image.id)]),
            "width": _ints([image.width]),
            "height": _ints([image.height]),
        }
        if image.copy:
            image.copy(content := io.BytesIO())
            encoded = content.getvalue()
            features["encoded"] = _bytes([encoded])
            features["format"] = _texts(["png" if encoded.startswith(b"\x89PNG") else "jpeg"])
        return features

    def _objects(self, image: Labelled) -> dict[str, bytes]:
        objects, kept = image.objects, dict(self.boxes_inside(image))
        rows, labels = list(kept), objects.labels[list(kept)]
        shares = np.reshape(list(kept.values()), (-1, 4)) / ((image.width, image.height) * 2)
        sides = zip(("xmin", "ymin", "xmax", "ymax"), shares.T.tolist(), strict=True)
        features = {f"bbox/{side}": _floats(values) for side, values in sides} | {
            "class/text": _texts([self.names[label] for label in labels]),
            "class/label": _ints([self._ids[label] for label in labels]),
            "area": _floats(objects.areas[rows].clip(max=np.finfo("f").max).tolist()),
            "is_crowd": _ints(objects.crowd[rows].tolist()),
            "difficult": _ints(objects.difficult[rows].tolist()),
        }
        if any(objects.masks[row] is not None for row in rows):
            features["mask"] = _bytes([self._png(objects.masks[row], image) for row in rows])
        self.objects += len(rows)
        return {f"object/{key}": feature for key, feature in features.items()}

    def _png(self, mask: Mask | None, image: Labelled) -> bytes:
        if mask is None:
            kind = "objects with no mask get an empty entry, which TensorFlow cannot train masks on"
            self.lose(kind, image)
            return b""
        canvas = Image.new("L", (image.width, image.height))
        paint(canvas, mask.to_rle(image.height, image.width), 1)
        canvas.save(content := io.BytesIO(), "PNG")
        self.masks += 1
        return content.getvalue()


def _quoted(text: str) -> str:
    def spelled(letter: str) -> str:
        plain = letter.isprintable() and letter not in '"\\'
        return letter if plain else "".join(f"\\{byte:03o}" for byte in letter.encode())

    return f'"{"".join(map(spelled, text))}"'


def _varint(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _bytes(values: Sequence[bytes]) -> bytes:
    return _field(BYTES, b"".join(_field(1, value) for value in values))


def _texts(values: Sequence[str]) -> bytes:
    return _bytes([value.encode(errors="backslashreplace") for value in values])


def _floats(values: Sequence[float]) -> bytes:
    return _field(FLOATS, _field(1, struct.pack(f"<{len(values)}f", *values)) if values else b"")


def _ints(values: Sequence[int]) -> bytes:
    return _field(INTS, _field(1, b"".join(map(_varint, values))) if values else b"")
