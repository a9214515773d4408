"""`data=` an object that yields samples. They are read once, into a COCO folder in the cache."""

import hashlib
import io
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from PIL import Image

from steadydet.core.errors import InputError, explained
from steadydet.core.files import rename, sync_tree
from steadydet.core.geometry.masks import placed_bitmap
from steadydet.core.reporter import Reporter
from steadydet.core.sizes import MIB
from steadydet.data.pixels.decode import UnreadableImageError, as_rgb, check_range
from steadydet.data.pixels.image_inputs import checked_image
from steadydet.data.pixels.photo import Photo

_LABELS = "_annotations.coco.json"
_FORM = "Each sample is a dict with image, boxes, labels and, if it has them, masks."


def holds_samples(data: object) -> bool:
    """A list of paths names data sets to join. Any other iterable is taken for samples."""
    if isinstance(data, list | tuple):
        return bool(data) and isinstance(data[0], Mapping)
    is_iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    return is_iterable and not isinstance(data, str | bytes | os.PathLike)


def stored_samples(samples: Any, option: str, cache: Path, reporter: Reporter) -> Path:
    """The same samples give the same folder, so a run that was started on them resumes."""
    with explained(cache, f"cannot store the samples of {option}= here", "Use another cache_dir."):
        scratch = Path(tempfile.mkdtemp(prefix="partial-samples-", dir=cache))
        try:
            folder = cache / f"samples-{_write(samples, option, scratch, reporter)[:16]}"
            with FileLock(folder.with_suffix(".lock")):  # Each rank stores the same samples.
                if not (folder.exists() and _sizes(folder) == _sizes(scratch)):
                    shutil.rmtree(folder, ignore_errors=True)
                    sync_tree(scratch)
                    rename(scratch, folder)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    reporter.note(f"The samples of {option}= are stored in {folder}.")
    return folder


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.iterdir()}


def _write(samples: Any, option: str, folder: Path, reporter: Reporter) -> str:
    """Returns a digest of all that was written."""
    class_ids: dict[str | int, int] = {}
    digest, objects, number = hashlib.sha256(), 0, -1
    with (folder / _LABELS).open("w+b") as labels, tempfile.TemporaryFile(dir=folder) as images:
        labels.write(b'{"annotations": [')
        for number, sample in enumerate(_each(samples, option)):
            reporter.progress(f"Storing sample {number + 1:,}")
            try:
                entry, encoded = _image(sample["image"], number)
                annotations = list(_annotations(sample, entry, class_ids))
            except (LookupError, TypeError, ValueError, UnreadableImageError) as error:
                cause = f"it has no {error}" if isinstance(error, KeyError) else error
                raise InputError(f"{option}=, sample {number:,}: {cause}. {_FORM}") from error
            if encoded:
                (folder / entry["file_name"]).write_bytes(encoded)
                digest.update(encoded)
            images.write(b"," * bool(number) + json.dumps(entry).encode())
            for annotation in annotations:
                objects += 1
                labels.write(
                    b"," * (objects > 1) + json.dumps({"id": objects} | annotation).encode()
                )
        if number < 0:
            raise InputError(f"{option}= yields no samples. A generator can be read only once.")
        labels.write(b'], "images": [')
        images.seek(0)
        shutil.copyfileobj(images, labels)
        categories = [{"id": key, "name": str(name)} for name, key in class_ids.items()]
        labels.write(f'], "categories": {json.dumps(categories)}}}'.encode())
        labels.seek(0)
        while chunk := labels.read(MIB):
            digest.update(chunk)
    return digest.hexdigest()


def _each(samples: Any, option: str) -> Iterator[Any]:
    """A torch Dataset need not raise IndexError at its end, so its length decides."""
    members, count = samples, 0
    if not isinstance(samples, Iterable) and hasattr(samples, "__len__"):
        members = (samples[index] for index in range(len(samples)))
    try:
        for sample in members:
            yield sample
            count += 1
    except OSError as error:  # Further up, it would pass for a fault of the cache.
        raise InputError(f"{option}=, sample {count:,}: your object failed: {error}") from error


def _image(image: Any, number: int) -> tuple[dict[str, Any], bytes]:
    """The image's COCO entry, and its PNG unless it is a file already."""
    encoded = io.BytesIO()
    if isinstance(image, str | os.PathLike):
        name = os.path.abspath(os.path.expanduser(image))
        size = Photo.of(Path(name)).size
    else:
        pixels = checked_image(image, f"The image of sample {number:,}")
        # Boxes were measured on these pixels as they lie, so an EXIF tag must not turn them.
        picture = Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels
        name, size = f"{number}.png", picture.size
        check_range(picture)
        as_rgb(picture).save(encoded, "PNG", compress_level=1)
    entry = {"id": number, "file_name": name, "width": size[0], "height": size[1]}
    return entry, encoded.getvalue()


def _annotations(
    sample: Mapping[str, Any], image: Mapping[str, Any], class_ids: dict[str | int, int]
) -> Iterator[dict[str, Any]]:
    """Adds new classes to `class_ids`. A number is its own id, and names are counted from 1."""
    boxes, masks = np.asarray(sample["boxes"], float), sample.get("masks")
    names, shape = np.asarray(sample["labels"]).tolist(), (image["height"], image["width"])
    if boxes.size and (boxes.shape[1:] != (4,) or not np.isfinite(boxes).all()):
        raise ValueError("each of its boxes must be four finite values: x0, y0, x1 and y1")
    if not isinstance(names, list) or len(names) != len(boxes):
        raise ValueError(f"it needs a list with one label for each of its {len(boxes):,} boxes")
    if {type(name) for name in (*names, *islice(class_ids, 1))} not in (set(), {str}, {int}):
        raise ValueError("the labels must all be names, or all be whole numbers")
    if masks is not None and len(masks) != len(boxes):
        raise ValueError(f"it has {len(boxes):,} boxes and {len(masks):,} masks")
    for row, (x0, y0, x1, y1) in enumerate(boxes.tolist()):
        new_id = names[row] if isinstance(names[row], int) else len(class_ids) + 1
        class_id = class_ids.setdefault(names[row], new_id)
        box = [x0, y0, x1 - x0, y1 - y0]
        annotation = {"image_id": image["id"], "category_id": class_id, "bbox": box}
        annotation["area"] = box[2] * box[3]
        if masks is not None:
            if (bitmap := np.asarray(masks[row])).shape != shape:
                raise ValueError(f"a mask has the shape {bitmap.shape}, and its image {shape}")
            rle = placed_bitmap(bitmap != 0, 0, 0, *shape)
            annotation["segmentation"] = rle.coco() | {"counts": rle.counts.decode()}
            annotation["area"] = rle.area()
        yield annotation
