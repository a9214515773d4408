"""Whether a model suits the kind of file that was asked for, and if not, why."""

import onnx

from steadydet.core.errors import InputError
from steadydet.core.reporter import Reporter
from steadydet.core.sizes import GIB, format_bytes
from steadydet.models.detector import Detector
from steadydet.models.exporting import tensorrt
from steadydet.models.exporting.metadata import class_ids
from steadydet.models.exporting.variant import PLAIN, Variant
from steadydet.models.spec import DetrSpec, ModelSpec, OneStageSpec, RcnnSpec

_LARGEST_WEIGHTS = int(1.95 * GIB)  # A protocol buffer ends at 2 GiB.
_LEAST_CONVOLUTION_SHARE = 0.25


def suited(spec: ModelSpec, variant: Variant, reporter: Reporter) -> ModelSpec:
    """The spec to export. Raises InputError if the model has no such file."""
    if not variant.nms and isinstance(spec.head, RcnnSpec):
        raise InputError(
            f"{spec.name} needs NMS between its two stages, so it has no --no-nms file. Leave that "
            "out, or train a model that has one stage or no NMS, such as fcos-r18 or rtdetr-r18."
        )
    if not variant.nms and isinstance(spec.head, DetrSpec):
        raise InputError(f"{spec.name} uses no NMS, so its file never has any. Leave out --no-nms.")
    if class_ids(spec, variant).dtype != class_ids(spec, PLAIN).dtype:
        reporter.note("TensorRT has no text, so `class_ids` holds each class's position, from 0.")
    if spec.tile:
        reporter.note(
            f"Warning: this model was trained on tiles of {spec.tile:,} pixels, and the file does "
            "not cut them. Give it one tile at a time."
        )
    return _within_tensorrts_ranking(spec, reporter) if variant.tensorrt else spec


def _within_tensorrts_ranking(spec: ModelSpec, reporter: Reporter) -> ModelSpec:
    most = tensorrt.MOST_RANKED
    if isinstance(spec.head, RcnnSpec) and spec.parsed_name.single_map:
        raise InputError(
            f"{spec.name} ranks more anchors at once than TensorRT's {most:,}. Leave out --for "
            "tensorrt, or train an R-CNN with a pyramid, such as faster-rcnn-r50."
        )
    if isinstance(spec.head, OneStageSpec) and spec.head.candidates > most:
        reporter.note(f"TensorRT ranks at most {most:,} candidates, not {spec.head.candidates:,}.")
        return spec.changed(candidates=most)
    return spec


def refuse_weights(model: Detector, variant: Variant) -> None:
    name, size = model.spec.name, sum(tensor.nbytes for tensor in model.state_dict().values())
    if size > _LARGEST_WEIGHTS:
        raise InputError(
            f"{name} has {format_bytes(size)} of weights, and one ONNX file holds under 2 GiB. "
            "Train a smaller backbone."
        )
    share = sum(tensor.nbytes for tensor in model.state_dict().values() if tensor.ndim == 4) / size
    if variant.precision == "int8" and share < _LEAST_CONVOLUTION_SHARE:
        raise InputError(
            f"--int8 speeds up convolutions, which hold only {share:.0%} of {name}'s weights. "
            "Use --half instead."
        )


def refuse_obstacles(spec: ModelSpec, traced: onnx.ModelProto) -> None:
    if obstacles := sorted(set(tensorrt.obstacles(traced))):
        raise InputError(
            f"{spec.name} needs what TensorRT 10 does not offer: {'; '.join(obstacles)}. "
            "Nothing was written. Leave out --for tensorrt; for TopK, a lower --max-dets will do."
        )
