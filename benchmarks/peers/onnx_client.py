"""Use an exported file as its users do: onnxruntime, Pillow, numpy and the file's own metadata."""

import json

import numpy as np
import onnxruntime
from PIL import Image


class Detector:
    def __init__(self, file):
        self._session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        recorded = self._session.get_modelmeta().custom_metadata_map
        self._masks = json.loads(recorded["masks"])

    def __call__(self, path):
        """Yields (xyxy, score, class id, a bitmap of the image's size or None)."""
        image = Image.open(path).convert("RGB")
        boxes, scores, ids, *masks = self._session.run(None, {"image": np.asarray(image)})
        for row, box in enumerate(boxes):
            mask = self._pasted(masks[0][row], box, image.size) if masks else None
            yield box.tolist(), float(scores[row]), ids[row : row + 1].tolist()[0], mask

    def _pasted(self, grid, box, size):
        """Paste a mask as docs/export.md shows. `whole_pixels` rounds as torchvision does."""
        if self._masks.get("on_corners"):
            return self._pasted_on_corners(grid, box, size)
        padded = np.pad(grid, 1)
        centre, half = (box[2:] + box[:2]) / 2, (box[2:] - box[:2]) / 2 * len(padded) / len(grid)
        corner, extent = centre - half, 2 * half
        if self._masks["whole_pixels"]:
            corner = np.trunc(corner)
            extent = np.trunc(centre + half) - corner + 1
        (a, e), (c, f) = len(padded) / extent, -corner * len(padded) / extent
        soft = Image.fromarray(padded).transform(
            size, Image.AFFINE, (a, 0, c, 0, e, f), Image.BILINEAR
        )
        return np.asarray(soft) > self._masks["threshold"]

    def _pasted_on_corners(self, grid, box, size):
        """TensorFlow's way: the image's first and last pixels lie on its edges."""
        cells, weights = np.arange(len(grid)), []
        for axis, side in enumerate(size):
            shares = (np.linspace(0, side, side) - box[axis]) / (box[axis + 2] - box[axis])
            nearness = (1 - abs(shares[:, None] * cells[-1] - cells)).clip(0)
            weights.append(nearness * ((shares >= 0) & (shares <= 1))[:, None])
        return weights[1] @ grid @ weights[0].T > self._masks["threshold"]
