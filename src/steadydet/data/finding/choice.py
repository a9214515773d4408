"""Choose between the readings of a data set, by what each one's labels hold."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from steadydet.core.errors import InputError, did_you_mean, first_line, plural
from steadydet.data.dataset import open_labels
from steadydet.data.finding.evidence import Evidence
from steadydet.data.options import DataOptions
from steadydet.formats.discovery.layout import Data, Layout
from steadydet.formats.discovery.readings import no_labels, readings
from steadydet.formats.format import Format
from steadydet.formats.sources import LabelSet, Source
from steadydet.formats.table import FORMATS, TFRECORD

_STRAY_SHARE = 0.1  # Labels for so few of another reading's images are leftovers.
_FIRST_DEPTH = 4  # How many folders down the first release looked.
_DEFAULT_OPTIONS = DataOptions()


def find_layout(data: Data, options: DataOptions = _DEFAULT_OPTIONS) -> Layout:
    """Raises InputError if two readings both hold and disagree, unless `options.format` decides."""
    wanted = _named_format(options.format)
    layouts = readings(data, wanted)
    if not layouts:
        raise no_labels(data, wanted)
    chosen = layouts[0] if len(layouts) == 1 else _best(layouts, options)
    if chosen.fault:
        raise chosen.fault
    return (
        replace(chosen, rivals=dict.fromkeys(FORMATS, f"--format is {wanted.name}"))
        if wanted
        else chosen
    )


def layout_of_run(
    data: Data,
    options: DataOptions,
    choose: Callable[[Layout], Source],
    digests: Collection[str | None],
) -> Layout:
    """A stored run gets the reading that it began on, known by one of its `digests`."""
    if not any(digests):
        return find_layout(data, options)
    tried: list[Source] = []
    for layout in _every_reading(data, options):
        with suppress(InputError):  # Then it is not what the run read.
            if (source := choose(layout)) not in tried:
                tried.append(source)
                if open_labels(source, options.without_notes()).digest in digests:
                    return layout
    return find_layout(data, options)


def _every_reading(data: Data, options: DataOptions) -> Iterator[Layout]:
    with suppress(InputError):
        yield find_layout(data, options)
    wanted, reason = _named_format(options.format), "the run began on other labels"
    for layout in readings(data, wanted):
        layout = replace(layout, rivals=dict.fromkeys(FORMATS, reason))
        yield layout
        yield from _as_first_released(layout)
        if layout.format is TFRECORD and os.sep != "/":
            yield from readings(data, TFRECORD, in_system_order=True)


def _as_first_released(layout: Layout) -> Iterator[Layout]:
    """That release joined copies, and missed deep folders. Where it counted depth from varied."""

    def within(source: Source, start: int) -> Source:
        if not isinstance(source, LabelSet):
            return source
        inner = {
            part: Path(os.path.relpath(part, source.root)).parts[start:] for part in source.parts
        }
        parts = tuple(
            part
            for part, names in inner.items()
            if len(names) - part.is_file() <= _FIRST_DEPTH and "runs" not in names
        )
        return replace(source, parts=parts or source.parts, first_rules=True)

    for start in range(_FIRST_DEPTH):
        sources = {
            split: [within(source, start) for source in each]
            for split, each in layout.as_found.items()
        }
        yield replace(layout, sources=sources, fault=None, copies={})


def _named_format(name: str | None) -> Format | None:
    if name and name.lower() not in FORMATS:
        raise InputError(
            f"--format {name}: no such format.{did_you_mean(name.lower(), FORMATS)} Choose from "
            f"{', '.join(FORMATS)}."
        )
    return FORMATS[name.lower()] if name else None


def _best(layouts: Sequence[Layout], options: DataOptions) -> Layout:
    measured = [Evidence(layout, options) for layout in layouts if not layout.format.is_last_resort]
    most = max((evidence.images for evidence in measured), default=0)
    if 4 * most < layouts[0].images or not measured:  # Else masks cannot label far more images.
        masks = (Evidence(layout, options) for layout in layouts if layout.format.is_last_resort)
        measured += [evidence for evidence in masks if most <= _STRAY_SHARE * evidence.images]
    holding = [evidence for evidence in measured if evidence.images and not evidence.fault]
    if not holding:
        return next((evidence.layout for evidence in measured if evidence.fault), layouts[0])
    trainable = [evidence for evidence in holding if evidence.layout.has_training]
    most = max(evidence.images for evidence in holding)
    trainable = [evidence for evidence in trainable if evidence.images > _STRAY_SHARE * most]
    rivals = trainable or holding
    complete = [one for one in rivals if all(one is o or _outweighs(one, o) for o in rivals)]
    if not complete:
        raise _disagreement(rivals)
    best = max(complete, key=lambda evidence: evidence.merit)
    for broken in (evidence for evidence in measured if evidence.fault):
        is_preferred = measured.index(broken) < measured.index(best) and broken.layout.has_training
        if is_preferred or 2 * best.listed_images < best.layout.images:
            raise InputError(
                f"{broken.fault} Or --format {best.layout.format.name} reads the other labels "
                "there."
            )
        if broken.layout.fault:  # No file is known to be of its format, so the ledger lacks it.
            options.reporter.note(f"{broken.fault} The {best.layout.format.title} labels are read.")
    reasons = {
        layout.format.name: f"the {best.layout.format.title} labels say more" for layout in layouts
    }
    reasons |= {other.layout.format.name: _reason(best, other) for other in measured}
    return replace(best.layout, rivals=reasons)


def _outweighs(one: Evidence, other: Evidence) -> bool:
    return one.covers(other) or other.images <= _STRAY_SHARE * one.images


def _reason(best: Evidence, other: Evidence) -> str:
    title = best.layout.format.title
    if other.fault:
        return f"they cannot be read ({first_line(other.fault).rstrip('.')})"
    if not other.images:
        return "they hold no objects"
    if best.covers(other):
        same = "the same" if best.covers(other, share=1) else "nearly the same"
        masks = ", without their masks" if other.masks and not best.masks else ""
        return f"the {title} labels hold {same} objects{masks}"
    if not other.layout.has_training:
        return f"they have no training split, and the {title} labels do (--val can name them)"
    return f"they label {plural(other.images, 'image')}, and the {title} labels {best.images:,}"


def _disagreement(rivals: Sequence[Evidence]) -> InputError:
    lines = [
        f"  --format {each.layout.format.name}: {plural(each.objects, 'object')} in "
        f"{plural(each.images, 'image')} ({each.layout.training_file()})"
        for each in rivals
    ]
    return InputError(
        "\n".join(
            [
                f"{rivals[0].layout.name} holds labels in several formats, and they disagree. "
                "Choose one:",
                *lines,
            ]
        )
    )
