"""The shapes of the tensors in a weights file. Imports no torch, and reads no tensor."""

import pickletools
import zipfile
from pathlib import Path

from safetensors import safe_open

from steadydet.core.sizes import MIB

Shapes = dict[str, tuple[int, ...]]


def stored_shapes(path: Path) -> Shapes:
    """Empty for a faulty file, whose fault is reported when its tensors are read."""
    try:
        if zipfile.is_zipfile(path):
            return _pickled_shapes(path)
        with safe_open(path, "numpy") as file:
            return {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    except Exception:
        return {}


def _pickled_shapes(path: Path) -> Shapes:
    """The pickle is listed, not loaded. A tensor's name is followed by its storage, its offset
    and its shape.
    """
    with zipfile.ZipFile(path) as archive:
        (index,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(index) as stream:
            codes = pickletools.genops(stream.read(16 * MIB))
    shapes: Shapes = {}
    name = ""
    numbers: list[int] | None = None
    for code, value, _ in codes:
        if code.name == "BINUNICODE" and "." in str(value):
            name = str(value).removeprefix("module.")
        elif code.name == "BINPERSID":
            numbers = []
        elif numbers is not None and isinstance(value, int) and "INT" in code.name:
            numbers.append(value)
        elif numbers is not None and "TUPLE" in code.name:
            shapes.setdefault(name, tuple(numbers[1:]))
            numbers = None
    return shapes
