"""`steadydet.export`: check the options and the budget, then hand over to a child process."""

import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from steadydet.config.options import ExportOptions, Settings, read_options
from steadydet.core.errors import InputError, explained, pip_install
from steadydet.core.files import make_folder, whole_path
from steadydet.formats.discovery.layout import PathLike
from steadydet.inference.early_check import assumed_spec, checkpoint_spec, refuse_before_torch
from steadydet.inference.export_budget import rough_needs
from steadydet.inference.export_process import export_within
from steadydet.memory.budget import ram_budget
from steadydet.report.events import Events
from steadydet.runtime.ranks import Ranks

# An ONNX file starts with its IR version and the name of the program that wrote it.
_OUR_HEADER = re.compile(rb"\x08.\x12\x09steadydet", re.DOTALL)


def export(
    model: PathLike,
    out: PathLike,
    *,
    size: int | str | tuple[int, int] | None = None,
    max_dets: int | None = None,
    threshold: float | str | None = None,
    labels: PathLike | None = None,
    ram: int | str | None = None,
    vram: int | str | None = None,
    device: str | None = None,
    set: Settings = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Write a run folder, a checkpoint or a hub model as one ONNX file, for images of any size.

    The file appears only if onnxruntime and PyTorch give the same detections. An earlier export
    at `out` is replaced, but any other file there is refused.
    """
    Ranks.from_environment().refuse_several("export")
    given: dict[str, Any] = {"size": size, "max_dets": max_dets, "threshold": threshold}
    given |= {"ram": ram, "vram": vram, "device": device}
    options, file = (
        read_options(ExportOptions, given | {"labels": labels}, set),
        Path(out).expanduser(),
    )
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if not find_spec(name)]:
        install = pip_install('"steadydet[onnx]"')
        raise InputError(f"Exporting needs {', '.join(missing)}. Run: {install}")
    _check_target(file)
    with Events(quiet=quiet) as events:
        if options.device not in ("auto", "cpu") or options.vram:
            events.note("Exporting uses no GPU. The file is the same for every device.")
        budget = ram_budget(options.ram, events)
        spec = assumed_spec(checkpoint_spec(os.fspath(model), options.pipeline_config), options)
        refuse_before_torch(budget, rough_needs(spec))
        make_folder(file.parent, "OUT.onnx")
        with explained(file, "cannot write it", "Choose another."), whole_path(file) as partial:
            partial.touch()  # Better to learn of a read-only folder now.
            facts = export_within(os.fspath(model), partial, options, budget, events)
            replaced = file.exists()
        return {"file": str(file), "bytes": file.stat().st_size, "replaced": replaced} | facts


def _check_target(file: Path) -> None:
    if os.path.isdir(file) or file.suffix.lower() != ".onnx":
        raise InputError(f"{file}: name the file to write, ending in .onnx, like model.onnx.")
    try:
        with file.open("rb") as earlier:
            start = earlier.read(16)
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise InputError(f"{file}: cannot use this name ({error.strerror}).") from error
    if start and not _OUR_HEADER.match(start):
        raise InputError(
            f"{file} exists, and steadydet did not write it. Delete it, or choose another name."
        )
