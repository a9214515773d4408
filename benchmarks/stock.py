"""The peer: Mask R-CNN as torchvision's fine-tuning tutorial trains it.

Stock model, DataLoader, full-size masks and pycocotools. It imports nothing from steadydet.
The backbone starts from the same timm ImageNet weights as ours. Prints one JSON object.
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
from torchvision.models.detection import FasterRCNN, MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

NAMES = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"]


class CocoFolder(torch.utils.data.Dataset):
    def __init__(self, folder, *, flip, masks):
        self.folder, self.flip, self.masks = folder, flip, masks
        self.coco = COCO(folder / "_annotations.coco.json")
        # pycocotools never counts a match with annotation id 0, which Roboflow uses.
        for number, annotation in enumerate(self.coco.dataset["annotations"], 1):
            annotation["id"] = number
        self.coco.createIndex()
        self.ids = sorted(self.coco.imgs)

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        image_id = self.ids[index]
        picture = Image.open(self.folder / self.coco.imgs[image_id]["file_name"]).convert("RGB")
        image = torchvision.transforms.functional.to_tensor(picture)
        objects = [a for a in self.coco.imgToAnns[image_id] if min(a["bbox"][2:]) > 0]
        boxes = torch.tensor([a["bbox"] for a in objects], dtype=torch.float32).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        target = {"boxes": boxes, "labels": torch.tensor([a["category_id"] for a in objects])}
        if self.masks:
            target["masks"] = torch.from_numpy(np.stack([self.coco.annToMask(a) for a in objects]))
        if self.flip and random.random() < 0.5:
            image = image.flip(-1)
            boxes[:, [0, 2]] = picture.width - boxes[:, [2, 0]]
            if self.masks:
                target["masks"] = target["masks"].flip(-1)
        return image_id, image, target


def build(args, slots):
    backbone = resnet_fpn_backbone(
        backbone_name=args.backbone,
        weights=None,
        norm_layer=torchvision.ops.FrozenBatchNorm2d,
        trainable_layers=3,
    )
    imagenet = timm.create_model(args.backbone, pretrained=True).state_dict()
    backbone.body.load_state_dict({k: v for k, v in imagenet.items() if not k.startswith("fc.")})
    family = FasterRCNN if args.boxes_only else MaskRCNN
    return family(
        backbone,
        slots,
        min_size=args.size[0],
        max_size=args.size[-1],
        box_score_thresh=args.score_threshold,
    )


def train(model, dataset, args):
    parameters = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.SGD(parameters, 0.005, momentum=0.9, weight_decay=5e-4)
    warmup = max(args.steps // 10, 1)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min((step + 1) / warmup, 1) * (0.1 if step >= 0.8 * args.steps else 1),
    )
    loader = torch.utils.data.DataLoader(
        dataset, args.batch, shuffle=True, drop_last=True, collate_fn=list
    )
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    model.train()
    for step, batch in enumerate(itertools.islice(batches, args.steps), 1):
        _, images, targets = zip(*batch, strict=True)
        loss = sum(model(list(images), list(targets)).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)


@torch.no_grad()
def evaluate(model, dataset):
    model.eval()
    results = {"bbox": [], "segm": []}
    for image_id, image, _ in dataset:
        (found,) = model([image])
        for row, (x0, y0, x1, y1) in enumerate(found["boxes"].tolist()):
            common = {
                "image_id": image_id,
                "category_id": int(found["labels"][row]),
                "score": float(found["scores"][row]),
            }
            results["bbox"].append({**common, "bbox": [x0, y0, x1 - x0, y1 - y0]})
            if "masks" in found:
                bitmap = np.asfortranarray((found["masks"][row, 0] > 0.5).numpy().astype(np.uint8))
                results["segm"].append({**common, "segmentation": mask_utils.encode(bitmap)})
    metrics = {}
    dataset.coco.dataset.setdefault("info", {})
    for kind, detections in results.items():
        if detections:
            scorer = COCOeval(dataset.coco, dataset.coco.loadRes(detections), kind)
            scorer.evaluate()
            scorer.accumulate()
            scorer.summarize()
            metrics[kind] = dict(zip(NAMES, scorer.stats.tolist(), strict=True))
    return metrics


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train/ and valid/")
    parser.add_argument("--backbone", default="resnet18")
    parser.add_argument("--boxes-only", action="store_true", help="Faster R-CNN")
    parser.add_argument(
        "--size", type=lambda text: [int(n) for n in text.split(",")], default=[320]
    )
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--score-threshold", type=float, default=0.05)
    parser.add_argument("--no-eval", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    random.seed(args.seed)
    with contextlib.redirect_stdout(sys.stderr):
        training = CocoFolder(args.data / "train", flip=True, masks=not args.boxes_only)
        model = build(args, max(training.coco.cats) + 1)
        start = time.perf_counter()
        train(model, training, args)
        trained = time.perf_counter()
        metrics = {}
        if not args.no_eval:
            metrics = evaluate(model, CocoFolder(args.data / "valid", flip=False, masks=False))
    seconds = {"train": trained - start, "eval": time.perf_counter() - trained}
    print(json.dumps({"metrics": metrics, "seconds": seconds}))


if __name__ == "__main__":
    main()
