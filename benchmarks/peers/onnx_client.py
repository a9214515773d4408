"""Use an exported file as its users do: onnxruntime, Pillow, numpy and the file's own metadata."""

import json

import numpy as np
import onnxruntime
from PIL import Image


class Detector:
    def __init__(self, file):
        self._session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        recorded = self._session.get_modelmeta().custom_metadata_map
        self._facts = {key: json.loads(value) for key, value in recorded.items()}
        self._masks = self._facts["masks"]

    def __call__(self, path):
        """Yields (xyxy, score, class id, a bitmap of the image's size or None)."""
        image = Image.open(path).convert("RGB")
        boxes, scores, ids, *masks = self._outputs(image)
        rows = range(len(boxes))
        if self._facts["nms_iou"]:
            rows = suppressed(boxes, scores, ids, self._facts["nms_iou"], self._facts["max_dets"])
        for row in rows:
            mask = self._pasted(masks[0][row], boxes[row], image.size) if masks else None
            yield boxes[row].tolist(), float(scores[row]), ids[row : row + 1].tolist()[0], mask

    def _outputs(self, image):
        """In a batch, the image comes last, after mirrored copies of it."""
        if not (count := self._facts["batch"]):
            return self._session.run(None, {"image": np.asarray(image)})
        count, size = 2 if count == "dynamic" else count, image.size
        preprocessing = self._facts["preprocessing"]
        if canvases := preprocessing.get("canvas"):
            short, long = preprocessing["size"]
            scale = min(short / min(size), long / max(size))
            size = [max(round(side * scale), 1) for side in size]
            if preprocessing["resize"] != "fit":
                size = (long, short) if preprocessing["resize"] == "stretch" else (short, long)
        pixels = np.asarray(image.resize(size, Image.BILINEAR))
        inputs = {"images": np.stack([pixels[:, ::-1]] * (count - 1) + [pixels])}
        if canvases:
            right = min(width - size[0] for width in canvases["widths"] if width >= size[0])
            below = min(height - size[1] for height in canvases["heights"] if height >= size[1])
            margins = (0, 0), (0, below), (0, right), (0, 0)
            inputs["images"] = np.pad(inputs["images"], margins).astype(np.float32)
            inputs["sizes"] = np.float32([size[::-1]] * count)
        boxes, *others, image_indices = self._session.run(None, inputs)
        boxes *= np.tile(np.divide(image.size, size), 2)
        return [column[image_indices == count - 1] for column in (boxes, *others)]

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


def suppressed(boxes, scores, ids, iou, most):
    """The rows that NMS leaves within each class, for a file made with --no-nms."""
    rows, kept = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores)], []
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    while len(rows) and len(kept) < most:
        best, rows = rows[0], rows[1:]
        kept.append(best)
        corners = np.maximum(boxes[best, :2], boxes[rows, :2])
        shared = (np.minimum(boxes[best, 2:], boxes[rows, 2:]) - corners).clip(0).prod(axis=1)
        overlaps = shared > iou * (areas[best] + areas[rows] - shared)
        rows = rows[~(overlaps & (ids[rows] == ids[best]))]
    return kept
