"""A tf.Example, read in place. A fault raises ValueError, with its cause and fix.

Images and masks are only located, which takes a walk of the wire format. protobuf parses the rest.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import IO, Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from steadydet.core.sizes import MIB

MAX_FEATURE_BYTES = 16 * MIB
BYTES, FLOATS, INTS = 1, 2, 3  # A feature's kind is the number of the field that it uses.
_MAX_KEY_BYTES = 1024
_NOT_AN_EXAMPLE = "it is not a tf.Example. Name records made for the TF Object Detection API."


class Span(NamedTuple):
    offset: int  # In the file.
    length: int


class Example:
    def __init__(self, file: IO[bytes], record: Span) -> None:
        self._file = file
        self._features: dict[str, Span] = {}
        for number, features in self._fields(record):
            if number == 2:
                raise ValueError(
                    "it is a tf.SequenceExample, as used for video. "
                    "Write one tf.Example for each frame."
                )
            if number != 1:
                raise ValueError(_NOT_AN_EXAMPLE)
            for _, entry in self._fields(features):
                parts = dict(self._fields(entry))
                if 1 not in parts or parts[1].length > _MAX_KEY_BYTES:
                    raise ValueError(_NOT_AN_EXAMPLE)
                key = self._read(parts[1]).decode(errors="replace")
                self._features[key] = parts.get(2, Span(0, 0))

    @property
    def keys(self) -> list[str]:
        return sorted(self._features)

    def has_values(self, key: str) -> bool:
        return any(values.length for _, values in self._fields(self._features[key]))

    def numbers(self, key: str) -> Sequence[float]:
        feature = self._parsed(key)
        if feature.bytes_list.value:
            raise ValueError(f"{key} holds bytes, where numbers belong. Write it as numbers.")
        return list(feature.float_list.value or feature.int64_list.value)

    def texts(self, key: str) -> list[str]:
        feature = self._parsed(key)
        if feature.float_list.value:
            raise ValueError(f"{key} holds floats, where text belongs. Write it as a bytes_list.")
        texts = [value.decode(errors="backslashreplace") for value in feature.bytes_list.value]
        return texts or list(map(str, feature.int64_list.value))

    def spans(self, key: str) -> tuple[int, list[Span]]:
        """The kind, and where each byte string or each packed run of numbers lies."""
        lists = list(self._fields(self._features.get(key, Span(0, 0))))
        if not lists:
            return BYTES, []
        kind = lists[-1][0]
        try:
            matching = (values for number, values in lists if number == kind)
            return kind, [span for values in matching for _, span in self._fields(values)]
        except ValueError:
            raise ValueError(
                f"{key} is neither byte strings nor packed numbers. "
                "Write it with tf.train.BytesList or tf.train.FloatList."
            ) from None

    def _parsed(self, key: str) -> Any:
        span = self._features.get(key, Span(0, 0))
        if span.length > MAX_FEATURE_BYTES:
            raise ValueError(
                f"{key} is over {MAX_FEATURE_BYTES // MIB} MiB, the limit for a list of labels. "
                "Cut the image into tiles."
            )
        try:
            return _feature_class().FromString(self._read(span))
        except DecodeError:
            raise ValueError(_NOT_AN_EXAMPLE) from None

    def _read(self, span: Span) -> bytes:
        self._file.seek(span.offset)
        return self._file.read(span.length)

    def _fields(self, message: Span) -> Iterator[tuple[int, Span]]:
        """Each field's number and content. In an Example, all of these have a length."""
        offset, end = message.offset, message.offset + message.length
        while offset < end:
            head = self._read(Span(offset, min(11, end - offset)))
            if len(head) < 2 or head[0] & 0x87 != 2:
                raise ValueError(_NOT_AN_EXAMPLE)
            length = 0
            for place, byte in enumerate(head[1:]):
                length |= (byte & 0x7F) << 7 * place
                if byte < 0x80:
                    break
            start = offset + place + 2
            if byte >= 0x80 or (offset := start + length) > end:
                raise ValueError(_NOT_AN_EXAMPLE)
            yield head[0] >> 3, Span(start, length)


@cache
def _feature_class() -> Any:
    """tensorflow.Feature, in a pool of its own, so that it cannot clash with TensorFlow's."""
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="feature.proto", syntax="proto3")
    feature = file.message_type.add(name="Feature")
    feature.oneof_decl.add(name="kind")
    for number, name, kind in (
        (BYTES, "bytes_list", field.TYPE_BYTES),
        (FLOATS, "float_list", field.TYPE_FLOAT),
        (INTS, "int64_list", field.TYPE_INT64),
    ):
        values = file.message_type.add(name=name)
        values.field.add(name="value", number=1, type=kind, label=field.LABEL_REPEATED)
        feature.field.add(
            name=name, number=number, type=field.TYPE_MESSAGE, type_name=f".{name}", oneof_index=0
        )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Feature"))
