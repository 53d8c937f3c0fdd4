"""Which images `rcnn evaluate` scores."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from rcnn.cli.past_run import Images, PastRun, among
from rcnn.data.loading import load_dataset
from rcnn.data.reader import WHOLE_SET, Reader
from rcnn.data.records import Dataset, Record, class_key
from rcnn.data.split_names import choose_splits, usual_splits
from rcnn.errors import RcnnError


class ScoredImages:
    """This finds a run's own images in a data set, so that they are scored as the run scored them."""

    def __init__(self, reader: Reader, open_reader: Callable[[], Reader], run: PastRun, images: Images) -> None:
        self._reader, self._run = reader, run
        self._names = self._reader.split_names()
        self._usual = usual_splits(self._names)[2] or WHOLE_SET

        @cache
        def search(split: str) -> list[Record]:
            """A fault in a split that is only searched must not stop the scoring, so each gets its own reader."""
            return load_dataset(open_reader(), [split], check_sizes=False, strict=False).splits[split]

        self._search, self._origins = search, self._find_origins(open_reader())
        self.images = images or (run.images_by_id(self._origins, search) if self._origins else {})

    def _find_origins(self, reader: Reader) -> dict[str, str]:
        """Return the split that each role would come from, were the run repeated on this data."""
        try:
            train, val, test = choose_splits(reader, *self._run.split_names)
        except RcnnError:
            return {}
        return {"train": train, "val": val or train, "test": test or train}

    def _home_of(self, role: str) -> str | None:
        """Return a split that holds all the images that had `role` in the run."""
        digests = self.images.get(role)
        if not digests:
            return None
        # With no run folder to give the splits' names, any split may be the one.
        names = [self._origins.get(role), self._usual, *([] if self._run.folder else self._names)]
        homes = (name for name in names if name and name in self._names)
        return next((name for name in homes if len(among(self._search(name), digests)) == len(digests)), None)

    def load(self, asked: str | None, *, decode: bool) -> tuple[str, Dataset]:
        """The name of what is scored, and a data set of that one split.

        By default these are the run's own test images or, in other data, the test split less any images that the run
        was fitted on. A split that is `asked` for is scored whole; a role's name serves too, if no split has it.
        """
        role = asked or "test"
        home = None if asked in self._names else self._home_of(role)
        split = home or asked or self._usual
        dataset = load_dataset(
            self._reader, [split], images=decode or bool(self.images), check_sizes=self._run.check_sizes
        )
        everything, notes = dataset.splits[split], list(dataset.notes)
        fitted = {*self.images.get("train", ()), *self.images.get("val", ())}
        if home:
            records = among(everything, self.images[role])
        else:
            records = everything if asked else [record for record in everything if record.digest not in fitted]
        if not records:
            raise RcnnError(
                f"the run was fitted on every image of {split!r}; to score them anyway, add --split {split}"
            )
        name = role if home and home == self._origins.get("train") else split  # a held-out part goes by its role
        if len(records) < len(everything):
            which = f"the run's own {role} images" if home else "those that the run was not fitted on"
            notes.append(f"{len(records)} of the {len(everything)} images in {split!r} are scored: {which}")
        notes += self._overlap_notes(records)
        return name, self._with_the_runs_classes(replace(dataset, splits={name: records}, notes=notes))

    def _count(self, records: list[Record], role: str) -> int:
        """Return how many of `records` had `role` in the run."""
        digests = set(self.images.get(role, ()))
        return sum(record.digest in digests for record in records)

    def _overlap_notes(self, records: list[Record]) -> list[str]:
        return [
            f"{count} of the {len(records)} scored images are {what}"
            for role, what in [
                ("train", "training images of this detector, which flatters the score"),
                ("val", "validation images, on which its thresholds were chosen"),
            ]
            if (count := self._count(records, role))
        ]

    def _with_the_runs_classes(self, dataset: Dataset) -> Dataset:
        """Return `dataset` less the objects of the classes that the run's `data.classes` left out."""
        wanted = {class_key(name) for name in self._run.classes or dataset.classes}
        is_wanted = np.array([class_key(name) in wanted for name in dataset.classes], bool)
        if is_wanted.all():
            return dataset

        def only_wanted(record: Record) -> Record:
            columns = ("boxes", "labels", "difficult", "crowd", "areas")
            is_kept = is_wanted[record.labels]
            kept = {name: getattr(record, name)[is_kept] for name in columns}
            return replace(record, masks=record.masks_of(is_kept), **kept)

        left_out = ", ".join(name for name in dataset.classes if class_key(name) not in wanted)
        splits = {name: list(map(only_wanted, records)) for name, records in dataset.splits.items()}
        return replace(dataset, splits=splits, notes=[*dataset.notes, f"the run's data.classes leaves out {left_out}"])
