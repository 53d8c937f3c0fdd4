"""What the built-in readers share: finding a data set's splits, and accounting for each of its files."""

import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import ClassVar

from rcnn.data.inventory import ARCHIVE_SUFFIXES, LABEL_SUFFIXES, FileIndex, stated_path
from rcnn.data.naming import ROLES, is_plain_role, names_for, role_of, telling_words
from rcnn.data.pairing import Sample
from rcnn.data.reader import WHOLE_SET, Entry, Reader
from rcnn.data.text import read_lines, read_start
from rcnn.errors import RcnnError

Split = Callable[[], list[Sample]]
"""A split is listed only when it is needed: VOC has 80 lists, and one COCO file can be 450 MB."""

_CLASS_FLAG = re.compile(r"\s+(-1|0|1)$")  # the second column of VOC's lists for one class
_NOT_LABELS = re.compile(r"(readme|licen[cs]e|requirements|labelmap|class_names|classes|notes)\b.*", re.IGNORECASE)


def union(splits: Sequence[Split]) -> Split:
    return cache(lambda: list(dict.fromkeys(sample for split in splits for sample in split())))


def splits_by_folder(samples: Sequence[Sample]) -> dict[str, list[Sample]]:
    """Make a split of each folder name. A sample has one role at most, so `test/train/` is not for training."""
    paths = {sample.folders for sample in samples}
    around_all = list(takewhile(lambda level: len(set(level)) == 1, zip(*paths, strict=False)))

    @cache
    def names(folders: tuple[str, ...]) -> list[str]:
        roles = [*filter(is_plain_role, folders[len(around_all) :]), *filter(role_of, folders)]
        return list(dict.fromkeys(name for name in folders if telling_words(name) and not role_of(name))) + roles[:1]

    splits = defaultdict(list)
    for sample in samples:
        for name in names(sample.folders):
            splits[name].append(sample)
    return dict(sorted(splits.items()))


class LayoutReader(Reader):
    """This reader turns a format's samples into splits.

    A split is declared, by a list of images or as the format has it, or else is a folder.
    """

    title: ClassVar[str]
    """This is the format's name in messages."""

    def __init__(self, root: str | Path) -> None:
        super().__init__(root)
        self.named_file = self.root if self.root.is_file() else None
        """The user may name an annotation file in place of its folder."""
        self.root = self.folder_of(self.root)

    @staticmethod
    def folder_of(path: Path) -> Path:
        if path.is_dir():
            return path
        folder = path.absolute().parent
        return folder.parent if folder.name.lower() == "annotations" else path.parent

    @property
    @abstractmethod
    def whole_set(self) -> list[Sample]:
        """These are the labelled samples, and those that count as background."""

    @abstractmethod
    def entry(self, sample: Sample) -> Entry: ...

    def reasons(self) -> dict[Path, str]:
        """Say why files would be unused, where the format knows better than "in no split". "" means it is used."""
        return {}

    def split_names(self) -> list[str]:
        return list(self._splits)

    def members(self, split: str) -> set[object]:
        return {sample.image or sample for sample in self._splits[split]()}

    def read(self, split: str) -> list[Entry]:
        entries = []
        for sample in self._splits[split]():
            with self.collecting_problems():
                if sample.fault:
                    raise RcnnError(sample.fault)
                entries.append(self.entry(sample))
        return entries

    def unused_files(self, entries: Mapping[str, Sequence[Entry]]) -> dict[Path, str]:
        inventory = self.inventory
        samples = [sample for split in entries if split in self._splits for sample in self._splits[split]()]
        used = {sample.image for sample in samples} | {sample.label for sample in samples} | set(self._lists)
        reasons = super().unused_files(entries)
        reasons |= dict.fromkeys(inventory.having(*ARCHIVE_SUFFIXES), "are archives, which are not unpacked")
        known = self.reasons()
        for path in inventory.having(*LABEL_SUFFIXES):
            if path not in used and not _NOT_LABELS.fullmatch(path.name) and "ImageSets" not in path.parts[-3:]:
                reasons[path] = f"are not {self.title} labels"
        return {path: reason for path, reason in (reasons | known).items() if reason and path not in used}

    def declared_splits(self) -> dict[str, Split]:
        """Give the splits that files declare. Lists with one name, in several folders, are one split."""
        lists = defaultdict(list)
        for path in self._lists:
            lists[path.stem].append(partial(self.listed_in, path))
        return {name: union(parts) for name, parts in lists.items()}

    def undeclared(self, declared: Mapping[str, Split]) -> list[Sample]:
        """Give the samples that no declared split with a role holds."""
        names = [name for role in ROLES for name in names_for(role, declared)]
        listed = {sample.file for name in names for sample in declared[name]()}
        return [sample for sample in self.whole_set if sample.file not in listed]

    @cached_property
    def _splits(self) -> dict[str, Split]:
        splits = self.declared_splits()
        rest = self.undeclared(splits)
        taken = set(map(role_of, splits)) - {None}
        if "trainval" in taken:
            taken |= {"train", "val"}
        for name, samples in splits_by_folder(rest).items():
            if role_of(name) not in taken:
                splits.setdefault(name, samples.copy)
        for role in ROLES:
            if len(names := names_for(role, splits)) > 1:  # such as the batches `train1` and `train2`
                splits[role] = union([splits[name] for name in names])
        names_only_held_out = any(map(is_plain_role, splits)) and {"train", "trainval"}.isdisjoint(map(role_of, splits))
        if names_only_held_out and (remainder := self.undeclared(splits)):
            splits["train"] = remainder.copy
        return splits | {WHOLE_SET: lambda: self.whole_set}

    def listable(self) -> Iterable[Sample]:
        """Give the samples that a list may name."""
        return self.whole_set

    @cached_property
    def sample_of(self) -> dict[Path, Sample]:
        return {sample.file: sample for sample in self.listable() if sample.file}

    @cached_property
    def _index(self) -> FileIndex:
        return FileIndex(self.inventory, self.sample_of)

    @cached_property
    def _lists(self) -> list[Path]:
        """These files list images: VOC's, or else any with a name like `train.txt` that starts with an image."""
        texts = self.inventory.having(".txt")
        if main := [path for path in texts if [name.lower() for name in path.parts[-3:-1]] == ["imagesets", "main"]]:
            return [path for path in main if read_start(path).strip()]
        images = self.inventory.image_index

        def is_list(path: Path) -> bool:
            lines = (stated_path(_CLASS_FLAG.sub("", line.strip())) for line in read_start(path).splitlines())
            return any(images.named(line.name) for line in lines)

        return [path for path in texts if role_of(path.stem) and not images.named(path.stem) and is_list(path)]

    def listed_in(self, listing: Path) -> list[Sample]:
        """Read a list that has a path, a file name or a stem on each line."""
        try:
            lines = read_lines(listing)
        except RcnnError as error:
            return [Sample(None, None, fault=str(error))]
        samples = []
        for line_number, line in lines:
            try:
                sample = self.named_in(listing, line) or self.named_in(listing, _CLASS_FLAG.sub("", line))
                missing = f"{listing}, line {line_number}: there is no image {line}"
                samples.append(sample or Sample(None, None, fault=missing))
            except RcnnError as error:
                samples.append(Sample(None, None, fault=str(error)))
        return samples

    def named_in(self, listing: Path, line: str) -> Sample | None:
        stated = stated_path(line.strip('"').removesuffix(".xml"))
        found = self._index.find(stated, listing, [listing.stem])
        return self.sample_of[found] if found else None
