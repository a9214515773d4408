"""Find the label map that goes with a set of records."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from steadydet.core.errors import InputError, listing
from steadydet.core.reporter import Reporter
from steadydet.formats.class_lists import read_class_list
from steadydet.formats.label_map import Item
from steadydet.formats.remote import Location
from steadydet.formats.sources import RecordSet
from steadydet.formats.tensorflow.tf_classes import Classes, mapped_classes, own_classes
from steadydet.formats.tensorflow.tf_detection import ClassTag

Fetch = Callable[[Location], Path]
_MAP_NAME = re.compile(r"(?!\.|graph\.)(.*\.pbtxt(\.txt)?|.*label_?map.*\.(txt|prototxt))", re.I)


def read_label_map(file: Location, fetch: Fetch) -> list[Item]:
    path = file if isinstance(file, Path) else fetch(file)
    listed = read_class_list(path, file)
    return [item._replace(id=item.id + (not listed.counts_from_one)) for item in listed.items]


def find_classes(
    source: RecordSet, tags: Mapping[ClassTag, str], fetch: Fetch, reporter: Reporter
) -> Classes:
    """Classes come from the one nearby label map that fits, or else from the records."""
    first = source.files[0]
    here = (first.absolute() if isinstance(first, Path) else first).parent
    fitting: dict[tuple[bool, int], dict[Location, Classes]] = {}
    unfit = []
    for distance, folder in enumerate(dict.fromkeys([here, here.parent])):
        for file in _maps_in(folder):
            try:
                classes = mapped_classes(tags, read_label_map(file, fetch), file)
            except InputError as error:
                unfit.append(f"{file} is not used. {error}")
                continue
            if classes.ids_beat_text and distance:  # Nearly any map has the ids 1, 2, 3.
                unfit.append(f"{file} is not used, since its names are not the records'.")
                continue
            rivals = fitting.setdefault((classes.ids_beat_text, distance), {})
            if all(classes[:2] != other[:2] for other in rivals.values()):  # Skip a map's copies.
                rivals[file] = classes
    best = fitting[min(fitting)] if fitting else {}
    if len(best) == 1:
        ((file, classes),) = best.items()
        reporter.note(f"{source}: classes come from {file}. --labels FILE names another label map.")
        return classes
    reason = f"several label maps fit ({listing(list(best))})" if best else "no label map fits"
    reporter.note(
        f"{source}: {reason if best or unfit else 'no label map is near'}, so classes come from "
        "the records' own text and ids. --labels FILE names one."
    )
    if unfit and not best:
        reporter.note(unfit[0])
    return own_classes(tags)


def _maps_in(folder: Location) -> Iterator[Location]:
    try:
        files: list[Location] = list(folder.glob("*[tT][xX][tT]"))
    except (OSError, InputError):  # A user may have the right to read files but not to list them.
        return
    yield from sorted((file for file in files if _MAP_NAME.fullmatch(file.name)), key=str)
