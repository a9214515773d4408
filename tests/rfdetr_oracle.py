"""The rfdetr package's models and losses, with random weights, and batches in its form."""

import torch
from PIL import Image
from rfdetr import config
from rfdetr.models.lwdetr import build_criterion_from_config, build_model_from_config

from steadydet.models.weights.files import read_weights

# Importing rfdetr changes these two defaults for the whole process.
torch.set_float32_matmul_precision("highest")
Image.MAX_IMAGE_PIXELS = 2**30 // 12

CONFIGS = {
    "rfdetr-n": config.RFDETRNanoConfig,
    "rfdetr-s": config.RFDETRSmallConfig,
    "rfdetr-seg-n": config.RFDETRSegNanoConfig,
    "rfdetr-seg-s": config.RFDETRSegSmallConfig,
}


def their_model(name, **changes):
    """The model has one class slot more than `num_classes`. Also returns its loss function."""
    torch.manual_seed(0)
    settings = CONFIGS[name](pretrain_weights=None, num_classes=2, device="cpu", **changes)
    kind = config.SegmentationTrainConfig if "seg" in name else config.TrainConfig
    recipe = kind(dataset_dir=".", output_dir=".", cls_loss_coef=1.0)
    criterion, _ = build_criterion_from_config(settings, recipe)

    def losses(outputs, targets):
        terms = criterion(outputs, targets)
        return {key: weight * terms[key] for key, weight in criterion.weight_dict.items()}

    return build_model_from_config(settings, recipe), losses


def as_weights(model, file, **beside):
    torch.save({"model": model.state_dict()} | beside, file)
    return read_weights(file)


def their_targets(samples):
    """Each box must have whole corners."""
    targets = []
    for sample in samples:
        height, width, _ = sample.pixels.shape
        xyxy, labels, grids = map(torch.from_numpy, sample.targets[:3])
        shares = xyxy / torch.tensor([width, height] * 2)
        boxes = torch.cat([(shares[:, :2] + shares[:, 2:]) / 2, shares[:, 2:] - shares[:, :2]], 1)
        targets.append({"boxes": boxes, "labels": labels})
        if grids.shape[1]:
            masks = targets[-1]["masks"] = torch.zeros(len(xyxy), height, width, dtype=torch.bool)
            for mask, grid, (x0, y0, x1, y1) in zip(masks, grids, xyxy.int().tolist(), strict=True):
                cells, sides = grid[None, None].float(), (y1 - y0, x1 - x0)
                stretched = torch.nn.functional.interpolate(cells, sides, mode="nearest-exact")
                mask[y0:y1, x0:x1] = stretched[0, 0]
    return targets
