"""Operators that go to ONNX whole, because tracing through them would give a slow graph."""

from collections.abc import Callable
from typing import Any

import torch
from onnxscript import BOOL, FLOAT, INT64, opset18
from torch import Tensor
from torchvision.ops import batched_nms

OPSET = 18
op: Any = opset18  # Its type hints refuse plain numbers, which the exporter accepts.


@torch.library.custom_op("steadydet::suppress", mutates_args=())
def _suppress(xyxy: Tensor, scores: Tensor, labels: Tensor, iou: float, most: int) -> Tensor:
    return batched_nms(xyxy, scores, labels, iou)[:most].clone()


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
    kept = op.NonMaxSuppression(
        op.Unsqueeze(moved, [0]), op.Unsqueeze(scores, [0, 1]), most_boxes, overlap
    )
    return op.Gather(kept, 2, axis=1)


def _all_true(flags: BOOL) -> BOOL:
    """transformers asserts with this in RT-DETRv2, and the exporter has no translation."""
    return op.Cast(op.ReduceMin(op.Cast(flags, to=INT64.dtype), keepdims=0), to=BOOL.dtype)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.steadydet.suppress.default: _suppress_in_onnx,
    torch.ops.aten._is_all_true.default: _all_true,
}
