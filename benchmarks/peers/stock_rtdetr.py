"""The peer for RT-DETR: transformers' R18 network from random weights, with its stock recipe.

The DataLoader's workers share a pycocotools object, and each batch gets a scale from 480 to 800.
The recipe's crops, colour changes and EMA are left out, which can only make this peer faster.
The script imports nothing from steadydet, and prints one JSON object, as stock.py does.
"""

import argparse
import contextlib
import itertools
import json
import random
import sys
import time
from pathlib import Path

import torch
import torchvision
import transformers
from torchvision.transforms import functional

from benchmarks.peers import stock
from benchmarks.peers.step_log import PRECISIONS, StepLog, autocast

QUERIES = 300
SCALES = [480, 512, 544, 576, 608, 640, 640, 640, 672, 704, 736, 768, 800]


class Coco(torchvision.datasets.CocoDetection):
    def __init__(self, root, split, size):
        super().__init__(root / split, root / "annotations" / f"instances_{split}.json")
        self.size = size

    def __getitem__(self, index):
        picture, objects = super().__getitem__(index)
        boxes = torch.tensor([annotation["bbox"] for annotation in objects]).reshape(-1, 4)
        target = {
            "boxes": torchvision.ops.box_convert(boxes, "xywh", "cxcywh")
            / torch.tensor(picture.size * 2),
            "class_labels": torch.tensor(
                [annotation["category_id"] for annotation in objects]
            ).long(),
        }
        image = functional.to_tensor(picture.resize((self.size, self.size)))
        return image, target, self.ids[index], picture.size[::-1]


def batches(dataset, args, shuffle):
    loader = torch.utils.data.DataLoader(
        dataset,
        args.batch,
        shuffle,
        num_workers=args.workers,
        collate_fn=list,
        pin_memory=args.device.type == "cuda",
    )
    for batch in loader:
        images, *rest = zip(*batch, strict=True)
        yield torch.stack([image.to(args.device, non_blocking=True) for image in images]), *rest


def build(slots, queries):
    widths = [64, 128, 256, 512]
    backbone = transformers.RTDetrResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=widths, out_indices=[2, 3, 4]
    )
    config = transformers.RTDetrConfig(
        backbone_config=backbone,
        freeze_backbone_batch_norms=False,
        encoder_in_channels=widths[1:],
        hidden_expansion=0.5,
        decoder_layers=3,
        num_queries=queries,
        num_labels=slots,
    )
    return transformers.RTDetrForObjectDetection(config)


def train(model, dataset, args):
    """Train, and return `StepLog.report()`."""
    fused = args.device.type == "cuda"  # transformers' Trainer does the same.
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=1e-4, fused=fused)
    model.train()
    log = StepLog()
    for images, targets, _, _ in itertools.islice(batches(dataset, args, True), args.steps):
        if not args.one_scale:
            side = random.choice(SCALES) * args.size // 640
            images = torch.nn.functional.interpolate(images, side)
        labels = [stock.to_device(target, args.device) for target in targets]
        with autocast(args.device, args.precision):
            loss = model(images, labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        log.note(loss)
    return log.report()


@torch.no_grad()
def detect(model, dataset, args):
    model.eval()
    processor, results = transformers.RTDetrImageProcessor(), []
    for images, _, ids, sizes in batches(dataset, args, False):
        outputs = processor.post_process_object_detection(model(images), 0.0, list(sizes))
        for image_id, output in zip(ids, outputs, strict=True):
            output["boxes"] = torchvision.ops.box_convert(output["boxes"], "xyxy", "xywh")
            columns = (output[key].tolist() for key in ("labels", "boxes", "scores"))
            results += [
                {"image_id": image_id, "category_id": label, "bbox": box, "score": score}
                for label, box, score in zip(*columns, strict=True)
            ]
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds train2017, val2017 and annotations")
    parser.add_argument("--size", type=int, default=640)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--steps", type=int, default=3, help="at most an epoch's")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--detections", type=int, default=QUERIES)
    parser.add_argument("--start", type=Path, help="a folder that save_pretrained wrote")
    parser.add_argument("--precision", choices=PRECISIONS, default="fp32", help="of training")
    parser.add_argument("--one-scale", action="store_true", help="every batch at --size")
    usual = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=torch.device, default=usual)
    parser.add_argument("--no-eval", action="store_true")
    args = parser.parse_args()
    torch.manual_seed(0)
    random.seed(0)
    report = {"metrics": {}, "images": 0, "detections": 0, "step_seconds": []}
    with contextlib.redirect_stdout(sys.stderr):
        validation = Coco(args.data, "val2017", args.size)
        if args.start:
            model = transformers.RTDetrForObjectDetection.from_pretrained(args.start)
        else:
            model = build(max(validation.coco.cats) + 1, args.detections)
        model.to(args.device)
        if args.steps:
            report |= train(model, Coco(args.data, "train2017", args.size), args)
        trained = time.perf_counter()
        if not args.no_eval:
            results = detect(model, validation, args)
            report |= {"images": len(validation), "detections": len(results)}
            report["metrics"] = stock.score(validation.coco, results)
    evaluated = time.perf_counter() - trained
    report["seconds"] = {"train": sum(report["step_seconds"]), "eval": evaluated}
    print(json.dumps(report))


if __name__ == "__main__":
    main()
