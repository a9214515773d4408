"""Bring an exported file's inner layers to int8, with onnxruntime's quantizer."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from onnxruntime import quantization  # type: ignore[import-untyped]
from onnxscript import rewriter
from onnxscript.rewriter.rules.common import fuse_batchnorm_into_conv_rule

from steadydet.models.exporting.network import silenced
from steadydet.models.exporting.running import Arrays

_LAYERS = ("Conv", "Gemm")
# Past these operators, values are no longer features but scores, boxes or positions.
_ENDS_OF_FEATURES = ("Exp", "Gather", "GatherElements", "GatherND", "Shape", "Softmax", "TopK")


class _Examples(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, inputs: Iterator[Arrays]) -> None:
        self._inputs = inputs

    def get_next(self) -> Arrays | None:
        return next(self._inputs, None)


def quantize(file: Path, examples: Iterator[Arrays], *, tensorrt: bool) -> None:
    """Rewrite `file`, with each layer's range of values measured on `examples`."""
    model = rewriter.rewrite(onnx.load(file, "protobuf"), [fuse_batchnorm_into_conv_rule])
    for number, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{number}"  # The quantizer goes by names, and some have none.
    unsigned, signed = quantization.QuantType.QUInt8, quantization.QuantType.QInt8
    for_tensorrt = {
        "ActivationSymmetric": True,
        "QuantizeBias": False,
        "OpTypesToExcludeOutputQuantization": list(_LAYERS),
    }
    with silenced():
        quantization.quantize_static(
            model,
            file,
            _Examples(examples),
            op_types_to_quantize=list(_LAYERS),
            nodes_to_quantize=_inner_layers(model.graph),
            per_channel=True,
            reduce_range=not tensorrt,  # Sums of full 8-bit weights overflow on CPUs without VNNI.
            activation_type=signed if tensorrt else unsigned,
            extra_options=for_tensorrt if tensorrt else {},
        )


def _inner_layers(graph: onnx.GraphProto) -> list[str]:
    """The layers that feed another. Last layers stay in floats: 256 levels would tie scores."""
    read_by_layers: set[str] = set()
    names = []
    for node in reversed(graph.node):
        feeds_a_layer = not read_by_layers.isdisjoint(node.output)
        if node.op_type in _LAYERS:
            names += [node.name] * feeds_a_layer
            read_by_layers.add(node.input[0])
        elif feeds_a_layer and node.op_type not in _ENDS_OF_FEATURES:
            read_by_layers.update(node.input[:1] if node.op_type == "RoiAlign" else node.input)
    return names
