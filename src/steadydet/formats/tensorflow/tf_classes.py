"""Decide the class of each text and id that records use, with or without a label map."""

import unicodedata
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from steadydet.core.errors import InputError, brief, did_you_mean
from steadydet.formats.label_map import Item
from steadydet.formats.tensorflow.tf_detection import ClassTag

_SHOWN = 3


class Classes(NamedTuple):
    names: dict[int, str]  # By id, in order.
    ids: dict[ClassTag, int | None]  # None is the background.
    notes: list[str]
    ids_beat_text: bool = False


def mapped_classes(tags: Mapping[ClassTag, str], items: Sequence[Item], origin: object) -> Classes:
    """`tags` maps each tag to the place of its first use. `origin` names the label map."""
    first: dict[int, Item] = {}
    by_text: dict[str, set[int]] = {}
    for item in items:
        first.setdefault(item.id, item)
        for text in filter(None, (item.name, item.display_name)):
            by_text.setdefault(_composed(text), set()).add(item.id)
    ids: dict[ClassTag, int] = {}
    for tag in tags:
        if tag.text and (matches := by_text.get(_composed(tag.text))):
            # Open Images gives some classes one display name. TensorFlow takes the larger id.
            ids[tag] = tag.label if tag.label in matches else max(matches)
    overruled = [tag for tag, found in ids.items() if tag.label not in (None, found)]
    owners = {found: tag.text for tag, found in ids.items() if tag.text}
    renamed = []
    for tag, place in tags.items():
        if tag in ids:
            continue
        if tag.label is None or tag.label not in first:
            raise _unknown(tag, place, origin, by_text, "")
        if tag.text:
            owner = owners.get(tag.label, tag.text)
            if overruled or owner.strip().casefold() != tag.text.strip().casefold():
                doubt = "the records' ids are not the map's" if overruled else f"that is {owner!r}"
                raise _unknown(tag, place, origin, by_text, doubt)
            renamed.append(tag)
        ids[tag] = tag.label

    notes = []
    if overruled:
        cases = [f"{tag.text!r} is {ids[tag]}, not {tag.label}" for tag in overruled]
        notes.append(f"class ids differ from {origin}'s, so the text decides ({_some(cases)})")
    if renamed:
        cases = [f"{tag.text!r} is {first[ids[tag]].shown!r}" for tag in renamed]
        notes.append(f"class text is not in {origin}, so the ids decide ({_some(cases)})")
    if merged := [item for item in items if item.shown != first[item.id].shown]:
        cases = [f"{item.shown!r} is {first[item.id].shown!r}" for item in merged]
        notes.append(f"names that share an id in {origin} are one class ({_some(cases)})")
    names = {key: item.shown for key, item in sorted(first.items()) if not item.is_background}
    kept = {tag: ids[tag] if ids[tag] in names else None for tag in tags}
    return Classes(names, kept, notes, ids_beat_text=bool(renamed))


def own_classes(tags: Collection[ClassTag]) -> Classes:
    """The records' ids are kept if each text has exactly one, and no two share it."""
    pairs = {(text, label) for text, label in tags if text and label is not None}
    texts = {label: text for text, label in sorted(pairs)}
    labels = dict(sorted(pairs))
    is_plain = len(pairs) == len(texts) == len(labels)
    named = {tag: tag.text or str(tag.label) for tag in tags}
    for tag in tags:
        if is_plain and tag.label is not None and not tag.text:
            named[tag] = texts.get(tag.label, named[tag])
            labels.setdefault(named[tag], tag.label)
    notes = []
    if not is_plain or labels.keys() != set(named.values()):
        labels = {name: label for label, name in enumerate(sorted(set(named.values())), 1)}
        notes.append("classes lack an id each of their own, so they are numbered by name, from 1")
    names = dict(sorted((label, name) for name, label in labels.items()))
    return Classes(names, {tag: labels[name] for tag, name in named.items()}, notes)


def _unknown(
    tag: ClassTag, place: str, origin: object, known: Collection[str], doubt: str
) -> InputError:
    if tag.text is None:
        cause = f"the class id {tag.label} is not in {origin}."
        cause += " Ids in records start at 1." * (tag.label == 0)
    else:
        cause = f"the class {brief(tag.text)} is not in {origin}"
        if doubt:
            cause += f", and its id, {tag.label}, is no guide: {doubt}"
        elif tag.label is not None:
            cause += f", nor is its id, {tag.label}"
        cause += f".{did_you_mean(tag.text, known)}"
    return InputError(
        f"{place}: {cause} Add an item for it, or name the records' own label map with --labels."
    )


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _some(cases: Sequence[str]) -> str:
    return "; ".join(cases[:_SHOWN]) + ("; ..." if len(cases) > _SHOWN else "")
