"""What `eval` is asked to score. A run folder supplies what the options leave open. No torch."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from steadydet.config.load import load_config
from steadydet.config.options import EvalOptions
from steadydet.core.errors import InputError
from steadydet.data.combining.class_edits import ClassEdits
from steadydet.data.combining.joining import joined
from steadydet.data.dataset import Split, hold_out, open_split
from steadydet.data.finding.run_data import run_sources, scoring_sources
from steadydet.data.options import DataOptions
from steadydet.formats.discovery.layout import Data
from steadydet.formats.sources import Source
from steadydet.formats.split_names import split_of
from steadydet.inference.early_check import (
    assumed_spec,
    checkpoint_spec,
    early_parts,
    refuse_before_torch,
)
from steadydet.memory.budget import Budget
from steadydet.models.spec import ModelSpec
from steadydet.run_folder.folder import Record, RunFolder
from steadydet.runtime.forecast import Workload, measure_workload

CLASS_EDITS = ("keep_class", "rename_class")


@dataclass(frozen=True)
class EvalRequest:
    model: str
    split: Split
    options: EvalOptions

    def workload(self, spec: ModelSpec) -> Workload:
        return measure_workload(
            None, self.split, resize=spec.resizing, batch=1, masks=False, max_dets=spec.max_dets
        )

    def refuse_unless_torch_fits(self, ram: Budget, stored: ModelSpec | None = None) -> None:
        stored = stored or checkpoint_spec(self.model, self.options.pipeline_config)
        spec = assumed_spec(stored, self.options)
        refuse_before_torch(ram, early_parts(spec.parsed_name, self.workload(spec), copies=0))


def read_request(
    model: str,
    data: Data | None,
    where: DataOptions,
    options: EvalOptions,
    *,
    watch: bool = False,
    held_out: bool = False,
) -> EvalRequest:
    """With `held_out` or `watch`, naming a run's training file scores only its held-out images."""
    run = Path(model).expanduser()
    record = RunFolder(run).read() if run.is_dir() else None
    inherited_edits = [key for key in CLASS_EDITS if getattr(options, key) is None]
    if record:
        keys = ("crowds_are_objects", "protocol", "eval_pause", *CLASS_EDITS)
        inherited = {key: record.resolved.get(key) for key in keys}
        inherited["subset"] = record.resolved.get("eval_subset") if watch else None
        unset = {key: value for key, value in inherited.items() if getattr(options, key) is None}
        options = options.model_copy(update=unset)
    spec = record.model if record else None
    masks = spec is None or spec.masks
    where = replace(where, crowds_are_objects=bool(options.crowds_are_objects), masks=masks)
    edits = ClassEdits(options.keep_class, options.rename_class)
    is_validation = data is None and split_of(options.split or "val") == "val"
    if data is not None:
        known = record.data_digests.values() if record else ()
        sources = scoring_sources(data, where, known, options.split)
    elif record:
        sources, where = _sources_of_run(
            run, record, where, None if is_validation else options.split
        )
    else:
        raise InputError(f"{model} is not a run folder, so name the images to score with --data.")
    parts = [open_split(source, where) for source in sources]
    edits.refuse_unknown(parts, excused=inherited_edits)
    split = joined([edits.applied_to(part, where.reporter) for part in parts], where.reporter)
    if record and record.data_digests["data"] == split.store.digest:
        if record.held_out and (is_validation or ((watch or held_out) and not options.split)):
            split = hold_out(split, record.resolved["val_split"])[1]
        elif not is_validation:
            where.reporter.note(
                f"{run} was trained on {split.source}, so these scores flatter it. "
                "`eval` without --data and --split scores its validation images."
            )
    has_label_map = where.labels and os.path.isfile(where.labels)
    options = options.model_copy(update={"labels": where.labels if has_label_map else None})
    return EvalRequest(model, split, options)


def _sources_of_run(
    run: Path, record: Record, where: DataOptions, split: str | None
) -> tuple[list[Source], DataOptions]:
    """The run's validation set, or another `split` of the data that it was trained on."""
    if not (record.data_digests["val"] or split):
        raise InputError(f"{run} has no validation set. Name the images to score with --data.")
    config = load_config(run / "config.yaml", {})
    val_images = None if record.held_out or split else config.val_images
    where = replace(
        where,
        images=where.images or val_images or config.images,
        format=where.format or config.format,
        remap=[*where.remap, *config.remap],
        cache_dir=where.cache_dir or config.cache_dir,
        labels=where.labels or (str(config.labels) if config.labels else None),
        val_labels=where.labels or (str(config.val_labels) if config.val_labels else None),
    )
    try:
        if split:
            return scoring_sources(config.data, where, record.data_digests.values(), split), where
        _, training, validation = run_sources(config.data, config.val, where, record.data_digests)
        if not record.held_out:
            where = replace(where, labels=where.val_labels or where.labels)
        return validation or training, where
    except InputError as error:
        raise InputError(
            f"{error} That is the data of {run}. If it has moved or needs a query, use --data."
        ) from None
