"""`--keep-class` and `--rename-class`. They change what is read, and never the user's files."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from steadydet.core.classes import Category, match_classes
from steadydet.core.errors import InputError, brief, did_you_mean, listing, plural
from steadydet.core.reporter import Reporter
from steadydet.data.dataset import Split
from steadydet.data.indexing.relabelled import LEFT_OUT, relabelled
from steadydet.data.store import Store
from steadydet.formats.class_table import tidy

_NAMES_SHOWN = 8


class ClassEdits:
    """Renaming comes first. A class to keep may be given by its new name or its old one."""

    def __init__(self, keep: Sequence[str] | None = (), rename: Sequence[str] | None = ()) -> None:
        self._renames: dict[str, str] = {}
        for rule in [rename] if isinstance(rename, str) else rename or ():
            old, _, new = map(tidy, str(rule).partition("="))
            if not (old and new):
                raise InputError(f"--rename-class {brief(rule)}: write it as OLD=NEW, two names.")
            if self._renames.setdefault(old, new) != new:
                raise InputError(f"--rename-class gives {brief(old)} two new names. Keep one.")
        names = (tidy(str(name)) for name in ([keep] if isinstance(keep, str) else keep or ()))
        new_names = set(self._renames.values())
        self._kept = {name if name in new_names else self._new_name(name) for name in names}

    def refuse_unknown(self, splits: Iterable[Split], excused: Collection[str] = ()) -> None:
        """A name must be in some split. `excused` may hold "keep_class" and "rename_class"."""
        names = {tidy(str(category)) for split in splits for category in split.store.classes}
        for setting, asked, known in (
            ("rename_class", set(self._renames), names),
            ("keep_class", self._kept, set(map(self._new_name, names))),
        ):
            if setting not in excused and (unknown := asked - known):
                raise InputError(
                    f"--{setting.replace('_', '-')}: the data has no class {brief(min(unknown))}."
                    f"{did_you_mean(min(unknown), known)} It has {shown(sorted(known))}."
                )

    def applied_to(self, split: Split, reporter: Reporter) -> Split:
        if not (self._kept or self._renames):
            return split
        store = relabelled(split.store, *self._new_classes(split.store.classes))
        if store is split.store:
            return split
        self._report(split, store, reporter)
        edits = repr((sorted(self._kept), sorted(self._renames.items())))
        return replace(split, store=store, class_edits=edits)

    def _new_name(self, name: str) -> str:
        return self._renames.get(name, name)

    def _is_kept(self, name: str) -> bool:
        return not self._kept or self._new_name(name) in self._kept

    def _new_classes(self, classes: Sequence[Category]) -> tuple[list[Category], list[int]]:
        """Merged classes take the id of the one that had the name already, or else of the first."""
        names = [tidy(str(category)) for category in classes]
        kept = [row for row, name in enumerate(names) if self._is_kept(name)]
        owners: dict[str, int] = {}
        for row in sorted(kept, key=lambda row: names[row] in self._renames):
            owners.setdefault(self._new_name(names[row]), row)
        targets = {
            row: owners[self._renames[names[row]]] if names[row] in self._renames else row
            for row in kept
        }
        labels = {row: label for label, row in enumerate(sorted(set(targets.values())))}
        new_classes = [
            Category(classes[row].id, self._renames.get(names[row], classes[row].name))
            for row in labels
        ]
        rows = range(len(classes))
        return new_classes, [labels[targets[row]] if row in targets else LEFT_OUT for row in rows]

    def _report(self, split: Split, edited: Store, reporter: Reporter) -> None:
        store = split.store
        names = [tidy(str(category)) for category in store.classes]
        renamed = [
            f"{brief(name)} as {brief(self._renames[name])}"
            for name in names
            if name in self._renames and self._is_kept(name)
        ]
        if renamed:
            reporter.note(f"{split.source}: --rename-class reads {listing(renamed, _NAMES_SHOWN)}.")
        if dropped := [name for name in names if not self._is_kept(name)]:
            objects = plural(store.object_count - edited.object_count, "object")
            emptied = np.count_nonzero(store.objects_per_image()) - np.count_nonzero(
                edited.objects_per_image()
            )
            rest = f" Images with no object left ({emptied:,}) stay, as background."
            reporter.note(
                f"{split.source}: --keep-class leaves out {objects} of "
                f"{plural(len(dropped), 'class')} ({shown(dropped)}).{rest * bool(emptied)}"
            )


def numbered_like(split: Split, classes: Sequence[Category]) -> Split:
    """The split with a model's order and ids, where the model has the same classes."""
    labels = match_classes(split.store.classes, classes)
    if sorted(labels) != list(range(len(classes))):
        return split
    return replace(split, store=relabelled(split.store, classes, labels))


def shown(names: Sequence[str]) -> str:
    return listing([brief(name) for name in names[: _NAMES_SHOWN + 1]], _NAMES_SHOWN)
