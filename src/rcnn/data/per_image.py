"""Formats that have one label file for each image."""

from abc import abstractmethod
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from rcnn.data.inventory import Inventory
from rcnn.data.layout import LayoutReader
from rcnn.data.pairing import Pairing, Sample
from rcnn.data.reader import UNLISTED, Entry
from rcnn.errors import RcnnError


class PerImageReader(LayoutReader):
    """This reader pairs label files with images. A subclass says how to tell a label file, and how to read it."""

    suffix: ClassVar[str]

    @staticmethod
    @abstractmethod
    def looks_like_label(path: Path) -> bool: ...

    @abstractmethod
    def read_label(self, path: Path, image: Path | None) -> Entry: ...

    def stated_suffix(self, path: Path) -> str:
        """Give the extension that a label file records for its image, if it does."""
        return ""

    @classmethod
    def recognises(cls, inventory: Inventory) -> bool:
        return any(map(cls.looks_like_label, inventory.having(cls.suffix)))

    def label_files(self) -> list[Path]:
        """A file with an image's stem is a label file whatever it holds, so that a damaged one is reported."""
        images, files = self.inventory.image_index, self.inventory.having(self.suffix)
        return [path for path in files if images.named(path.stem) or self.looks_like_label(path)]

    @cached_property
    def pairing(self) -> Pairing:
        pairing = Pairing(self.inventory, self.label_files(), self.stated_suffix)
        for sample in pairing.samples:
            files = filter(None, (sample.image, sample.label))
            sample.folders = tuple(name for path in files for name in self.inventory.folders(path))
        return pairing

    @cached_property
    def whole_set(self) -> list[Sample]:
        labelled = [sample for sample in self.pairing.samples if sample.label]
        if not labelled and not self._lists:
            raise RcnnError(f"{self.root} has no {self.title} labels ({self.suffix} files); is it in another format?")
        return labelled

    def listable(self) -> Iterable[Sample]:
        return self.pairing.samples

    def listed_in(self, listing: Path) -> list[Sample]:
        """A list may have no labels at all, as a challenge's test split has. Else each image needs its file."""
        samples = super().listed_in(listing)
        if not any(sample.label for sample in samples):
            return samples
        return [
            self.without_label(sample, listing) if sample.image and not sample.label else sample for sample in samples
        ]

    def without_label(self, sample: Sample, listing: Path) -> Sample:
        return Sample(sample.image, None, fault=f"{listing}: {sample.image} has no annotation file")

    def entry(self, sample: Sample) -> Entry:
        if sample.label:
            return self.read_label(sample.label, sample.image)
        assert sample.image
        return Entry(sample.image.stem, sample.image, str(sample.image))

    def reasons(self) -> dict[Path, str]:
        reasons = dict.fromkeys(
            sorted(self.pairing.spare), "are a second set of labels, for images that have their own"
        )
        usable = set(self.whole_set)
        for sample in self.pairing.samples:
            if sample in usable:
                reasons |= dict.fromkeys(filter(None, (sample.image, sample.label)), UNLISTED)
            elif sample.label:
                reasons[sample.label] = "are labels with no image"
            elif sample.image:
                reasons[sample.image] = "are images with no label file"
        return reasons
