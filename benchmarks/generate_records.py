"""TFRecords with full-size PNG masks, as the TF Object Detection API has them."""

import sys
from pathlib import Path

import numpy as np
from generate import scenes
from PIL import Image, ImageDraw

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from tf_records import encoded, features, write_label_map, write_records


def as_records(folder, path, images, *, shards=1, masks=False):
    """Write `images` records that show a folder of blobs in turn, and label_map.pbtxt beside them.

    Returns how many objects they hold.
    """
    categories, distinct = scenes(folder)
    names = {category["id"]: category["name"] for category in categories}
    write_label_map(path.with_name("label_map.pbtxt"), names)
    examples = [_example(folder, image, objects, names, masks) for image, objects in distinct]
    for shard in range(shards):
        own = (
            examples[n % len(examples)] | {"image/filename": f"{n}.jpg", "image/source_id": str(n)}
            for n in range(shard, images, shards)
        )
        write_records(Path(f"{path}-{shard:05}-of-{shards:05}") if shards > 1 else path, own)
    return sum(len(distinct[n % len(distinct)][1]) for n in range(images))


def _example(folder, image, objects, names, masks):
    size = image["width"], image["height"]
    boxes = np.array([own["bbox"] for own in objects])
    boxes[:, 2:] += boxes[:, :2]
    return features(
        boxes / (*size, *size),
        size,
        image={"encoded": (folder / image["file_name"]).read_bytes()},
        label=[own["category_id"] for own in objects],
        text=[names[own["category_id"]] for own in objects],
        mask=[_png(own["segmentation"][0], size) for own in objects] if masks else None,
    )


def _png(outline, size):
    mask = Image.new("L", size)
    ImageDraw.Draw(mask).polygon(outline, 1)
    return encoded(mask)
