"""`data_augmentation_options`. Ours are composed into one warp, so their order does not count."""

from steadydet.config.blocks import Block

_CHANCES = {
    "random_horizontal_flip": ("flip", 0.5),
    "random_vertical_flip": ("vertical_flip", 0.5),
    "random_rotation90": ("rotate90", 0.5),
    "random_rgb_to_gray": ("grey", 0.1),
}
_FACTORS = {  # Ours, their two fields, and their defaults.
    "random_adjust_contrast": ("contrast", "delta", 0.8, 1.25),
    "random_adjust_saturation": ("saturation", "delta", 0.8, 1.25),
    "random_pixel_value_scale": ("brightness", "", 0.9, 1.1),
}
_SSD_COVERS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)
_SSD_CROPS = ("ssd_random_crop", "ssd_random_crop_pad", "ssd_random_crop_fixed_aspect_ratio")
_ZOOMS = ("random_scale_crop_and_pad_to_square", "random_square_crop_by_scale")
_PADS = ("random_absolute_pad_image", "random_pad_image")
_NONE = {"flip": 0.0, "scale": (1.0, 1.0)} | dict.fromkeys(
    ("brightness", "contrast", "saturation", "hue"), 0.0
)


def translate_augmentation(training: Block) -> None:
    for key, value in _NONE.items():
        training.ledger.put(f"augment.{key}", value)
    for option in training.each("data_augmentation_options"):
        option.mark_if_empty("not-needed", "it is empty.")
        for step in option.blocks():
            step.mark("not-needed", "there are no keypoints.", "keypoint_flip_permutation")
            if amounts := _amounts(step):
                _add_amounts(step, amounts)
            else:
                _geometry(step)


def _amounts(step: Block) -> dict[str, float]:
    """Chances, and the largest changes of colour."""
    if step.name in _CHANCES:
        key, default = _CHANCES[step.name]
        return {key: step.get("probability", default)}
    if step.name in _FACTORS:
        key, suffix, low, high = _FACTORS[step.name]
        names = (f"min_{suffix}", f"max_{suffix}") if suffix else ("minval", "maxval")
        low, high = step.get(names[0], low), step.get(names[1], high)
        if abs(low + high - 2) > 0.1:
            step.mark("substituted", "a range as wide, but centred on no change, stands in for it.")
        return {key: min(abs(high - low) / 2, 1)}
    if step.name == "random_adjust_hue":
        return {"hue": step.get("max_delta", 0.02)}
    if step.name == "random_adjust_brightness":
        # Theirs is added, as a share of white. Ours multiplies, so at mid-grey it takes twice that.
        return {"brightness": min(2 * step.get("max_delta", 0.2), 1)}
    if step.name == "random_distort_color":
        step.mark("not-needed", "colour changes are made in one pass.", "color_ordering")
        return {"brightness": 0.25, "saturation": 0.5, "contrast": 0.5, "hue": 0.2}
    return {}


def _add_amounts(step: Block, amounts: dict[str, float]) -> None:
    earlier = {key: step.ledger.result.settings.get(f"augment.{key}", 0) for key in amounts}
    if any(earlier.values()):
        step.mark("substituted", "of two changes of one kind, the larger is made.")
    for key, amount in amounts.items():
        step.put(f"augment.{key}", max(amount, earlier[key]))


def _geometry(step: Block) -> None:
    settings = step.ledger.result.settings
    is_second_cut = step.name in (*_SSD_CROPS, "random_crop_image") and "augment.cut" in settings
    if is_second_cut or (step.name in _ZOOMS and settings["augment.scale"] != _NONE["scale"]):
        step.mark("unsupported", "only the first crop and the first zoom are made.")
    elif step.name in _SSD_CROPS:
        if step.name != _SSD_CROPS[0] or step.has("operations"):
            step.mark("substituted", "SSD's usual random crop stands in for it.")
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
        step.ledger.put("augment.scale_draw", "uniform")
    elif step.name == "random_square_crop_by_scale":
        step.mark("substituted", "a zoom of the same range stands in for it.")
        sides = step.get("scale_max", 1.3), step.get("scale_min", 0.6)
        step.put("augment.scale", [1 / max(side, 0.01) for side in sides])
    elif step.name in _PADS:
        step.mark("substituted", "zooming out stands in for it.")
        low, high = settings["augment.scale"]
        step.put("augment.scale", (min(low, 0.75 if step.name == _PADS[0] else 0.5), high))
    elif step.name in ("random_image_scale", "random_resize_method"):
        step.mark("not-needed", "the resizer would undo it.")
    else:
        step.mark("unsupported", "this augmentation is left out.")
