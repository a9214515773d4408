"""Small models and runs. A new model family joins the shared checks by an entry in FAMILIES."""

import json
import os
import sys
from dataclasses import replace

import numpy as np
import torch

from steadydet.config.dotted import flatten
from steadydet.core.classes import Category
from steadydet.core.reporter import SILENT
from steadydet.data.loading.sample import Sample, SamplePlan
from steadydet.data.loading.targets import Targets
from steadydet.engine.upload import upload_labelled
from steadydet.families.names import parse_name
from steadydet.models.build import build, training_spec
from steadydet.runtime.devices import Device

_SMALL_RCNN = {"channels": 16, "box_features": 32, "rois": 32, "anchor_size": 8}
_SMALL_RCNN |= {"train_proposals": 64, "proposals": 32}
_SMALL_SINGLE_MAP = _SMALL_RCNN | {"rpn_channels": 16, "mask_size": 15, "mask_convs": 2}
_SMALL_HEAD = {"channels": 16, "head_convs": 2, "score_threshold": 0.001}
_SMALL_DETR = {"channels": 16, "queries": 30, "encoder_layers": 1, "decoder_layers": 2}
_SMALL_DETR |= {"encoder_ffn": 32, "decoder_ffn": 32, "encoder_heads": 2, "decoder_heads": 2}
_SMALL_RTDETR = _SMALL_DETR | {"encoder_channels": 48, "denoising": 12, "most_denoised": 24}
# With a lighter encoder its stem would set the peak, and checkpointing could not lower that.
_DETRS_OWN = {"backbone_norm": "frozen", "encoder_layers": 5, "encoder_ffn": 4096}
_SMALL_RFDETR = {"channels": 32, "queries": 16, "groups": 3, "decoder_layers": 2, "decoder_ffn": 32}
_SMALL_RFDETR |= {
    "decoder_heads": 1,
    "encoder_layers": 12,
    "encoder_channels": 64,
    "encoder_heads": 1,
}
_SMALL_TF_RCNN = {"rois": 8, "train_proposals": 32, "proposals": 16, "anchor_size": 24}
_SMALL_TF_RCNN |= {"rpn_channels": 16, "mask_channels": 16, "score_threshold": 0.001}
_NARROW_RCNN = '{"width":0.1,"scores_by_softmax":true,"learns_by_softmax":true,"crop":[8,2,2]}'
_NARROW_SSD = '{"width":0.25,"hard_examples":{}}'
FROZEN = {"backbone_norm": "frozen", "head_norm": "frozen"}
FAMILIES = {
    "mask-rcnn": {"model": "mask-rcnn-test_resnet", "rcnn": _SMALL_RCNN},
    "faster-rcnn": {"model": "faster-rcnn-test_resnet", "rcnn": _SMALL_RCNN},
    "mask-rcnn-c4": {"model": "mask-rcnn-test_resnet-c4", "rcnn": _SMALL_SINGLE_MAP},
    "retinanet": {"model": "retinanet-test_resnet", "one_stage": _SMALL_HEAD | {"anchor_size": 12}},
    "fcos": {"model": "fcos-test_resnet", "one_stage": _SMALL_HEAD},
    "ssdlite": {"model": "ssdlite-test_resnet", "one_stage": {"channels": 64, "maps": 3}},
    "rtdetr": {"model": "rtdetr-test_resnet", "detr": _SMALL_RTDETR | FROZEN},
    "detr": {"model": "detr-test_resnet", "detr": _SMALL_DETR | _DETRS_OWN},
    "rfdetr": {"model": "rfdetr-s", "detr": _SMALL_RFDETR},
    "rfdetr-seg": {"model": "rfdetr-seg-s", "detr": _SMALL_RFDETR},
    "tf-mask-rcnn": {
        "model": "tf-mask-rcnn-inceptionv2",
        "rcnn": _SMALL_TF_RCNN,
        "tf_network": _NARROW_RCNN,
    },
    "tf-ssd": {
        "model": "tf-ssd-mobilenetv1",
        "one_stage": {"maps": 3, "score_threshold": 0.001},
        "tf_network": _NARROW_SSD,
    },
}
# The slowest checks take one family for each kind of head, so that CI stays under 20 minutes.
MAIN_FAMILIES = ["mask-rcnn", "retinanet", "rtdetr", "tf-ssd"]
SLOWLY_CHECKED = list(FAMILIES) if os.environ.get("STEADYDET_TEST_ALL") else MAIN_FAMILIES
RTDETR_RECIPE = {
    "detr": _SMALL_RTDETR,  # With live batch norm.
    "augment": {"zoom_out": 0.5, "iou_crop": 0.8, "batch_scales": [1, 1.5], "stop_epoch": 1},
    "optimizer": {"ema_warmup": 3},
}
CLASSES = [Category(1, "disc"), Category(2, "square"), Category(3, "triangle")]


def options(data, out, family="mask-rcnn", **changes):
    """Keyword arguments for a run of a few seconds."""
    basics = {"weights": "none", "size": 64, "batch": 4, "steps": 4, "max_dets": 10, "workers": 0}
    basics |= {"device": "cpu", "precision": "fp32", "data": data, "out": out}
    basics |= {"report": {"html": False}}  # Drawing it would add seconds to every run.
    return FAMILIES[family] | basics | changes


def command(verb, settings):
    assignments = [f"--set={key}={value}" for key, value in flatten(settings)]
    return [sys.executable, "-m", "steadydet", verb, "--json", *assignments]


def events(run, kind):
    lines = (run / "events.jsonl").read_text(encoding="utf-8").split("\n")[:-1]
    return [event for event in map(json.loads, lines) if event["kind"] == kind]


def model(family="mask-rcnn", name=None, classes=CLASSES, start=None, **settings):
    chosen = FAMILIES[family]
    settings = chosen[parse_name(chosen["model"]).family.section] | {"size": (64, 96)} | settings
    if "tf_network" in chosen:
        settings["tensorflow"] = json.loads(chosen["tf_network"])
    spec = training_spec(parse_name(name or chosen["model"]), classes, start, settings)
    return build(spec, start, 0, SILENT)


def random_boxes(rng, count, width=96, height=64):
    extent = rng.uniform(0.1, 0.6, (count, 2)) * (width, height)
    corner = rng.random((count, 2)) * ((width, height) - extent)
    return torch.tensor(np.hstack([corner, corner + extent]), dtype=torch.float32)


def sample(pixels, xyxy, labels, *, masks=None, crowds=None, seed=0):
    height, width, _ = pixels.shape
    targets = Targets(
        xyxy=np.asarray(xyxy, np.float32),
        labels=np.asarray(labels, np.int64),
        masks=np.zeros((len(xyxy), 0, 0), bool) if masks is None else masks,
        has_mask=np.full(len(xyxy), masks is not None),
        ignored_xyxy=np.asarray([] if crowds is None else crowds, np.float32).reshape(-1, 4),
    )
    plan = SamplePlan((width, height), (), seed=seed)
    return Sample(plan, np.asarray(pixels), targets)


def samples(object_counts, seed=0, width=96, height=64, *, crowds=True):
    """Each is three pixels narrower than the last, and every second one has a crowd."""
    rng = np.random.default_rng(seed)
    pixels = rng.integers(0, 256, (len(object_counts), height, width, 3), np.uint8)
    return [
        sample(
            pixels[index, :, : width - 3 * index],
            random_boxes(rng, count, width, height),
            rng.integers(0, len(CLASSES), count),
            masks=rng.random((count, 56, 56)) < 0.5,
            crowds=random_boxes(rng, index % 2, width, height)[: int(crowds)],
            seed=index,
        )
        for index, count in enumerate(object_counts)
    ]


def uploaded(samples, canvas):
    return upload_labelled(Device("cpu", "fp32"), samples, canvas)


def batch(object_counts, seed=0, width=96, height=64, *, crowds=True, part=slice(None)):
    """The images and targets of `part` of a batch."""
    members = samples(object_counts, seed, width, height, crowds=crowds)[part]
    images, targets = uploaded(members, (width, height))
    return images, replace(targets, batch_objects=tuple(object_counts))
