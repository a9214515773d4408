"""The models that `gpu` times, each with its peer and the settings that make the two alike."""

from typing import NamedTuple

from benchmarks.peers.commands import STOCK, STOCK_RTDETR, YOLO
from benchmarks.workloads.scenario_projects import sized

SIZE, BATCH = sized(640, 128), sized(16, 1)
WARM_UP = sized(15, 1)  # Steps that are not timed.

_PLAIN = ["optimizer.ema_decay=0", "augment.scale=1,1", "augment.colour_chance=0"]
# Stock's Mask R-CNN diverges unless it clips, so both sides do.
_STOCK_RECIPE = [*_PLAIN, "optimizer.name=sgd", "optimizer.lr=0.005", "optimizer.clip_norm=10"]
_STOCK_OPTIONS = ["--backbone=resnet50", "--weights=none", "--clip=10", "--no-eval"]
_RTDETR_RECIPE = [*_PLAIN, "augment.flip=0", "optimizer.lr=1e-4", "optimizer.clip_norm=0.1"]
# By default steadydet freezes the norms of a model that starts from a detector's weights.
_RTDETR_RECIPE += ["detr.backbone_norm=live", "detr.head_norm=live"]


class Case(NamedTuple):
    peer_name: str
    peer: list  # The peer's command, without the data and the options that both sides get.
    settings: list  # steadydet's `--set` assignments.
    least_ratio: float
    steps: int  # Enough for several seconds of work, since the driver samples its load slowly.


def _torchvision(family):
    peer = [*STOCK, f"--family={family}", *_STOCK_OPTIONS]
    return Case("torchvision", peer, _STOCK_RECIPE, 1.5, sized(80, 4))


CASES = {
    "mask-rcnn-r50": _torchvision("mask-rcnn"),
    "retinanet-r50": _torchvision("retinanet"),
    "rtdetr-r18": Case(
        "transformers",
        [*STOCK_RTDETR, "--one-scale", "--no-eval"],
        _RTDETR_RECIPE,
        1.5,
        sized(80, 4),
    ),
    "mask-rcnn-nano": Case("YOLO11n-seg", [*YOLO, "--masks", "--lean"], [], 1.0, sized(160, 4)),
}
