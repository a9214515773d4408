"""Keep a graph to the operators and types that TensorRT 10 lists as supported.

The list is the operator support matrix of onnx-tensorrt 10.1, cut to what our models use.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_FLOATS = frozenset({TensorProto.FLOAT, TensorProto.FLOAT16})
_NUMBERS = _FLOATS | {TensorProto.INT32, TensorProto.INT64}
_OPERATORS_BY_TYPES = {
    _FLOATS: """AveragePool BatchNormalization Ceil Clip Conv ConvTranspose Cos CumSum Erf Exp Floor
        Gemm GlobalAveragePool GridSample HardSigmoid HardSwish InstanceNormalization IsInf
        LayerNormalization LeakyRelu Log LogSoftmax MatMul MaxPool NonMaxSuppression NonZero Pow
        QuantizeLinear Reciprocal Resize RoiAlign Round Sigmoid Sin Softmax Softplus Sqrt Tanh""",
    _NUMBERS: """Abs Add ArgMax ArgMin Div Equal Greater GreaterOrEqual IsNaN Less LessOrEqual Max
        Min Mod Mul Neg Pad Range ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu
        ScatterElements ScatterND Sign Sub TopK""",
    _NUMBERS | {TensorProto.BOOL}: """Cast CastLike Concat Constant ConstantOfShape Expand Flatten
        Gather GatherElements GatherND Identity Reshape Shape Size Slice Split Squeeze Tile
        Transpose Trilu Unsqueeze Where""",
    frozenset({TensorProto.BOOL}): "And Not Or Xor",
    frozenset({TensorProto.INT8}): "DequantizeLinear",
}
_TYPES = {name: types for types, names in _OPERATORS_BY_TYPES.items() for name in names.split()}
# The inputs that TensorRT must know when it builds an engine, by their positions.
_CONSTANT_INPUTS = {"CumSum": 1, "Pad": 3, "Slice": 3, "Squeeze": 1, "Unsqueeze": 1}
_CONSTANT_INPUTS |= {name: 1 for name in _TYPES if name.startswith("Reduce")}
_ATTRIBUTES: dict[tuple[str, str], tuple[object, ...]] = {
    ("Resize", "antialias"): (0,),
    ("Resize", "mode"): (b"nearest", b"linear"),
    ("Resize", "keep_aspect_ratio_policy"): (b"stretch",),
    ("Resize", "coordinate_transformation_mode"): (
        b"align_corners",
        b"asymmetric",
        b"half_pixel",
        b"pytorch_half_pixel",
    ),
    ("ScatterND", "reduction"): (),  # The parser refuses even "none".
    ("AveragePool", "dilations"): ([1, 1],),
    ("TopK", "sorted"): (1,),
    ("MaxPool", "dilations"): ([1, 1],),
}
MOST_RANKED = 3839
# TensorRT takes no whole numbers or flags in these. float32 holds our counts and flags exactly.
# For each: how many of its inputs hold values, and whether its result has their type.
_DONE_IN_FLOATS = {
    "Clip": (3, True),
    "CumSum": (1, True),
    "Equal": (2, False),
    "NonZero": (1, False),
}


def adapt(file: onnx.ModelProto) -> None:
    types, nodes = _value_types(file), []
    for node in file.graph.node:
        name, result = node.op_type, node.output[0]
        if name not in _DONE_IN_FLOATS or (kind := types.get(node.input[0])) in _TYPES[name]:
            nodes.append(node)
            continue
        value_count, keeps_type = _DONE_IN_FLOATS[name]
        for position, source in enumerate(node.input[:value_count]):
            if source:
                node.input[position] = f"{result}_input_{position}"
                nodes.append(_cast(source, node.input[position], TensorProto.FLOAT))
        nodes.append(node)
        if keeps_type:
            node.output[0] = f"{result}_floats"
            nodes.append(_cast(node.output[0], result, kind))
    del file.graph.node[:]
    file.graph.node.extend(nodes)


def obstacles(file: onnx.ModelProto) -> Iterator[str]:
    """Each use of an operator that the list does not allow."""
    types = _value_types(file)
    constants = {value.name: value for value in file.graph.initializer}
    makers = {result: node for node in file.graph.node for result in node.output}
    for node in file.graph.node:
        name = node.op_type
        if name == "Constant":
            constants[node.output[0]] = helper.get_attribute_value(node.attribute[0])
        kind = types.get(node.input[0] if node.input and name != "Where" else node.output[0])
        if name not in _TYPES:
            yield name
        elif kind not in _TYPES[name]:
            yield f"{name} on {TensorProto.DataType.Name(kind or 0).lower()}"
        for attribute in node.attribute:
            allowed = _ATTRIBUTES.get((name, attribute.name))
            if allowed is not None and helper.get_attribute_value(attribute) not in allowed:
                yield f"{name} with this {attribute.name}"
        if name.endswith("uantizeLinear") and any(
            numpy_helper.to_array(constants[zero_point]).any() for zero_point in node.input[2:]
        ):
            yield f"{name} with a zero point"
        position = _CONSTANT_INPUTS.get(name, len(node.input))
        for setting in filter(None, node.input[position : position + 1]):
            if setting not in constants:
                yield f"{name} with a setting that is known only as it runs"
        if name == "TopK" and _upper_bound(node.input[1], constants, makers) > MOST_RANKED:
            yield f"TopK of over {MOST_RANKED:,} values"


def _value_types(file: onnx.ModelProto) -> dict[str, int]:
    graph = onnx.shape_inference.infer_shapes(file).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    return types | {value.name: value.data_type for value in graph.initializer}


def _cast(source: str, result: str, kind: int | None) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [result], to=kind)


def _upper_bound(name: str, constants: dict[str, Any], makers: dict[str, onnx.NodeProto]) -> float:
    """The most that a count can be. One that follows the image's size is a Min with a constant."""
    if (value := constants.get(name)) is not None:
        return np.max(numpy_helper.to_array(value) if isinstance(value, TensorProto) else value)
    maker = makers[name]
    if maker.op_type not in ("Min", "Cast", "Reshape", "Unsqueeze"):
        return math.inf
    sources = maker.input if maker.op_type == "Min" else maker.input[:1]
    return min(_upper_bound(source, constants, makers) for source in sources)
