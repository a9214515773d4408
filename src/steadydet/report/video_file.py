"""Write pictures as an H.264 video, which browsers and players open."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

from PIL import Image

from steadydet.core.files import whole_path

_TICK = Fraction(1, 90_000)  # Of a second.
# Without zerolatency, the encoder holds dozens of frames to look ahead.
_ENCODING = {"preset": "veryfast", "tune": "zerolatency"}


@contextmanager
def video_file(
    path: Path, size: tuple[int, int], rate: float
) -> Iterator[Callable[[Image.Image, float], None]]:
    """Yields a function that adds a picture at a time in seconds."""
    import av

    with (
        whole_path(path, ".video.partial") as partial,
        partial.open("wb") as file,
        av.open(file, "w", "mp4") as container,
    ):
        stream = container.add_stream("h264", Fraction(rate).limit_denominator(1001), _ENCODING)
        stream.width, stream.height = (side + side % 2 for side in size)  # H.264 needs even sides.
        stream.pix_fmt, stream.codec_context.time_base, last_tick = "yuv420p", _TICK, -1

        def add(picture: Image.Image, seconds: float) -> None:
            nonlocal last_tick
            frame = av.VideoFrame.from_image(picture)  # type: ignore[no-untyped-call]
            last_tick = max(round(seconds / _TICK), last_tick + 1)  # MP4 needs rising times.
            frame.pts, frame.time_base = last_tick, _TICK
            container.mux(stream.encode(frame))

        yield add
        container.mux(stream.encode())
