"""Load a trained detector's weights into a model, which may have other classes."""

from torch import Tensor

from steadydet.core.errors import InputError, plural
from steadydet.core.reporter import Reporter
from steadydet.models.detector import Detector
from steadydet.models.spec import ModelSpec
from steadydet.models.weights.files import Weights


def transfer(model: Detector, weights: Weights, source: ModelSpec, reporter: Reporter) -> None:
    """`source` describes the model that `weights` belong to."""
    spec, tensors = model.spec, model.adapted(dict(weights.tensors), source)
    fresh, known = model.state_dict(), model.known_classes(source.classes)
    assert any(key.startswith(model.class_layers) for key in fresh), "class_layers names no layer"
    for key in tensors.keys() & fresh.keys() if source.classes != spec.classes else ():
        if key.startswith(model.class_layers):
            lag = _new_class_lag(model, key) if weights.is_checkpoint and known else None
            tensors[key] = _class_rows(
                model, fresh[key], tensors[key], known, len(source.classes), lag
            )
    optional = model.optional_layers + (model.mask_layers if source.masks != spec.masks else ())
    if fault := _load(model, tensors, optional + weights.untrained):
        raise InputError(
            f"{weights.path} does not match {spec.name} ({fault}). Use the config that it was "
            f"trained with, remove the {spec.parsed_name.family.section}.* settings that change "
            "its shape, or choose other --weights. With a pipeline.config, add "
            f"--model {spec.name}."
        )
    if spec.masks and not source.masks:
        reporter.note(f"{weights.path} has no mask head, so the mask head starts untrained.")
    if source.classes != spec.classes:
        reporter.note(
            f"Kept everything from {weights.path} but the last layers' rows for "
            f"{plural(len(spec.classes) - len(known), 'new class')}. Those weights already know "
            f"{plural(len(known), 'class')}, out of their {len(source.classes):,}."
        )


def _load(model: Detector, tensors: dict[str, Tensor], optional: tuple[str, ...]) -> str | None:
    """Returns the first mismatch, if any. Keys that contain an `optional` text are excused."""
    try:
        missing, surplus = (
            [key for key in keys if not any(part in key for part in optional)]
            for keys in model.load_state_dict(tensors, strict=False)
        )
    except RuntimeError as error:  # After a heading, it has a line for each wrong shape.
        if "size mismatch" not in str(error):  # Copying failed, as when memory runs out.
            raise
        missing, surplus = [], [line.strip() for line in str(error).splitlines()[1:]]
    if missing:
        return f"it lacks {missing[0]}"
    return f"this does not fit: {surplus[0]}" if surplus else None


def _new_class_lag(model: Detector, key: str) -> float | None:
    """None unless classes compete in this layer. Only a bias takes the lag."""
    lags = (lag for part, lag in model.competing_layers.items() if part in key)
    return next((lag if key.endswith("bias") else 0.0 for lag in lags), None)


def _class_rows(
    model: Detector,
    fresh: Tensor,
    trained: Tensor,
    known: dict[int, int],
    trained_classes: int,
    lag: float | None,
) -> Tensor:
    """A copy of the `fresh` layer, with the `trained` rows of the background and known classes.

    With a `lag`, new classes start that far under the known ones' mean.
    """
    classes, first = len(model.spec.classes), int(model.has_background)
    slots = {label + first: source_label + first for label, source_label in known.items()}
    if model.has_background:
        slots[0] = 0
    elif model.background_last and len(fresh) > classes:
        slots[-1] = -1
    counts = [count + len(slots) - len(known) for count in (classes, trained_classes)]
    if fresh.shape[1:] != trained.shape[1:] or len(fresh) * counts[1] != len(trained) * counts[0]:
        return trained  # Loading this layer will report the mismatch.
    merged = fresh.clone()
    merged_slots, trained_slots = (
        rows.unflatten(0, (-1, count)).transpose(0, 1)
        if model.rows_by_anchor
        else rows.unflatten(0, (count, -1))
        for rows, count in zip((merged, trained), counts, strict=True)
    )
    merged_slots[list(slots)] = trained_slots[list(slots.values())].to(merged.dtype)
    if lag is not None:
        new_slots = [label + first for label in range(classes) if label not in known]
        merged_slots[new_slots] = merged_slots[[label + first for label in known]].mean(0) - lag
    return merged
