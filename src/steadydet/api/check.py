"""`steadydet.check`: what a data set holds, and what is wrong with it."""

from __future__ import annotations

import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

from steadydet.api import arguments, check_sheet
from steadydet.config.options import read_options
from steadydet.config.schema import Section
from steadydet.config.value_types import Size
from steadydet.core.problems import Problems
from steadydet.core.reporter import NotesTo
from steadydet.data.dataset import DataOptions, Split, open_split
from steadydet.data.image_survey import find_shared, survey_images
from steadydet.data.label_survey import ObjectSizes, survey_labels
from steadydet.families.names import parse_name
from steadydet.formats.discovery.layout import Data, Layout, PathLike, Source, format_name
from steadydet.formats.split_names import UNNAMED
from steadydet.report.events import Events


class _Resolution(Section):
    model: str = "faster-rcnn-r18"  # What `train` picks with no GPU, as far as sizes go.
    size: Size | None = None


def check(
    data: Data,
    *,
    labels: PathLike | None = None,
    images: PathLike | None = None,
    remap: Sequence[str] | None = None,
    model: str | None = None,
    size: int | str | tuple[int, int] | None = None,
    sheet: PathLike | None = None,
    cache_dir: PathLike | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Count every split of `data`, list its problems, and draw a contact sheet.

    Object sizes are those at which `model` would train, or else at `size`. Needs neither the
    images nor torch.
    """
    chosen = read_options(_Resolution, {"model": model, "size": size})
    name = parse_name(chosen.model)
    resize = name.resizing(chosen.size or name.default_size, None)
    if sheet_file := arguments.optional_path(sheet):
        check_sheet.require_free(sheet_file)
    with Events(quiet=quiet) as events:
        options = arguments.data_options(images, remap, cache_dir, labels, events)
        sources = Layout(data).splits()
        if list(sources) == [UNNAMED]:
            sources = {"all": sources[UNNAMED]}
        splits = {key: _open(source, options) for key, source in sources.items()}
        found, sizes, surveys = {key: Problems() for key in splits}, ObjectSizes(), {}
        for key, split in splits.items():
            survey_labels(split, resize, sizes, found[key], events)
            surveys[key] = survey_images(split, found[key], events)
        for earlier, later in combinations(splits, 2):
            find_shared(surveys[later], surveys[earlier], earlier, found[later])
        sheet_file = check_sheet.save_sheet(surveys, sheet_file, options.cache_dir)
    counts = {key: _counts(split) for key, split in splits.items()}
    classes: Counter[str] = Counter()
    for own in counts.values():
        classes.update(own["classes"])
    _check_classes(counts, classes, found)
    problems, problem_counts = _listed(splits, found)
    return {
        "format": format_name(next(iter(sources.values()))),
        **{
            key: sum(own[key] for own in counts.values())
            for key in ("images", "objects", "masks", "crowds", "images_without_objects")
        },
        "classes": dict(classes),
        "splits": counts,
        "object_sizes": {"size": list(resize.size), "resize": resize.mode} | sizes.summary(),
        "most_crowded": max(_most_crowded(splits), key=lambda own: own["objects"]),
        "problems": problems,
        "problem_counts": problem_counts,
        "sheet": sheet_file and str(sheet_file),
    }


def _open(source: Source, options: DataOptions) -> Split:
    """Notes are said, but not the problems: the result has those."""
    lines: list[str] = []
    reported: list[str] = []
    held_back = NotesTo(lines.append, options.reporter)
    try:
        options.reporter.progress(f"Reading {source}")
        split = open_split(source, replace(options, reporter=held_back), tolerant=True)
        for problems in (split.store.problems, split.problems):
            problems.report(source, NotesTo(reported.append))
    finally:
        for line in lines:
            if line not in reported:
                options.reporter.note(line)
    return split


def _counts(split: Split) -> dict[str, Any]:
    store = split.store
    classes: Counter[str] = Counter()
    for name, count in store.listed_counts.items():
        classes[unicodedata.normalize("NFC", name)] += count  # As classes are matched.
    return {
        "source": str(split.source),
        "images": len(store),
        "objects": classes.total(),
        "masks": store.mask_count,
        "crowds": store.crowd_count,
        "images_without_objects": int((store.objects_per_image() == 0).sum()),
        "classes": dict(classes),
    }


def _check_classes(
    counts: Mapping[str, Any], classes: Mapping[str, int], found: Mapping[str, Problems]
) -> None:
    spellings: dict[str, str] = {}
    for name in classes:
        if (first := spellings.setdefault(name.strip().casefold(), name)) != name:
            key = next(key for key, own in counts.items() if name in own["classes"])
            kind = "class names that differ only in case or spaces are separate classes"
            found[key].add(kind, f"{first!r} and {name!r}")
    if "train" in counts:
        for key, own in counts.items():
            for name, count in own["classes"].items():
                if count and not counts["train"]["classes"].get(name):
                    kind = "classes with no object in the train split cannot be learned"
                    found[key].add(kind, f"class {name!r}")


def _listed(
    splits: Mapping[str, Split], found: Mapping[str, Problems]
) -> tuple[list[dict[str, str]], dict[str, int]]:
    listed: list[dict[str, str]] = []
    counts: Counter[str] = Counter()
    for key, split in splits.items():
        for problems in (split.store.problems, split.problems, found[key]):
            counts.update(problems.counts)
            listed += [
                {"kind": kind, "split": key, "file": str(split.source), "place": place}
                for kind, places in problems.places.items()
                for place in places
            ]
    return listed, dict(counts)


def _most_crowded(splits: Mapping[str, Split]) -> Iterator[dict[str, Any]]:
    for key, split in splits.items():
        counts = split.store.objects_per_image()
        name = split.store.image_name(int(counts.argmax()))
        yield {"split": key, "image": name, "objects": int(counts.max())}
