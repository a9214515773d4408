"""The kinds of value that settings take, and how each is read from text."""

import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
)

from steadydet.core.sizes import parse_bytes
from steadydet.core.urls import is_url

Item = TypeVar("Item")
_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}


def _bytes(value: Any) -> Any:
    return parse_bytes(value) if isinstance(value, str) else value


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    part = r"(\d{1,9}(?:\.\d+)?) ?(d|h|min|m|s) ?"
    if not re.fullmatch(f"(?:{part}){{1,4}}", text := value.strip().lower()):
        raise ValueError("write a time with its unit, like 90s, 30m or 1h30m")
    return sum(float(count) * _SECONDS[unit[0]] for count, unit in re.findall(part, text))


def _tile(side: int) -> int:
    if side and not 32 <= side <= 16_384:
        raise ValueError("a tile has 32 to 16,384 pixels on a side, and 0 means no tiles")
    return side


def _list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _split_at_commas(value: Any, repeats: int = 1) -> Any:
    """A single item is repeated, so that one number can stand for a pair or a triple."""
    items = re.split(r"\s*,\s*", value.strip()) if isinstance(value, str) else _list(value)
    return items * repeats if len(items) == 1 else items


def _ascending(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("the smaller number comes first")
    return pair


def _metric(value: str) -> str:
    if not re.fullmatch(r"(bbox\.|segm\.)?(AP(50|75|s|m|l)?|AR(1|10|100|s|m|l))", value):
        raise ValueError("name a figure such as AP, AP50 or AR100; bbox. or segm. may precede it")
    return value


def _tested_metric(value: str) -> str:
    if not re.fullmatch(r"(bbox\.|segm\.)?AP(50|75)?", value):
        raise ValueError("name AP, AP50 or AP75; bbox. or segm. may precede it")
    return value


def _pattern(value: str) -> str:
    try:
        re.compile(value)
    except re.error as error:
        raise ValueError(f"this is not a regular expression ({error})") from None
    return value


def _amount(value: float) -> float:
    if value > 1 and value % 1:
        raise ValueError("give a number of images, or a share under 1")
    return value


def _threshold(value: Any) -> Any:
    if value == "best":
        return value
    with suppress(TypeError, ValueError):
        if 0 <= float(value) <= 1:
            return float(value)
    raise ValueError("give a score from 0 to 1, or best")


def _batch_axis(value: Any) -> Any:
    if value == "dynamic":
        return value
    if re.fullmatch(r"[1-9]\d{0,3}", str(value)):
        return int(value)
    raise ValueError("give a number of images from 1 to 9,999, or dynamic")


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
OneOrMany = Annotated[tuple[Item, ...], BeforeValidator(_list)]
CommaList = Annotated[tuple[Item, ...], BeforeValidator(_split_at_commas)]
_AS_PAIR = BeforeValidator(partial(_split_at_commas, repeats=2))
Range = Annotated[tuple[Item, Item], _AS_PAIR, AfterValidator(_ascending)]
Triple = Annotated[tuple[Item, Item, Item], BeforeValidator(partial(_split_at_commas, repeats=3))]

Bytes = Annotated[PositiveInt, BeforeValidator(_bytes)]
Share = Annotated[float, Field(ge=0, le=1)]
Threshold = Annotated[float | Literal["best"], BeforeValidator(_threshold)]
PositiveShare = Annotated[float, Field(gt=0, le=1)]
Count = Annotated[int, Field(ge=0)]
Side = Annotated[int, Field(ge=32, le=16_384)]
Size = Range[Side]
Tile = Annotated[int, AfterValidator(_tile)]
_WITH_UNIT = PlainSerializer(lambda seconds: f"{round(seconds, 3):.12g}s", when_used="json")
Duration = Annotated[float, Field(ge=1, lt=1e9), BeforeValidator(_seconds), _WITH_UNIT]
Width = Annotated[int, Field(ge=8, le=4096, multiple_of=8)]
Factors = Annotated[CommaList[PositiveFloat], Field(min_length=1, max_length=16)]
Levels = Annotated[
    tuple[Annotated[int, Field(ge=2, le=5)], Annotated[int, Field(ge=5, le=7)]], _AS_PAIR
]
Pattern = Annotated[str, AfterValidator(_pattern)]
Layers = Annotated[int, Field(ge=1, le=32)]
MaxDets = Annotated[int, Field(ge=1, le=65_535)]
Protocol = Literal["coco", "voc07", "voc"]
MetricName = Annotated[str, AfterValidator(_metric)]
Amount = Annotated[PositiveFloat, AfterValidator(_amount)]  # A number of images, or a share.
Text = Annotated[str, BeforeValidator(_text)]
TestedMetric = Annotated[str, AfterValidator(_tested_metric)]
BatchAxis = Annotated[int | Literal["dynamic"], BeforeValidator(_batch_axis)]
