"""Open the training and validation splits of a run, and say what would mislead it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from steadydet.core.classes import match_classes
from steadydet.core.errors import InputError, listing
from steadydet.core.reporter import Reporter
from steadydet.data.box_check import CORNERS_AS_SIDES, SHARES_AS_PIXELS
from steadydet.data.combining.class_edits import ClassEdits
from steadydet.data.combining.joining import joined
from steadydet.data.dataset import Split, hold_out, open_split
from steadydet.data.finding.choice import find_layout, layout_of_run
from steadydet.data.finding.ledger import left_out_labels, report_left_out
from steadydet.data.options import DataOptions
from steadydet.formats.discovery.layout import Data, Layout
from steadydet.formats.discovery.readings import data_sets, readings
from steadydet.formats.readers.yolo.labels import PIXELS_AS_SHARES
from steadydet.formats.sources import LabelSet, Source
from steadydet.formats.split_names import UNNAMED, split_of
from steadydet.formats.survey import survey
from steadydet.formats.table import FORMATS, TFRECORD, YOLO, format_of

Digests = Mapping[str, str | None]  # The digests of a stored run's "data" and "val".
_SCORED_SPLITS = ("val", "test", UNNAMED)
Known = Collection[str | None]  # The digests that a stored run knows.


class RunSources(NamedTuple):
    layouts: list[Layout]  # One for each data set that is trained on.
    training: list[Source]
    validation: list[Source]


def open_for_training(
    data: Data,
    val: Data | None,
    val_share: float,
    options: DataOptions,
    digests: Digests | None = None,
    edits: ClassEdits | None = None,
) -> tuple[Split, Split | None]:
    layouts, sources, val_sources = run_sources(data, val, options, digests)
    parts = [
        _open_training(layout, val_sources, options, resuming=bool(digests)) for layout in layouts
    ]
    is_one_set = val_sources == sources and options.val_labels in (None, options.labels)
    val_parts = [
        open_split(each, _for_validation(options)) for each in val_sources if not is_one_set
    ]
    edits, reporter = edits or ClassEdits(), options.reporter
    edits.refuse_unknown([*parts, *val_parts])
    training = joined([edits.applied_to(part, reporter) for part in parts], reporter)
    if is_one_set:
        reporter.note(
            f"{training.source} is both the training and the validation set, so its scores will "
            "mislead."
        )
        return training, training
    if val_parts:
        validation = joined([edits.applied_to(part, reporter) for part in val_parts], reporter)
        _report_shared_images(training, validation, reporter)
        _report_other_names(training, validation, reporter)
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
) -> RunSources:
    layouts = [
        layout_of_run(each, where, Layout.training_file, known)
        for each, where, known in _each_set(data, options, [digests["data"]] if digests else [])
    ]
    training = [layout.training_file() for layout in layouts]
    if val is None:
        found = (layout.find("val") for layout in layouts)
        return RunSources(
            layouts, training, [each for each in found if each and each not in training]
        )
    options = _for_validation(options)
    if not any(_without_foreign_format(each, options).format for each in data_sets(val)):
        options = replace(options, format=None)
    known = [digests["val"]] if digests else []
    return RunSources(layouts, training, scoring_sources(val, options, known))


def scoring_sources(
    data: Data, options: DataOptions, known: Known = (), split: str | None = None
) -> list[Source]:
    """Of several sets, those that lack the split are left out, unless all lack it."""
    sets, wanted = _each_set(data, options, known), [split_of(split)] if split else _SCORED_SPLITS
    layouts = [find_layout(each, where.without_notes()) for each, where, _ in sets if len(sets) > 1]
    lacks = [layout.sources.keys().isdisjoint(wanted) for layout in layouts]
    if any(lacks) and not all(lacks):
        names = listing([layout.name for layout in compress(layouts, lacks)])
        options.reporter.note(
            f"Not scored, for lack of a {split or 'validation or test'} split: {names}. To score "
            "another split, name its own folder or file."
        )
        sets = [each for each, is_lacking in zip(sets, lacks, strict=True) if not is_lacking]
    return [scoring_source(*each, split) for each in sets]


def scoring_source(
    data: Data, options: DataOptions, known: Known = (), split: str | None = None
) -> Source:
    """The split to score: the one that is named, or else the most fitting."""
    choose = partial(Layout.named, split=split) if split else Layout.scoring_file
    layout = layout_of_run(data, options, choose, known)
    sources = (source for each in layout.sources.values() for source in each)
    report_left_out(left_out_labels(layout, sources, options), options)
    return choose(layout)


def _each_set(
    data: Data, options: DataOptions, known: Known
) -> list[tuple[Data, DataOptions, Known]]:
    """The digest of joined sets is that of no single one, so it cannot choose their readings."""
    if len(sets := data_sets(data)) == 1:
        return [(data, options, known)]
    chosen = [_without_foreign_format(each, options) for each in sets]
    if not any(where.format for where in chosen):  # If no set holds that format, it is a mistake.
        chosen = [options] * len(sets)
    return [(each, where, ()) for each, where in zip(sets, chosen, strict=True)]


def _without_foreign_format(data: Data, options: DataOptions) -> DataOptions:
    """--format may be meant for another of the command's data sets."""
    wanted = options.format and options.format.lower()
    if wanted in FORMATS and all(each.format.name != wanted for each in readings(data)):
        return replace(options, format=None)
    return options


def _open_training(
    layout: Layout, val_sources: Sequence[Source], options: DataOptions, *, resuming: bool
) -> Split:
    source = layout.training_file()
    named_splits = (each for split in ("val", "test") for each in layout.sources.get(split, ()))
    left_out = left_out_labels(layout, [source, *val_sources, *named_splits], options)
    if not (layout.has_training or resuming):
        _admit_only_split(layout, bool(left_out), options.reporter)
    report_left_out(left_out, options)
    training = open_split(source, options)
    _refuse_other_units(training)
    if not resuming:
        _refuse_corners(training)
    return training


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
    ours, theirs = validation.file_keys(), training.file_keys()
    if len(shared := validation.images[np.isin(ours, theirs)]):
        reporter.note(
            f"{validation.source}: {len(shared):,} of its {len(validation):,} images are read from "
            f"training's own files, such as {validation.path(shared[0])}, so its scores will "
            "mislead. If they only share names, give each split a folder named after it."
        )


def _report_other_names(training: Split, validation: Split, reporter: Reporter) -> None:
    """TFRecord and YOLO name classes in a separate file, which may differ between splits."""
    store = validation.store
    matches = match_classes(store.classes, training.store.classes)
    used = zip(store.classes, store.class_counts, matches, strict=True)
    strangers = [repr(category.name) for category, count, match in used if count and match < 0]
    source = validation.source
    if strangers and not isinstance(source, str) and format_of(source) in (TFRECORD, YOLO):
        reporter.note(
            f"{validation.source} has class names that {training.source} lacks "
            f"({listing(strangers)}). If they are the same classes, give both one label map "
            "with --labels."
        )
