"""The TF Object Detection API's label maps."""

import re
from typing import NamedTuple

from steadydet.core.errors import InputError, brief, did_you_mean
from steadydet.core.text_proto import Entry, Scalar, parse_text_proto

_USED = ("id", "name", "display_name")
_UNUSED = ("keypoints", "ancestor_ids", "descendant_ids", "frequency", "instance_count")
_EXAMPLE = "item { id: 1 name: 'cat' }"


class Item(NamedTuple):
    id: int
    name: str
    display_name: str

    @property
    def shown(self) -> str:
        return self.display_name or self.name or str(self.id)

    @property
    def is_background(self) -> bool:
        return self.id == 0 and "background" in f"{self.name} {self.display_name}".lower()


def parse_label_map(content: bytes, origin: object) -> list[Item]:
    items = []
    for entry in parse_text_proto(content, origin):
        try:
            items.append(_item(entry))
        except ValueError as error:
            raise InputError(f"{origin}, line {entry.line:,}: {error}") from None
    if all(item.is_background for item in items):
        raise InputError(f"{origin} lists no classes. Give each an entry like {_EXAMPLE}.")
    return items


def _item(entry: Entry) -> Item:
    if entry.name != "item" or isinstance(entry.value, Scalar):
        raise ValueError(f"found {entry.name}, but a label map holds only entries like {_EXAMPLE}.")
    fields: dict[str, str] = {}
    for name, value, *_ in entry.value:
        if name in _UNUSED:
            continue
        if name not in _USED:
            hint = did_you_mean(name, _USED) or " Remove it, or check the braces."
            raise ValueError(f"an item has no field called {name}.{hint}")
        if name in fields or not isinstance(value, Scalar):
            raise ValueError(f"this item needs one plain {name}. Write each class like {_EXAMPLE}.")
        try:
            fields[name] = value.text
        except ValueError:
            raise ValueError(
                f"the escapes in {brief(value.raw)} do not spell UTF-8. Type the letters instead."
            ) from None
    if "id" not in fields:
        raise ValueError(f"this item has no id. Write each class like {_EXAMPLE}.")
    if not re.fullmatch(r"\+?[0-9]{1,18}", fields["id"]):
        raise ValueError(f"this item's id is {brief(fields['id'])}. Use a whole number from 1 up.")
    return Item(int(fields["id"]), fields.get("name", ""), fields.get("display_name", ""))
