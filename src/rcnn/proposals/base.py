"""What every proposer has in common."""

from collections import defaultdict
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from rcnn.boxes import Size, clip, has_area, rescale, size_of
from rcnn.errors import RcnnError
from rcnn.layers import dense_map
from rcnn.parts import Maps, Part
from rcnn.regions import Regions


class Example(NamedTuple):
    """An example is a training image's maps, its objects with their `labels`, and those that count neither way."""

    maps: Maps
    objects: Regions
    ignored: Regions

    def in_working_pixels(self) -> "Example":
        sizes = size_of(self.maps["image"]), size_of(self.maps["pixels"])
        return Example(
            self.maps, *(own.replace(boxes=rescale(own.boxes, *sizes)) for own in (self.objects, self.ignored))
        )


def stacked(examples: list[Example]) -> tuple[Tensor, Tensor]:
    """Return the `[B, H, W, 3]` pixels and `[B, h, w, C]` maps of examples that have one shape."""
    all_maps = [example.maps for example in examples]
    return torch.stack([maps["pixels"] for maps in all_maps]), torch.stack(list(map(dense_map, all_maps)))


def mean_over_shapes(loss: Callable[[list[Example]], Tensor], examples: list[Example]) -> Tensor:
    """Return the mean loss of examples, of which those of one shape go through the network together."""
    groups = defaultdict(list)
    for example in examples:
        groups[example.maps["pixels"].shape].append(example)
    return torch.stack([loss(group) * len(group) for group in groups.values()]).sum() / len(examples)


class Proposer(Part):
    """A proposer says where objects may be. One that has parameters is trained on its `loss` before the rest."""

    reads_maps: ClassVar[bool] = True
    """A proposer that reads only the image can run in threads, ahead of the network."""

    def forward(self, image: Tensor, maps: Maps) -> Regions:
        """Return boxes in the pixels of the uint8 `[H, W, 3]` image, the most promising first."""
        raise NotImplementedError

    def loss(self, examples: list[Example]) -> Tensor:
        """Return the mean loss over a batch."""
        raise RcnnError(f"{type(self).__name__} has parameters to train, so it needs a method `loss(examples)`")

    @property
    def is_trainable(self) -> bool:
        return any(parameter.requires_grad for parameter in self.parameters())


def checked_boxes(boxes: ArrayLike | Tensor, size: Size, origin: str) -> Tensor:
    """Return a caller's xyxy boxes as float32, clipped to the image, less those that have no area in it."""
    tensor = torch.as_tensor(boxes).detach().float()
    tensor = tensor if tensor.numel() else tensor.reshape(0, 4)
    if tensor.ndim != 2 or tensor.shape[1] != 4 or not tensor.isfinite().all():
        raise RcnnError(f"{origin}: expected finite [N, 4] boxes; got shape {list(tensor.shape)}")
    if (tensor[:, 2:] < tensor[:, :2]).any():
        raise RcnnError(f"{origin}: boxes must be x1, y1, x2, y2, with x1 ≤ x2 and y1 ≤ y2")
    tensor = clip(tensor, size)
    return tensor[has_area(tensor)]
