"""A digest of a split's image files, which survives copying them to another disk."""

import hashlib
import io
from contextlib import suppress

from steadydet.core.files import whole_file
from steadydet.core.reporter import Reporter
from steadydet.data.dataset import Split
from steadydet.data.pixels.image_copy import open_bytes

_SAMPLE_BYTES = 4096
_MOST_IMAGES = 10_000  # Other ranks wait meanwhile, and a network drive opens 50 files a second.


def image_digest(split: Split, reporter: Reporter) -> str | None:
    """Covers each file's length, middle and end, since reading a large set whole takes long.

    The result is cached until a file's size or time changes. It is None if a read fails.
    """
    cached = split.store.folder / f"images-{split.files_key}.txt"
    with suppress(OSError, ValueError):
        if len(known := bytes.fromhex(cached.read_text())) == 32:
            return known.hex()
    digest, count = hashlib.sha256(), len(split.store)
    for image in range(0, count, -(-count // _MOST_IMAGES)):
        reporter.progress(f"Fingerprinting images: {image:,}/{count:,}")
        try:
            with open_bytes(split.path(image)) as file:
                digest.update(b"%d," % (length := file.seek(0, io.SEEK_END)))
                for start in (length // 2, max(length - _SAMPLE_BYTES, 0)):
                    file.seek(start)
                    digest.update(file.read(_SAMPLE_BYTES))
        except OSError:  # Loading reports it.
            return None
    with suppress(OSError), whole_file(cached) as text:  # A failure only costs reading them again.
        text.write(digest.hexdigest())
    return digest.hexdigest()
