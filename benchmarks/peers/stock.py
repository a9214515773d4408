"""The peer: a torchvision detector, as its fine-tuning tutorial trains it.

This script uses the stock model, a DataLoader, full-size masks and pycocotools, and nothing from
steadydet. By default the backbone starts from the same timm ImageNet weights as steadydet's.
The script prints one JSON object.
"""

import argparse
import contextlib
import itertools
import json
import random
import sys
import time
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
from PIL import Image
from pycocotools import mask as mask_utils
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.models.detection import FasterRCNN, MaskRCNN, RetinaNet
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from benchmarks.peers.step_log import PRECISIONS, StepLog, autocast

NAMES = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"]
FAMILIES = {"mask-rcnn": MaskRCNN, "faster-rcnn": FasterRCNN, "retinanet": RetinaNet}


class CocoFolder(torch.utils.data.Dataset):
    def __init__(self, folder, *, flip, masks, background=True):
        self.folder, self.flip, self.masks = folder, flip, masks
        self.coco = COCO(folder / "_annotations.coco.json")
        # pycocotools never counts a match with annotation id 0, which Roboflow uses.
        for number, annotation in enumerate(self.coco.dataset["annotations"], 1):
            annotation["id"] = number
            if masks and not annotation.get("segmentation"):  # torchvision needs a mask.
                x, y, width, height = annotation["bbox"]
                x1, y1 = x + width, y + height
                annotation["segmentation"] = [[x, y, x1, y, x1, y1, x, y1]]
        self.coco.createIndex()
        self.ids = sorted(self.coco.imgs)
        self.shift = int(background and 0 in self.coco.cats)  # Label 0 means background.

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        image_id = self.ids[index]
        picture = Image.open(self.folder / self.coco.imgs[image_id]["file_name"]).convert("RGB")
        image = torchvision.transforms.functional.to_tensor(picture)
        objects = [a for a in self.coco.imgToAnns[image_id] if min(a["bbox"][2:]) > 0]
        boxes = torch.tensor([a["bbox"] for a in objects], dtype=torch.float32).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        labels = torch.tensor([a["category_id"] for a in objects], dtype=torch.int64)
        target = {"boxes": boxes, "labels": labels + self.shift}
        if self.masks:
            masks = np.array([self.coco.annToMask(a) for a in objects], np.uint8)
            target["masks"] = torch.from_numpy(masks.reshape(len(objects), *image.shape[1:]))
        if self.flip and random.random() < 0.5:
            image = image.flip(-1)
            boxes[:, [0, 2]] = picture.width - boxes[:, [2, 0]]
            if self.masks:
                target["masks"] = target["masks"].flip(-1)
        return image_id, image, target


def build(args, slots):
    one_stage = args.family == "retinanet"
    levels = {"returned_layers": [2, 3, 4], "extra_blocks": LastLevelP6P7(256, 256)}
    backbone = resnet_fpn_backbone(
        backbone_name=args.backbone,
        weights=None,
        norm_layer=torchvision.ops.FrozenBatchNorm2d,
        trainable_layers=3,
        **(levels if one_stage else {}),
    )
    if args.weights == "imagenet":
        state = timm.create_model(args.backbone, pretrained=True).state_dict()
        backbone.body.load_state_dict({k: v for k, v in state.items() if not k.startswith("fc.")})
    output = {"score_thresh": args.score_threshold, "detections_per_img": args.detections}
    if not one_stage:
        output = {f"box_{key}": value for key, value in output.items()}
    family = FAMILIES[args.family]
    model = family(backbone, slots, min_size=args.size[0], max_size=args.size[-1], **output)
    if args.start:
        model.load_state_dict(torch.load(args.start, weights_only=True))
    return model.to(args.device)


def to_device(target, device):
    return {key: value.to(device, non_blocking=True) for key, value in target.items()}


def train(model, dataset, args):
    """Train, and return `StepLog.report()`."""
    device = next(model.parameters()).device
    parameters = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.SGD(parameters, 0.005, momentum=0.9, weight_decay=5e-4)
    start = time.perf_counter()

    def share_done(step):
        return (time.perf_counter() - start) / args.seconds if args.seconds else step / args.steps

    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min(10 * share_done(step + 1), 1) * (0.1 if share_done(step) >= 0.8 else 1),
    )
    loader = torch.utils.data.DataLoader(
        dataset,
        args.batch,
        shuffle=True,
        drop_last=True,
        collate_fn=list,
        num_workers=args.workers,
        persistent_workers=args.workers > 0,
        pin_memory=device.type == "cuda",
    )
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    model.train()
    log = StepLog()
    for step, batch in enumerate(batches, 1):
        _, images, targets = zip(*batch, strict=True)
        images = [image.to(device, non_blocking=True) for image in images]
        targets = [to_device(target, device) for target in targets]
        with autocast(device, args.precision):
            loss = sum(model(images, targets).values())
        optimizer.zero_grad()
        loss.backward()
        if args.clip:
            torch.nn.utils.clip_grad_norm_(parameters, args.clip)
        optimizer.step()
        schedule.step()
        log.note(loss)
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
        if share_done(step) >= 1:
            break
    return log.report()


@torch.no_grad()
def detect(model, dataset):
    """COCO results, each with its box and any mask."""
    device = next(model.parameters()).device
    model.eval()
    results = []
    for image_id, image, _ in dataset:
        (output,) = model([image.to(device)])
        columns = (output[key].tolist() for key in ("boxes", "labels", "scores"))
        for row, ((x0, y0, x1, y1), label, score) in enumerate(zip(*columns, strict=True)):
            result = {"image_id": image_id, "category_id": label - dataset.shift, "score": score}
            result["bbox"] = [x0, y0, x1 - x0, y1 - y0]
            if "masks" in output:
                bitmap = (output["masks"][row, 0] > 0.5).cpu().numpy().astype(np.uint8)
                rle = mask_utils.encode(np.asfortranarray(bitmap))
                result["segmentation"] = rle | {"counts": rle["counts"].decode()}
            results.append(result)
        del output  # Free this image's full-size masks before the next image's are made.
    # RetinaNet may predict a label that is not a class, such as the background.
    return [result for result in results if result["category_id"] in dataset.coco.cats]


def score(coco, results):
    metrics = {}
    coco.dataset.setdefault("info", {})
    for kind, field in (("bbox", "bbox"), ("segm", "segmentation")):
        if results and field in results[0]:
            # Given a box too, pycocotools would take a mask's area from it.
            keys = ("image_id", "category_id", "score", field)
            detections = [{key: result[key] for key in keys} for result in results]
            scorer = COCOeval(coco, coco.loadRes(detections), kind)
            scorer.evaluate()
            scorer.accumulate()
            scorer.summarize()
            metrics[kind] = dict(zip(NAMES, scorer.stats.tolist(), strict=True))
    return metrics


def parse(arguments=None):
    """Returns the `args` that `build` and `train` take."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train/ and valid/")
    parser.add_argument("--family", choices=FAMILIES, default="mask-rcnn")
    parser.add_argument("--backbone", default="resnet18")
    parser.add_argument("--weights", choices=["imagenet", "none"], default="imagenet")
    parser.add_argument("--start", type=Path, help="a state dict of the whole model")
    parser.add_argument("--precision", choices=PRECISIONS, default="fp32", help="of training")
    parser.add_argument(
        "--size", type=lambda text: [int(n) for n in text.split(",")], default=[320]
    )
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seconds", type=float, help="train for this long, in place of --steps")
    parser.add_argument("--clip", type=float, help="a limit on the gradient's norm")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--score-threshold", type=float, default=0.05)
    parser.add_argument("--detections", type=int, default=100, help="the most for an image")
    parser.add_argument("--save-detections", type=Path, help="write COCO results; do not score")
    parser.add_argument("--no-eval", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(arguments)


def main():
    args = parse()
    torch.manual_seed(args.seed)
    random.seed(args.seed)
    report = {"metrics": {}, "images": 0, "detections": 0}
    with contextlib.redirect_stdout(sys.stderr):
        masks, background = args.family == "mask-rcnn", args.family != "retinanet"
        training = CocoFolder(args.data / "train", flip=True, masks=masks, background=background)
        model = build(args, max(training.coco.cats) + 1 + training.shift)
        start = time.perf_counter()
        if args.steps:
            report |= train(model, training, args)
        trained = time.perf_counter()
        if not args.no_eval:
            validation = CocoFolder(
                args.data / "valid", flip=False, masks=False, background=background
            )
            results = detect(model, validation)
            report |= {"images": len(validation), "detections": len(results)}
            if args.save_detections:
                args.save_detections.write_text(json.dumps(results))
            else:
                report["metrics"] = score(validation.coco, results)
    report["seconds"] = {"train": trained - start, "eval": time.perf_counter() - trained}
    print(json.dumps(report))


if __name__ == "__main__":
    main()
