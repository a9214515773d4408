"""The two data loaders: their files, and the batch."""

import os
from itertools import takewhile
from pathlib import Path

from steadydet.config.blocks import Block
from steadydet.config.paths import PathFinder

_MACHINERY = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor", "type")
_FILES = ("ann_file", "img_folder", "root", "label_file")


def translate_loaders(root: Block, ranks: int) -> None:
    ledger = root.ledger
    training, scored = root.sub("train_dataloader"), root.sub("val_dataloader")
    finder = PathFinder(root.file, ledger.overrides.get("remap") or (), ledger.result.notes)
    for loader in (training, scored):
        finder.reserve(_written(loader.sub("dataset"), "ann_file"))
    _translate_files(training.sub("dataset"), finder, ("data", "images", "labels"))
    _translate_files(scored.sub("dataset"), finder, ("val", "val_images", "val_labels"))
    if total := training.get("total_batch_size", 0):
        training.put("batch", total, "total_batch_size", kept=True)
        if training.get("batch_size", 0) and "batch" not in ledger.overrides:
            note = f"total_batch_size, {total}, is the batch. Change that, or set it to ~."
            training.mark("unsupported", note, "batch_size")
    else:
        training.put("batch", ranks * training.get("batch_size", 4), "batch_size")  # For each GPU.
    sizes = ("batch_size", "total_batch_size")
    training.mark("not-needed", "total_batch_size is the batch.", *sizes)
    scored.mark("not-needed", "it changes no score.", *sizes, "shuffle", "drop_last", "collate_fn")
    is_shuffled = training.get("shuffle", True)
    training.mark(
        "kept" if is_shuffled else "substituted", "each epoch has a new order.", "shuffle"
    )
    training.mark("substituted", "an epoch's last batch is filled up with repeats.", "drop_last")
    for loader in (training, scored):
        loader.mark("not-needed", "the loader is planned from the memory budget.", *_MACHINERY)
        loader.sub("dataset").mark("not-needed", "RT-DETR has no mask head.", "return_masks")
        loader.sub("dataset").mark("kept", "the format is told from the files.", "type")


def _translate_files(dataset: Block, finder: PathFinder, settings: tuple[str, str, str]) -> None:
    (data, images, labels), ledger = settings, dataset.ledger
    given = ledger.overrides.get("data") or ()
    has_splits = isinstance(given, Path) and given.is_dir()
    if (
        data in ledger.overrides
        or has_splits
        or (data == "val" and "val_split" in ledger.overrides)
    ):
        dataset.mark("not-needed", "an option names the data.", *_FILES)
        return
    if not (written := _written(dataset, "ann_file")):
        if data == "data":
            raise dataset.error("train_dataloader names no ann_file. Add one, or pass --data.")
        return
    found = finder.find(written, required=True)
    if given and not found:
        dataset.mark("substituted", "it was not found, so the run does without it.", *_FILES)
        return
    dataset.put(data, found or written, "ann_file", "root")
    if not found:
        fix = f"Correct it, use --remap OLD=NEW, or name the labels with --{data}."
        dataset.stop(f"names {written}, which is not here, nor near the config. {fix}", "ann_file")
    if dataset.get("type", "") == "VOCDetection":
        if names := _written(dataset, "label_file"):
            dataset.put(labels, finder.find(names, required=True) or names, "label_file")
        dataset.mark("not-needed", "the list names the images.", "img_folder")
    elif folder := _folder(dataset.get("img_folder", ""), written, found, finder):
        dataset.put(images, folder, "img_folder")
    else:
        note = "there is no such folder, so the images are looked for near the labels."
        dataset.mark("substituted", note, "img_folder")


def _written(dataset: Block, key: str) -> str:
    path = dataset.get(key, "").replace("\\", "/")
    is_voc = dataset.get("type", "") == "VOCDetection"
    root = dataset.get("root", "").replace("\\", "/") if is_voc else ""
    return f"{root}/{path}" if root and path and not Path(path).is_absolute() else path


def _folder(written: str, labels: str, found: str | None, finder: PathFinder) -> str | None:
    """Where the labels have moved, the images have most likely moved with them."""
    if not (path := written.replace("\\", "/")):
        return None
    places = [finder.remapped(path) or os.path.expanduser(path)]
    ours, theirs = Path(path).parts, Path(labels).parent.parts
    shared = len([*takewhile(bool, map(str.__eq__, ours, theirs))])
    if found:
        moved = Path(found).parent.joinpath(*[".."] * (len(theirs) - shared), *ours[shared:])
        places.append(os.path.normpath(moved))
    return next(filter(os.path.isdir, places), None)
