"""The kinds of value that settings take, and how each is read from text."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PlainSerializer,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
)

from steadydet.core.sizes import parse_bytes
from steadydet.core.urls import is_url


def _bytes(value: Any) -> Any:
    return parse_bytes(value) if isinstance(value, str) else value


def _list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _numbers(value: Any) -> Any:
    return re.split(r"\s*,\s*", value.strip()) if isinstance(value, str) else _list(value)


def _pair(value: Any) -> Any:
    parts = _numbers(value)
    return [parts[0], parts[0]] if len(parts) == 1 else parts


def _ascending(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("the smaller number comes first")
    return pair


def _metric(value: str) -> str:
    if not re.fullmatch(r"(bbox\.|segm\.)?(AP(50|75|s|m|l)?|AR(1|10|100|s|m|l))", value):
        raise ValueError("name a figure such as AP, AP50 or AR100; bbox. or segm. may precede it")
    return value


def _at_most_one(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[1] > 1:
        raise ValueError("these are shares, so at most 1")
    return pair


def _at_least_one(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] < 1 or pair[1] > 64:
        raise ValueError("these are multiples of the image's sides, from 1 to 64")
    return pair


def _triple(value: Any) -> Any:
    parts = _numbers(value)
    return [parts[0]] * 3 if len(parts) == 1 else parts


def _pattern(value: str) -> str:
    try:
        re.compile(value)
    except re.error as error:
        raise ValueError(f"this is not a regular expression ({error})") from None
    return value


def _tested_metric(value: str) -> str:
    if not re.fullmatch(r"(bbox\.|segm\.)?AP(50|75)?", value):
        raise ValueError("name AP, AP50 or AP75; bbox. or segm. may precede it")
    return value


def _amount(value: float) -> float:
    if value > 1 and value % 1:
        raise ValueError("give a number of images, or a share under 1")
    return value


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def _location(value: Any) -> Path | str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("should be a path")
    return value if is_url(value) else Path(value)


def _locations(value: Any) -> Any:
    members = tuple(map(_location, _list(value)))
    if not members:
        raise ValueError("should name a path")
    return members if len(members) > 1 else members[0]


def _as_text(value: Any) -> Any:
    return list(map(str, value)) if isinstance(value, tuple) else str(value)


def _local(value: Any) -> Any:
    if is_url(value):
        raise ValueError("this must be a folder on this machine; a mounted bucket will do")
    return value


LocalPath = Annotated[Path, BeforeValidator(_local)]
_AS_TEXT = PlainSerializer(_as_text, when_used="json")
Location = Annotated[Path | str, PlainValidator(_location), _AS_TEXT]
Locations = Annotated[Path | str | tuple[Path | str, ...], PlainValidator(_locations), _AS_TEXT]
Bytes = Annotated[PositiveInt, BeforeValidator(_bytes)]
Share = Annotated[float, Field(ge=0, le=1)]
Shares = Annotated[tuple[Share, ...], BeforeValidator(_numbers)]
Count = Annotated[int, Field(ge=0)]
Side = Annotated[int, Field(ge=32, le=16_384)]
Size = Annotated[tuple[Side, Side], BeforeValidator(_pair), AfterValidator(_ascending)]
Range = Annotated[
    tuple[PositiveFloat, PositiveFloat], BeforeValidator(_pair), AfterValidator(_ascending)
]
Width = Annotated[int, Field(ge=8, le=4096, multiple_of=8)]
Factors = Annotated[
    tuple[PositiveFloat, ...], BeforeValidator(_numbers), Field(min_length=1, max_length=16)
]
Levels = Annotated[
    tuple[Annotated[int, Field(ge=2, le=5)], Annotated[int, Field(ge=5, le=7)]],
    BeforeValidator(_pair),
]
Pattern = Annotated[str, AfterValidator(_pattern)]
Level = Annotated[int, Field(ge=0, le=255)]
Layers = Annotated[int, Field(ge=1, le=32)]
BatchScale = Annotated[float, Field(ge=0.1, le=4)]
Stoppable = Literal["colour", "zoom_out", "iou_crop", "flip"]
MaxDets = Annotated[int, Field(ge=1, le=65_535)]
Protocol = Literal["coco", "voc07", "voc"]
MetricName = Annotated[str, AfterValidator(_metric)]
Amount = Annotated[PositiveFloat, AfterValidator(_amount)]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
Counts = Annotated[tuple[Count, ...], BeforeValidator(_numbers)]
Rates = Annotated[tuple[NonNegativeFloat, ...], BeforeValidator(_numbers)]
ShareRange = Annotated[Range, AfterValidator(_at_most_one)]
ZoomRange = Annotated[Range, AfterValidator(_at_least_one)]
Colour = Annotated[tuple[Level, Level, Level], BeforeValidator(_triple)]
Stoppables = Annotated[tuple[Stoppable, ...], BeforeValidator(_numbers)]
BatchScales = Annotated[tuple[BatchScale, ...], BeforeValidator(_numbers)]
Means = Annotated[tuple[float, float, float], BeforeValidator(_triple)]
Deviations = Annotated[tuple[PositiveFloat, PositiveFloat, PositiveFloat], BeforeValidator(_triple)]
Texts = Annotated[tuple[str, ...], BeforeValidator(_list)]
Text = Annotated[str, BeforeValidator(_text)]
Patterns = Annotated[tuple[Pattern, ...], BeforeValidator(_list)]
TestedMetric = Annotated[str, AfterValidator(_tested_metric)]
