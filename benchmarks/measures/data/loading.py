"""Samples a second from the loader, with masks, beside stock's DataLoader with as many workers.

Ours are augmented and at the model's size. Stock's are only flipped, since torchvision resizes
inside the model. The COCO sample is read from STEADYDET_TEST_DATA.
"""

import contextlib
import itertools
import sys
import time

import torch

import steadydet
from benchmarks import DATA
from benchmarks.peers.stock import CocoFolder
from benchmarks.tools.targets import run_chosen, verdict
from benchmarks.workloads.images import LABELS, both_splits
from steadydet.config.schema import AugmentConfig
from steadydet.core.geometry.resize import Resize
from steadydet.core.reporter import SILENT
from steadydet.core.sizes import MIB
from steadydet.data.dataset import DataOptions
from steadydet.data.finding.run_data import open_for_training
from steadydet.data.loading.augment import Augmentation
from steadydet.data.loading.batches import TrainingBatches
from steadydet.data.loading.loader import Loader


def rate(samples, count):
    """The first quarter of `count` more is not timed, since workers are starting."""
    assert sum(1 for _ in itertools.islice(samples, count // 4)) == count // 4
    start = time.perf_counter()
    assert sum(1 for _ in itertools.islice(samples, count)) == count
    return count / (time.perf_counter() - start)


def our_rate(data, size, workers, count):
    split, _ = open_for_training(data, None, 0, DataOptions(), None)
    settings = {"resize": Resize(size), "augmentation": Augmentation(**dict(AugmentConfig()))}
    batches = TrainingBatches(split, batch=4, seed=0, masks=True, **settings)
    plans = (plan for step in itertools.count() for plan in batches.plan(step).members)
    with contextlib.closing(Loader(workers, 32 * MIB, SILENT)) as loader:
        return rate((sample for sample in loader.stream(plans) if sample.targets), count)


def torch_rate(dataset, batch, workers, count):
    loader = torch.utils.data.DataLoader(
        dataset, batch, shuffle=True, collate_fn=list, num_workers=workers, persistent_workers=True
    )
    return rate((sample for _ in itertools.count() for part in loader for sample in part), count)


def stock_rate(data, batch, workers, count):
    with contextlib.redirect_stdout(None):
        dataset = CocoFolder(data, flip=True, masks=True)
    return torch_rate(dataset, batch, workers, count)


def compared(name, ours, stock, target):
    figures = f"{ours:.0f} to {stock:.1f} samples/s, {ours / stock:.2f}x"
    return verdict(f"{name}, {target}x stock: {figures}", ours >= target * stock)


def coco_sample(folder):
    if not (DATA / "coco_val2017").is_dir():
        sys.exit(f"The COCO sample is not in {DATA}.")
    steadydet.convert(DATA / "coco_val2017", folder, "coco", quiet=True)
    (labels,) = folder.rglob(LABELS)
    return labels.parent


def coco(folder, count=824):
    data, outcomes = coco_sample(folder), []
    for workers in (1, 2):
        stock = stock_rate(data, 4, workers, count)
        for size in ((512, 864), (800, 1333)):
            ours = our_rate(data, size, workers, count)
            outcomes.append(compared(f"{size}, workers {workers}", ours, stock, 1.3))
    return outcomes


def big_masks(folder):
    data = both_splits(folder, [(3000, 4000)] * 4, [50] * 4, scored=0) / "train"
    ours, stock = our_rate(data, (300, 400), 1, 200), stock_rate(data, 1, 1, 4)
    return [compared("(300, 400), workers 1", ours, stock, 20)]


def main():
    run_chosen({"coco": coco, "big-masks": big_masks}, __doc__)
