"""Follow objects from frame to frame, with ByteTrack from the `trackers` library."""

import importlib
from typing import Any

import numpy as np

from steadydet.core.errors import InputError, first_line, pip_install
from steadydet.core.geometry.instances import Detections, to_xyxy
from steadydet.data.pixels.video import Frame

TrackIds = list[int | None]  # One for each detection. None until its track is confirmed.


class Tracker:
    def __init__(self) -> None:
        try:
            self._trackers = importlib.import_module("trackers")
        except ImportError as error:
            install = pip_install('"steadydet[track]"')
            raise InputError(
                f"--track needs the trackers library, which did not load ({first_line(error)}). "
                f"Run: {install}. On Linux it also needs the system's libGL."
            ) from None
        self._supervision = importlib.import_module("supervision")
        self._byte_track: Any = None

    def track_ids(self, frame: Frame, detections: Detections) -> TrackIds:
        """Call for each frame in order. Each video's ids start from 1."""
        if frame.number == 0:
            # --threshold has chosen the detections, so any of them may start a track.
            self._byte_track = self._trackers.ByteTrackTracker(
                frame_rate=frame.rate, track_activation_threshold=0, high_conf_det_threshold=0
            )
        given = self._supervision.Detections(
            to_xyxy(detections.xywh),
            confidence=detections.scores,
            data={"row": np.arange(len(detections))},
        )
        tracked = self._byte_track.update(given)
        by_row = dict(zip(tracked.data.get("row", ()), tracked.tracker_id.tolist(), strict=True))
        ids = (by_row.get(row, -1) for row in range(len(detections)))
        return [track + 1 if track >= 0 else None for track in ids]
