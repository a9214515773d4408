"""The whole file: an image of any size in, and detections in its own pixels out."""

import json
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from steadydet.core.geometry.instances import Floats
from steadydet.core.geometry.resize import STRIDE, Resize
from steadydet.models.detector import Detector
from steadydet.models.exporting.network import THRESHOLD, comes_in_blocks, trace
from steadydet.models.exporting.operators import OPSET
from steadydet.models.spec import ModelSpec

CLASS_THRESHOLDS = "class_thresholds"
# Sizes are a height and a width. The resizing is Pillow's bilinear one, which training used.
_SIZE = "image_size = Shape <end = 2> (image)\n image_sides = Cast <to = 11> (image_size)"
_FIT = """
    image_short = ReduceMin (image_sides)
    image_long = ReduceMax (image_sides)
    short_scale = Div (short_side, image_short)
    long_scale = Div (long_side, image_long)
    fit_scale = Min (short_scale, long_scale)
    scaled_sides = Mul (image_sides, fit_scale)
    rounded_sides = Round (scaled_sides)
    rounded_size = Cast <to = 7> (rounded_sides)
    resized_size = Max (rounded_size, one_pixel)
"""
_RESIZE = """
    image_planes = Transpose <perm = [2, 0, 1]> (image)
    planes_shape = Concat <axis = 0> (colours, resized_size)
    resized_planes = Resize <mode = "linear", antialias = 1, exclude_outside = 1>
        (image_planes, , , planes_shape)
    resized = Transpose <perm = [1, 2, 0]> (resized_planes)
"""
_POINTWISE_RESIZE = """
    image_values = Cast <to = 1> (image)
    image_planes = Transpose <perm = [2, 0, 1]> (image_values)
    planes_shape = Concat <axis = 0> (colours, resized_size)
    resized_planes = Resize <mode = "linear", coordinate_transformation_mode = "asymmetric">
        (image_planes, , , planes_shape)
    resized = Transpose <perm = [1, 2, 0]> (resized_planes)
"""
_PAD = """
    resized_row = Unsqueeze (resized_size, no_margin)
    canvas_sizes = GatherElements (canvas_by_side, resized_row)
    canvas_size = Squeeze (canvas_sizes)
    margins = Sub (canvas_size, resized_size)
    canvas_pads = Concat <axis = 0> (no_margins, margins, no_margin)
    padded_image = Pad (resized, canvas_pads)
"""
_BLOCKS = """
    block_counts = Div (canvas_size, block_side)
    block_rows, block_columns = Split <num_outputs = 2> (block_counts)
    blocks_shape = Concat <axis = 0> (block_rows, block_side, block_columns, block_side, colours)
    canvas = Reshape (padded_image, blocks_shape)
"""
_BACK_TO_THE_IMAGE = """
    image_floats = Cast <to = 1> (image_size)
    resized_floats = Cast <to = 1> (resized_size)
    side_ratios = Div (image_floats, resized_floats)
    corner_ratios = Gather (side_ratios, corner_axes)
    boxes = Mul (found, corner_ratios)
    class_ids = Gather (ids_by_label, labels)
"""


def whole_graph(model: Detector) -> onnx.ModelProto:
    spec, file = model.spec, trace(model)
    graph, resize = file.graph, spec.resizing
    fit = _FIT if resize.mode == "fit" else "resized_size = Identity (fixed_size)"
    blocks = _BLOCKS if comes_in_blocks(resize) else "canvas = Identity (padded_image)"
    resampling = _POINTWISE_RESIZE if resize.is_pointwise else _RESIZE
    for position, node in enumerate(_nodes(_SIZE, fit, resampling, _PAD, blocks)):
        graph.node.insert(position, node)
    graph.node.extend(_nodes(_BACK_TO_THE_IMAGE))
    ids, used = _class_ids(spec), {name for node in graph.node for name in node.input}
    constants = _constants(resize) | {"ids_by_label": ids}
    constants[THRESHOLD] = np.array(spec.score_threshold, np.float32)
    graph.initializer.extend(
        numpy_helper.from_array(value, name) for name, value in constants.items() if name in used
    )
    outputs: list[tuple[str, int, list[int]]] = [
        ("boxes", TensorProto.FLOAT, [4]),
        ("scores", TensorProto.FLOAT, []),
        ("class_ids", helper.np_dtype_to_tensor_dtype(ids.dtype), []),
        *[("masks", TensorProto.FLOAT, [spec.mask_size] * 2)] * spec.masks,
    ]
    # The traced shapes hold the example's assumptions; onnxruntime works out its own.
    del graph.input[:], graph.output[:], graph.value_info[:]
    describe = helper.make_tensor_value_info
    graph.input.append(describe("image", TensorProto.UINT8, ["height", "width", 3]))
    graph.output.extend(describe(name, kind, ["detections", *rest]) for name, kind, rest in outputs)
    for part in (graph, *graph.node, *graph.initializer):
        del part.metadata_props[:]  # These hold stack traces with local paths.
    file.producer_name, file.producer_version = "steadydet", ""
    helper.set_model_props(file, {key: json.dumps(value) for key, value in metadata(spec).items()})
    return file


def keep_over(file: onnx.ModelProto, class_thresholds: Floats) -> None:
    """Make the file drop each detection that scores less than its class's threshold."""
    graph = file.graph
    outputs = {output.name: f"all_{output.name}" for output in graph.output}
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [outputs.get(name, name) for name in names]
    graph.node.extend(
        _nodes(
            f"least_scores = Gather ({CLASS_THRESHOLDS}, labels)",
            "is_kept = GreaterOrEqual (all_scores, least_scores)",
            *(
                f"{kept} = Compress <axis = 0> ({every}, is_kept)"
                for kept, every in outputs.items()
            ),
        )
    )
    values = class_thresholds.astype(np.float32)
    graph.initializer.append(numpy_helper.from_array(values, CLASS_THRESHOLDS))
    file.metadata_props.add(key=CLASS_THRESHOLDS, value=json.dumps(class_thresholds.tolist()))


def resizer() -> onnx.ModelProto:
    """The file's resizing alone."""
    return onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {OPSET}]> resizer '
        "(uint8[?, ?, 3] image, int64[2] resized_size) => (uint8[?, ?, 3] resized) "
        f"<int64[1] colours = {{3}}> {{{_RESIZE}}}"
    )


def metadata(spec: ModelSpec) -> dict[str, Any]:
    resize = spec.resizing
    ids = _class_ids(spec).tolist()
    masks = {"size": spec.mask_size, "threshold": 0.5, "whole_pixels": spec.whole_pixel_masks}
    masks |= {"on_corners": True} if spec.tensorflow else {}
    return {
        "version": 1,
        "model": spec.name,
        "classes": [
            {"id": key, "name": category.name}
            for key, category in zip(ids, spec.classes, strict=True)
        ],
        "preprocessing": {
            "in_graph": True,
            "input": "uint8 RGB, [height, width, 3], upright, of any size",
            "size": list(resize.size),
            "resize": resize.mode,
            "filter": "bilinear, asymmetric" if resize.is_pointwise else "bilinear, antialiased",
            "mean": list(spec.mean),
            "std": list(spec.std),
        },
        "boxes": "x0, y0, x1, y1, in the input's pixels, best first",
        "masks": masks if spec.masks else None,
        "score_threshold": spec.score_threshold,
        "max_dets": spec.max_dets,
    }


def _nodes(*lines: str) -> list[onnx.NodeProto]:
    return list(onnx.parser.parse_graph("part () => () {" + "\n".join(lines) + "}").node)


def _constants(resize: Resize) -> dict[str, Any]:
    canvases = [resize.canvas([(side, side)])[::-1] for side in range(max(resize.size) + 1)]
    whole_numbers = {
        "fixed_size": resize.fitted(1, 1)[::-1],
        "canvas_by_side": canvases,
        "one_pixel": [1],
        "colours": [3],
        "no_margin": [0],
        "no_margins": [0, 0, 0],
        "block_side": [STRIDE],
        "corner_axes": [1, 0, 1, 0],
    }
    sides = {"short_side": resize.size[0], "long_side": resize.size[1]}
    return {name: np.array(value, np.int64) for name, value in whole_numbers.items()} | {
        name: np.array([value], np.float64) for name, value in sides.items()
    }


def _class_ids(spec: ModelSpec) -> Any:
    """The class ids as text, unless all are numbers that fit in int64."""
    ids = [category.id for category in spec.classes]
    if all(isinstance(key, int) and abs(key) < 1 << 63 for key in ids):
        return np.array(ids, np.int64)
    return np.array(list(map(str, ids)), object)
