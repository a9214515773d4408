"""YOLO as Ultralytics reads it: `data.yaml`, and `images` and `labels` in each split's folder."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from steadydet.formats.writers.base import (
    USUAL_SPLITS,
    Labelled,
    Writer,
    decimal,
    new_text,
    save_image,
)
from steadydet.formats.writers.outlines import one_ring

_PLACES = 8


class YoloWriter(Writer):
    needs_sizes = True

    def write_split(self, split: str, images: Iterable[Labelled]) -> None:
        (self.folder / split / "images").mkdir(parents=True)
        for image in images:
            save_image(image, self.folder / split / "images")
            with new_text(self.folder / split / "labels" / f"{image.stem}.txt") as file:
                lengths = set()
                for label, shares in self._rows(image):
                    file.write(f"{label} {' '.join(decimal(n, _PLACES) for n in shares)}\n")
                    lengths.add(len(shares))
            if 4 in lengths and len(lengths) > 1:
                kind = (
                    "files that mix boxes and polygons are written so, which some trainers refuse"
                )
                self.lose(kind, image)

    def finish(self, splits: Sequence[str]) -> None:
        self.rename_classes(lambda name: name.strip().encode(errors="replace").decode())
        for label, category in enumerate(self.classes):
            if category.id not in (label, category.name):
                self.losses.add("classes are numbered from 0", f"{category.id} to {label}")
        for split in ("train", "val"):
            if split not in splits:
                self.losses.add("a split that Ultralytics requires is missing", split)
        for split in sorted(set(splits) - USUAL_SPLITS):
            self.losses.add("splits other than train, val and test are ignored by trainers", split)
        with new_text(self.folder / "data.yaml") as file:
            file.writelines(f"{split}: {split}/images\n" for split in splits)
            file.write(f"nc: {len(self.names)}\nnames:{' {}' * (not self.names)}\n")
            file.writelines(f"  {n}: {_quoted(name)}\n" for n, name in enumerate(self.names))

    def _rows(self, image: Labelled) -> Iterator[tuple[int, list[float]]]:
        size = np.array([image.width, image.height])
        for label, box, mask in self.plain_objects(image):
            points = None if mask is None else one_ring(mask, image.width, image.height)
            if points is None:
                corners = np.reshape(box, (2, 2))
                shares = np.array([corners.mean(axis=0), corners[1] - corners[0]]) / size
            else:
                # Filling rounds halves up, so a point on half a pixel must not come back lower.
                shares = (points / size).round(_PLACES)
                shares += (shares * size < points) * 10.0**-_PLACES
            yield label, shares.ravel().tolist()


def _quoted(text: str) -> str:
    plain = (c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}" for c in text)
    return f'"{"".join(plain)}"'
