"""The one container for the regions of an image, from proposals to final detections."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor


class Regions:
    """Regions are `[N, 4]` xyxy boxes with any number of named tensors, each of which has a row for every box.

    Indexing selects the same rows of every field:

        regions = Regions(boxes, scores=torch.tensor([0.9, 0.2, 0.6]))
        regions[regions.scores > 0.5].boxes    # the first and the third box
    """

    def __init__(self, boxes: Tensor, **fields: Tensor) -> None:
        self.fields = {"boxes": boxes, **fields}

    def __getattr__(self, name: str) -> Tensor:
        fields = vars(self).get("fields", {})
        if name not in fields:
            raise AttributeError(f"these regions have no {name}; they have {', '.join(fields)}")
        return fields[name]

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, rows: Tensor | slice) -> "Regions":
        return Regions(**{name: field[rows] for name, field in self.fields.items()})

    def __repr__(self) -> str:
        return f"Regions({len(self)} rows of {', '.join(self.fields)})"

    def replace(self, **fields: Tensor) -> "Regions":
        """Return these regions with some fields added or replaced."""
        return Regions(**(self.fields | fields))

    def to(self, device: torch.device | str) -> "Regions":
        return Regions(**{name: field.to(device) for name, field in self.fields.items()})

    def shift(self, x: float, y: float) -> "Regions":
        return self.replace(boxes=self.boxes + self.boxes.new_tensor([x, y, x, y]))

    def best_first(self) -> "Regions":
        return self[self.scores.argsort(descending=True)]

    @staticmethod
    def cat(parts: Sequence["Regions"]) -> "Regions":
        return Regions(**{name: torch.cat([part.fields[name] for part in parts]) for name in parts[0].fields})


class Detections(TypedDict):
    """Users get the fields of the final regions as a plain dict, which torchvision and torchmetrics take as it is."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor


def as_arrays(detections: Detections) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return detections["labels"].numpy(), detections["scores"].numpy(), detections["boxes"].numpy()
