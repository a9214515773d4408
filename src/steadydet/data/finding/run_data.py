"""Open the training and validation splits of a run, and say what would mislead it."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from steadydet.core.classes import match_classes
from steadydet.core.errors import InputError, listing
from steadydet.core.geometry.instances import Ints
from steadydet.core.reporter import Reporter
from steadydet.data.box_check import CORNERS_AS_SIDES, SHARES_AS_PIXELS
from steadydet.data.dataset import Split, hold_out, open_split
from steadydet.data.finding.choice import layout_of_run
from steadydet.data.finding.ledger import left_out_labels, report_left_out
from steadydet.data.image_check import file_keys
from steadydet.data.indexing.record_images import RecordImages
from steadydet.data.options import DataOptions
from steadydet.formats.discovery.layout import Data, Layout
from steadydet.formats.discovery.readings import readings
from steadydet.formats.readers.yolo.labels import PIXELS_AS_SHARES
from steadydet.formats.sources import LabelSet, Source
from steadydet.formats.split_names import split_of
from steadydet.formats.survey import survey
from steadydet.formats.table import TFRECORD, YOLO, format_of

Digests = Mapping[str, str | None]  # The digests of a stored run's "data" and "val".


def open_for_training(
    data: Data,
    val: Data | None,
    val_share: float,
    options: DataOptions,
    digests: Digests | None = None,
) -> tuple[Split, Split | None]:
    layout, source, val_source = run_sources(data, val, options, digests)
    named_splits = (each for split in ("val", "test") for each in layout.sources.get(split, ()))
    left_out = left_out_labels(layout, [source, val_source, *named_splits], options)
    if not (layout.has_training or digests):
        _admit_only_split(layout, bool(left_out), options.reporter)
    report_left_out(left_out, options)
    training = open_split(source, options)
    _refuse_other_units(training)
    if not digests:
        _refuse_corners(training)
    if val_source == source and options.val_labels in (None, options.labels):
        options.reporter.note(
            f"{source} is both the training and the validation set, so its scores will mislead."
        )
        return training, training
    if val_source:
        validation = open_split(val_source, _for_validation(options))
        _report_shared_images(training, validation, options.reporter)
        _report_other_names(training, validation, options.reporter)
        return training, validation
    if options.val_labels not in (None, options.labels):
        options.reporter.note(
            f"No validation set is named, so its label map, {options.val_labels}, has no effect."
        )
    if val_share == 0:
        options.reporter.note(
            "No validation set and --val-split is 0, so this run is not evaluated."
        )
        return training, None
    training, validation = hold_out(training, val_share)
    options.reporter.note(
        f"No validation set: {len(validation):,} of {len(training.store):,} images are held out, "
        "chosen by file name, so the split is the same on every run. --val DATA names your own."
    )
    return training, validation


def run_sources(
    data: Data, val: Data | None, options: DataOptions, digests: Digests | None = None
) -> tuple[Layout, Source, Source | None]:
    """The reading of `data`, its training split, and the validation split if there is one."""
    layout = layout_of_run(
        data, options, Layout.training_file, [digests["data"]] if digests else []
    )
    training, known = layout.training_file(), [digests["val"]] if digests else []
    if val is None:
        found = layout.find("val")
        return layout, training, None if found == training else found
    options = _for_validation(options)
    if options.format and not any(
        each.format.name == options.format.lower() for each in readings(val)
    ):
        options = replace(options, format=None)  # A validation set may be in another format.
    return layout, training, scoring_source(val, options, known)


def scoring_source(data: Data, options: DataOptions, known: Collection[str | None] = ()) -> Source:
    """The split to score. `known` holds a stored run's digests."""
    layout = layout_of_run(data, options, Layout.scoring_file, known)
    sources = (source for each in layout.sources.values() for source in each)
    report_left_out(left_out_labels(layout, sources, options), options)
    return layout.scoring_file()


def _admit_only_split(layout: Layout, has_other_labels: bool, reporter: Reporter) -> None:
    """A validation or test split is trained on only where it is plainly all the data there is."""
    source, folders = layout.training_file(), survey(layout.folder) if layout.folder else ()
    inner = (each.path.relative_to(layout.folder or "") for each in folders if each.images)
    is_incomplete = isinstance(source, LabelSet) and any(
        "no train split" in note for note in source.notes
    )
    if (
        has_other_labels
        or is_incomplete
        or len(layout.splits()) > 1
        or "train" in map(split_of, inner)
    ):
        raise InputError(
            f"{layout.name} has no training labels that can be read, and {source} is for scoring. "
            "`steadydet check` shows what was passed over. To train on that split, name it with "
            "--data."
        )
    reporter.note(
        f"Warning: {source} is named for scoring, but it is the only split, so it is trained on."
    )


def _refuse_corners(split: Split) -> None:
    if CORNERS_AS_SIDES in split.store.problems.counts:
        raise InputError(
            f"{split.source}: its boxes are corners, [x0, y0, x1, y1], and COCO's are [x, y, "
            "width, height]. Subtract each box's first two values from its last two."
        )


def _for_validation(options: DataOptions) -> DataOptions:
    labels, images = options.val_labels or options.labels, options.val_images or options.images
    return replace(options, labels=labels, images=images)


def _refuse_other_units(split: Split) -> None:
    """A few boxes in the wrong unit are slips. If most are, nothing could be learned."""
    problems, listed = split.store.problems, sum(split.store.listed_counts.values())
    for kind, cause, fix in (
        (SHARES_AS_PIXELS, "run from 0 to 1, and this format has pixels", "Multiply"),
        (PIXELS_AS_SHARES, "are in pixels, and YOLO's run from 0 to 1", "Divide"),
    ):
        if (count := problems.counts.get(kind, 0)) > listed / 2:
            raise InputError(
                f"{split.source}: {count:,} of its {listed:,} boxes {cause} (the first is "
                f"{problems.places[kind][0]}). {fix} them by their image's width and height."
            )


def _report_shared_images(training: Split, validation: Split, reporter: Reporter) -> None:
    ours, theirs = _file_keys(validation), _file_keys(training)
    if len(shared := validation.images[np.isin(ours, theirs)]):
        reporter.note(
            f"{validation.source}: {len(shared):,} of its {len(validation):,} images are read from "
            f"training's own files, such as {validation.path(shared[0])}, so its scores will "
            "mislead. If they only share names, give each split a folder named after it."
        )


def _file_keys(split: Split) -> Ints:
    if isinstance(split.locator, RecordImages):
        return split.locator.keys(split.images)
    return file_keys(split.store, split.locator, split.images)


def _report_other_names(training: Split, validation: Split, reporter: Reporter) -> None:
    """TFRecord and YOLO name classes in a separate file, which may differ between splits."""
    store = validation.store
    matches = match_classes(store.classes, training.store.classes)
    used = zip(store.classes, store.class_counts, matches, strict=True)
    strangers = [repr(category.name) for category, count, match in used if count and match < 0]
    if strangers and format_of(validation.source) in (TFRECORD, YOLO):
        reporter.note(
            f"{validation.source} has class names that {training.source} lacks "
            f"({listing(strangers)}). If they are the same classes, give both one label map "
            "with --labels."
        )
