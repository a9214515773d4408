"""TFRecords with full-size PNG masks, as the TF Object Detection API has them."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from tf_records import encoded, features, write_label_map, write_records

from benchmarks.workloads.images import scenes


def as_records(folder, path, images, *, shards=1, masks=False):
    """Write `images` records that reuse a folder's pictures in turn, and a label_map.pbtxt.

    Returns the number of objects in the records.
    """
    categories, distinct = scenes(folder)
    names = {category["id"]: category["name"] for category in categories}
    write_label_map(path.with_name("label_map.pbtxt"), names)
    examples = [_example(folder, image, objects, names, masks) for image, objects in distinct]
    for shard in range(shards):
        in_shard = (
            examples[n % len(examples)] | {"image/filename": f"{n}.jpg", "image/source_id": str(n)}
            for n in range(shard, images, shards)
        )
        write_records(Path(f"{path}-{shard:05}-of-{shards:05}") if shards > 1 else path, in_shard)
    return sum(len(distinct[n % len(distinct)][1]) for n in range(images))


def _example(folder, image, objects, names, masks):
    size = image["width"], image["height"]
    boxes = np.array([shape["bbox"] for shape in objects])
    boxes[:, 2:] += boxes[:, :2]
    return features(
        boxes / (*size, *size),
        size,
        image={"encoded": (folder / image["file_name"]).read_bytes()},
        label=[shape["category_id"] for shape in objects],
        text=[names[shape["category_id"]] for shape in objects],
        mask=[_png(shape["segmentation"][0], size) for shape in objects] if masks else None,
    )


def _png(outline, size):
    mask = Image.new("L", size)
    ImageDraw.Draw(mask).polygon(outline, 1)
    return encoded(mask)
