"""What file names say about where images came from."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from rcnn.errors import RcnnError

_ROBOFLOW = re.compile(r"(_(jpe?g|png|bmp|webp|tiff?))*\.rf\.[0-9a-z]+", re.IGNORECASE)
_ALTERATIONS = r"copy|aug(mented)?|[hv]?flip(ped)?|mirror(ed)?|rot(ated?)?|bright|dark|blur(red)?|noise|crop(ped)?"
_ALTERED = re.compile(rf"([ _-]+({_ALTERATIONS})[ _-]?\(?\d*\)?)+$", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*\D|)(\d+)(\D*)")
_ROBOFLOW_FRAME = re.compile(r"_(mp4|mov|avi|mkv|webm)-\d+$", re.IGNORECASE)


def _stem(path: Path) -> str:
    return _ROBOFLOW.sub("", path.stem)


def originals(paths: Sequence[Path]) -> list[str | None]:
    """Return for each path a key that it shares with those whose names say that they are copies of the same photo.

    `a_jpg.rf.1f.jpg` is a copy of `a` in any folder. `a_flip.jpg` is a copy only of an `a` that lies beside it.
    """
    exported = {_stem(path) for path in paths if _ROBOFLOW.search(path.stem)}
    present = {(path.parent, path.stem) for path in paths}
    altered = {(path.parent, _ALTERED.sub("", path.stem)) for path in paths if _ALTERED.search(path.stem)} & present

    def original(path: Path) -> str | None:
        if _stem(path) in exported:
            return _stem(path)
        plain = _ALTERED.sub("", path.stem)
        return f"{path.parent}/{plain}" if (path.parent, plain) in altered else None

    return [original(path) for path in paths]


def series(path: Path) -> tuple[Path, str, str] | None:
    """Return what a numbered file shares with the others of its series: the folder, and the text around the last
    number.
    """
    parts = _NUMBERED.fullmatch(_stem(path))
    return (path.parent, parts[1], parts[3]) if parts else None


def successive(paths: Sequence[Path]) -> list[tuple[int, int]]:
    """Return the positions of each numbered file and of the next one in its series, in the order of their numbers."""
    members = defaultdict(list)
    for position, path in enumerate(paths):
        if parts := _NUMBERED.fullmatch(_stem(path)):
            members[series(path)].append((int(parts[2]), position))
    return [(first, second) for files in members.values() for (_, first), (_, second) in pairwise(sorted(files))]


def is_video_frame(path: Path) -> bool:
    """Return whether the name is one that Roboflow gives to a video's frames, such as `clip_mp4-12_jpg.rf.1f.jpg`."""
    return bool(_ROBOFLOW_FRAME.search(_stem(path)))


def matches(pattern: str, paths: Sequence[Path], root: Path) -> list[str | None]:
    """Return what `pattern` finds in each path below `root`: the text in its parentheses, or else the whole match."""
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise RcnnError(f"data.group={pattern} is not a regular expression ({error})") from error
    texts = [Path(os.path.relpath(path, root)).as_posix() for path in paths]
    found = [compiled.search(text) for text in texts]
    if texts and not any(found):
        raise RcnnError(f"data.group={pattern} matches none of the images' paths, such as {texts[0]}")
    return ["/".join(match.groups("")) or match[0] if match else None for match in found]
