"""`steadydet.check`: what a data set holds, and what is wrong with it."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

from steadydet.api import check_sheet, data_arguments
from steadydet.config.options import read_options
from steadydet.config.schema import Section
from steadydet.config.value_types import Size
from steadydet.core.problems import Problems
from steadydet.core.reporter import NotesTo
from steadydet.data.combining.class_edits import ClassEdits
from steadydet.data.dataset import Split, open_split
from steadydet.data.finding.choice import find_layout
from steadydet.data.finding.ledger import passed_over
from steadydet.data.image_survey import find_shared, survey_images
from steadydet.data.label_survey import ObjectSizes, survey_labels
from steadydet.data.options import DataOptions
from steadydet.data.size_advice import crowding_advice, size_advice
from steadydet.families.names import parse_name
from steadydet.formats.discovery.layout import Data, PathLike
from steadydet.formats.sources import Source
from steadydet.formats.split_names import UNNAMED
from steadydet.report.events import Events


class _WithoutProblems(NotesTo):
    def problem(self, message: str) -> None:
        """Problems are not shown as notes, because the result lists them."""


class _Resolution(Section):
    model: str = "faster-rcnn-r18"  # This has the image size that `train` defaults to with no GPU.
    size: Size | None = None


def check(
    data: Data,
    *,
    format: str | None = None,
    labels: PathLike | None = None,
    images: PathLike | None = None,
    remap: Sequence[str] | None = None,
    keep_class: Sequence[str] | None = None,
    rename_class: Sequence[str] | None = None,
    model: str | None = None,
    size: int | str | tuple[int, int] | None = None,
    sheet: PathLike | None = None,
    cache_dir: PathLike | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Count every split of `data`, list its problems, and draw a contact sheet.

    Object sizes are measured after resizing to `size`, or else to `model`'s default size. Neither
    the images nor torch are required.
    """
    resolution = read_options(_Resolution, {"model": model, "size": size})
    model_name = parse_name(resolution.model)
    resize = model_name.resizing(resolution.size or model_name.default_size, None)
    if sheet_file := data_arguments.optional_path(sheet):
        check_sheet.require_free(sheet_file)
    edits = ClassEdits(keep_class, rename_class)
    with Events(quiet=quiet) as events:
        options = data_arguments.data_options(images, remap, cache_dir, labels, format, events)
        sources = (layout := find_layout(data, options)).splits()
        if list(sources) == [UNNAMED]:
            sources = {"all": sources[UNNAMED]}
        splits = {key: _open(source, options) for key, source in sources.items()}
        edits.refuse_unknown(splits.values())
        splits = {key: edits.applied_to(split, events) for key, split in splits.items()}
        unused = passed_over(layout, splits.values(), options)
        survey_problems, sizes, surveys = {key: Problems() for key in splits}, ObjectSizes(), {}
        for key, split in splits.items():
            survey_labels(split, resize, sizes, survey_problems[key], events)
            surveys[key] = survey_images(split, survey_problems[key], events)
        for earlier, later in combinations(splits, 2):
            find_shared(surveys[later], surveys[earlier], earlier, survey_problems[later])
        sheet_file = check_sheet.save_sheet(surveys, sheet_file, options.cache_dir)
    counts = {key: _counts(split) for key, split in splits.items()}
    classes: Counter[str] = Counter()
    for split_counts in counts.values():
        classes.update(split_counts["classes"])
    _check_classes(counts, classes, survey_problems)
    problems, problem_counts = _list_problems(splits, survey_problems)
    crowded = max(_most_crowded(splits), key=lambda image: image["objects"])
    advice = [size_advice(splits.get("train") or next(iter(splits.values())), resize)]
    if queries := model_name.default_queries:
        advice.append(crowding_advice(crowded["objects"], model_name.text, queries))
    return {
        "format": layout.format.name,
        **{
            key: sum(split_counts[key] for split_counts in counts.values())
            for key in ("images", "objects", "masks", "crowds", "images_without_objects")
        },
        "classes": dict(classes),
        "splits": counts,
        "object_sizes": {"size": list(resize.size), "resize": resize.mode} | sizes.summary(),
        "most_crowded": crowded,
        "advice": list(filter(None, advice)),
        "problems": problems,
        "problem_counts": problem_counts,
        "passed_over": [entry._asdict() for entry in unused],
        "sheet": sheet_file and str(sheet_file),
    }


def _open(source: Source, options: DataOptions) -> Split:
    options.reporter.progress(f"Reading {source}")
    reporter = _WithoutProblems(options.reporter.note, options.reporter)
    return open_split(source, replace(options, reporter=reporter), tolerant=True)


def _counts(split: Split) -> dict[str, Any]:
    store = split.store
    classes: Counter[str] = Counter()
    for name, count in store.listed_counts.items():
        classes[unicodedata.normalize("NFC", name)] += count  # The same form as in `match_classes`.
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
    counts: Mapping[str, Any], classes: Mapping[str, int], survey_problems: Mapping[str, Problems]
) -> None:
    spellings: dict[str, str] = {}
    for name in classes:
        if (first := spellings.setdefault(name.strip().casefold(), name)) != name:
            key = next(key for key in counts if name in counts[key]["classes"])
            kind = "class names that differ only in case or spaces are separate classes"
            survey_problems[key].add(kind, f"{first!r} and {name!r}")
    if "train" in counts:
        for key, split_counts in counts.items():
            for name, count in split_counts["classes"].items():
                if count and not counts["train"]["classes"].get(name):
                    kind = "classes with no object in the train split cannot be learned"
                    survey_problems[key].add(kind, f"class {name!r}")


def _list_problems(
    splits: Mapping[str, Split], survey_problems: Mapping[str, Problems]
) -> tuple[list[dict[str, str]], dict[str, int]]:
    listed: list[dict[str, str]] = []
    counts: Counter[str] = Counter()
    for key, split in splits.items():
        for problems in (split.store.problems, split.problems, survey_problems[key]):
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
