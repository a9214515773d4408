"""The five users' projects: generated data, a config, a command line, and the stock counterpart."""

import os
from dataclasses import dataclass

import numpy as np

from benchmarks import DATA
from benchmarks.peers.commands import STOCK, STOCK_RTDETR
from benchmarks.workloads import scenario_configs as configs
from benchmarks.workloads.images import blobs, coco_sized, repeat
from benchmarks.workloads.records import as_records

SMOKE = bool(os.environ.get("STEADYDET_SMOKE"))  # Tiny sizes, for trying out a benchmark.


@dataclass
class Project:
    command: list  # The arguments that the user typed.
    out_flag: str
    steps: int
    evaluations: int | None  # How many, evenly spaced. With None, the run decides.
    images: tuple[int, int]  # For training and for validation.
    objects: tuple[int, int]
    stock: list  # The command that starts the stock peer.
    stock_steps: int
    batches: tuple  # The user's batch, then a smaller one to try if stock is killed.
    detections: tuple  # The user's cap on detections an image, then likewise a smaller one.
    ram_gib: int = 3

    def arguments(self, out, steps, evaluations):
        """The arguments of `steadydet train` for a run of this length."""
        options = [f"{self.out_flag}={out}", "--steps", steps]
        options += ["--eval-every", steps // evaluations] if evaluations else []
        return [*self.command, *options]


def sized(full, smoke):
    return smoke if SMOKE else full


def big_masks(folder, weights, masks=50):
    records, size = ("train_mask.record", "val_mask.record"), sized((3000, 4000), (300, 400))
    real = DATA.parent / "scenarios" / "mask_rcnn_resnet50_atrous.config"
    minimal = configs.minimal_rcnn("resnet50", 300, 400, masks=True)
    config = configs.pipeline(folder, real, minimal, records)
    blobs(folder / "train", [size] * 2, [sized(masks, 2)] * 2)
    blobs(folder / "valid", [size] * 2, [sized(masks, 2)] * 2, seed=1)
    images = sized((500, 4), (6, 2))
    return Project(
        command=_tensorflow(folder, config, weights) + sized([], _tiny("mask-rcnn")),
        out_flag="--train_dir",
        steps=sized(10, 5),
        evaluations=5,
        images=images,
        objects=_write_records(folder, records, images, masks=True),
        stock=_torchvision(folder, "mask-rcnn", "300,400", weights),
        stock_steps=sized(2, 1),
        batches=(1,),
        # The config allows 100 detections a class and has one class, so TensorFlow gives 100.
        detections=sized((100,), (5,)),
    )


def eval_cliff(folder, weights):
    """The user stated no size for the set. This one is 200 records of 10 masks, in 10 shards."""
    records, size = ("train.record-?????-of-00010", "val.record"), sized((4000, 3000), (400, 300))
    real = configs.OFFICIAL / "samples" / "mask_rcnn_inception_v2_coco.config"
    minimal = configs.minimal_rcnn("inception_v2", 800, 1365, masks=True)
    config = configs.pipeline(folder, real, minimal, records, num_classes=18)
    blobs(folder / "train", [size] * 4, [sized(10, 2)] * 4, classes=18)
    blobs(folder / "valid", [size] * 2, [10] * 2, classes=18, seed=1)
    images = sized((200, 2), (10, 2))
    return Project(
        command=_tensorflow(folder, config, weights) + sized([], _tiny("mask-rcnn")),
        out_flag="--model_dir",
        steps=5,
        evaluations=5,
        images=images,
        objects=_write_records(folder, records, images, masks=True),
        stock=_torchvision(folder, "mask-rcnn", "800,1365", weights),
        stock_steps=sized(2, 1),
        batches=(1,),
        detections=sized((300, 100), (10, 5)),
    )


def will_not_fit(folder, weights):
    """The user described no data set. This one is 1,000 images of 640x480, with 2 classes."""
    records = ("train.record", "test.record")
    real = configs.OFFICIAL / "tf2" / "ssd_resnet50_v1_fpn_640x640_coco17_tpu-8.config"
    config = configs.pipeline(folder, real, configs.minimal_retinanet(), records, num_classes=2)
    blobs(folder / "train", [(640, 480)] * 16, [5] * 16, classes=2)
    blobs(folder / "valid", [(640, 480)] * 4, [5] * 4, classes=2, seed=1)
    images = sized((1000, 4), (64, 2))
    return Project(
        command=_tensorflow(folder, config, weights) + sized([], ["--batch", 8, "--size", 128]),
        out_flag="--model_dir",
        steps=1,
        evaluations=1,
        images=images,
        objects=_write_records(folder, records, images),
        stock=_torchvision(folder, "retinanet", "640,640", weights),
        stock_steps=2,
        batches=sized((64, 2), (2,)),
        detections=(100,),
    )


def idle_gpu(folder, weights):
    """Most images hold a few faces, and one in a hundred holds 2,000."""
    records = ("train.record-?????-of-00005", "val.record")
    real = configs.OFFICIAL / "samples" / "faster_rcnn_resnet101_coco.config"
    minimal = configs.minimal_rcnn("resnet101", 300, 512, masks=False)
    edits = {"num_classes": 1, "min_dimension": 300, "max_dimension": 512}
    config = configs.pipeline(folder, real, minimal, records, **edits)
    images, rng = sized((4000, 13), (20, 13)), np.random.default_rng(0)
    for split, count in (("train", sized(100, 10)), ("valid", images[1])):
        faces = [2000, *np.ceil(rng.lognormal(1.2, 1.4, count - 1)).astype(int).tolist()]
        sizes = [(1024, height) for height in rng.integers(576, 1400, count).tolist()]
        blobs(folder / split, sizes, faces, reach=(0.004, 0.02), seed=count)
    return Project(
        command=_tensorflow(folder, config, weights) + sized([], _tiny("faster-rcnn")),
        out_flag="--model_dir",
        steps=sized(160, 8),
        evaluations=None,
        images=images,
        objects=_write_records(folder, records, images),
        stock=_torchvision(folder, "faster-rcnn", "300,512", weights),
        stock_steps=sized(5, 1),
        batches=(1,),
        detections=(100,),
    )


def slow_leak(folder, weights):
    """Both sides start from random weights, since the peer has no pretrained ResNet-D."""
    root, images, objects = folder / "coco", sized((118_000, 2), (20, 2)), sized(860_000, 140)
    (root / "annotations").mkdir(parents=True)
    counts = objects, 7 * images[1]
    for split, *shape in zip(("train2017", "val2017"), images, counts, strict=True):
        coco_sized(root / split, *shape).rename(root / "annotations" / f"instances_{split}.json")
    command = ["-c", configs.rtdetr(folder), "--remap", f"./dataset={folder}", "--weights", "none"]
    return Project(
        command=command + sized([], ["--size", 192, "--batch", 1]),
        out_flag="--output-dir",
        steps=sized(20, 5),
        evaluations=sized(20, 5),
        images=images,
        objects=counts,
        stock=[*STOCK_RTDETR, root, "--size", sized(640, 320)],
        stock_steps=sized(3, 1),
        batches=sized((4,), (1,)),
        detections=(300,),
        ram_gib=4,
    )


def _tensorflow(folder, config, weights):
    return [f"--pipeline_config_path={config}", "--remap", f"/data={folder}", "--weights", weights]


def _tiny(family):
    few = ["--set=rcnn.rois=8", "--set=rcnn.proposals=100", "--set=rcnn.channels=32"]
    return ["--model", f"{family}-r18", "--size", 96, "--max-dets", 10, *few]


def _torchvision(folder, family, size, weights):
    model = ["--family", family, "--backbone", sized("resnet50", "resnet18"), "--weights", weights]
    return [*STOCK, folder, *model, "--size", sized(size, 96), "--score-threshold", 0]


def _write_records(folder, names, images, masks=False):
    """Write TFRecords for steadydet. Stock reads the same data as COCO JSON, with no PNG masks."""
    objects = []
    for split, name, count in zip(("train", "valid"), names, images, strict=True):
        stem, _, shards = name.partition("-?????-of-")
        options = {"shards": int(shards or 1), "masks": masks}
        objects.append(as_records(folder / split, folder / stem, count, **options))
    repeat(folder / "train", images[0])
    return tuple(objects)
