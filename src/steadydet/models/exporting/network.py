"""Trace a model's own detecting code, for images on a canvas."""

import contextlib
import logging
import warnings
from collections.abc import Iterator

import onnx
import torch
from onnxscript import optimizer
from torch import Tensor, nn

from steadydet.core.geometry.resize import STRIDE, Resize
from steadydet.models.batch import Images
from steadydet.models.detection_rows import DetectionRows
from steadydet.models.detector import Detector
from steadydet.models.exporting.operators import OPSET, TRANSLATIONS
from steadydet.models.exporting.variant import Variant
from steadydet.models.one_stage.base import OneStage

THRESHOLD = "score_threshold"
# The tracer would fix any side that is 1, or equal to another. This canvas's maps have none.
_IMAGES, _CANVAS_BLOCKS, _UNPADDED = 11, (17, 25), (535, 793)
_MOST_IMAGES = 9999  # With no limit, the bounds that the tracer works out overflow int64.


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


def detected(model: Detector, images: Images, variant: Variant) -> DetectionRows:
    features, max_dets = model.features(model.normalised(images)), model.spec.max_dets
    if isinstance(model, OneStage) and not variant.nms:
        return model.unsuppressed(features, images, max_dets)
    return model.detect_from(features, images, max_dets, False)


class _Network(nn.Module):
    def __init__(self, model: Detector, variant: Variant) -> None:
        super().__init__()
        self.model, self.variant = model, variant

    def forward(self, canvas: Tensor, sizes: Tensor, threshold: Tensor) -> tuple[Tensor, ...]:
        torch._check(canvas.shape[0] <= _MOST_IMAGES)
        if canvas.ndim > 4:
            canvas = canvas.flatten(3, 4).flatten(1, 2)
        images = Images(canvas.clone(), sizes)  # Float pixels are normalised in place.
        half = torch.autocast("cpu", torch.float16, cache_enabled=False)
        with (
            scoring_over(self.model, threshold),
            half if self.variant.precision == "float16" else contextlib.nullcontext(),
        ):
            found = detected(self.model, images, self.variant)
        masks = [] if found.masks is None else [found.masks.float()]
        indices = [found.images] * self.variant.has_batch_axis
        return found.xyxy.float(), found.scores.float(), found.labels, *masks, *indices


def trace(model: Detector, variant: Variant) -> onnx.ModelProto:
    """A canvas that varies comes as [images, rows, 32, columns, 32, 3], to show how it divides."""
    resize, free = model.spec.resizing, torch.export.Dim.DYNAMIC
    canvas: tuple[int, ...] = resize.canvas([resize.fitted(1, 1)])[::-1]
    free_sides = {}
    if not resize.has_one_canvas:
        free_sides, canvas = {1: free, 2: free}, _UNPADDED
        if comes_in_blocks(resize):
            free_sides = {1: free, 3: free}
            canvas = _CANVAS_BLOCKS[0], STRIDE, _CANVAS_BLOCKS[1], STRIDE
    count, free_count = (_IMAGES, {0: free}) if variant.takes_several else (1, {})
    kind = torch.float32 if resize.is_pointwise or variant.tensorrt else torch.uint8
    example = torch.empty((count, *canvas, 3), dtype=kind), torch.ones(count, 2), torch.tensor(0.5)
    outputs = ["found", "scores", "labels", *["masks"] * model.spec.masks]
    outputs += ["image_indices"] * variant.has_batch_axis
    with torch.no_grad(), silenced():
        program = torch.onnx.export(
            _Network(model, variant).eval(),
            example,
            input_names=["canvas", "sizes", THRESHOLD],
            output_names=outputs,
            dynamic_shapes=(free_count | free_sides or None, free_count or None, None),
            opset_version=OPSET,
            custom_translation_table=TRANSLATIONS,
            optimize=False,  # Its rewriting takes a third of the time, and runtimes do their own.
            verbose=False,
        )
        assert program
        # Casts are folded at any size, so that half precision halves the file.
        optimizer.fold_constants(program.model, should_fold=lambda n: n.op_type == "Cast" or None)
        optimizer.remove_unused_nodes(program.model)
    return program.model_proto


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Silence the exporter's notes on its internals. Real faults show in the check."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
