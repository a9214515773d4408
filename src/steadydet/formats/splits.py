"""Group the label files of one format into splits."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from steadydet.core.errors import listing
from steadydet.formats.format import Match
from steadydet.formats.pairing import Finder
from steadydet.formats.sources import LabelSet, Splits
from steadydet.formats.split_names import UNNAMED, split_of

_MOST_SPLIT_FILES = 8  # A folder with more label files than this has one for each image.


def by_path(match: Match, parts: Sequence[Path] = ()) -> Splits:
    """Each of `parts`, a label file or a folder of them, goes to the split that its path names."""
    groups: dict[str, list[Path]] = {}
    for part in parts or usual_parts(match):
        groups.setdefault(split_of(part.relative_to(match.top)), []).append(part)
    return with_peers(label_sets(match, groups))


def by_file_or_folder(match: Match) -> Splits:
    """For a format whose files hold one image, and are named like it, or else hold a split."""
    finder, counts = Finder(), Counter(file.parent for file in match.files)
    folders = {
        file.parent
        for file in match.files
        if counts[file.parent] > _MOST_SPLIT_FILES or finder.images_of(file.parent, file.stem)
    }
    parts = (file.parent if file.parent in folders else file for file in match.files)
    return by_path(match, list(dict.fromkeys(parts)))


def usual_parts(match: Match) -> list[Path]:
    per_image = match.format.file_per_image
    return list(dict.fromkeys(file.parent if per_image else file for file in match.files))


def label_sets(match: Match, groups: dict[str, list[Path]], notes: Sequence[str] = ()) -> Splits:
    if "train" in groups and UNNAMED in groups:  # Tutorials often keep the unsplit labels too.
        unnamed = match.shown(groups.pop(UNNAMED))
        notes = [f"labels that name no split are passed over ({unnamed})", *notes]
    splits: Splits = {}
    for split, members in groups.items():
        members = without_trainval(members)
        # Folders of one split are joined. Whole files are not: their images' names could clash.
        for parts in [members] if match.format.file_per_image else [[file] for file in members]:
            source = replace(label_set(match, match.shown(parts), parts), notes=tuple(notes))
            for name, sources in by_subset(match, split, source).items():
                splits.setdefault(name, []).extend(sources)
    return splits


def label_set(match: Match, name: str, parts: Sequence[Path]) -> LabelSet:
    class_file = match.format.class_file(parts[0], match.top)
    return LabelSet(match.format.name, name, match.top, tuple(parts), class_file=class_file)


def by_subset(match: Match, split: str, source: LabelSet) -> Splits:
    """Divides a file that holds several splits, as a CVAT project does."""
    groups: dict[str, list[str]] = {}
    for subset in match.format.subsets(source.parts[0]) if len(source.parts) == 1 else ():
        groups.setdefault(split_of(subset), []).append(subset)
    return {
        name: [replace(source, name=f"{source} ({listing(subsets)})", subsets=tuple(subsets))]
        for name, subsets in groups.items()
    } or {split: [source]}


def with_peers(splits: Splits) -> Splits:
    """Tells each split of the others, so that a class gets the same id in all of them."""
    everything = [source for sources in splits.values() for source in sources]
    return {
        split: [
            replace(source, peers=tuple(peer for peer in everything if peer != source))
            for source in sources
        ]
        for split, sources in splits.items()
    }


def without_trainval(files: Sequence[Path]) -> list[Path]:
    """trainval.txt is the training split only where there is no train.txt beside it."""
    trains = {file.parent for file in files if file.stem.lower() == "train"}
    return [file for file in files if file.stem.lower() != "trainval" or file.parent not in trains]
