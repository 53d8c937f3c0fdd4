"""Groups of images that stay together, whether a split holds out one part or cross-validates."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from scipy.cluster.hierarchy import DisjointSet

from rcnn.data import names
from rcnn.data.duplicates import Evidence, Link, connected, most_in_a_scene
from rcnn.data.records import Record

_BLOCKS = 10
_LEAST_GAP, _MOST_GAP = 2, 50


@dataclass(frozen=True)
class Group:
    records: list[Record]
    gap: list[Record] = field(default_factory=list)
    """These are the frames next to a block of a video. They are not trained on while the block is held out."""


def _neighbours(links: Iterable[Link]) -> dict[Record, list[Record]]:
    neighbours = defaultdict(list)
    for link in links:
        neighbours[link.first].append(link.second)
        neighbours[link.second].append(link.first)
    return neighbours


def _nearest_outside(block: Sequence[Record], neighbours: Mapping[Record, list[Record]], count: int) -> list[Record]:
    """Return the first `count` images that a breadth-first search from `block` reaches."""
    seen, queue = set(block), deque(block)
    found: list[Record] = []
    while queue and len(found) < count:
        for record in neighbours.get(queue.popleft(), []):
            if record not in seen:
                seen.add(record)
                queue.append(record)
                found.append(record)
    return found[:count]


def _order_of_joining(link: Link) -> tuple[int, float]:
    """Copies are joined first, and then frames, which keep their order of time. So a block is one stretch of time."""
    if link.is_certain:
        return 0, 0
    if link.evidence is Evidence.FRAMES:
        return 2, 0
    series = names.series(link.first.file)
    is_same_series = series is not None and series == names.series(link.second.file)
    return 3 if is_same_series else 1, -link.similarity


def _blocks(records: Sequence[Record], links: Sequence[Link], size: int) -> list[Group]:
    """Cut a long chain of look-alikes into blocks of up to `size` images. No certain link is cut."""
    sets, joining = DisjointSet(records), []
    for link in sorted(links, key=_order_of_joining):
        if link.is_certain or sets.subset_size(link.first) + sets.subset_size(link.second) <= size:
            sets.merge(link.first, link.second)
            joining.append(link)
    in_time, in_any_way = _neighbours(link for link in links if link.evidence is not Evidence.LOOK), _neighbours(links)
    count = 2 * min(max(size // 4, _LEAST_GAP), _MOST_GAP)  # for the block's two ends

    def gap(block: Sequence[Record]) -> list[Record]:
        look_alikes = [other for record in block for other in in_any_way.get(record, [])]
        outside = [record for record in dict.fromkeys(look_alikes) if not sets.connected(record, block[0])]
        beside = _nearest_outside(block, in_time, count) or _nearest_outside(block, in_any_way, count)
        return list(dict.fromkeys(beside + outside))[: 2 * count]

    return [Group(block, gap(block)) for block, _ in connected(records, joining)]


def find_groups(records: Sequence[Record], links: Sequence[Link]) -> list[Group]:
    """Put each of `records` into one group, by the `links` among them. An image with no link is a group alone."""
    groups, most, block_size = [], most_in_a_scene(len(records)), max(len(records) // _BLOCKS, 2)
    for members, own in connected(records, links):
        groups += _blocks(members, own, block_size) if len(members) > most else [Group(members)]
    return groups


def divide(records: Sequence[Record], held: Sequence[Group]) -> tuple[list[Record], list[Record]]:
    """Return the records to train on and those of the `held` groups, in their order.

    The groups' gaps are in neither.
    """
    inside = {record for group in held for record in group.records}
    unusable = inside | {record for group in held for record in group.gap}
    return [record for record in records if record not in unusable], [record for record in records if record in inside]
