"""Run pictures through an exported file, and through the model that it must agree with."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
import torch
from numpy.typing import NDArray
from PIL import Image

from steadydet.core.geometry.instances import Floats
from steadydet.core.geometry.resize import Resize
from steadydet.data.pixels.pointwise import resampled
from steadydet.models.batch import Images
from steadydet.models.detector import Detector
from steadydet.models.exporting.graph import resizer
from steadydet.models.exporting.metadata import class_ids
from steadydet.models.exporting.network import detected, scoring_over
from steadydet.models.exporting.variant import PLAIN, Variant

Arrays = dict[str, NDArray[Any]]
_PROVIDERS, _FILTER = ["CPUExecutionProvider"], Image.Resampling.BILINEAR


class ExportedFile:
    """`constants` replace those of the same names in the file."""

    def __init__(
        self, file: Path, resize: Resize, variant: Variant, constants: Mapping[str, Any] = {}
    ) -> None:
        self._resize, self._variant = resize, variant
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False  # Both take much memory.
        if variant.tensorrt:  # Its int8 sums would overflow on some CPUs, so floats stand in.
            options.add_session_config_entry("session.disable_quant_qdq", "1")
        self._borrowed = {  # The session only borrows these values, so they must outlive it.
            name: onnxruntime.OrtValue.ortvalue_from_numpy(value)
            for name, value in constants.items()
        }
        for name, value in self._borrowed.items():
            options.add_initializer(name, value)
        self._session = onnxruntime.InferenceSession(file, options, _PROVIDERS)

    def detect(self, pictures: Sequence[Image.Image]) -> Arrays:
        """The pictures have one size, and the boxes are in its pixels."""
        names = [output.name for output in self._session.get_outputs()]
        inputs = file_inputs(pictures, self._resize, self._variant)
        outputs = dict(zip(names, self._session.run(None, inputs), strict=True))
        if self._variant.tensorrt:
            outputs["boxes"] *= np.tile(pictures[0].size / inputs["sizes"][0, ::-1], 2)
        return outputs


def file_inputs(pictures: Sequence[Image.Image], resize: Resize, variant: Variant) -> Arrays:
    if variant.tensorrt:
        placed = [_on_canvas(picture, resize) for picture in pictures]
        return {
            "images": np.array([canvas for canvas, _ in placed], np.float32),
            "sizes": np.array([size[::-1] for _, size in placed], np.float32),
        }
    pixels = np.stack([np.asarray(picture) for picture in pictures])
    return {"images": pixels} if variant.has_batch_axis else {"image": pixels[0]}


def detect(
    model: Detector,
    picture: Image.Image,
    threshold: float | None = None,
    class_thresholds: Floats | None = None,
    variant: Variant = PLAIN,
) -> Arrays:
    """The outputs that the file must give, computed with PyTorch in float32 and Pillow."""
    spec = model.spec
    canvas, size = _on_canvas(picture, spec.resizing)
    images = Images(torch.from_numpy(canvas)[None], torch.tensor([size[::-1]], dtype=torch.float32))
    threshold = spec.score_threshold if threshold is None else threshold
    with torch.no_grad(), scoring_over(model, threshold):
        found = detected(model, images, variant)
    outputs = {
        "boxes": found.xyxy.numpy() * np.tile(np.divide(picture.size, size), 2),
        "scores": found.scores.numpy(),
        "class_ids": class_ids(spec, variant)[found.labels.numpy()],
    } | ({} if found.masks is None else {"masks": found.masks.numpy()})
    if class_thresholds is None:
        return outputs
    is_kept = outputs["scores"] >= class_thresholds[found.labels.numpy()]
    if not variant.nms:
        return outputs | {"scores": outputs["scores"] * is_kept}
    return {name: values[is_kept] for name, values in outputs.items()}


def _on_canvas(picture: Image.Image, resize: Resize) -> tuple[NDArray[Any], tuple[int, int]]:
    """The padded pixels, and the picture's width and height among them."""
    size = resize.fitted(*picture.size)
    if resize.is_pointwise:
        pixels = resampled(picture, (0, 0, *picture.size), size)
    else:
        pixels = _resized(picture, size)
    canvas = np.zeros((*resize.canvas([size])[::-1], 3), pixels.dtype)
    canvas[: size[1], : size[0]] = pixels
    return canvas, size


def _resized(picture: Image.Image, size: tuple[int, int]) -> NDArray[Any]:
    """onnxruntime rounds a few pixels the other way, which is enough to move a DETR's weakest
    guesses. So its pixels are taken wherever they are within a level of Pillow's on each axis.
    """
    session = onnxruntime.InferenceSession(resizer().SerializeToString(), providers=_PROVIDERS)
    inputs = {"images": np.asarray(picture)[None], "resized_size": np.array(size[::-1], np.int64)}
    ((theirs,),), ours = session.run(None, inputs), np.asarray(picture.resize(size, _FILTER))
    return np.where(np.abs(theirs.astype(np.int16) - ours) <= 2, theirs, ours)
