"""Finding the pairs of images that show the same thing: copies, repeated shots and neighbouring video frames."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from enum import StrEnum
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from rcnn.data import names
from rcnn.data.looks import Looks
from rcnn.data.records import Record
from rcnn.progress import track

MIN_SIMILARITY = 0.65
MIN_FRAME_SIMILARITY = 0.45
"""Successive numbers are evidence too, and there are far fewer such pairs that could look alike by chance."""
_MAX_CHANGE_OF_A_COPY = 0.025
_FEW = 12
_SAMPLED_PAIRS = 25


class Evidence(StrEnum):
    FILE = "same file"
    PHOTO_ID = "same photo id"
    NAME = "named as a copy"
    GROUP = "same data.group"
    FRAMES = "successive shots"
    LOOK = "looks the same"
    INDIRECT = "both resemble a third"


class Link(NamedTuple):
    """A link joins two images that belong on the same side of a split."""

    first: Record
    second: Record
    evidence: Evidence
    similarity: float = 1.0
    """The similarity is by look, where that is the evidence."""

    @property
    def is_certain(self) -> bool:
        return self.evidence not in (Evidence.FRAMES, Evidence.LOOK)


class Duplicate(NamedTuple):
    first: Path
    second: Path
    evidence: str
    similarity: float


def most_in_a_scene(image_count: int) -> int:
    """More look-alikes than this are too much of the set for one side. They are a long video or a fixed camera's."""
    return max((image_count - 1) // 3, _FEW)


def connected(records: Sequence[Record], links: Iterable[Link]) -> list[tuple[list[Record], list[Link]]]:
    """The sets of `records` that `links` join, each with its links. Links to other images are passed over."""
    sets = DisjointSet(records)
    links = [link for link in links if link.first in sets and link.second in sets]
    for link in links:
        sets.merge(link.first, link.second)
    parts: dict[Record, tuple[list[Record], list[Link]]] = defaultdict(lambda: ([], []))
    for record in records:
        parts[sets[record]][0].append(record)
    for link in links:
        parts[sets[link.first]][1].append(link)
    return list(parts.values())


def sharing(records: Sequence[Record], keys: Iterable[str | None], evidence: Evidence) -> list[Link]:
    """Return a link to each record from the first one that has the same key."""
    firsts: dict[str, Record] = {}
    pairs = ((firsts.setdefault(key, record), record) for record, key in zip(records, keys, strict=True) if key)
    return [Link(first, record, evidence) for first, record in pairs if first is not record]


def _certain_links(records: Sequence[Record]) -> list[Link]:
    # Converters copy one template, with its Flickr id, into every annotation. So only an id of two images counts.
    uses = Counter(record.photo_id for record in records)
    photo_ids = [record.photo_id if uses[record.photo_id] == 2 else None for record in records]
    return [
        *sharing(records, [record.digest for record in records], Evidence.FILE),
        *sharing(records, photo_ids, Evidence.PHOTO_ID),
        *sharing(records, names.originals([record.file for record in records]), Evidence.NAME),
    ]


class _Comparison:
    """This finds the links by look among one list of records."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.records, self.paths = records, [record.file for record in records]
        self.positions = {record: position for position, record in enumerate(records)}
        self.looks = Looks(self.paths)

    def links(self) -> list[Link]:
        """Successive shots come first, in the order of time."""
        pairs = dict.fromkeys(names.successive(self.paths), Evidence.FRAMES)
        pairs |= {
            pair: Evidence.LOOK for pair in sorted(self.looks.candidates()) if not {pair, pair[::-1]} & pairs.keys()
        }
        links = []
        for (first, second), evidence in track(pairs.items(), "Comparing images"):
            link = Link(self.records[first], self.records[second], evidence, self.looks.similarity(first, second))
            least = MIN_FRAME_SIMILARITY if evidence is Evidence.FRAMES else MIN_SIMILARITY
            if link.similarity >= least or _is_named_video(link):
                links.append(link)
        return self._beyond_background(self.records, links, most_in_a_scene(len(self.records)))

    def _beyond_background(self, records: Sequence[Record], links: list[Link], most: int) -> list[Link]:
        """Return the links that a shared background does not explain, in each set of more than `most` look-alikes.

        All of a fixed camera's photos look alike. Two of them stay linked only if they are much closer than a
        typical pair is, or if nothing has moved. Successive ones that tend to be closer are a video, and stay linked.
        """
        kept = []
        for members, own in connected(records, links):
            close = self._unusually_close(members, own) if len(members) > most else own
            # What is left may share a background of its own, as when the camera was once moved.
            kept += self._beyond_background(members, close, _FEW) if len(close) < len(own) else own
        return kept

    def _unusually_close(self, members: Sequence[Record], links: list[Link]) -> list[Link]:
        typical = self._typical_distance(members)
        steps = [1 - link.similarity for link in links if link.evidence is Evidence.FRAMES]
        is_video = len(steps) > len(members) / 2 and median(steps) < 0.8 * typical

        def is_close(link: Link) -> bool:
            if _is_named_video(link) or (is_video and link.evidence is Evidence.FRAMES):
                return True
            pair = self.positions[link.first], self.positions[link.second]
            return 1 - link.similarity < typical / 3 or self.looks.greatest_change(*pair) <= _MAX_CHANGE_OF_A_COPY

        return list(filter(is_close, links))

    def _typical_distance(self, members: Sequence[Record]) -> float:
        random, positions = np.random.RandomState(0), np.array([self.positions[record] for record in members])
        pairs = (random.choice(positions, 2, replace=False) for _ in range(_SAMPLED_PAIRS))
        return 1 - median(self.looks.similarity(*pair) for pair in pairs)


def _is_named_video(link: Link) -> bool:
    return link.evidence is Evidence.FRAMES and names.is_video_frame(link.first.file)


def find_links(records: Sequence[Record]) -> list[Link]:
    """Return enough links to join each image to its copies, repeated shots and neighbouring frames."""
    return _certain_links(records) + _Comparison(records).links()


def links_across(first: Sequence[Record], second: Sequence[Record], links: Sequence[Link]) -> list[Link]:
    """Return the best link from `first` to each image of `second` that has a near copy there."""
    earlier, records = set(first), [*first, *second]
    best: dict[Record, Link] = {}
    certain = connected(records, [link for link in links if link.is_certain])
    for members, own in [*certain, *connected(records, links)]:
        for link in sorted(own, key=lambda link: -link.similarity):
            if (link.first in earlier) != (link.second in earlier):
                link = link if link.first in earlier else link._replace(first=link.second, second=link.first)
                best.setdefault(link.second, link)
        # A long video joins frames that have nothing in common, so there only direct links count.
        is_one_scene = len(members) <= most_in_a_scene(len(records)) or all(link.is_certain for link in own)
        if own and is_one_scene and members[0] in earlier:
            weakest = min(link.similarity for link in own)
            for record in members:
                best.setdefault(record, Link(members[0], record, Evidence.INDIRECT, weakest))
    return [best[record] for record in second if record in best]


def find_duplicates(first: Sequence[Record], second: Sequence[Record]) -> list[Duplicate]:
    """Return each image of `second` that is, or nearly is, in `first`, with its closest partner there."""
    links = links_across(first, second, find_links([*first, *second]))
    return [Duplicate(link.first.file, link.second.file, str(link.evidence), link.similarity) for link in links]
