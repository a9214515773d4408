"""Train the rfdetr package's model on one batch, with its loss, optimizer and EMA."""

import argparse
import contextlib
import json
import sys
from pathlib import Path

import torch
from torchvision.ops import box_convert

from benchmarks.peers.step_log import StepLog
from benchmarks.peers.stock import CocoFolder


def train(name, data, steps):
    from rfdetr_oracle import their_model

    model, losses = their_model(name)
    folder = CocoFolder(data, flip=False, masks="seg" in name, background=False)
    _, images, targets = zip(*(folder[row] for row in range(len(folder))), strict=True)
    for image, target in zip(images, targets, strict=True):
        target["boxes"] = box_convert(target["boxes"], "xyxy", "cxcywh") / image.shape[-1]
        target |= {"masks": target["masks"].bool()} if "masks" in target else {}
    parameters = list(model.train().parameters())
    averages = [parameter.detach().clone() for parameter in parameters]
    optimizer, log = torch.optim.AdamW(parameters, 1e-4, fused=True), StepLog()
    for _ in range(steps):
        loss = sum(losses(model(torch.stack(images)), targets).values())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 0.1)
        optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(averages, parameters, 0.007)
        log.note(loss)
    return log.report()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path, help="square images of the model's size")
    parser.add_argument("steps", type=int)
    with contextlib.redirect_stdout(sys.stderr):
        report = train(*vars(parser.parse_args()).values())
    print(json.dumps(report))
