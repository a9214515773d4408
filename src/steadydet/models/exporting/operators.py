"""Operators that go to ONNX whole, because tracing through them would give a slow graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnxscript import BOOL, FLOAT, INT64, opset18
from torch import Tensor
from torchvision.ops import batched_nms

OPSET = 18
op: Any = opset18  # Its type hints refuse plain numbers, which the exporter accepts.


@torch.library.custom_op("steadydet::suppress", mutates_args=())
def _suppress(xyxy: Tensor, scores: Tensor, labels: Tensor, iou: float, most: int) -> Tensor:
    """`scores` is [images, boxes], and negative where a box is in another image."""
    by_image = ((image, (image >= 0).nonzero()[:, 0]) for image in scores)
    return torch.cat(
        [
            rows[batched_nms(xyxy[rows], image[rows], labels[rows], iou)[:most]]
            for image, rows in by_image
        ]
    )


@_suppress.register_fake
def _kept_rows(xyxy: Tensor, scores: Tensor, labels: Tensor, iou: float, most: int) -> Tensor:
    return labels.new_empty(torch.library.get_ctx().new_dynamic_size())


def _suppress_in_onnx(xyxy: FLOAT, scores: FLOAT, labels: INT64, iou: float, most: int) -> INT64:
    """Each class is moved to its own cell of a grid. A row of cells would cost precision."""
    side, across = op.Constant(value_floats=[1.0]), op.Constant(value_int=32)
    span = op.Add(op.ReduceMax(op.Concat(op.Reshape(xyxy, [-1]), side, axis=0)), side)
    x, y = (op.Unsqueeze(axis, [1]) for axis in (op.Mod(labels, across), op.Div(labels, across)))
    moved = op.Add(xyxy, op.Mul(op.CastLike(op.Concat(x, y, x, y, axis=1), xyxy), span))
    most_boxes, overlap = op.Constant(value_ints=[most]), op.Constant(value_floats=[iou])
    ones = op.Constant(value_ints=[1, 1])
    for_each_image = op.Expand(moved, op.Concat(op.Shape(scores, end=1), ones, axis=0))
    least_score = op.Constant(value_floats=[-0.5])
    kept = op.NonMaxSuppression(
        for_each_image, op.Unsqueeze(scores, [1]), most_boxes, overlap, least_score
    )
    return op.Gather(kept, 2, axis=1)


def _all_true(flags: BOOL) -> BOOL:
    """transformers asserts with this in RT-DETRv2, and the exporter has no translation."""
    return op.Cast(op.ReduceMin(op.Cast(flags, to=INT64.dtype), keepdims=0), to=BOOL.dtype)


def _layer_norm(
    input: FLOAT,
    normalized_shape: Sequence[int],
    weight: FLOAT | None = None,
    bias: FLOAT | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> FLOAT:
    """torch takes float32 weights with a float16 input, and ONNX wants one type."""
    if weight is None:
        weight = op.Expand(op.Constant(value_float=1.0), op.Constant(value_ints=normalized_shape))
    weights = [op.Cast(part, to=input.dtype) for part in (weight, bias) if part is not None]
    return op.LayerNormalization(input, *weights, axis=-len(normalized_shape), epsilon=eps)[0]


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.steadydet.suppress.default: _suppress_in_onnx,
    torch.ops.aten.layer_norm.default: _layer_norm,
    torch.ops.aten._is_all_true.default: _all_true,
}
