"""Trace `Detector.detect` itself, for one image on a canvas of any size."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import onnx
import torch
from onnxscript import optimizer
from torch import Tensor, nn

from steadydet.core.geometry.resize import STRIDE, Resize
from steadydet.models.batch import Images
from steadydet.models.detector import Detector
from steadydet.models.exporting.operators import OPSET, TRANSLATIONS

THRESHOLD = "score_threshold"
# The tracer would fix any side that is 1, or equal to another. This canvas's maps have none.
_CANVAS_BLOCKS, _IMAGE_SIDES = (17, 25), (531, 787)
_UNPADDED = (535, 793)


@contextlib.contextmanager
def scoring_over(model: Detector, threshold: float | Tensor) -> Iterator[None]:
    spec = model.spec
    holders = [module for module in model.modules() if getattr(module, "spec", None) is spec]
    for module in holders:
        vars(module)["spec"] = spec.changed(score_threshold=threshold)
    try:
        yield
    finally:
        for module in holders:
            vars(module)["spec"] = spec


def comes_in_blocks(resize: Resize) -> bool:
    """Whether the canvas varies, and is always a multiple of 32."""
    return not (resize.has_one_canvas or resize.is_pointwise)


class _Network(nn.Module):
    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = model

    def forward(self, canvas: Tensor, resized: Tensor, threshold: Tensor) -> tuple[Tensor, ...]:
        """Only the shape of `resized` is used."""
        if comes_in_blocks(self.model.spec.resizing):
            canvas = canvas.flatten(2, 3).flatten(0, 1)
        images = Images.single(canvas, resized.shape[0], resized.shape[1])
        with scoring_over(self.model, threshold):
            (found,) = self.model.detect(images, self.model.spec.max_dets)
        masks = [] if found.masks is None else [found.masks]
        return found.xyxy, found.scores, found.labels, *masks


def trace(model: Detector) -> onnx.ModelProto:
    """A canvas that varies comes as [rows, 32, columns, 32, 3], which shows how it divides."""
    resize, free = model.spec.resizing, torch.export.Dim.DYNAMIC
    width, height = resize.fitted(1, 1)
    canvas: tuple[int, ...] = resize.canvas([(width, height)])[::-1]
    shapes: dict[str, Any] = {"canvas": None, "resized": None, "threshold": None}
    if resize.mode == "fit":
        shapes["resized"], height, width = {0: free, 1: free}, height - 3, width - 5
    if resize.is_pointwise and not resize.has_one_canvas:
        shapes["canvas"], canvas, (height, width) = {0: free, 1: free}, _UNPADDED, _IMAGE_SIDES
    if comes_in_blocks(resize):
        shapes["canvas"], (height, width) = {0: free, 2: free}, _IMAGE_SIDES
        canvas = _CANVAS_BLOCKS[0], STRIDE, _CANVAS_BLOCKS[1], STRIDE
    kind = torch.float32 if resize.is_pointwise else torch.uint8
    pixels = (torch.zeros((*sides, 3), dtype=kind) for sides in (canvas, (height, width)))
    with torch.no_grad(), _silenced():
        program = torch.onnx.export(
            _Network(model).eval(),
            (*pixels, torch.tensor(0.5)),
            input_names=["canvas", "resized", THRESHOLD],
            output_names=["found", "scores", "labels", *["masks"] * model.spec.masks],
            dynamic_shapes=shapes,
            opset_version=OPSET,
            custom_translation_table=TRANSLATIONS,
            optimize=False,  # Its rewriting takes a third of the time, and runtimes do their own.
            verbose=False,
        )
        assert program
        optimizer.fold_constants(program.model)
        optimizer.remove_unused_nodes(program.model)
    return program.model_proto


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Silence the exporter's notes on its internals. Real faults show in the check."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
