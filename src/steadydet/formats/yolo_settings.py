"""Ultralytics' data.yaml and Darknet's obj.data: where the splits are, and the class names."""

import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from steadydet.core.errors import InputError, brief, first_line
from steadydet.core.sizes import MIB
from steadydet.core.yaml_limits import TOO_DEEP, within_limits
from steadydet.formats.pairing import base_name, relocations
from steadydet.formats.parsing.text import filled_lines, head, lines

SUFFIXES = (".yaml", ".yml", ".data")
MAX_BYTES = 4 * MIB
MAX_VALUES = 200_000  # With every alias written out.
_SPLIT_KEYS = {"train": ["train"], "val": ["val", "valid", "validation"], "test": ["test"]}
_NAMES_KEY = re.compile(r"""(^|[{,]\s*)["']?(names|nc)["']?\s*[:=]""", re.M | re.I)
_NOTHING = ("", "~", "null", "None")


class YoloConfig(NamedTuple):
    splits: dict[str, list[str]]  # Folders or lists, as written.
    bases: list[Path]  # The folders that those paths may be relative to.
    names: dict[int, str] | Path | None  # The classes, or the file that lists them.
    keypoints: bool
    other_lists: list[str]  # CVAT's lists of subsets that are not train, val or test.


def is_config(path: Path) -> bool:
    """Tells a data set's settings from the training settings and model files beside them."""
    text = head(path, 1 << 16)
    is_model = re.search(r"^(backbone|head):", text, re.M)
    return bool(_NAMES_KEY.search(text)) and not is_model


def read_config(path: Path) -> YoloConfig:
    if os.path.isfile(path) and path.stat().st_size > MAX_BYTES:
        raise _wrong(path, f"it is over {MAX_BYTES // MIB} MiB, the limit")
    found = _darknet(path) if path.suffix.lower() == ".data" else _yaml(path)
    if not isinstance(found, dict):
        raise _wrong(path, "it holds no settings")
    settings = {key.strip().lower(): value for key, value in found.items()}
    splits = {}
    for split, keys in _SPLIT_KEYS.items():
        value: Any = next((settings[key] for key in keys if key in settings), [])
        if written := [text for text in _texts(path, split, value) if text not in _NOTHING]:
            splits[split] = written
    bases = [path.parent]
    for root in _texts(path, "path", settings.get("path", [])):
        starts = (path.parent, Path.cwd(), path.parent.parent / "datasets")
        tried = (start / os.path.expanduser(root.replace("\\", "/")) for start in starts)
        bases[:0] = filter(os.path.isdir, tried)
    known = {"names", *(key for keys in _SPLIT_KEYS.values() for key in keys)}
    others = (value for key, value in settings.items() if key not in known)
    lists = [value for value in others if isinstance(value, str) and value.endswith(".txt")]
    return YoloConfig(splits, bases, _names(path, settings), "kpt_shape" in settings, lists)


def has_keypoints(class_file: Path | None) -> bool:
    """Whether the file holds a pose data set's settings. A fault is shown when classes are read."""
    with suppress(InputError):
        if class_file and class_file.suffix.lower() in SUFFIXES:
            return read_config(class_file).keypoints
    return False


def _texts(path: Path, key: str, value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in values):
        raise _wrong(path, f"{key} must be text, or a list of texts")
    return [text.strip() for text in values]


def _names(path: Path, settings: dict[str, Any]) -> dict[int, str] | Path | None:
    names, count = settings.get("names") or "", settings.get("nc") or ""
    if count and not (isinstance(count, str) and re.fullmatch(r"\s*[0-9]{1,5}\s*", count)):
        raise _wrong(path, "nc must be the number of classes")
    if isinstance(names, str):
        if names in _NOTHING:
            return {index: f"class_{index}" for index in range(int(count))} if count else None
        folders = relocations(names.replace("\\", "/").rpartition("/")[0], [path.parent])
        files = (folder / base_name(names) for folder in folders)
        if file := next(filter(os.path.isfile, files), None):
            return file
        raise _wrong(path, f"names is {brief(names)}, which is neither a list nor a file near it")
    keys = list(names) if isinstance(names, dict) else list(map(str, range(len(names))))
    texts = _texts(path, "each name", list(names.values()) if isinstance(names, dict) else names)
    if odd := [key for key in keys if not re.fullmatch(r"[0-9]{1,9}", key)]:
        raise _wrong(path, f"names has the index {brief(odd[0])}, which is no whole number")
    if count and int(count) != len(texts):
        raise _wrong(path, f"nc is {int(count)}, but there are {len(texts):,} names")
    return dict(zip(map(int, keys), texts, strict=True))


def _darknet(path: Path) -> dict[str, str]:
    pairs = (line.partition("=") for _, line in filled_lines(path) if line[0] not in "#;")
    return {key: value.strip() for key, equals, value in pairs if equals}


def _yaml(path: Path) -> Any:
    """Every value stays text, so a class called `no` keeps its name. No tag is acted on."""
    import yaml  # Here, since loader workers import this module and need no YAML.

    text = "".join(line for _, line in lines(path)).expandtabs(2)
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    opened: list[set[str] | None] = []  # A mapping's keys.
    is_key: list[bool] = []
    try:
        for event in within_limits(yaml.parse(text, loader), MAX_VALUES, partial(_wrong, path)):
            if isinstance(event, yaml.CollectionEndEvent):
                opened.pop()
                is_key.pop()
            if not isinstance(event, yaml.NodeEvent):
                continue
            if opened and (keys := opened[-1]) is not None:
                is_key[-1] = not is_key[-1]
                if is_key[-1] and isinstance(event, yaml.ScalarEvent):
                    if event.value in keys:  # The last would win without a word.
                        raise _wrong(path, f"{brief(event.value)} is given twice")
                    keys.add(event.value)
            if isinstance(event, yaml.CollectionStartEvent):
                opened.append(set() if isinstance(event, yaml.MappingStartEvent) else None)
                is_key.append(False)
        return yaml.load(text, loader)
    except yaml.YAMLError as error:
        mark, cause = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        if "nesting" in str(cause):  # Newer parsers stop first.
            raise _wrong(path, TOO_DEEP) from None
        raise InputError(
            f"{path}{f', line {mark.line + 1:,}' if mark else ''}: broken YAML "
            f"({cause or first_line(error)}). Correct that place; a Windows path takes no quotes."
        ) from None


def _wrong(path: Path, cause: str) -> InputError:
    return InputError(f"{path}: {cause}. Correct it; a YOLO data set gives train, val and names.")
