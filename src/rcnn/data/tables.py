"""Formats in which one file, a table, labels many images."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import ClassVar, NamedTuple

from rcnn.data.inventory import Inventory
from rcnn.data.layout import LayoutReader, Split, splits_by_folder
from rcnn.data.naming import place_of, role_of
from rcnn.data.pairing import Sample
from rcnn.data.reader import UNLISTED, Entry
from rcnn.data.records import class_key
from rcnn.errors import RcnnError


class Row(NamedTuple):
    """A row is what a table says about one image, which is yet to be found."""

    stated: PurePosixPath
    entry: Entry
    subset: str = ""


@dataclass
class Table:
    rows: list[Row] = field(default_factory=list)
    categories: dict[str, int | str] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)

    @cached_property
    def file_names(self) -> set[str]:
        return {row.stated.name for row in self.rows}


class TableReader(LayoutReader):
    """This reader finds each row's image. A table is a split, under its own name and those of its folders."""

    suffix: ClassVar[str]

    def __init__(self, root: str | Path) -> None:
        super().__init__(root)
        self._tables: dict[Path, Table] = {}
        self._samples: dict[Path, list[Sample]] = {}
        self._entries: dict[Sample, Entry] = {}

    @staticmethod
    @abstractmethod
    def looks_like_table(path: Path) -> bool: ...

    @abstractmethod
    def read_table(self, path: Path) -> Table: ...

    @classmethod
    def recognises(cls, inventory: Inventory) -> bool:
        return any(map(cls.looks_like_table, inventory.having(cls.suffix)))

    def find_tables(self) -> list[Path]:
        return [path for path in self.inventory.having(self.suffix) if self.looks_like_table(path)]

    @cached_property
    def _names(self) -> dict[Path, tuple[str, ...]]:
        """Each table is filed under its folders and its own name, as in `("annotations", "train2017")`."""
        paths = self.find_tables()
        if self.named_file:
            paths = [self.root / self.inventory.short(self.named_file)]
        if not paths:
            raise RcnnError(f"{self.root} has no {self.title} labels ({self.suffix} files); is it in another format?")
        return {path: (*self.inventory.folders(path), path.stem.removeprefix("instances_")) for path in paths}

    def _table(self, path: Path) -> Table:
        if path not in self._tables:
            try:
                self._tables[path] = self.read_table(path)
            except RcnnError as error:
                self._tables[path] = Table(faults=[str(error)])
        return self._tables[path]

    def _samples_in(self, path: Path) -> list[Sample]:
        if path not in self._samples:
            table = self._table(path)
            faults = [Sample(None, path, fault=fault) for fault in table.faults]
            self._samples[path] = [self._sample(row, path) for row in table.rows] + faults
        return self._samples[path]

    def _sample(self, row: Row, table: Path) -> Sample:
        try:
            image = self.inventory.image_index.find(row.stated, table, [*self._names[table], row.subset])
        except RcnnError as error:
            return Sample(None, table, fault=str(error))
        if image and self._is_anothers(image, row, table):
            image = None
        sample = Sample(image, table, (row.subset, *(self.inventory.folders(image) if image else ())))
        row.entry.image = image
        self._entries[sample] = row.entry
        return sample

    @cached_property
    def _homes(self) -> dict[tuple[str, ...], list[Path]]:
        """These places hold images, and have tables of their own."""
        places = set(map(self.inventory.place, self.image_paths))
        homes = defaultdict(list)
        for table, names in self._names.items():
            if place := next((place for place in map(place_of, (names, names[:-1])) if place in places), None):
                homes[place].append(table)
        return homes

    def _is_anothers(self, image: Path, row: Row, table: Path) -> bool:
        """Tell whether a missing `train/1.jpg` was about to be replaced by the `val/1.jpg` of another table."""
        owners = self._homes.get(self.inventory.place(image), [])
        if table in owners or image.parent.name in row.stated.parts:
            return False
        has_home = any(table in tables for tables in self._homes.values())
        return has_home and any(row.stated.name in self._table(owner).file_names for owner in owners)

    def _merged(self, tables: Iterable[Path]) -> list[Sample]:
        return [sample for table in tables for sample in self._samples_in(table)]

    @cached_property
    def whole_set(self) -> list[Sample]:
        return self._merged(self._names)

    def declared_splits(self) -> dict[str, Split]:
        filed = splits_by_folder([Sample(None, table, names) for table, names in self._names.items()])
        tables = {name: [sample.label for sample in samples if sample.label] for name, samples in filed.items()}
        splits: dict[str, Split] = {name: partial(self._merged, paths) for name, paths in tables.items()}
        return splits if any(map(role_of, splits)) else splits | super().declared_splits()

    def undeclared(self, declared: Mapping[str, Split]) -> list[Sample]:
        if all(any(map(role_of, names)) for names in self._names.values()):
            return []
        return [sample for sample in super().undeclared(declared) if not sample.fault]

    def read(self, split: str) -> list[Entry]:
        """An image that two tables label alike is read once, and one that they label differently is a problem."""
        entries: dict[object, Entry] = {}
        for entry in super().read(split):
            first = entries.setdefault(entry.image or entry.origin, entry)
            if first is not entry and _objects(first) != _objects(entry):
                self.problems.append(
                    f"{entry.image} is labelled in two ways, by {first.origin} and by {entry.origin}; "
                    "remove one, or name the annotation file in place of the folder"
                )
        for path in dict.fromkeys(sample.label for sample in self._splits[split]() if sample.label):
            self.categories |= {k: v for k, v in self._table(path).categories.items() if k not in self.categories}
            self.problems += self._table(path).faults
        return list(entries.values())

    def entry(self, sample: Sample) -> Entry:
        return self._entries[sample]

    def reasons(self) -> dict[Path, str]:
        reasons = dict.fromkeys(self.image_paths, "are images that no annotation file in use lists")
        reasons |= dict.fromkeys(self.find_tables(), UNLISTED)
        listed = [sample.image for samples in self._samples.values() for sample in samples if sample.image]
        return reasons | dict.fromkeys(listed, UNLISTED)


def _objects(entry: Entry) -> Sequence[tuple[str, list[int]]]:
    return sorted((class_key(item.name), [round(value) for value in item.box]) for item in entry.annotations)
