"""Giving each label file its own image, and no other.

A label and its image have the same stem. They are paired in two rounds:

1. Within one place, which is a path less the words that say what a folder holds: `images/train` with `labels/train`,
   `JPEGImages` with `Annotations`, or a folder with itself.
2. Across places, for label folders that were put somewhere else. A folder that has shown its images to be in its
   own place takes none from another, so a missing `day2/a.jpg` is not replaced by `day1/a.jpg`.
"""

import filecmp
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rcnn.data.inventory import Inventory, the_best
from rcnn.data.naming import ROLES
from rcnn.errors import RcnnError


@dataclass(eq=False)
class Sample:
    """A sample is an image and the file that labels it. Either may be missing."""

    image: Path | None
    label: Path | None
    folders: tuple[str, ...] = ()
    """The names that it is filed under, outermost first. They may be splits."""
    fault: str = ""
    """This is why it cannot be read. That is a problem only if its split is used."""

    @property
    def file(self) -> Path | None:
        return self.image or self.label


class Pairing:
    """A pairing sorts label files into `samples` and `spare` ones, whose images have a nearer label file.

    `stated_suffix` gives the extension that a label file records for its image, which settles `a.jpg` or `a.png`.
    """

    def __init__(self, inventory: Inventory, labels: Sequence[Path], stated_suffix: Callable[[Path], str]) -> None:
        self._inventory, self._stated_suffix = inventory, stated_suffix
        self._by_label: dict[Path, Sample] = {}
        self._by_image: dict[Path, Sample] = {}
        self.spare: set[Path] = set()

        place = inventory.place
        namesakes = {label: inventory.image_index.named(label.stem) for label in labels}
        for label, images in namesakes.items():
            self._pair(label, [image for image in images if place(image) == place(label)])
        self._pair_across_places({label: images for label, images in namesakes.items() if self._is_single(label)})

        self.samples = [self._by_label.get(label) or Sample(None, label) for label in labels if label not in self.spare]
        self.samples += [Sample(image, None) for image in inventory.images if image not in self._by_image]

    def _is_single(self, label: Path) -> bool:
        return label not in self._by_label and label not in self.spare

    def _pair_across_places(self, namesakes: dict[Path, list[Path]]) -> None:
        if not any(namesakes.values()):
            return
        place, taken = self._inventory.place, set(self._by_image)
        settled = {place(image) for image in taken}

        def may_pair(label: Path, image: Path) -> bool:
            ours, theirs = place(label), place(image)
            our_roles, their_roles = set(ours) & set(ROLES), set(theirs) & set(ROLES)
            if our_roles and their_roles and our_roles.isdisjoint(their_roles):
                return False
            return ours not in settled or (theirs[: len(ours)] == ours and theirs not in settled)

        by_folder: dict[Path, dict[Path, list[Path]]] = defaultdict(dict)
        for label, images in namesakes.items():
            by_folder[label.parent][label] = [image for image in images if may_pair(label, image)]
        for candidates in by_folder.values():
            if any(images and taken.issuperset(images) for images in candidates.values()):
                self.spare.update(candidates)  # such as `labels_old` beside `labels`
                continue
            for label, images in candidates.items():
                self._pair(label, [image for image in images if image not in taken])

    def _pair(self, label: Path, images: Sequence[Path]) -> None:
        def likeness(image: Path) -> tuple[bool, int, bool, bool, int]:
            place = set(self._inventory.place(image))
            shared = place & set(self._inventory.place(label))
            is_stated = image.suffix.lower() == self._stated_suffix(label).lower()
            return image.parent == label.parent, len(shared), image.name == label.stem, is_stated, -len(place - shared)

        try:
            image = the_best(images, likeness, label)
        except RcnnError as error:
            self._by_label[label] = self._by_image[images[0]] = Sample(images[0], label, fault=str(error))
            return
        if image is None:
            return
        if image not in self._by_image:
            self._by_label[label] = self._by_image[image] = Sample(image, label)
            return
        rival = self._by_image[image]
        self.spare.add(label)
        if rival.label and not filecmp.cmp(rival.label, label, shallow=False):
            rival.fault = f"{image} has two label files that differ, {rival.label} and {label}; remove one"
