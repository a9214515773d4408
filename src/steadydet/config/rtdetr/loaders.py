"""Translate the training and validation loaders: their files, and the batch size."""

import os
from itertools import takewhile
from pathlib import Path

from steadydet.config.blocks import Block
from steadydet.config.paths import PathFinder

_LOADER_TUNING = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor", "type")
_FILES = ("ann_file", "img_folder", "root", "label_file")


def translate_loaders(root: Block, ranks: int) -> None:
    training, validation = root.sub("train_dataloader"), root.sub("val_dataloader")
    finder = root.path_finder()
    for loader in (training, validation):
        finder.reserve(_written_path(loader.sub("dataset"), "ann_file"))
    _translate_files(training.sub("dataset"), finder, ("data", "images", "labels"))
    _translate_files(validation.sub("dataset"), finder, ("val", "val_images", "val_labels"))
    if total := training.get("total_batch_size", 0):
        training.put("batch", total, "total_batch_size", kept=True)
        if training.get("batch_size", 0) and "batch" not in root.overrides:
            note = f"total_batch_size, {total}, is the batch. Change that, or set it to ~."
            training.mark("unsupported", note, "batch_size")
    else:
        per_gpu = training.get("batch_size", 4)
        training.put("batch", ranks * per_gpu, "batch_size")
    sizes = ("batch_size", "total_batch_size")
    training.mark("not-needed", "total_batch_size is the batch.", *sizes)
    validation.mark(
        "not-needed", "this changes no score.", *sizes, "shuffle", "drop_last", "collate_fn"
    )
    training.expect("shuffle", True, "each epoch has a new order.")
    training.mark("substituted", "an epoch's last batch is filled up with repeats.", "drop_last")
    for loader in (training, validation):
        loader.mark("not-needed", "the loader is planned from the memory budget.", *_LOADER_TUNING)
        loader.sub("dataset").mark("not-needed", "RT-DETR has no mask head.", "return_masks")
        loader.sub("dataset").mark("kept", "the format is recognised from the files.", "type")


def _translate_files(dataset: Block, finder: PathFinder, settings: tuple[str, str, str]) -> None:
    data, images, labels = settings
    given = dataset.overrides.get("data") or ()
    has_splits = isinstance(given, Path) and given.is_dir()
    holds_out = data == "val" and "val_split" in dataset.overrides
    if data in dataset.overrides or has_splits or holds_out:
        dataset.mark("not-needed", "an option names the data.", *_FILES)
        return
    if not (written := _written_path(dataset, "ann_file")):
        if data == "data":
            raise dataset.error("train_dataloader names no ann_file. Add one, or pass --data.")
        return
    located = finder.find(written, required=True)
    if given and not located:
        dataset.mark("substituted", "the file was not found, so the run does without it.", *_FILES)
        return
    dataset.put(data, located or written, "ann_file", "root")
    if not located:
        fix = f"Correct it, use --remap OLD=NEW, or name the labels with --{data}."
        dataset.refuse(f"names {written}, which is not there or near the config. {fix}", "ann_file")
    if dataset.get("type", "") == "VOCDetection":
        if names := _written_path(dataset, "label_file"):
            dataset.put(labels, finder.find(names, required=True) or names, "label_file")
        dataset.mark("not-needed", "ann_file lists the images.", "img_folder")
    elif folder := _image_folder(dataset.get("img_folder", ""), written, located, finder):
        dataset.put(images, folder, "img_folder")
    else:
        note = "there is no such folder, so the images are looked for near the labels."
        dataset.mark("substituted", note, "img_folder")


def _written_path(dataset: Block, key: str) -> str:
    path = dataset.get(key, "").replace("\\", "/")
    is_voc = dataset.get("type", "") == "VOCDetection"
    root = dataset.get("root", "").replace("\\", "/") if is_voc else ""
    return f"{root}/{path}" if root and path and not Path(path).is_absolute() else path


def _image_folder(written: str, labels: str, located: str | None, finder: PathFinder) -> str | None:
    """If the label file has moved to `located`, the images have most likely moved with it."""
    if not (path := written.replace("\\", "/")):
        return None
    places = [finder.remapped(path) or os.path.expanduser(path)]
    image_parts, label_parts = Path(path).parts, Path(labels).parent.parts
    shared = len([*takewhile(bool, map(str.__eq__, image_parts, label_parts))])
    if located:
        upward = [".."] * (len(label_parts) - shared)
        places.append(os.path.normpath(Path(located, "..", *upward, *image_parts[shared:])))
    return next(filter(os.path.isdir, places), None)
