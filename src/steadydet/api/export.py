"""`steadydet.export`: check the options and the budget, then hand over to a child process."""

import os
import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from steadydet.api.data_arguments import data_options
from steadydet.config.options import ExportOptions, Settings, read_options
from steadydet.core.errors import InputError, explained, pip_install
from steadydet.core.files import make_folder, whole_path
from steadydet.core.reporter import SILENT
from steadydet.formats.discovery.layout import Data, PathLike
from steadydet.inference.early_check import assumed_spec, checkpoint_spec, refuse_before_torch
from steadydet.inference.export_process import export_within
from steadydet.inference.export_task import ExportTask, rough_needs
from steadydet.memory.budget import ram_budget
from steadydet.memory.usage import held_bytes
from steadydet.models.exporting.variant import Variant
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
    batch: int | str | None = None,
    half: bool = False,
    int8: bool = False,
    nms: bool = True,
    runtime: str | None = None,
    data: Data | None = None,
    format: str | None = None,
    labels: PathLike | None = None,
    images: PathLike | None = None,
    remap: Sequence[str] | None = None,
    keep_class: Sequence[str] | None = None,
    rename_class: Sequence[str] | None = None,
    cache_dir: PathLike | None = None,
    ram: int | str | None = None,
    vram: int | str | None = None,
    device: str | None = None,
    set: Settings = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Write a run folder, a checkpoint or a hub model as one ONNX file.

    `batch` is a number of images or "dynamic", and `runtime` may be "tensorrt". `int8` is
    calibrated and scored on `data`, by default a run's validation images.

    The file appears only if onnxruntime and PyTorch give the same detections. An earlier export
    at `out` is replaced, but any other file there is refused.
    """
    Ranks.from_environment().refuse_several("export")
    given: dict[str, Any] = {"size": size, "max_dets": max_dets, "threshold": threshold}
    given |= {"batch": batch, "half": half or None, "int8": int8 or None, "runtime": runtime}
    given |= {"nms": None if nms else False, "labels": labels}
    given |= {"keep_class": keep_class or None, "rename_class": rename_class or None}
    given |= {"ram": ram, "vram": vram, "device": device}
    options, file = read_options(ExportOptions, given, set), Path(out).expanduser()
    variant = _variant(options)
    if not options.int8 and (data or format or images or remap or keep_class or rename_class):
        raise InputError("Only --int8 reads data. Add it, or leave out --data and its options.")
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if not find_spec(name)]:
        install = pip_install('"steadydet[onnx]"')
        raise InputError(f"Exporting needs {', '.join(missing)}. Run: {install}")
    _check_target(file)
    with Events(quiet=quiet) as events:
        if options.device not in ("auto", "cpu") or options.vram:
            events.note("Exporting uses no GPU. The file is the same for every device.")
        source, budget = os.fspath(model), ram_budget(options.ram, events)
        spec = assumed_spec(checkpoint_spec(source, options.pipeline_config), options)
        refuse_before_torch(budget, rough_needs(spec))
        reading = data_options(images, remap, cache_dir, labels, format, SILENT)
        make_folder(file.parent, "OUT.onnx")
        with explained(file, "cannot write it", "Choose another."), whole_path(file) as partial:
            partial.touch()  # Better to learn of a read-only folder now.
            work = source, partial, options, variant, data or None, reading
            facts = export_within(ExportTask(*work, budget, os.getpid(), held_bytes()), events)
            replaced = file.exists()
        return {"file": str(file), "bytes": file.stat().st_size, "replaced": replaced} | facts


def _variant(options: ExportOptions) -> Variant:
    if options.half and options.int8:
        raise InputError("A file has one precision. Give --half or --int8, not both.")
    variant = Variant(options.batch, nms=options.nms, tensorrt=options.runtime == "tensorrt")
    if options.half or options.int8:
        return variant._replace(precision="float16" if options.half else "int8")
    return variant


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
