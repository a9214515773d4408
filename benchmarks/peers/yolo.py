"""The lean peer: Ultralytics' YOLO11n from scratch, offline and with its analytics off.

Ultralytics is AGPL and not a dependency: `pip install ultralytics` for this benchmark only.
The script imports nothing from steadydet, and prints one JSON object.
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from pycocotools import mask as mask_utils

from benchmarks.peers.step_log import PRECISIONS, StepLog


class EnoughSteps(Exception):
    """Ends training at once, without the validation and the saving that would follow."""


def offline_yolo(folder):
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=str(folder))
    import ultralytics

    ultralytics.settings.update(
        {key: False for key, value in ultralytics.settings.items() if value is True}
    )
    (ultralytics.utils.USER_CONFIG_DIR / "Arial.ttf").touch()  # Prevents a font download.
    return ultralytics.YOLO


def train(model, args, folder, threads):
    """Train, and return `StepLog.report()`."""
    log = StepLog()

    def end_step(trainer):
        if trainer.batch_size != args.batch:
            sys.exit(f"YOLO ran out of memory, and cut its batch to {trainer.batch_size}.")
        log.note(trainer.loss)
        if len(log) == args.steps:
            raise EnoughSteps

    # Ultralytics leaves one core idle by default, but steadydet uses them all.
    model.add_callback("on_train_start", lambda _: torch.set_num_threads(threads))
    model.add_callback("on_train_epoch_start", lambda _: log.start())  # Saving is not counted.
    model.add_callback("on_train_batch_end", end_step)
    length = {"time": args.seconds / 3600} if args.seconds else {"epochs": args.epochs}
    # Mosaics load four images for each sample, and deterministic kernels are slower.
    lean = {"mosaic": 0.0, "deterministic": False} if args.lean else {}
    options = dict(
        data=args.data / "data.yaml",
        imgsz=args.size,
        batch=args.batch,
        nbs=args.batch,  # The default accumulates 64 images, so a short run would hardly learn.
        seed=args.seed,
        pretrained=False,
        amp=args.precision == "bf16" and "bf16",  # The float16 check would download a model.
        device=args.device,
        workers=args.workers,
        val=False,
        plots=False,
        project=folder,
        **length,
        **lean,
    )
    with contextlib.suppress(EnoughSteps):
        model.train(**options)
    return log.report()


def detections(model, labels_file, args):
    labels = json.loads(labels_file.read_bytes())
    ids = {category["name"]: category["id"] for category in labels["categories"]}
    for image in labels["images"]:
        path = labels_file.parent / image["file_name"]
        (output,) = model.predict(path, conf=0.001, max_det=100, retina_masks=True, verbose=False)
        for row, (x0, y0, x1, y1, score, label) in enumerate(output.boxes.data.tolist()):
            entry = {"image_id": image["id"], "category_id": ids[output.names[int(label)]]}
            if args.masks:
                bitmap = output.masks.data[row].cpu().numpy().astype(np.uint8)
                rle = mask_utils.encode(np.asfortranarray(bitmap))
                entry["segmentation"] = rle | {"counts": rle["counts"].decode()}
            yield entry | {"bbox": [x0, y0, x1 - x0, y1 - y0], "score": score}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with data.yaml")
    parser.add_argument("--masks", action="store_true")
    parser.add_argument("--size", type=int, required=True)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--seconds", type=float, help="train for this long instead")
    parser.add_argument("--steps", type=int, help="stop after so many, and save nothing")
    parser.add_argument("--lean", action="store_true", help="no mosaics, and the fastest kernels")
    parser.add_argument("--precision", choices=PRECISIONS, default="fp32")
    parser.add_argument("--device")
    parser.add_argument("--workers", type=int, default=8, help="Ultralytics uses none on a CPU")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--detect", type=Path, nargs=2, metavar=("COCO_LABELS", "RESULTS"))
    args, threads = parser.parse_args(), torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        yolo = offline_yolo(folder)
        model = yolo("yolo11n-seg.yaml" if args.masks else "yolo11n.yaml")
        report = train(model, args, folder, threads)
        if args.detect:
            results = detections(yolo(model.trainer.last), args.detect[0], args)
            args.detect[1].write_text(json.dumps(list(results)))
    print(json.dumps(report))


if __name__ == "__main__":
    main()
