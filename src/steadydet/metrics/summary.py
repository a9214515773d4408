"""What a metric returns."""

from typing import NamedTuple

from steadydet.core.instances import Floats

UNDEFINED = -1.0  # As in pycocotools: there was no object to find.


class Summary(NamedTuple):
    overall: dict[str, float]
    per_class: list[dict[str, float]]
    objects: list[int]  # For each class, those that count.


def defined_mean(values: Floats) -> float:
    defined = values[values > UNDEFINED]
    return float(defined.mean()) if defined.size else UNDEFINED
