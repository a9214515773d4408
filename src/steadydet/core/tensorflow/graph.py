"""A frozen graph, or TensorFlow 1's saved_model.pb. Only its constants are read."""

import math
import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from steadydet.core.errors import InputError
from steadydet.core.tensorflow.variables import (
    FLOAT32,
    MAX_VALUES,
    Variables,
    quantised,
    reading_tensorflow,
)
from steadydet.core.tensorflow.wire import Span

_VARIABLE = re.compile(r".*/((depthwise_|pointwise_)?weights|biases|gamma|beta|moving_\w+)")
_FOLDED = re.compile(r"__cf__|_bn_offset$")


def open_graph(file: Path) -> Variables:
    shapes, places, is_folded = {}, {}, False
    with _mapped(file) as whole:
        for node in _nodes(whole):
            name, operation = node.part(1).text(), node.part(2).text()
            if "Quant" in operation or operation == "Dequantize":
                raise quantised(file)
            is_folded |= bool(_FOLDED.search(name))
            if operation == "Const" and _VARIABLE.fullmatch(name):
                for value in (each for each in node.parts(5) if each.part(1).text() == "value"):
                    if (tensor := value.part(2, 8)).number(1) == FLOAT32:
                        shapes[name], places[name] = tensor.part(2).shape(), tensor[1:]
    # Folding leaves some constants alone, so it matters only if the norms are gone.
    if is_folded and not any(name.endswith("moving_variance") for name in shapes):
        raise InputError(
            f"{file} is an optimised graph, whose norms are folded into other constants. Name the "
            "checkpoint that it was made from."
        )
    if not shapes:
        raise InputError(f"{file} holds no weights. Name a frozen graph, or a checkpoint.")

    def read(name: str) -> NDArray[np.float32]:
        with _mapped(file) as whole:
            return _values(Span(whole.buffer, *places[name]), shapes[name])

    return Variables(file, shapes, read)


def clips_before_suppression(file: Path) -> bool:
    """Whether this graph clips its boxes before NMS, as those from 2018 do."""
    with _mapped(file) as whole:
        steps = (node for node in _nodes(whole) if "NonMaxSuppression" in node.part(2).text())
        return "ClipToWindow" in next((node.part(3).text() for node in steps), "")


@contextmanager
def _mapped(file: Path) -> Iterator[Span]:
    with (
        reading_tensorflow(file),
        file.open("rb") as stream,
        mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as buffer,
    ):
        yield Span.of(buffer)


def _nodes(whole: Span) -> Iterator[Span]:
    """A SavedModel starts with its version number, and a graph with a node."""
    is_saved_model = isinstance(next(whole.fields())[1], int)
    return (whole.part(2, 2) if is_saved_model else whole).parts(1)


def _values(tensor: Span, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """A list of floats may be short. Its last value then repeats, and an empty one means zeros."""
    if (count := math.prod(shape)) > MAX_VALUES:
        raise ValueError(f"a constant has over {MAX_VALUES:,} values, the limit")
    if raw := tensor.part(4).content():
        return np.frombuffer(raw, "<f4").reshape(shape)
    listed = np.frombuffer(b"".join(part.content() for part in tensor.parts(5)) or bytes(4), "<f4")
    return np.pad(listed, (0, count - len(listed)), "edge").reshape(shape)
