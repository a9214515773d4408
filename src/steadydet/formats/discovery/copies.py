"""Keep a backup of some labels from being joined to the original, or taken for a rival of it."""

import filecmp
import operator
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from steadydet.core.errors import InputError, listing
from steadydet.formats.discovery.layout import Sources, files_of
from steadydet.formats.pairing import Finder, loosely, names_in, without_image_suffix
from steadydet.formats.sources import LabelSet, Source
from steadydet.formats.survey import MASK_WORD
from steadydet.formats.table import FORMATS

_COPY_WORD = re.compile(
    r"(?<![a-z])(old|older|backups?|bak|bkp|copy|copie|copia|kopie|orig|original|prev|previous"
    r"|archived?|unused)(?![a-z])|\(\d+\)|~|副本",
    re.I,
)
_COMPARED = 8  # How many pairs of files are compared, to tell a copy.


def without_copies(sources: Sources) -> tuple[Sources, dict[Path, str]]:
    """The sources without their copies, and what each left-out file or folder is a copy of."""
    copies: dict[Path, str] = {}
    kept: dict[str, list[Source]] = {}
    for split, rivals in sources.items():
        kept[split] = []
        for source in rivals:
            path = _first_path(source)
            if original := next((o for o in rivals if _is_renamed(path, _first_path(o))), None):
                copies |= dict.fromkeys(_paths(source), str(original))
            elif isinstance(source, LabelSet):
                kept[split].append(_without_copied_parts(source, copies))
            else:
                kept[split].append(source)
    return kept, copies


def _paths(source: Source) -> Sequence[Path]:
    if isinstance(source, LabelSet):
        return source.parts
    return [Path(os.path.abspath(str(file))) for file in files_of(source)]


def _first_path(source: Source) -> Path:
    return _paths(source)[0]


def _copy_words(path: Path) -> int:
    return len(_COPY_WORD.findall(str(path)))


def _is_renamed(copy: Path, original: Path) -> bool:
    """Whether a path is another with a word like "old". "(1)" is not, as it may be the newer."""

    def letters(path: Path) -> str:
        return re.sub(r"[\W\d_]", "", _COPY_WORD.sub("", str(path))).lower()

    plain = (Path(re.sub(r"\(\d+\)", "", str(path))) for path in (copy, original))
    return operator.gt(*map(_copy_words, plain)) and letters(copy) == letters(original)


def _without_copied_parts(source: LabelSet, copies: dict[Path, str]) -> LabelSet:
    """Two parts that label the same images are an original and its copy."""
    if len(source.parts) < 2:
        return source
    row, finder = FORMATS[source.format], Finder()
    owners: dict[str, list[Path]] = {}  # The folders that label an image of this name.
    for part in sorted(source.parts, key=lambda part: (_copy_words(part), len(str(part)))):
        names = names_in(part, row.suffixes) if part.is_dir() else []
        labelled = {loosely(without_image_suffix(name.rpartition(".")[0])): name for name in names}
        labelled.pop("classes", None)
        shared: dict[Path, list[str]] = {}
        for key, name in labelled.items():
            for owner in owners.get(key, [])[:_COMPARED]:
                shared.setdefault(owner, []).append(name)
        original = next(
            (
                owner
                for owner, common in shared.items()
                if _is_copy(part, owner, common, len(labelled), source, finder)
            ),
            None,
        )
        if part.is_file():
            original = next((each for each in source.parts if _is_renamed(part, each)), None)
        if original:
            copies[part] = _shown(original, source)
        else:
            for key in labelled:
                owners.setdefault(key, []).append(part)
    parts = tuple(part for part in source.parts if part not in copies)
    if parts == source.parts:
        return source
    is_by_settings = source.class_file and source.class_file.suffix.lower() != ".txt"
    class_file = source.class_file if is_by_settings else row.class_file(parts[0], source.root)
    name = listing([_shown(part, source) for part in parts])
    return replace(source, parts=parts, name=name, class_file=class_file)


def _is_copy(
    part: Path, owner: Path, common: list[str], count: int, source: LabelSet, finder: Finder
) -> bool:
    """Cameras reuse file names, so namesakes count only if their images are the same too."""
    stems = [name.rpartition(".")[0] for name in common]
    owners_count = len(names_in(owner, {Path(common[0]).suffix.lower()}))
    is_named_as_copy = _copy_words(part) > _copy_words(owner)
    if 2 * len(common) <= min(count, owners_count) and not is_named_as_copy:
        return False
    if FORMATS[source.format].is_last_resort:  # A mask would pass for its own image below.
        if is_named_as_copy:
            return True
        if part.parent == owner.parent and all(MASK_WORD.search(p.name) for p in (part, owner)):
            stems = []
    for stem in stems[:: max(len(stems) // _COMPARED, 1)]:
        ours, theirs = finder.images_of(part, stem), finder.images_of(owner, stem)
        if ours and theirs and not filecmp.cmp(ours[0], theirs[0], shallow=False):
            return False
        if not ((ours and theirs) or is_named_as_copy):
            return False
    if is_named_as_copy and count <= 2 * owners_count:  # A far larger folder is no mere backup.
        return True
    if len(common) == count == len(filecmp.cmpfiles(part, owner, common, shallow=False)[0]):
        return True
    raise InputError(
        f"{_shown(owner, source)} and {_shown(part, source)} label some images twice, so "
        "they cannot be joined. Name the right folder, or move the other away."
    )


def _shown(part: Path, source: LabelSet) -> str:
    return str(part.relative_to(source.root.parent) if part.is_relative_to(source.root) else part)
