"""The tensor operations in one training step, counted on a CPU that takes a GPU's branches.

On a GPU nearly every operation is a kernel launch, which costs the host some microseconds
whatever its size.
"""

from collections import Counter
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import steadydet
from benchmarks.tools.targets import run_chosen, verdict
from benchmarks.workloads.images import blobs
from steadydet.engine.probe import Reading
from steadydet.training.loop import Training

# The most operations that a step may take at batch 16. None means that there is no target.
MODELS = {"mask-rcnn-nano": 1700, "mask-rcnn-r50": 1700, "retinanet-r50": 1500, "rtdetr-r18": 2600}
MODELS |= dict.fromkeys(["faster-rcnn-r18", "fcos-r18", "ssdlite-mobilenetv3", "detr-r18"])
MODELS |= dict.fromkeys(["rfdetr-n", "rfdetr-seg-n"])
_NO_KERNEL = {"empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "scalar_tensor"}


class Operations(TorchDispatchMode):
    """Counts, by name, the operations that launch a kernel on a GPU."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        if name == "bmm" and args[0].shape[2] == 1:
            name = "outer product"
        if not (operation.is_view or name in _NO_KERNEL or operation.namespace == "profiler"):
            self.counts[name] += 1
        return operation(*args, **(kwargs or {}))


def in_a_steady_step(count, options):
    """Train, and return what `count` gave for the second step. `count` takes a step and runs it."""
    step, counts = Training._step, []
    with mock.patch.object(Training, "_step", lambda run: counts.append(count(partial(step, run)))):
        steadydet.train(**options)
    return counts[1]


def _total(work):
    with Operations() as operations:
        work()
    return operations.counts.total()


def at_two_batches(model, folder):
    blobs(folder / "data", [(256, 256)] * 32, [1 + n % 16 for n in range(32)], classes=80)
    options = {"data": folder / "data", "val_split": 0, "model": model, "weights": "none"}
    options |= {"size": 256, "steps": 2, "precision": "fp32", "device": "cpu", "quiet": True}
    options |= {"report": {"html": False}}
    with (
        mock.patch.object(torch.Tensor, "is_cpu", False),
        mock.patch("steadydet.engine.planner.probe_training", return_value=Reading(0, 0, 1.0)),
    ):
        small, large = (
            in_a_steady_step(
                _total, options | {"batch": n, "micro_batch": n, "out": folder / str(n)}
            )
            for n in (4, 16)
        )
    growth = 1.25 if "detr" in model else 1.15
    line = f"batch 16 takes {growth} times batch 4's at most: {large:,} and {small:,}"
    outcomes = [verdict(line, large <= growth * small)]
    if most := MODELS[model]:
        outcomes.append(verdict(f"batch 16 takes {most:,} at most", large <= most))
    return outcomes


def main():
    run_chosen({model: partial(at_two_batches, model) for model in MODELS}, __doc__)
