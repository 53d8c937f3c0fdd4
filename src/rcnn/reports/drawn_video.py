"""The writer of `rcnn detect` that draws on a video's frames and encodes them as they come."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import Colorspace

from rcnn.errors import RcnnError
from rcnn.files import atomic
from rcnn.outputs import Outputs
from rcnn.reports import drawing
from rcnn.reports.found import Found, Writer, output_file

_TICKS_A_SECOND = 90_000

AddFrame = Callable[[np.ndarray, float], None]


@contextmanager
def _encoding(path: Path) -> Iterator[AddFrame]:
    """Yield a function that adds RGB pixels, at a time in seconds, to an H.264 file that any player opens."""
    last_tick, step = -_TICKS_A_SECOND, 0

    def encode(frame: av.VideoFrame | None) -> None:
        for packet in stream.encode(frame):
            packet.duration = step  # only the last frame's counts, which is shown as long as the one before it
            container.mux(packet)

    def add(pixels: np.ndarray, seconds: float) -> None:
        nonlocal last_tick, step
        height, width = pixels.shape[:2]
        even = np.pad(pixels, [(0, height % 2), (0, width % 2), (0, 0)], mode="edge")  # colour is stored by 2 × 2
        frame = av.VideoFrame.from_ndarray(even).reformat(format="yuv420p", dst_colorspace=Colorspace.ITU709)
        if not encoder.is_open:
            encoder.width, encoder.height = frame.width, frame.height
        tick = max(round(seconds * _TICKS_A_SECOND), last_tick + 1)  # a recording's clock may jump back
        frame.pts, frame.time_base = tick, encoder.time_base
        last_tick, step = tick, tick - last_tick
        encode(frame)

    try:
        with atomic(path) as scratch, av.open(scratch, "w", "mp4") as container:
            stream = container.add_stream("libx264", options={"preset": "veryfast", "crf": "20"})
            encoder = stream.codec_context
            encoder.time_base, encoder.colorspace = Fraction(1, _TICKS_A_SECOND), Colorspace.ITU709
            yield add
            encode(None)  # the frames that the encoder still holds
    except av.FFmpegError as error:
        raise RcnnError(f"cannot write {path}: {error.strerror}") from error


@contextmanager
def to_drawn_videos(folder: Path, classes: Sequence[str], outputs: Outputs) -> Iterator[Writer]:
    """A video's first frame finishes the file of the video before it, and starts its own."""
    encoders: dict[Path, AddFrame] = {}

    def write(found: Found) -> None:
        if not found.frame:
            return
        path = output_file(folder, found.source.name, ".mp4")
        if path not in encoders:
            open_video.close()
            encoders.clear()
            open_video.enter_context(outputs.writing(path))
            encoders[path] = open_video.enter_context(_encoding(path))
        picture = drawing.draw(found.pixels, found.detections, classes, longest_side=max(found.size))
        encoders[path](np.asarray(picture), found.frame.time)

    with ExitStack() as open_video:
        yield write
