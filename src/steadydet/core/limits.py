"""How large an input may be. Each limit is far above real use, and is listed in docs/data.md."""

from steadydet.core.errors import InputError
from steadydet.core.sizes import MIB

MAX_OBJECTS_PER_IMAGE = 100_000
MAX_RECORD_CHARACTERS = 16 * MIB  # Of a line, a JSON element or an XML element.
MAX_RECORD_PARTS = 500_000  # Elements in an XML element; lists and objects in a JSON one.
MAX_DEPTH = 64
MAX_DECODED_PIXELS = 178_956_970  # The same as Pillow's limit.


def too_many_objects(place: object) -> InputError:
    return InputError(
        f"{place}: one image has over {MAX_OBJECTS_PER_IMAGE:,} objects, which is the limit. "
        "Cut it into tiles."
    )


def too_long(place: object) -> InputError:
    return InputError(
        f"{place}: one line or element is over the limit of {MAX_RECORD_CHARACTERS // MIB} MiB. "
        "Check that this is a label file, and export it again."
    )
