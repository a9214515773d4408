"""Append a run's figures and pictures to a TensorBoard event file.

Only tensorboardX's protobuf messages are used. Its writer needs shared memory for a queue, and
blocks forever once a full disk has ended its thread.
"""

import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboardX.proto import event_pb2, summary_pb2  # type: ignore[import-untyped]

from steadydet.core.reporter import Reporter
from steadydet.formats.tensorflow.tfrecord import framed
from steadydet.report.drawing.examples import Picture
from steadydet.report.tracking.tags import scalars

_Event, _SessionLog, _Summary = event_pb2.Event, event_pb2.SessionLog, summary_pb2.Summary
_RGB = 3


class TensorBoard:
    def __init__(self, folder: Path, step: int | None, reporter: Reporter) -> None:
        """If a run goes on from `step`, TensorBoard is told to forget any later steps."""
        # TensorBoard reads files in the order of their names, so each gets a rising number.
        number = len(list(folder.glob("events.out.tfevents.*")))
        self._path = folder / f"events.out.tfevents.{int(time.time())}.{number:04}"
        self._reporter, self._has_failed = reporter, False
        self._opening = _record(file_version="brain.Event:2")
        if step is not None:
            start = _SessionLog(status=_SessionLog.START)
            self._opening += _record(step=step + 1, session_log=start)

    def add(self, event: Mapping[str, Any]) -> None:
        if figures := scalars(event):
            values = [_Summary.Value(tag=tag, simple_value=x) for tag, x in figures.items()]
            self._append(event["step"], values)

    def add_pictures(self, step: int, pictures: Mapping[str, Picture]) -> None:
        values = []
        for tag, (width, height, jpeg) in pictures.items():
            image = _Summary.Image(
                width=width, height=height, colorspace=_RGB, encoded_image_string=jpeg
            )
            values.append(_Summary.Value(tag=tag, image=image))
        self._append(step, values)

    def _append(self, step: int, values: list[Any]) -> None:
        record = _record(step=step, summary=_Summary(value=values))
        try:
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab", buffering=0) as file:
                length = file.tell()
                data = record if length else self._opening + record
                if file.write(data) != len(data):
                    with suppress(OSError):  # A reader would stop at half a record.
                        file.truncate(length)
                    raise OSError(0, "No space left on device")
        except OSError as error:
            if not self._has_failed:
                self._has_failed = True
                self._reporter.note(
                    f"Cannot write in {self._path.parent} ({error.strerror}). The run goes on, "
                    "and TensorBoard has a gap until there is room."
                )


def _record(**fields: Any) -> bytes:
    return framed(_Event(wall_time=time.time(), **fields).SerializeToString())
