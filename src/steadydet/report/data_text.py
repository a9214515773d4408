"""The results of `check` and `convert` as text for people."""

from collections.abc import Mapping
from itertools import groupby
from operator import itemgetter
from typing import Any

from steadydet.core.errors import plural
from steadydet.report.text import capitalised, one_line, table

_CLASSES_SHOWN, _PLACES_SHOWN = 30, 5
_BAR_WIDTH = 20
_SIZE_BANDS = {"tiny": "under 8", "small": "8 to 32", "medium": "32 to 96", "large": "96 and over"}
_USUAL_MAX_DETS = 100


def check(result: Mapping[str, Any]) -> str:
    sheet = f"Pictures with their labels: {result['sheet']}"
    sections = [
        _totals(result),
        _classes(result),
        _sizes(result),
        _problems(result),
        _passed_over(result),
        one_line(sheet) if result["sheet"] else "No image could be read, so there are no pictures.",
    ]
    return "\n\n".join(filter(None, sections))


def conversion(result: Mapping[str, Any]) -> str:
    splits = ", ".join(f"{name} {split['images']:,}" for name, split in result["splits"].items())
    lines = [
        one_line(
            f"Wrote {plural(result['images'], 'image')} ({splits}), "
            f"{plural(result['objects'], 'object')} and {plural(result['masks'], 'mask')} "
            f"as {result['format']}: {result['out']}"
        )
    ]
    for change in result["changes"]:
        places = list(dict.fromkeys(change["places"]))
        more = ", ..." * (len(places) > 3)
        shown = f"({change['count']:,}: {', '.join(places[:3])}{more})"
        lines.append(one_line(f"  {capitalised(change['kind'])} {shown}."))
    return "\n".join(lines)


def _totals(result: Mapping[str, Any]) -> str:
    columns = {"images": "images", "images_without_objects": "with no object", "objects": "objects"}
    columns |= {key: key for key in ("masks", "crowds") if result[key]}
    splits = dict(result["splits"]) | ({"all": result} if len(result["splits"]) > 1 else {})
    rows = [[name, *(f"{split[key]:,}" for key in columns)] for name, split in splits.items()]
    return f"Format: {result['format']}\n\n{table([['split', *columns.values()], *rows])}"


def _classes(result: Mapping[str, Any]) -> str:
    ranked = sorted(result["classes"].items(), key=lambda pair: -pair[1])
    if not ranked:
        return "There are no classes."
    splits = result["splits"] if len(result["splits"]) > 1 else {}
    hidden, half = len(ranked) - _CLASSES_SHOWN, _CLASSES_SHOWN // 2
    shown = ranked[:half] + ranked[-half:] if hidden > 1 else ranked
    rows = [["class", *splits, "objects", "share", " " * _BAR_WIDTH]]
    for name, count in shown:
        parts = (f"{split['classes'].get(name, 0):,}" for split in splits.values())
        bar = "#" * -(-_BAR_WIDTH * count // max(ranked[0][1], 1))
        share = f"{count / max(result['objects'], 1):.1%}"
        rows.append([name, *parts, f"{count:,}", share, bar.ljust(_BAR_WIDTH)])
    lines = table(rows).split("\n")
    if hidden > 1:
        lines.insert(half + 1, f"... {hidden:,} more classes, which --json lists")
    return "\n".join(lines)


def _sizes(result: Mapping[str, Any]) -> str:
    sizes, crowded = result["object_sizes"], result["most_crowded"]
    lines = []
    if total := sum(sizes[band] for band in _SIZE_BANDS):
        rows = [
            ["pixels across", *_SIZE_BANDS.values()],
            ["objects", *(f"{sizes[band]:,} ({sizes[band] / total:.0%})" for band in _SIZE_BANDS)],
        ]
        size = ",".join(map(str, sizes["size"]))
        lines += [f"At --size {size}, the median object is {sizes['median']:,} pixels across."]
        lines += [table(rows)]
    if sizes["unknown"]:
        lines.append(f"Without their images, {sizes['unknown']:,} objects' sizes are unknown.")
    if crowded["objects"]:
        objects = plural(crowded["objects"], "object")
        where = crowded["image"] + f" ({crowded['split']})" * (len(result["splits"]) > 1)
        lines.append(one_line(f"The most crowded image has {objects}: {where}."))
    if crowded["objects"] > _USUAL_MAX_DETS:
        lines.append(f"Scoring keeps {_USUAL_MAX_DETS} detections an image. Raise --max-dets.")
    return "\n".join([*lines, *result["advice"]])


def _passed_over(result: Mapping[str, Any]) -> str:
    lines = [
        f"  {entry['path']} ({plural(entry['files'], 'file')}): {entry['reason']}."
        for entry in result["passed_over"]
    ]
    return "\n".join(map(one_line, ["Passed over:", *lines])) if lines else ""


def _problems(result: Mapping[str, Any]) -> str:
    lines = ["Problems:" if result["problems"] else "No problems found."]
    for kind, count in result["problem_counts"].items():
        problems = [entry for entry in result["problems"] if entry["kind"] == kind]
        lines.append(f"  {capitalised(kind)} ({count:,}):")
        for file, entries in groupby(problems[:_PLACES_SHOWN], itemgetter("file")):
            places = (entry["place"].removeprefix(f"{file}, ") for entry in entries)
            lines += [f"    {file}", *(f"      {place}" for place in places)]
        if count > _PLACES_SHOWN:
            listed = "them all" if len(problems) == count else f"{len(problems):,}"
            lines.append(f"    ... --json lists {listed}")
    return "\n".join(map(one_line, lines))
