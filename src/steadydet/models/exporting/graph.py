"""The whole file: an image of any size in, and detections in its own pixels out."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from steadydet.core.geometry.instances import Floats
from steadydet.core.geometry.resize import STRIDE, Resize
from steadydet.models.detector import Detector
from steadydet.models.exporting.metadata import class_ids
from steadydet.models.exporting.network import THRESHOLD, comes_in_blocks, trace
from steadydet.models.exporting.operators import OPSET
from steadydet.models.exporting.variant import Variant

CLASS_THRESHOLDS = "class_thresholds"
# Sizes are a height and a width. The resizing is Pillow's bilinear one, which training used.
_SIZE = """
    image_count = Shape <end = 1> (images)
    image_size = Shape <start = 1, end = 3> (images)
    image_sides = Cast <to = 11> (image_size)
"""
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
    image_planes = Transpose <perm = [0, 3, 1, 2]> (images)
    planes_shape = Concat <axis = 0> (image_count, colours, resized_size)
    resized_planes = Resize <mode = "linear", antialias = 1, exclude_outside = 1>
        (image_planes, , , planes_shape)
    resized = Transpose <perm = [0, 2, 3, 1]> (resized_planes)
"""
_POINTWISE_RESIZE = """
    image_values = Cast <to = 1> (images)
    image_planes = Transpose <perm = [0, 3, 1, 2]> (image_values)
    planes_shape = Concat <axis = 0> (image_count, colours, resized_size)
    resized_planes = Resize <mode = "linear", coordinate_transformation_mode = "asymmetric">
        (image_planes, , , planes_shape)
    resized = Transpose <perm = [0, 2, 3, 1]> (resized_planes)
"""
_PAD = """
    resized_row = Unsqueeze (resized_size, no_margin)
    canvas_sizes = GatherElements (canvas_by_side, resized_row)
    canvas_size = Squeeze (canvas_sizes)
    margins = Sub (canvas_size, resized_size)
    canvas_pads = Concat <axis = 0> (no_margins, margins, no_margin)
    padded_image = Pad (resized, canvas_pads)
    resized_floats = Cast <to = 1> (resized_size)
    sizes_shape = Concat <axis = 0> (image_count, one_pixel)
    sizes = Expand (resized_floats, sizes_shape)
"""
_GIVEN_CANVAS = """
    image_count = Shape <end = 1> (images)
    canvas_size = Shape <start = 1, end = 3> (images)
    padded_image = Identity (images)
"""
_BLOCKS = """
    block_counts = Div (canvas_size, block_side)
    block_rows, block_columns = Split <num_outputs = 2> (block_counts)
    blocks_shape = Concat <axis = 0>
        (image_count, block_rows, block_side, block_columns, block_side, colours)
    canvas = Reshape (padded_image, blocks_shape)
"""
_BACK_TO_THE_IMAGE = """
    image_floats = Cast <to = 1> (image_size)
    side_ratios = Div (image_floats, resized_floats)
    corner_ratios = Gather (side_ratios, corner_axes)
    boxes = Mul (found, corner_ratios)
"""


def whole_graph(model: Detector, variant: Variant) -> onnx.ModelProto:
    """A file for several images takes any number of them, until `fix_batch`."""
    spec, file = model.spec, trace(model, variant)
    graph, (before, after) = file.graph, _around_the_network(spec.resizing, variant)
    for position, node in enumerate(before):
        graph.node.insert(position, node)
    graph.node.extend([*after, *_nodes("class_ids = Gather (ids_by_label, labels)")])
    ids, used = class_ids(spec, variant), {name for node in graph.node for name in node.input}
    constants = _constants(spec.resizing) | {"ids_by_label": ids}
    constants[THRESHOLD] = np.array(spec.score_threshold, np.float32)
    graph.initializer.extend(
        numpy_helper.from_array(value, name) for name, value in constants.items() if name in used
    )
    outputs: list[tuple[str, int, list[int]]] = [
        ("boxes", TensorProto.FLOAT, [4]),
        ("scores", TensorProto.FLOAT, []),
        ("class_ids", helper.np_dtype_to_tensor_dtype(ids.dtype), []),
        *[("masks", TensorProto.FLOAT, [spec.mask_size] * 2)] * spec.masks,
        *[("image_indices", TensorProto.INT64, [])] * variant.has_batch_axis,
    ]
    # The traced shapes hold the example's assumptions; onnxruntime works out its own.
    del graph.input[:], graph.output[:], graph.value_info[:]
    describe = helper.make_tensor_value_info
    graph.input.extend(describe(*entry) for entry in _inputs(spec.resizing, variant))
    graph.output.extend(describe(name, kind, ["detections", *rest]) for name, kind, rest in outputs)
    for part in (graph, *graph.node, *graph.initializer):
        del part.metadata_props[:]  # These hold stack traces with local paths.
    return file


def _around_the_network(
    resize: Resize, variant: Variant
) -> tuple[list[onnx.NodeProto], list[onnx.NodeProto]]:
    blocks = _BLOCKS if comes_in_blocks(resize) else "canvas = Identity (padded_image)"
    if variant.tensorrt:  # It has no antialiased resizing, so that is left to the caller.
        return _nodes(_GIVEN_CANVAS, blocks), _nodes("boxes = Identity (found)")
    batch = "" if variant.has_batch_axis else "images = Unsqueeze (image, no_margin)"
    fit = _FIT if resize.mode == "fit" else "resized_size = Identity (fixed_size)"
    resampling = _POINTWISE_RESIZE if resize.is_pointwise else _RESIZE
    return _nodes(batch, _SIZE, fit, resampling, _PAD, blocks), _nodes(_BACK_TO_THE_IMAGE)


def _inputs(resize: Resize, variant: Variant) -> list[tuple[str, int, list[int | str]]]:
    count: int | str = "batch" if variant.takes_several else 1
    if variant.tensorrt:
        width, height = resize.canvas([resize.fitted(1, 1)])
        sides: list[int | str] = [height, width] if resize.has_one_canvas else ["height", "width"]
        pixels = "images", TensorProto.FLOAT, [count, *sides, 3]
        return [pixels, ("sizes", TensorProto.FLOAT, [count, 2])]
    if variant.has_batch_axis:
        return [("images", TensorProto.UINT8, [count, "height", "width", 3])]
    return [("image", TensorProto.UINT8, ["height", "width", 3])]


def fix_batch(file: onnx.ModelProto, count: int) -> None:
    for value in file.graph.input:
        value.type.tensor_type.shape.dim[0].dim_value = count


def keep_over(file: onnx.ModelProto, class_thresholds: Floats, variant: Variant) -> None:
    """Drop each detection under its class's threshold. With no NMS it stays, and scores 0."""
    graph = file.graph
    names = [output.name for output in graph.output] if variant.nms else ["scores"]
    outputs = {name: f"all_{name}" for name in names}
    for node in graph.node:
        for values in (node.input, node.output):
            values[:] = [outputs.get(name, name) for name in values]
    dropping = [
        "kept_table = NonZero (is_kept)",  # TensorRT has no Compress.
        "first_axis = Constant <value_ints = [0]> ()",
        "kept_rows = Squeeze (kept_table, first_axis)",
        *(f"{kept} = Gather ({every}, kept_rows)" for kept, every in outputs.items()),
    ]
    zeroing = ["kept_share = Cast <to = 1> (is_kept)", "scores = Mul (all_scores, kept_share)"]
    graph.node.extend(
        _nodes(
            f"least_scores = Gather ({CLASS_THRESHOLDS}, labels)",
            "is_kept = GreaterOrEqual (all_scores, least_scores)",
            *(dropping if variant.nms else zeroing),
        )
    )
    least_scores = class_thresholds.astype(np.float32)
    graph.initializer.append(numpy_helper.from_array(least_scores, CLASS_THRESHOLDS))


def resizer() -> onnx.ModelProto:
    """The file's resizing alone."""
    return onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {OPSET}]> resizer '
        "(uint8[1, ?, ?, 3] images, int64[2] resized_size) => (uint8[1, ?, ?, 3] resized) "
        f"<int64[1] image_count = {{1}}, int64[1] colours = {{3}}> {{{_RESIZE}}}"
    )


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
        "no_margins": [0, 0, 0, 0, 0],
        "block_side": [STRIDE],
        "corner_axes": [1, 0, 1, 0],
    }
    sides = {"short_side": resize.size[0], "long_side": resize.size[1]}
    return {name: np.array(value, np.int64) for name, value in whole_numbers.items()} | {
        name: np.array([value], np.float64) for name, value in sides.items()
    }
