"""Translate the transforms: input size, augmentation and when it stops, and batch scales."""

import math

from steadydet.config.blocks import Block
from steadydet.config.rtdetr.model import Model

_CONVERSIONS = (
    *("ConvertPILImage", "ToImageTensor", "ToImage", "ToTensor", "ConvertDtype", "ToDtype"),
    *("ConvertBox", "ConvertBoxes", "EmptyTransform"),
)
_CHANCES = {  # Each transform's setting, and its default chance.
    "RandomHorizontalFlip": ("flip", 0.5),
    "RandomVerticalFlip": ("vertical_flip", 0.5),
    "RandomGrayscale": ("grey", 0.1),
    "RandomZoomOut": ("zoom_out", 0.5),
    "RandomIoUCrop": ("iou_crop", 1.0),
    "RandomPhotometricDistort": ("colour_chance", 0.5),
}
_STOPPABLE = {"RandomPhotometricDistort": "colour", "RandomZoomOut": "zoom_out"}
_STOPPABLE |= {"RandomIoUCrop": "iou_crop", "RandomHorizontalFlip": "flip"}
_COLOURS = {"brightness": [0.875, 1.125], "contrast": [0.5, 1.5], "saturation": [0.5, 1.5]}
_COLOURS |= {"hue": [-0.05, 0.05]}


def translate_transforms(root: Block, model: Model) -> None:
    loader = root.sub("train_dataloader")
    training = loader.sub("dataset", "transforms")
    validation = root.sub("val_dataloader", "dataset", "transforms")
    sizes, resizes = dict[Block, list[int]](), []
    for transforms in (validation, training):
        transforms.mark("not-needed", "the transforms are composed into one warp.", "type")
        for op in transforms.each("ops"):
            op.mark_if_empty()
            kind = op.get("type", "")
            if kind == "Resize":
                sizes[transforms] = _sides(op)
                resizes.append(op)
            elif kind in _CHANCES and transforms is training:
                _translate_random(op, kind)
            else:
                _translate_plain(op, kind, model)
    height, width = sizes.get(validation) or sizes.get(training) or [640, 640]
    _translate_size(root, model, height, width, resizes)
    _translate_policy(training.sub("policy"))
    _translate_scales(loader, model, math.sqrt(height * width), sizes.get(training))


def _sides(op: Block) -> list[int]:
    if len(sides := op.all("size", int)) not in (1, 2) or min(sides) < 1:
        raise op.error("Resize needs size: [height, width].")
    if len(sides) == 1:
        op.mark("substituted", "RT-DETR's batches need one shape, so this is a square.", "size")
    return (sides * 2)[:2]


def _translate_size(root: Block, model: Model, height: int, width: int, ops: list[Block]) -> None:
    size = tuple(sorted((height, width)))
    for op in ops:
        op.put("size", size, "type", "size")
    root.settings["size"] = size
    root.settings["resize"] = "stretch-tall" if height > width else "stretch"
    for block in (root, model.encoder, model.decoder):
        stated = block.all("eval_spatial_size", int)
        if stated not in ([], [height, width]) and "size" not in root.overrides:
            note = f"Resize says {height} x {width}, and that size is used. --size overrides both."
            block.mark("substituted", note, "eval_spatial_size")
        block.mark("not-needed", "Resize determines this.", "eval_spatial_size")


def _translate_plain(op: Block, kind: str, model: Model) -> None:
    if kind in _CONVERSIONS:
        op.mark("not-needed", "pixels and boxes are converted on the device.")
    elif kind in ("SanitizeBoundingBox", "SanitizeBoundingBoxes"):
        is_default = op.get("min_size", 1.0) <= 1
        op.mark("kept" if is_default else "substituted", "boxes with no size are left out.")
    elif kind == "Normalize":
        model.put(op, "mean", op.all("mean", float), "type", "mean")
        model.put(op, "std", op.all("std", float), "std")
    else:
        op.mark("unsupported", f"{kind} has no counterpart here, and is left out.")


def _translate_random(op: Block, kind: str) -> None:
    setting, default = _CHANCES[kind]
    op.put(f"augment.{setting}", chance := op.get("p", default), "type", "p")
    if kind == "RandomPhotometricDistort":
        op.settings["augment.shuffle_channels"] = chance
        for name, usual in _COLOURS.items():
            ends = op.all(name, float) or usual
            op.put(f"augment.{name}", max(abs(end - (name != "hue")) for end in ends), name)
    elif kind == "RandomZoomOut":
        op.put("augment.fill", op.all("fill", int) or [0], "fill")
        op.put("augment.zoom_out_sides", op.all("side_range", float) or [1, 4], "side_range")
    elif kind == "RandomIoUCrop":
        for setting, word, usual in (
            ("iou_crop_sides", "scale", [0.3, 1.0]),
            ("cut_aspect", "aspect_ratio", [0.5, 2.0]),
        ):
            keys = f"min_{word}", f"max_{word}"
            op.put(f"augment.{setting}", list(map(op.get, keys, usual)), *keys)
        if overlaps := op.all("sampler_options", float):
            op.put("augment.iou_crop_overlaps", overlaps, "sampler_options")
        op.expect("trials", 40, "a crop is tried 40 times.")


def _translate_policy(policy: Block) -> None:
    name = policy.get("name", "default")
    if name not in ("stop_epoch", "stop_sample"):
        policy.mark("not-needed", "no transform is stopped.")
        return
    key, ops = name.removeprefix("stop_"), policy.all("ops", str)
    policy.put(f"augment.{name}", policy.get(key, 0), "name", key)
    if others := [op for op in ops if op not in _STOPPABLE]:
        policy.mark("substituted", f"{', '.join(others)} cannot be stopped.", "ops")
    policy.put("augment.stopped", [_STOPPABLE[op] for op in ops if op in _STOPPABLE], "ops")
    policy.mark("not-needed", "the policy's name selects the other limit.", "epoch", "sample")


def _translate_scales(loader: Block, model: Model, side: float, trained: list[int] | None) -> None:
    """Scales become multiples of `side`, the input's mean side, so that they follow --size."""
    collate = loader.sub("collate_fn") if loader.is_block("collate_fn") else loader.sub("")
    scales = collate.all("scales", float) or model.block.all("multi_scale", float)
    if not scales and trained and not math.isclose(math.prod(trained), side**2):
        scales = [math.sqrt(math.prod(trained))]
    factors = [round(scale / side, 6) for scale in scales]
    collate.put("augment.batch_scales", factors, "scales")
    model.block.put("augment.batch_scales", factors, "multi_scale")
    if factors and collate.all("stop_epoch", int):
        collate.carry("stop_epoch", "augment.batch_scales_stop_epoch", 0)
    collate.mark("not-needed", "there is one scale.", "stop_epoch")
    collate.mark("not-needed", "batches are planned whole.", "type")
    if not collate:
        loader.mark("not-needed", "batches are planned whole.", "collate_fn")
