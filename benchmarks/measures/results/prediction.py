"""`predict`: flat memory, a 100-megapixel image in 2 GiB, and tiles for tiny objects.

Most parts use a very small Mask R-CNN, which is first trained on generated shapes.
"""

import atexit
import functools
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.tools.outside import measure, steadydet
from benchmarks.tools.targets import run_chosen, verdict
from benchmarks.workloads.images import LABELS
from benchmarks.workloads.small_models import TINY_RCNN
from steadydet.data.shapes import write_shapes

CELL = 64


@functools.cache
def small_model():
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    write_shapes(folder / "data", 200, CELL, seed=0)
    options = [*TINY_RCNN, "--set=rcnn.train_proposals=64", "--size", CELL]
    options += ["--steps", 300, "--val-split", 0, "--set", "optimizer.lr=4e-3"]
    return measure(
        steadydet("train", "--data", folder / "data", "--out", folder / "run", *options)
    ).result["run"]


def write_scenes(folder, scenes, across):
    """Each scene is a grid of new pictures of shapes, so an object spans about 1/30 of a side."""
    write_shapes(folder / "cells", scenes * across**2, CELL, seed=1)
    coco, side = json.loads((folder / "cells" / LABELS).read_text()), across * CELL
    pictures, corners = [Image.new("RGB", (side, side)) for _ in range(scenes)], {}
    for number, cell in enumerate(coco["images"]):
        scene, row, column = map(int, np.unravel_index(number, (scenes, across, across)))
        corners[cell["id"]] = scene, (column * CELL, row * CELL)
        with Image.open(folder / "cells" / cell["file_name"]) as picture:
            pictures[scene].paste(picture, corners[cell["id"]][1])
    for shape in coco["annotations"]:
        shape["image_id"], corner = corners[shape["image_id"]]
        shape["bbox"] = np.add(shape["bbox"], [*corner, 0, 0]).tolist()
        points = np.reshape(shape["segmentation"], (-1, 2)) + corner
        shape["segmentation"] = [points.ravel().tolist()]
    coco["images"] = []
    for scene, picture in enumerate(pictures):
        picture.save(folder / f"{scene}.png")
        coco["images"].append(
            {"id": scene, "file_name": f"{scene}.png", "width": side, "height": side}
        )
    (folder / LABELS).write_text(json.dumps(coco))
    return folder / LABELS


def flat(folder, many=5000):
    """Pictures, COCO results and CSV for 50 images and for 5,000, of 50 different sizes."""
    write_shapes(folder / "shapes", 50, CELL, seed=2)
    for name in ("few", "many"):
        (folder / name).mkdir()
    for number, path in enumerate(sorted((folder / "shapes").glob("*.jpg"))):
        with Image.open(path) as picture:
            picture.resize((300 + 3 * number, 400 - 2 * number)).save(folder / "few" / path.name)
        for copy in range(many // 50):
            shutil.copy(folder / "few" / path.name, folder / "many" / f"{copy}-{path.name}")
    peaks = []
    for name, count in (("few", 50), ("many", many)):
        options = ["--threshold", 0.1, "--out", folder / "o" / name]
        run = measure(steadydet("predict", small_model(), folder / name, *options))
        assert run.result["images"] == count and run.result["detections"] > count
        peaks.append(run.peak)
    figures = f"{peaks[1]:.0f} MiB and {peaks[0]:.0f} MiB, {peaks[1] / peaks[0]:.3f}x"
    return [verdict(f"{many:,} images within 1.03x of 50: {figures}", peaks[1] <= 1.03 * peaks[0])]


def long_video(folder, many=10_000):
    """The drawn video, COCO results, CSV and tracks for 100 frames and for 10,000."""
    import av

    write_shapes(folder / "shapes", 10, CELL, seed=2)
    pictures = [Image.open(path).resize((320, 240)) for path in (folder / "shapes").glob("*.jpg")]
    peaks = []
    for count in (100, many):
        with av.open(clip := folder / f"{count}.mp4", "w") as container:
            stream = container.add_stream("h264", 30, {"preset": "ultrafast"})
            stream.width, stream.height = pictures[0].size
            for number in range(count):  # Ten frames of each picture, so that tracks come and go.
                container.mux(stream.encode(av.VideoFrame.from_image(pictures[number // 10 % 10])))
            container.mux(stream.encode())
        options = ["--track", "--out", folder / f"out-{count}"]
        run = measure(steadydet("predict", small_model(), clip, *options))
        assert run.result["frames"] == count and run.result["detections"] > count / 2
        peaks.append(run.peak)
    figures = f"{peaks[1]:.0f} MiB and {peaks[0]:.0f} MiB, {peaks[1] / peaks[0]:.3f}x"
    return [verdict(f"{many:,} frames within 1.03x of 100: {figures}", peaks[1] <= 1.03 * peaks[0])]


def huge(folder, side=10_000):
    """The PNG goes to an untrained Mask R-CNN R18 at size 512, which fills each tile with masks.

    The JPEG goes to the small model at full resolution, so that none of its decoding is saved.
    """
    write_shapes(folder / "data", 2, 512, seed=3)
    options = ["--model", "mask-rcnn-r18", "--weights", "none", "--size", 512, "--batch", 1]
    options += ["--steps", 1, "--val-split", 0, "--out", folder / "run"]
    model = measure(steadydet("train", "--data", folder / "data", *options)).result["run"]
    with Image.open(folder / "data" / "0001.jpg") as small:
        picture = small.resize((side, side), Image.Resampling.NEAREST)
    picture.save(folder / "progressive.jpg", progressive=True)  # These two cost most to decode.
    picture.putalpha(255)
    picture.save(folder / "rgba.png", compress_level=1)
    del picture
    outcomes = []
    for name, (chosen, *options) in {
        "rgba.png": (model, "--tile", 2048),
        "progressive.jpg": (small_model(), "--tile", 1024, "--size", 1024),
    }.items():
        options += ["--ram", "2G", "--threshold", 0, "--out", folder / f"{name}-out"]
        run = measure(steadydet("predict", chosen, folder / name, *options), kill_above=2048)
        masks = run.result["detections"]
        assert masks and (folder / f"{name}-out" / "pictures").is_dir()
        figures = f"{run.peak:.0f} MiB, with {masks:,} masks"
        target = f"{side**2 / 1e6:.0f} megapixels, {name}, under 2048 MiB"
        outcomes.append(verdict(f"{target}: {figures}", run.peak < 2048))
    return outcomes


def tiny_objects(folder, scenes=4, across=10):
    """The same model on the same scenes: at its own size, and in tiles of that size."""
    command = ["eval", small_model(), "--data", write_scenes(folder, scenes, across)]
    whole, tiled = (
        measure(steadydet(*command, "--max-dets", 1000, *options)).result["metrics"]
        for options in ([], ["--tile", CELL])
    )
    apart = measure(steadydet(*command[:3], folder / "cells" / LABELS)).result["metrics"]
    outcomes = []
    for kind in ("bbox", "segm"):
        before, after = whole[kind]["AP"], tiled[kind]["AP"]
        print(f"{kind} AP on the scenes' cells one by one, with no seams: {apart[kind]['AP']:.3f}")
        figures = f"{before:.3f} to {after:.3f}"
        outcomes.append(verdict(f"tiles raise {kind} AP: {figures}", after > before))
    return outcomes


def main():
    parts = {"flat": flat, "long-video": long_video, "huge": huge, "tiny-objects": tiny_objects}
    run_chosen(parts, __doc__)
