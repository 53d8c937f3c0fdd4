"""The frames of a video file, one at a time, as a player shows them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import dropwhile
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition, Stream
from av.video.stream import VideoStream

from rcnn.data.images import Frame
from rcnn.errors import RcnnError

_OPTIONS = {
    # FFmpeg also knows playlists, whatever their names, and would follow one to other files.
    "format_whitelist": "mov,matroska,avi,mpeg,mpegts,asf,flv,ogg,mxf,h264,hevc,mpegvideo",
    # The times that FFmpeg would make up are out of order in AVI files.
    "fflags": "-genpts",
}


class _DamageError(Exception):
    """This is damage that FFmpeg passes over with no error of its own."""


@contextmanager
def _open(path: Path) -> Iterator[tuple[InputContainer, VideoStream]]:
    try:
        container = av.open(path, "r", container_options=_OPTIONS)
    except OSError as error:
        raise RcnnError(f"{path}: not a readable video ({error.strerror})") from error
    except av.FFmpegError as error:
        raise RcnnError(f"{path}: not a readable video (it is cut off, damaged, or another kind of file)") from error
    with container:
        stream = container.streams.best("video")
        if not isinstance(stream, VideoStream) or stream.disposition & Disposition.attached_pic:
            raise RcnnError(f"{path}: it has no video stream")
        yield container, stream


def _stated_length(container: InputContainer, stream: VideoStream) -> tuple[float, list[Stream]]:
    """Return the seconds that the file's header gives, or 0 if it gives none, and the streams that they describe."""
    if container.format.name == "avi":  # FFmpeg shortens its duration to fit what is left of the file
        return float(stream.frames * stream.time_base), [stream]
    if "mp4" in container.format.name:
        return float((stream.duration or 0) * stream.time_base), [stream]
    if container.duration_estimation_method == "stream":  # the sound may go on after the last frame
        return (container.duration or 0) / av.time_base, list(container.streams)
    return 0, [stream]


def expected_frames(path: Path) -> int:
    """Estimate a video's number of frames from its header. A file that cannot be read has none."""
    try:
        with _open(path) as (container, stream):
            return stream.frames or round((container.duration or 0) / av.time_base * float(stream.guessed_rate or 0))
    except RcnnError:
        return 0


def _packets(container: InputContainer, stream: VideoStream) -> Iterator[av.Packet]:
    """Yield the stream's packets. A cut-off file may just end, so its end is compared with its stated length."""
    reached, last_start, longest_step = 0.0, None, 0.1
    stated, streams = _stated_length(container, stream)
    for packet in container.demux(*streams):
        stamp = packet.dts if packet.pts is None else packet.pts
        if stamp is not None:
            reached = max(reached, float((stamp + (packet.duration or 0)) * packet.time_base))
        if packet.stream_index != stream.index or not packet.size:
            continue
        if packet.is_corrupt:
            raise _DamageError("part of a frame is missing")
        if packet.dts is not None:
            start = float(packet.dts * packet.time_base)
            longest_step = longest_step if last_start is None else max(longest_step, start - last_start)
            last_start = start
        yield packet
    if reached + 2 * longest_step < stated:  # files leave out the last frame's length, or add the sound's delay
        raise _DamageError(f"it ends at {reached:.1f} of {stated:.1f} seconds")


def _decoded(container: InputContainer, stream: VideoStream) -> Iterator[av.VideoFrame]:
    # A part of a longer recording may begin with frames that need an earlier key frame.
    for packet in dropwhile(lambda packet: not packet.is_keyframe, _packets(container, stream)):
        yield from stream.decode(packet)
    yield from stream.decode()  # those that the decoder still holds


def _timed(container: InputContainer, stream: VideoStream) -> Iterator[tuple[av.VideoFrame, float]]:
    """Yield each frame with its seconds since the first. A frame with no timestamp follows at the usual interval."""
    interval = 1 / float(stream.guessed_rate or 25)
    first, seconds = None, -interval
    for frame in _decoded(container, stream):
        if frame.is_corrupt:
            raise _DamageError("a frame cannot be decoded in full")
        stamp = frame.best_effort_timestamp
        seconds = seconds + interval if stamp is None else float(stamp * stream.time_base)
        first = seconds if first is None else first
        yield frame, round(seconds - first, 6)


def _as_shown(frame: av.VideoFrame, stream: VideoStream) -> np.ndarray:
    """Return RGB pixels that are square and upright. Phones store a frame as the sensor saw it, with a matrix."""
    width = max(round(frame.width * float(stream.sample_aspect_ratio or 1)), 1)
    pixels = frame.to_ndarray(format="rgb24", width=width)
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        # The stored pixel (x, y) is shown at (a x + c y, b x + d y).
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        if abs(b) > abs(a):
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return np.ascontiguousarray(pixels)


def read_video(path: str | os.PathLike[str], every: int = 1) -> Iterator[Frame]:
    """Yield the frames of a video that are numbered 0, `every`, 2 × `every` and so on, decoding as they are asked for.

    A cut-off or damaged file gives the frames before the fault, and then raises an `RcnnError`.
    """
    if not isinstance(every, int | np.integer) or every < 1:
        raise RcnnError(f"every is a number of frames, from 1 up; got {every}")
    count = 0
    with _open(Path(path)) as (container, stream):
        try:
            for frame, seconds in _timed(container, stream):
                if count % every == 0:
                    yield Frame(count, seconds, _as_shown(frame, stream))
                count += 1
        except (av.FFmpegError, _DamageError) as error:
            reason = getattr(error, "strerror", error)
            raise RcnnError(f"{path}: cut off or damaged after {count} frames ({reason})") from error
    if not count:
        raise RcnnError(f"{path}: it has no frame that can be decoded")
