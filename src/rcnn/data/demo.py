"""A small generated data set: shapes that overlap, among clutter that resembles them."""

from pathlib import Path

import cv2
import numpy as np
from filelock import FileLock

from rcnn.data.outlines import drawn
from rcnn.data.reader import Annotation
from rcnn.data.voc import VocReader, voc_xml
from rcnn.files import write_bytes, write_text
from rcnn.patches import Patch

WIDTH, HEIGHT = 256, 192
_RADII = {  # of each outline's corners, evenly spaced around its centre
    "disc": [1.0] * 40,
    "square": [1.0] * 4,
    "star": [1.0, 0.5] * 5,
    "triangle": [1.0] * 3,
}


def _outline(rng: np.random.Generator, radii: list[float], radius: float, squash: float = 1) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, len(radii), endpoint=False)
    points = (np.cos(angles) + 1j * squash * np.sin(angles)) * radii * radius * np.exp(1j * rng.uniform(0, 7))
    centre = rng.uniform((radius, radius), (WIDTH - radius, HEIGHT - radius))
    return (np.stack([points.real, points.imag], axis=1) + centre).round().astype(np.int32)


def _colour(rng: np.random.Generator) -> list[int]:
    return rng.permutation([rng.integers(0, 70), rng.integers(0, 256), rng.integers(170, 256)]).tolist()


def draw_scene(rng: np.random.Generator) -> tuple[np.ndarray, list[Annotation]]:
    image = cv2.resize(rng.integers(70, 170, (5, 6, 3), np.uint8), (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)
    for _ in range(5):
        start, end = rng.integers(0, (WIDTH, HEIGHT), (2, 2)).tolist()
        cv2.line(image, start, end, _colour(rng), int(rng.integers(1, 4)), cv2.LINE_AA)
    for _ in range(4):  # squashed shapes: only their proportions tell them from objects
        radii = list(_RADII.values())[rng.integers(len(_RADII))]
        cv2.fillPoly(image, [_outline(rng, radii, rng.uniform(12, 36), squash=0.4)], _colour(rng), cv2.LINE_AA)

    annotations: list[Annotation] = []
    masks: list[np.ndarray] = []
    for name in rng.choice(list(_RADII), rng.integers(3, 7)):
        outline = _outline(rng, _RADII[name], rng.uniform(15, 42))
        mask = cv2.fillPoly(np.zeros((HEIGHT, WIDTH), np.uint8), [outline], [1]) > 0
        if all((mask & other).sum() < 0.3 * other.sum() for other in masks):
            cv2.fillPoly(image, [outline], _colour(rng), cv2.LINE_AA)
            masks.append(mask)
            box = [*outline.min(axis=0), *(outline.max(axis=0) + 1)]
            annotations.append(Annotation(str(name), box, outline=drawn(Patch(0, 0, mask), name, (WIDTH, HEIGHT))))
    return (image + rng.normal(0, 6, image.shape)).clip(0, 255).astype(np.uint8), annotations


def _write_masks(folder: Path, name: str, annotations: list[Annotation]) -> None:
    classes, objects = np.zeros((2, HEIGHT, WIDTH), np.uint8)
    for number, annotation in enumerate(annotations, start=1):
        assert annotation.outline
        patch = annotation.outline((WIDTH, HEIGHT))
        classes[patch.place][patch.pixels] = list(_RADII).index(annotation.name) + 1
        objects[patch.place][patch.pixels] = number
    for kind, numbers in (("Class", classes), ("Object", objects)):
        write_bytes(folder / f"Segmentation{kind}/{name}.png", cv2.imencode(".png", numbers)[1].tobytes())


class _DemoReader(VocReader):
    def reasons(self) -> dict[Path, str]:
        """A run with boxes alone need not remark on the masks."""
        return super().reasons() | dict.fromkeys(self.inventory.derived_images, "")


def demo_data(root: str | Path, train: int = 80, test: int = 30) -> VocReader:
    """Write the set in VOC's layout, in a folder of `root`, unless it is there already."""
    folder = Path(root).expanduser() / f"shapes-{train}-{test}"
    with FileLock(folder / ".lock"):
        for seed, (split, count) in enumerate({"train": train, "test": test}.items()):
            listing = folder / f"ImageSets/Main/{split}.txt"
            names = [f"{split}{index:04}" for index in range(count)]
            if listing.exists() and all((folder / f"SegmentationObject/{name}.png").exists() for name in names):
                continue
            for index, name in enumerate(names):
                image, annotations = draw_scene(np.random.default_rng([seed, index]))
                write_bytes(folder / f"JPEGImages/{name}.jpg", cv2.imencode(".jpg", image)[1].tobytes())
                write_bytes(folder / f"Annotations/{name}.xml", voc_xml(f"{name}.jpg", (WIDTH, HEIGHT), annotations))
                _write_masks(folder, name, annotations)
            write_text(listing, "".join(f"{name}\n" for name in names))
    return _DemoReader(folder)
