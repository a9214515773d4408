"""Translate `data_augmentation_options`. We compose them into one warp, so order is ignored."""

from steadydet.config.blocks import Block
from steadydet.config.translation import NO_AUGMENTATION

_CHANCES = {
    "random_horizontal_flip": ("flip", 0.5),
    "random_vertical_flip": ("vertical_flip", 0.5),
    "random_rotation90": ("rotate90", 0.5),
    "random_rgb_to_gray": ("grey", 0.1),
}
_FACTORS = {  # Each step's setting, then the fields of its range with their defaults.
    "random_adjust_contrast": ("contrast", {"min_delta": 0.8, "max_delta": 1.25}),
    "random_adjust_saturation": ("saturation", {"min_delta": 0.8, "max_delta": 1.25}),
    "random_pixel_value_scale": ("brightness", {"minval": 0.9, "maxval": 1.1}),
}
_SSD_COVERS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)
_SSD_CROPS = ("ssd_random_crop", "ssd_random_crop_pad", "ssd_random_crop_fixed_aspect_ratio")
_CROPS = (*_SSD_CROPS, "random_crop_image")
_ZOOMS = ("random_scale_crop_and_pad_to_square", "random_square_crop_by_scale")
_PADS = {"random_absolute_pad_image": 0.75, "random_pad_image": 0.5}  # The zoom that stands in.


def translate_augmentation(training: Block) -> None:
    for option in training.each("data_augmentation_options"):
        option.mark_if_empty()
        for step in option.blocks():
            step.mark("not-needed", "there are no keypoints.", "keypoint_flip_permutation")
            if amounts := _amounts(step):
                _add_amounts(step, amounts)
            else:
                _translate_geometry(step)


def _amounts(step: Block) -> dict[str, float]:
    """The chances and the largest colour changes that a step sets. Empty for a crop or a zoom."""
    if step.name in _CHANCES:
        key, default = _CHANCES[step.name]
        return {key: step.get("probability", default)}
    if step.name in _FACTORS:
        key, defaults = _FACTORS[step.name]
        low, high = (step.get(field, default) for field, default in defaults.items())
        if abs(low + high - 2) > 0.1:
            step.mark("substituted", "the range keeps its width, but is centred on no change.")
        return {key: min(abs(high - low) / 2, 1)}
    if step.name == "random_adjust_hue":
        return {"hue": step.get("max_delta", 0.02)}
    if step.name == "random_adjust_brightness":
        # TensorFlow adds a share of white. We multiply, which takes twice the amount at mid-grey.
        return {"brightness": min(2 * step.get("max_delta", 0.2), 1)}
    if step.name == "random_distort_color":
        step.mark("not-needed", "colour changes are made in one pass.", "color_ordering")
        return {"brightness": 0.25, "saturation": 0.5, "contrast": 0.5, "hue": 0.2}
    return {}


def _add_amounts(step: Block, amounts: dict[str, float]) -> None:
    earlier = {key: step.settings.get(f"augment.{key}", 0) for key in amounts}
    if any(earlier.values()):
        step.mark("substituted", "two steps make the same kind of change, so the larger is used.")
    for key, amount in amounts.items():
        step.put(f"augment.{key}", max(amount, earlier[key]))


def _translate_geometry(step: Block) -> None:
    scale = step.settings["augment.scale"]
    is_second_cut = step.name in _CROPS and "augment.cut" in step.settings
    if is_second_cut or (step.name in _ZOOMS and scale != NO_AUGMENTATION["augment.scale"]):
        step.mark("unsupported", "only the first crop and the first zoom are made.")
    elif step.name in _SSD_CROPS:
        if step.name != _SSD_CROPS[0] or step.has("operations"):
            step.mark("substituted", "SSD's usual random crop is used instead.")
        step.put("augment.cut", 0.85)
        step.put("augment.cut_cover", _SSD_COVERS)
    elif step.name == "random_crop_image":
        note = "an object with under a fifth of it left is neither object nor background."
        step.mark("substituted", note, "overlap_thresh", "clip_boxes")
        areas = max(step.get("min_area", 0.1), 0.01), step.get("max_area", 1.0)
        aspects = step.get("min_aspect_ratio", 0.75), step.get("max_aspect_ratio", 1.33)
        step.put("augment.cut_area", areas, "min_area", "max_area")
        step.put("augment.cut_aspect", aspects, "min_aspect_ratio", "max_aspect_ratio")
        step.put("augment.cut_cover", [step.get("min_object_covered", 1.0)], "min_object_covered")
        step.put("augment.cut", 1 - step.get("random_coef", 0.0))
    elif step.name == "random_scale_crop_and_pad_to_square":
        step.mark("not-needed", "the resizer gives the size.", "output_size")
        step.put("augment.scale", (step.get("scale_min", 0.1), step.get("scale_max", 2.0)))
        step.settings["augment.scale_draw"] = "uniform"
    elif step.name == "random_square_crop_by_scale":
        step.mark("substituted", "a zoom of the same range is used instead.")
        sides = step.get("scale_max", 1.3), step.get("scale_min", 0.6)
        step.put("augment.scale", [1 / max(side, 0.01) for side in sides])
    elif step.name in _PADS:
        step.mark("substituted", "zooming out is used instead.")
        step.put("augment.scale", (min(scale[0], _PADS[step.name]), scale[1]))
    elif step.name in ("random_image_scale", "random_resize_method"):
        step.mark("not-needed", "the resizer would undo this step.")
    else:
        step.mark("unsupported", "this augmentation is left out.")
