"""A small TFRecord writer that shares no code with the reader."""

import gzip
import io
import struct
import zlib

import google_crc32c
import numpy as np
from PIL import Image

COMPRESSORS = {None: bytes, "gzip": gzip.compress, "zlib": zlib.compress}


def varint(number):
    number, coded = number & (2**64 - 1), bytearray()
    while number > 127:
        coded.append(number & 127 | 128)
        number >>= 7
    return bytes([*coded, number])


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def feature(values):
    """The kind follows the first value. An array is floats, and an empty list has no kind."""
    if isinstance(values, np.ndarray):
        return field(2, field(1, values.astype("<f4").tobytes()))
    values = values if isinstance(values, list) else [values]
    if not values:
        return b""
    if isinstance(values[0], str | bytes):
        coded = (value.encode() if isinstance(value, str) else value for value in values)
        return field(1, b"".join(field(1, value) for value in coded))
    if isinstance(values[0], int):
        return field(3, field(1, b"".join(map(varint, values))))
    return feature(np.array(values))


def example(features):
    """A feature whose value is None is left out."""
    given = ((key, values) for key, values in features.items() if values is not None)
    entries = (field(1, field(1, key.encode()) + field(2, feature(v))) for key, v in given)
    return field(1, b"".join(entries))


def checksum(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def record(data):
    length = struct.pack("<Q", len(data))
    return length + checksum(length) + data + checksum(data)


def write_records(path, examples, compression=None):
    """Each example is a dict of features, or bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    records = (record(e if isinstance(e, bytes) else example(e)) for e in examples)
    with path.open("wb") as file:
        file.writelines([COMPRESSORS[compression](b"".join(records))] if compression else records)
    return path


def encoded(image, kind="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def features(boxes=((0.25, 0.5, 0.75, 1.0),), size=(40, 30), colour="grey", image=(), **objects):
    """Boxes are x0, y0, x1, y1. `image` sets features under image/, the rest image/object/."""
    own = {"class/text": objects.pop("text", ["cat"] * len(boxes))}
    own["class/label"] = objects.pop("label", [1] * len(boxes))
    for place, side in enumerate(("xmin", "ymin", "xmax", "ymax")):
        own[f"bbox/{side}"] = [float(box[place]) for box in boxes]
    whole = {"width": size[0], "height": size[1], "format": "jpeg", **dict(image)}
    if "encoded" not in whole:
        whole["encoded"] = encoded(Image.new("RGB", size, colour), "JPEG")
    whole |= {f"object/{key}": values for key, values in (own | objects).items()}
    return {f"image/{key}": values for key, values in whole.items()}


def write_label_map(path, names):
    """`names` is a list, numbered from 1, or a dict by id."""
    items = names.items() if isinstance(names, dict) else enumerate(names, 1)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"item {{ id: {n} name: '{name}' }}\n" for n, name in items), "utf-8")
    return path
