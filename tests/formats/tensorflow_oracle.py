"""Run by an interpreter that has TensorFlow: FOLDER RECORD...

Writes records of its own into FOLDER, then prints what TensorFlow reads from them and the others.
"""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

SIDES = ("xmin", "ymin", "xmax", "ymax")


def write(path, compression, numerical):
    rng = np.random.default_rng(0)
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for count in (3, 0, 1, 5):
            height, width = rng.integers(20, 90, 2).tolist()
            example = tf.train.Example()
            own = example.features.feature
            pixels = rng.integers(0, 256, (height, width, 3), np.uint8)
            own["image/encoded"].bytes_list.value.append(tf.io.encode_jpeg(pixels).numpy())
            own["image/height"].int64_list.value.append(height)
            own["image/width"].int64_list.value.append(width)
            corners = np.sort(rng.random((2, 2, count)), axis=0).reshape(4, count)
            for side, values in zip(SIDES, corners, strict=True):
                own[f"image/object/bbox/{side}"].float_list.value.extend(values)
            own["image/object/class/label"].int64_list.value.extend(rng.integers(1, 300, count))
            masks = (rng.random((count, height, width, 1)) < 0.6).astype(np.uint8)
            if numerical:
                own["image/object/mask"].float_list.value.extend(masks.ravel())
            else:
                files = [tf.io.encode_png(mask).numpy() for mask in masks]
                own["image/object/mask"].bytes_list.value.extend(files)
            writer.write(example.SerializeToString())
    return path, compression, numerical


def read(path, compression, numerical):
    kinds = {f"bbox/{side}": tf.float32 for side in SIDES} | {"class/label": tf.int64}
    kinds["mask"] = tf.float32 if numerical else tf.string
    wanted = {f"image/object/{key}": tf.io.VarLenFeature(kind) for key, kind in kinds.items()}
    wanted["image/encoded"] = tf.io.FixedLenFeature((), tf.string, "")
    for side in ("height", "width"):
        wanted[f"image/{side}"] = tf.io.FixedLenFeature((), tf.int64, 1)
    for record in tf.data.TFRecordDataset(str(path), compression):
        found = tf.io.parse_single_example(record, wanted)
        own = {key: found[f"image/object/{key}"].values.numpy() for key in kinds}
        height, width = int(found["image/height"]), int(found["image/width"])
        if image := found["image/encoded"].numpy():
            height, width, _ = tf.io.decode_image(image, 3).shape
        if numerical:
            masks = own["mask"].reshape(-1, height, width)
        else:
            masks = [tf.io.decode_image(mask, 1).numpy() for mask in own["mask"]]
        corners = np.stack([own[f"bbox/{side}"] for side in SIDES], axis=1)
        yield {
            "size": [width, height],
            "image": hashlib.sha256(image).hexdigest(),
            "xyxy": (corners * np.float32([width, height] * 2)).tolist(),
            "ids": own["class/label"].tolist(),
            "masks": [hashlib.sha256((mask > 0).tobytes()).hexdigest() for mask in masks],
        }


if __name__ == "__main__":
    files = [(Path(name), "", False) for name in sys.argv[2:]]
    for compression in ("", "GZIP", "ZLIB"):
        for numerical in (False, True):
            files.append(
                write(Path(sys.argv[1], f"{compression}{numerical}"), compression, numerical)
            )
    print(json.dumps({str(file[0]): list(read(*file)) for file in files}))
