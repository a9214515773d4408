"""Find the image that goes with a label file, and the file that a stale path means."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from steadydet.formats.split_names import UNNAMED, split_of, split_words

IMAGE_SUFFIXES = frozenset({
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp",
    ".avif", ".jp2", ".ppm", ".pgm",
})  # fmt: skip
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio adds one to each file's name.
_IMAGE_FOLDERS = ("images", "jpegimages", "image", "imgs", "img", "pngimages", "data")
_LABEL_FOLDER = re.compile(r"labels?|annotations?|annots?|anns?|annos?|xmls?|jsons?", re.I)
_MIXED_CASE = {
    "jpegimages": ["JPEGImages", "JpegImages"],
    "pngimages": ["PNGImages"],
    "imagesets": ["ImageSets"],
    "segmentationobject": ["SegmentationObject"],
}
_DEEPEST = 64  # The most folders of a written path that are tried.


def entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    """A folder's entries, without hidden ones. An unreadable folder has none."""
    try:
        with os.scandir(folder) as found:
            yield from (entry for entry in found if not entry.name.startswith((".", "__MACOSX")))
    except (OSError, ValueError):
        return


def suffix_of(name: str) -> str:
    return name[name.rfind(".") :].lower() if "." in name else ""


def loosely(name: str) -> str:
    """A key that ignores letter case, and whether accents are split off as macOS does."""
    return unicodedata.normalize("NFC", name).casefold()


def names_in(folder: Path, suffixes: Collection[str]) -> list[str]:
    return sorted(entry.name for entry in entries(folder) if suffix_of(entry.name) in suffixes)


def child(folder: Path, *names: str) -> Path | None:
    """The first of these lower-case names that the folder holds, in whatever case."""
    for name in names:
        for spelling in (name, name.title(), name.upper(), *_MIXED_CASE.get(name, ())):
            if os.path.exists(path := folder / spelling):
                return path
    return None


def image_folders(labels: Path) -> list[Path]:
    """For `labels/train`, `images/train`; for `Annotations`, `JPEGImages`."""
    for folder in (labels, *labels.parents):
        if re.fullmatch(r"label_\d+", folder.name):  # KITTI's, perhaps in data_object_label_2.
            top = folder.parents[1] if len(folder.parents) > 2 else folder
            mirrors = (each.parent / _as_images(labels, each) for each in (folder, top))
            return list(dict.fromkeys(mirrors))
        if folder.name.lower().startswith("labeltxt-"):  # DOTA has one for each version.
            return list(filter(None, [child(folder.parent, "images")]))
        if _LABEL_FOLDER.fullmatch(folder.name):
            tops = filter(None, (child(folder.parent, name) for name in _IMAGE_FOLDERS))
            return [top / labels.relative_to(folder) for top in tops]
    return []


def _as_images(labels: Path, top: Path) -> str:
    """The path of `labels` from above `top`, with KITTI's image_2 for each label_2."""
    return re.sub(r"label(?=_\d)", "image", str(labels.relative_to(top.parent)))


class Finder:
    """Pairs label files with images, listing each folder once. `images` is the --images folder."""

    def __init__(
        self, images: Path | None = None, remap: Callable[[str], Path | None] = lambda _: None
    ) -> None:
        self.images, self._remap = images, remap
        self._listings: dict[tuple[Path, Collection[str]], dict[str, str]] = {}
        self._near: dict[Path, list[Path]] = {}
        self._claims: dict[Path, Counter[str]] = {}
        self._moved: dict[str, Path] = {}

    def named(
        self, folder: Path, stem: str, suffixes: Collection[str] = IMAGE_SUFFIXES
    ) -> tuple[Path, ...]:
        """The folder's files with this stem. Letter case is ignored, unless some match exactly."""
        if (listing := self._listings.get((folder, suffixes))) is None:
            listing = self._listings[folder, suffixes] = {}
            for name in names_in(folder, suffixes):
                key = loosely(name.rpartition(".")[0])
                listing[key] = f"{listing[key]}/{name}" if key in listing else name
        if not (found := listing.get(loosely(stem))):
            return ()
        names = found.split("/")
        exact = [name for name in names if name.rpartition(".")[0] == stem]
        return tuple(folder / name for name in exact or names)

    def images_of(self, labels: Path, stem: str) -> tuple[Path, ...]:
        """The images named like a label file of this folder, from the likeliest folder with any."""
        if labels not in self._near:
            self._near[labels] = list(filter(os.path.isdir, dict.fromkeys(self._folders(labels))))
        stem = without_image_suffix(stem)
        found = (
            self.named(near, spelling)
            for spelling in self._stems(labels, stem)
            for near in self._near[labels]
        )
        return next(filter(None, found), ())

    def folder_of(
        self, written: str, bases: Sequence[Path], holds: Callable[[Path], object]
    ) -> Path | None:
        """Find the folder of a listed file, trying the endings of its path under `bases`."""
        if path := self._remap(written):
            return path.parent
        stale = written.replace("\\", "/").rpartition("/")[0]
        if (known := self._moved.get(stale)) and holds(known):
            return known
        for folder in filter(holds, relocations(stale, bases)):
            self._moved[stale] = folder
            return folder
        return None

    def _stems(self, labels: Path, stem: str) -> Iterator[str]:
        """The stem, then the stem without Label Studio's prefix if no other label file has that."""
        yield stem
        if (bare := UPLOAD_PREFIX.sub("", stem)) != stem:
            if labels not in self._claims:
                names = names_in(labels, (".txt", ".xml", ".json"))
                stems = {without_image_suffix(name.rpartition(".")[0]) for name in names}
                self._claims[labels] = Counter(UPLOAD_PREFIX.sub("", name) for name in stems)
            if self._claims[labels][bare] < 2:
                yield bare

    def _folders(self, labels: Path) -> Iterator[Path]:
        split = split_of(Path(*labels.parts[-2:]))
        subsets = [labels.name, *(split_words(split) if split != UNNAMED else ())]
        if self.images:
            mirrors = image_folders(labels)
            yield from (mirror for mirror in mirrors if mirror.is_relative_to(self.images))
            for subset in subsets:
                yield from (self.images / subset, self.images / subset / "images")
            yield self.images
            yield from filter(None, (child(self.images, name) for name in _IMAGE_FOLDERS))
            return
        yield labels
        yield from image_folders(labels)
        for base in (labels, labels.parent):
            for top in filter(None, (child(base, name) for name in _IMAGE_FOLDERS)):
                yield from (*(top / subset for subset in subsets), top)
        yield labels.parent


def relocations(written: str, bases: Sequence[Path]) -> Iterator[Path]:
    """What a path from another machine could mean here, the most literal first.

    A leading `..` is dropped first, since Roboflow writes `../train` for a folder beside the file.
    """
    written = written.replace("\\", "/")
    parts = [part for part in written.split("/") if part not in ("", ".")][-_DEEPEST:]
    if Path(written).is_absolute():
        yield Path(written)
    inner = next((at for at, part in enumerate(parts) if part != ".."), len(parts))
    for dropped in dict.fromkeys([inner, *range(len(parts) + 1)]):
        for base in bases:
            yield Path(os.path.normpath(base.joinpath(*parts[dropped:])))


def without_image_suffix(name: str) -> str:
    return name.rpartition(".")[0] if suffix_of(name) in IMAGE_SUFFIXES else name


def base_name(written: str) -> str:
    return written.replace("\\", "/").rpartition("/")[2]
