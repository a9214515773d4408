"""VOC's segmentation layout with no XML, as CVAT and LabelMe export it: objects in one picture,
and their classes in another."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from steadydet.core.errors import brief
from steadydet.core.geometry.masks import indexed_masks
from steadydet.core.limits import MAX_OBJECTS_PER_IMAGE, too_many_objects
from steadydet.formats import outlines, splits
from steadydet.formats.format import Match
from steadydet.formats.mask_colours import packed, read_values, voc_colour
from steadydet.formats.pairing import child, names_in
from steadydet.formats.parsing.text import filled_lines, is_comment, placed
from steadydet.formats.readers.voc.labels import listed_stems
from steadydet.formats.sheets import Declared, Item, Reader, Reading, Shape, Sheet
from steadydet.formats.sources import Splits
from steadydet.formats.split_names import UNNAMED, split_of

_OBJECTS = re.compile(r"SegmentationObject(PNG)?", re.I)
_COLOURED = re.compile(r"(.*):\s*(\d{1,3})\s*,\s*(\d{1,3})\s*,\s*(\d{1,3})\s*(:[^:]*){2}")
_PNG, _VOID = (".png",), 255


def recognises(path: Path) -> bool:
    return bool(_OBJECTS.fullmatch(path.parent.name)) and _class_folder(path.parent).is_dir()


def find_splits(match: Match) -> Splits:
    groups: dict[str, list[Path]] = {}
    for folder in splits.usual_parts(match):
        sets = child(folder.parent, "imagesets")
        inner = sets and child(sets, "segmentation")
        lists = [inner / name for name in names_in(inner, (".txt",))] if inner else []
        for part in splits.without_trainval(lists) or [folder]:
            split = split_of(part.stem) if lists else UNNAMED
            groups.setdefault(
                split_of(folder.relative_to(match.top)) if split == UNNAMED else split, []
            ).append(part)
    return splits.with_peers(splits.label_sets(match, groups))


def _class_folder(objects: Path) -> Path:
    return objects.with_name(
        re.sub(
            "object",
            lambda word: "Class" if word[0][0] == "O" else "class",
            objects.name,
            flags=re.I,
        )
    )


def _items(reading: Reading) -> Iterator[Item]:
    finder = reading.finder
    for part in reading.source.parts:
        if part.suffix.lower() == ".txt":
            folder, stems = (
                child(part.parents[2], "segmentationobject") or part,
                list(listed_stems(part)),
            )
        elif part.is_dir():
            folder, stems = part, [name[:-4] for name in names_in(part, _PNG)]
        else:
            folder, stems = part.parent, [part.stem]
        class_list = child(folder.parent, "labelmap.txt", "class_names.txt", "labels.txt")
        for written in stems:
            inner, _, stem = written.rpartition("/")
            objects, classes = (
                finder.named(each / inner, stem, _PNG) for each in (folder, _class_folder(folder))
            )
            images = finder.named(
                (child(folder.parent, "jpegimages") or folder.parent) / inner, stem
            )
            images = (
                finder.images_of(folder.parent / "labels" / inner, stem)
                if finder.images or not images
                else images
            )
            if objects or images:
                yield Item(
                    next(iter(objects), None), images, (*classes[:1], *filter(None, [class_list]))
                )
            else:
                reading.problems.add(
                    "listed names with neither a mask nor an image are left out", brief(written)
                )


def _class_names(file: Path | None) -> tuple[list[str], dict[int, str]]:
    """The names by index, and by packed colour. The first is the background."""
    lines = [line for _, line in filled_lines(file) if not is_comment(line)] if file else []
    lines = lines[1:] if lines[:1] == ["__ignore__"] else lines
    coloured = [_COLOURED.fullmatch(line[:999]) for line in lines]
    names = [
        match[1] if match else line.partition("::")[0]
        for line, match in zip(lines, coloured, strict=True)
    ]
    colours = [
        tuple(map(int, match.groups()[1:4])) if match else voc_colour(index)
        for index, match in enumerate(coloured)
    ]
    return names, {packed(*colour): name for colour, name in zip(colours, names, strict=True)}


def _read(item: Item, reading: Reading) -> Iterator[Sheet | Declared]:
    image, path = next(iter(item.images), None), item.label
    if path is None:
        assert image
        reading.problems.add("listed images with no mask have no objects", image.name)
        yield Sheet(str(image), image.name, (0, 0), reading.place(image), (), file=image)
        return
    files = {file.suffix.lower(): file for file in item.companions}
    names, by_colour = _class_names(files.get(".txt"))
    yield Declared([name for name in names if name.strip("_") != "background"])
    with placed(path, "its pixels"):
        if ".png" not in files:
            raise ValueError(f"{_class_folder(path.parent).name} has no picture of its classes")
        (objects, objects_in_colour), (classes, in_colour) = (
            read_values(path),
            read_values(files[".png"]),
        )
        if objects.shape != classes.shape:
            raise ValueError(f"its size differs from that of {files['.png']}")
        shapes: list[Shape] = []
        by_column = classes.ravel(order="F")
        for value, mask in indexed_masks(objects):
            if len(shapes) == MAX_OBJECTS_PER_IMAGE:
                raise too_many_objects(path)
            if value and (objects_in_colour or value != _VOID):
                ends = mask.runs().cumsum()
                middles = (ends[:-1:2] + ends[1::2] - 1) // 2
                votes = Counter[int]()
                for class_value, length in zip(
                    by_column[middles].tolist(), (ends[1::2] - ends[:-1:2]).tolist(), strict=True
                ):
                    votes[class_value] += length
                name = _class_name(
                    votes.most_common(1)[0][0], names, by_colour if in_colour else None
                )
                shapes.append(outlines.masked(len(shapes) + 1, name, mask))
    name = image.name if image else path.stem
    yield Sheet(
        str(path),
        name,
        (objects.shape[1], objects.shape[0]),
        reading.place(path),
        shapes,
        file=image,
    )


def _class_name(value: int, names: list[str], by_colour: dict[int, str] | None) -> str:
    """The name is empty for an object that lies on the background, or on VOC's outlines."""
    if by_colour is not None:
        if value not in by_colour:
            colour = ",".join(str(value >> shift & 255) for shift in (16, 8, 0))
            raise ValueError(
                f"an object has the class colour {colour}, which labelmap.txt does not list"
            )
        name = by_colour[value]
    elif value in (0, _VOID) or not names:
        name = "" if value in (0, _VOID) else str(value)
    elif value < len(names):
        name = names[value]
    else:
        raise ValueError(
            f"an object has the class {value}, and the list of classes ends at {len(names) - 1}"
        )
    return "" if name.strip("_") == "background" else name


READER = Reader(_read, "{image} object {number}", _items)
