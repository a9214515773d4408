"""The child process of `speed switches`. It prints a model's seconds an image at 320 px."""

import json
import statistics
import sys
import time
from contextlib import nullcontext
from unittest import mock

import torch

from steadydet.config.schema import Resources
from steadydet.core.classes import Category
from steadydet.core.reporter import SILENT
from steadydet.engine.probe import _worst_sample
from steadydet.engine.upload import upload_labelled
from steadydet.families.names import parse_name
from steadydet.memory.allocator import keep_freed
from steadydet.memory.usage import held_bytes
from steadydet.models.build import build, training_spec
from steadydet.runtime.device_choice import open_device
from steadydet.runtime.ranks import Ranks

CANVAS, BATCH, ROUNDS = (320, 320), 2, 6


def stepper(spec, *, precision="auto", channels_last=True, compiled=False, as_gpu=False):
    device = open_device(Resources(precision=precision), Ranks(), SILENT)
    model = build(spec, None, 0, SILENT)
    device._prefers_channels_last = lambda model: channels_last
    model = device.hold(model)
    if compiled:  # Only the backbone is compiled, since later shapes depend on the data.
        model.backbone.compile()
    samples = [_worst_sample(CANVAS, 8, spec.masks)] * BATCH

    def step():
        start = time.perf_counter()
        images, targets = upload_labelled(device, samples, CANVAS)
        branches = mock.patch.object(torch.Tensor, "is_cpu", False) if as_gpu else nullcontext()
        with branches, device.autocast():
            loss = sum(model.losses(images, targets).values())
        loss.backward()
        device.synchronize()
        return time.perf_counter() - start

    return step


def main(name):
    keep_freed(True)
    spec = training_spec(parse_name(name), [Category(1, "blob")], None, {"size": CANVAS})
    steps = {
        "default": stepper(spec),
        "fp32": stepper(spec, precision="fp32"),
        "channels first": stepper(spec, channels_last=False),
        "a GPU's branches": stepper(spec, as_gpu=True),
    }
    for step in steps.values():
        step()
    report, held, compiled = {}, held_bytes(), stepper(spec, compiled=True)
    try:
        report["seconds to compile"] = round(compiled())
        report["MiB more, compiled"] = (held_bytes() - held) >> 20
        steps["compiled"] = compiled
    except torch._dynamo.exc.TorchDynamoException as error:  # For example, no compiler.
        report["compiled"] = str(error).splitlines()[0]
    rounds = [{label: step() for label, step in steps.items()} for _ in range(ROUNDS)]
    for label in steps:
        report[label] = round(statistics.median(times[label] for times in rounds) / BATCH, 3)
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1])
